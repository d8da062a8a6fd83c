//! An instance that follows a row's script byte for byte, and notes the requests that it gets.

use std::cell::RefCell;
use std::net::SocketAddr;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::{self, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::Run;
use super::message::Message;

/// The path that is requested after a row, to learn whether the client's connection still works.
pub const PROBE_PATH: &str = "/probe";
pub const PROBE_BODY: &str = "probed";

pub struct Instance(TcpListener);

impl Instance {
    pub fn bind() -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(TcpListener::from_std(listener).unwrap())
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    /// Serves until it is dropped. A request is noted before it is answered, so `requests` is
    /// complete once the client has its replies.
    pub async fn serve(&self, run: &Run<'_>, requests: &mut Vec<Message>) {
        let requests = RefCell::new(requests);
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = self.0.accept() => {
                    connections.push(converse(accepted.unwrap().0, run, &requests));
                }
                Some(_) = connections.next() => {}
            }
        }
    }
}

async fn converse(
    stream: TcpStream,
    run: &Run<'_>,
    requests: &RefCell<&mut Vec<Message>>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (reader, mut writer) = stream.into_split();
    let mut reader = BufReader::new(reader);
    while let Some(mut request) = Message::read_head(&mut reader).await {
        // The proxy that played the row before may have left a connection in the backlog.
        let is_ours =
            |(name, value): &(&str, String)| request.header(name) == Some(value.as_bytes());
        if !run.labels.iter().all(is_ours) {
            break;
        }
        if request.word(1) == PROBE_PATH.as_bytes() {
            let length = PROBE_BODY.len();
            let reply = format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n{PROBE_BODY}");
            writer.write_all(reply.as_bytes()).await?;
            continue;
        }
        if !run.row.instance_replies_early {
            let is_awaited = run.row.client_awaits_continue && request.header("expect").is_some();
            if is_awaited && !run.row.instance_ignores_expect {
                writer.write_all(b"HTTP/1.1 100 Continue\r\n\r\n").await?;
            }
            request.read_request_body(&mut reader).await;
            if request.is_cut_short {
                break;
            }
        }

        // A request that is sent again gets the last reply again.
        let index = requests.borrow().len().min(run.row.steps.len() - 1);
        let step = &run.row.steps[index];
        requests.borrow_mut().push(request);
        writer.write_all(&step.reply).await?;
        if let Some(rest) = &step.rest_of_reply {
            run.head_arrived.notified().await;
            writer.write_all(rest).await?;
        }

        if step.instance_closes {
            break;
        } else if run.row.instance_replies_early {
            // Closing with bytes unread would send a reset, which could overtake the reply.
            io::copy(&mut reader, &mut io::sink()).await?;
        } else if step.reply.starts_with(b"HTTP/1.1 101") {
            io::copy(&mut reader, &mut writer).await?;
        }
    }
    Ok(())
}
