//! The client that plays a row over HTTP/1, byte for byte.

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedReadHalf;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_util::task::AbortOnDropHandle;

use super::Run;
use super::aspects::{CLOSED, KEPT, Seen};
use super::instance::{PROBE_BODY, PROBE_PATH};
use super::message::Message;
use super::row::{Step, row};

/// The bytes sent through a tunnel, which the instance echoes. The last byte marks the end.
pub const THROUGH_TUNNEL: &[u8] = b"ping\0";

struct Client {
    reader: BufReader<OwnedReadHalf>,
    /// A task writes, so that a reply can be read during an upload. `None` half-closes.
    outbox: UnboundedSender<Option<Vec<u8>>>,
    _writer: AbortOnDropHandle<()>,
}

pub async fn play(run: &Run<'_>, seen: &mut Seen) {
    let (row, mut client) = (run.row, Client::connect(run).await);
    let whole = |step: &Step| [&step.head(&run.labels)[..], &step.body].concat();
    if row.is_pipelined {
        client.send(row.steps.iter().flat_map(whole).collect());
    }
    for step in &row.steps {
        if row.client_awaits_continue {
            client.send(step.head(&run.labels));
        } else if !row.is_pipelined {
            client.send(whole(step));
        }
        if row.client_half_closes {
            client.outbox.send(None).ok();
        }
        if client.read_replies(run, step, seen).await.is_none() {
            seen.connection = Some(CLOSED);
            return;
        }
    }

    let (request, reply) = (row.steps.last().unwrap().request(), seen.replies.last());
    let reply = reply.unwrap();
    // After an early reply, the connection's fate depends on how far the upload had got.
    if reply.status() == 101 || row.instance_replies_early {
        return;
    }
    seen.connection = Some(if promises_reuse(&request, reply) {
        client.probe(run).await
    } else {
        client.wait_for_close().await
    });
}

/// Follows RFC 9112 section 9.3.
fn promises_reuse(request: &Message, reply: &Message) -> bool {
    let is_http10 = request.word(2) == b"HTTP/1.0" || reply.word(0) == b"HTTP/1.0";
    !reply.lists("connection", "close") && (!is_http10 || reply.lists("connection", "keep-alive"))
}

impl Client {
    async fn connect(run: &Run<'_>) -> Self {
        let stream = TcpStream::connect(run.address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (reader, mut writer) = stream.into_split();
        let (outbox, mut queue) = unbounded_channel::<Option<Vec<u8>>>();
        let write = async move {
            // A proxy may close before it has read everything. Its reply says what it thought.
            while let Some(Some(bytes)) = queue.recv().await {
                writer.write_all(&bytes).await.ok();
            }
        };
        Self {
            reader: BufReader::new(reader),
            outbox,
            _writer: AbortOnDropHandle::new(tokio::spawn(write)),
        }
    }

    fn send(&self, bytes: Vec<u8>) {
        self.outbox.send(Some(bytes)).ok();
    }

    /// Reads up to the final reply. `None` if the connection ends first.
    async fn read_replies(&mut self, run: &Run<'_>, step: &Step, seen: &mut Seen) -> Option<()> {
        let mut held_body = run.row.client_awaits_continue.then(|| step.body.clone());
        let mut reply = Message::read_head(&mut self.reader).await?;
        while reply.is_interim() {
            if let Some(body) = held_body.take_if(|_| reply.status() == 100) {
                self.send(body);
            }
            seen.replies.push(reply);
            reply = Message::read_head(&mut self.reader).await?;
        }
        run.head_arrived.notify_one();
        if reply.status() == 101 {
            self.send(THROUGH_TUNNEL.into());
            self.reader.read_until(0, &mut reply.body).await.ok();
        } else {
            let request = step.request();
            reply.read_reply_body(&mut self.reader, &request).await;
        }
        seen.replies.push(reply);
        Some(())
    }

    /// Another request shows whether the connection works, and that no stray bytes were left on it.
    async fn probe(&mut self, run: &Run<'_>) -> &'static str {
        let probe = &row("probe").get(PROBE_PATH).steps[0];
        self.send(probe.head(&run.labels));
        let Some(mut reply) = Message::read_head(&mut self.reader).await else {
            return CLOSED;
        };
        if reply.status() == 200 && reply.flaws.is_empty() {
            let request = probe.request();
            reply.read_reply_body(&mut self.reader, &request).await;
        }
        if reply.body == PROBE_BODY.as_bytes() {
            KEPT
        } else {
            "gave the next request a wrong reply"
        }
    }

    async fn wait_for_close(&mut self) -> &'static str {
        match self.reader.read_u8().await {
            Ok(_) => "had bytes after the last reply",
            Err(_) => CLOSED,
        }
    }
}
