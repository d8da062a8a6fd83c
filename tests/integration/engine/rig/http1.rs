//! The test's end of an HTTP/1.1 connection. It panics on framing that tagway should never send.

use std::net::SocketAddr;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::message::{Cut, Head};
use super::soon;

/// Dropping it closes the connection, once what is queued has been written.
pub struct Socket {
    reader: Option<BufReader<OwnedReadHalf>>,
    writer: Option<UnboundedSender<Write>>,
    sends_chunks: bool,
    unread: Unread,
    pub(super) trailers: Head,
}

enum Write {
    Bytes(Vec<u8>),
    HalfClose,
}

/// The rest of the body that is being received.
#[derive(Clone, Copy)]
enum Unread {
    Length(usize),
    Chunks,
    UntilClose,
}

async fn write_queue(mut half: OwnedWriteHalf, mut queue: UnboundedReceiver<Write>) {
    while let Some(write) = queue.recv().await {
        // A failed write is the other side's close, which the test sees when it reads.
        match write {
            Write::Bytes(bytes) => half.write_all(&bytes).await.ok(),
            Write::HalfClose => half.shutdown().await.ok(),
        };
    }
    // Dropping this half would send a FIN ahead of a reset.
    half.forget();
}

fn field_lines(head: &Head) -> String {
    let line = |(name, value): &(String, String)| format!("{name}: {value}\r\n");
    head.fields.iter().map(line).collect()
}

impl Socket {
    pub async fn connect(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).await.unwrap())
    }

    pub(super) fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        let ((reader, half), (writer, queue)) = (stream.into_split(), unbounded_channel());
        tokio::spawn(write_queue(half, queue));
        Self {
            reader: Some(BufReader::with_capacity(64 << 10, reader)),
            writer: Some(writer),
            sends_chunks: false,
            unread: Unread::Length(0),
            trailers: Head::default(),
        }
    }

    /// Sends bytes as they are, in one write.
    pub fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.queue(Write::Bytes(bytes.as_ref().to_vec()));
    }

    pub fn half_close(&mut self) {
        self.queue(Write::HalfClose);
    }

    /// Asserts that these bytes come next, outside any framing.
    pub async fn expect(&mut self, expected: &str) {
        let mut bytes = vec![0; expected.len()];
        let read = soon(expected, self.reader().read_exact(&mut bytes)).await;
        read.unwrap_or_else(|error| panic!("{error}, in place of {expected:?}"));
        assert_eq!(String::from_utf8_lossy(&bytes), expected);
    }

    /// Asserts that the other side closes, or half-closes, with nothing more said.
    pub async fn expect_close(&mut self) {
        let mut rest = Vec::new();
        let _reset = soon("a close", self.reader().read_to_end(&mut rest)).await;
        assert_eq!(String::from_utf8_lossy(&rest), "");
    }

    /// The next reply and its body, which must be whole.
    pub async fn reply(&mut self) -> (Head, String) {
        let head = soon("a reply", self.head()).await;
        let (head, mut body) = (head.expect("a reply, not a close"), Vec::new());
        while let Some(part) = soon("a body", self.part()).await.unwrap() {
            body.extend(part);
        }
        (head, String::from_utf8(body).unwrap())
    }

    pub(super) fn reset(&mut self) {
        let stream: &TcpStream = self.reader().get_ref().as_ref();
        stream.set_zero_linger().unwrap();
        (self.reader, self.writer) = (None, None);
    }

    pub(super) fn send_head(&mut self, head: &Head, has_body: bool) {
        let start = if head.is_reply() {
            format!("HTTP/1.1 {} Reason", head.start)
        } else {
            format!("{} HTTP/1.1", head.start)
        };
        let has_length = head.get("content-length").is_some();
        self.sends_chunks = has_body && !has_length;
        let framing = if self.sends_chunks {
            "transfer-encoding: chunked\r\n"
        } else if !has_length && may_end_by_close(head) {
            "content-length: 0\r\n"
        } else {
            ""
        };
        self.write(format!("{start}\r\n{}{framing}\r\n", field_lines(head)));
    }

    pub(super) fn send_part(&mut self, part: &[u8]) {
        if self.sends_chunks {
            let size = format!("{:x}\r\n", part.len());
            self.write([size.as_bytes(), part, b"\r\n"].concat());
        } else {
            self.write(part);
        }
    }

    pub(super) fn end(&mut self, trailers: &Head) {
        if self.sends_chunks {
            self.write(format!("0\r\n{}\r\n", field_lines(trailers)));
        }
    }

    pub(super) async fn head(&mut self) -> Option<Head> {
        let line = self.line().await.ok()?;
        let start = line
            .strip_prefix("HTTP/1.1 ")
            .or(line.strip_suffix(" HTTP/1.1"))
            .unwrap_or_else(|| panic!("not the start of a message: {line:?}"));
        let head = self.fields(start).await.ok()?;
        self.unread = match head.get("content-length") {
            _ if head.is_reply() && !may_end_by_close(&head) => Unread::Length(0),
            None if head.lists("transfer-encoding", "chunked") => Unread::Chunks,
            None if head.is_reply() => Unread::UntilClose,
            None => Unread::Length(0),
            Some(length) => {
                assert_eq!(head.get("transfer-encoding"), None, "{head:?}");
                Unread::Length(length.parse().unwrap())
            }
        };
        Some(head)
    }

    pub(super) async fn part(&mut self) -> Result<Option<Vec<u8>>, Cut> {
        match self.unread {
            Unread::Length(0) => Ok(None),
            Unread::Length(left) => {
                let part = self.at_most(left).await?.ok_or(Cut)?;
                self.unread = Unread::Length(left - part.len());
                Ok(Some(part))
            }
            Unread::Chunks => self.chunk().await,
            Unread::UntilClose => self.at_most(usize::MAX).await,
        }
    }

    async fn chunk(&mut self) -> Result<Option<Vec<u8>>, Cut> {
        let line = self.line().await?;
        let size = usize::from_str_radix(&line, 16);
        let size = size.unwrap_or_else(|_| panic!("not a plain chunk size: {line:?}"));
        if size == 0 {
            self.trailers = self.fields("").await?;
            self.unread = Unread::Length(0);
            return Ok(None);
        }
        let mut chunk = vec![0; size];
        self.reader().read_exact(&mut chunk).await.or(Err(Cut))?;
        assert_eq!(self.line().await?, "", "after a chunk");
        Ok(Some(chunk))
    }

    /// `None` at a clean close.
    async fn at_most(&mut self, limit: usize) -> Result<Option<Vec<u8>>, Cut> {
        let buffered = self.reader().fill_buf().await.or(Err(Cut))?;
        let part = buffered[..buffered.len().min(limit)].to_vec();
        self.reader().consume(part.len());
        Ok((!part.is_empty()).then_some(part))
    }

    async fn fields(&mut self, start: &str) -> Result<Head, Cut> {
        let mut text = start.to_owned();
        loop {
            match self.line().await?.as_str() {
                "" => return Ok(Head::parse(&text)),
                line => text += &format!("\n{line}"),
            }
        }
    }

    async fn line(&mut self) -> Result<String, Cut> {
        let mut line = String::new();
        self.reader().read_line(&mut line).await.or(Err(Cut))?;
        let line = line.strip_suffix('\n').ok_or(Cut)?;
        Ok(line.strip_suffix('\r').expect("CR before LF").to_owned())
    }

    fn reader(&mut self) -> &mut BufReader<OwnedReadHalf> {
        self.reader.as_mut().expect("a socket that was not reset")
    }

    fn queue(&self, write: Write) {
        let writer = self.writer.as_ref().expect("a socket that was not reset");
        writer.send(write).unwrap();
    }
}

/// Whether a head with no framing would have a body that lasts until the close.
fn may_end_by_close(head: &Head) -> bool {
    head.is_reply() && !head.is_interim() && !matches!(head.status(), 204 | 304)
}
