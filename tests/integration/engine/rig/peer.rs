//! A client's or an instance's end of an exchange. Sending only queues, so it never blocks a test.

use super::http1::Socket;
use super::message::{Body, Cut, Head};
use super::{HOST, Version, http2, http3, soon};
use crate::support::Tagway;

pub enum Peer {
    Http1(Socket),
    Http2(http2::Stream),
    Http3(http3::Stream),
}

impl Peer {
    pub async fn connect(tagway: &Tagway, version: Version) -> Self {
        match version {
            Version::Http1 => Self::Http1(Socket::connect(tagway.address()).await),
            Version::Http2 => Self::Http2(http2::Stream::connect(tagway.address()).await),
            Version::Http3 => {
                Self::Http3(http3::Stream::connect(tagway.listener("websecure")).await)
            }
        }
    }

    pub fn socket(&mut self) -> &mut Socket {
        match self {
            Self::Http1(socket) => socket,
            Self::Http2(_) | Self::Http3(_) => panic!("a stream has no socket of its own"),
        }
    }

    /// The HTTP/3 connection, for frames that a `Peer` would not send.
    pub fn quic(&self) -> &quinn::Connection {
        match self {
            Self::Http1(_) | Self::Http2(_) => panic!("only HTTP/3 runs on QUIC"),
            Self::Http3(stream) => stream.quic(),
        }
    }

    /// A client for one more stream on this HTTP/2 or HTTP/3 connection.
    pub fn sibling(&self) -> Self {
        match self {
            Self::Http1(_) => panic!("HTTP/1 has no streams"),
            Self::Http2(stream) => Self::Http2(stream.sibling()),
            Self::Http3(stream) => Self::Http3(stream.sibling()),
        }
    }

    /// Sends a whole message, with a `Content-Length` if it has a body.
    pub fn send(&mut self, head: &str, body: &[u8]) {
        if body.is_empty() {
            return self.send_head(head, false);
        }
        self.begin(&format!("{head}\ncontent-length: {}", body.len()));
        self.send_part(body);
        self.end("");
    }

    /// Sends a head whose body is to follow: over HTTP/1 in chunks, unless it states a length.
    pub fn begin(&mut self, head: &str) {
        self.send_head(head, true);
    }

    fn send_head(&mut self, head: &str, has_body: bool) {
        let mut head = Head::parse(head);
        if !head.is_reply() && head.get("host").is_none() {
            head.fields.insert(0, ("host".into(), HOST.into()));
        }
        match self {
            Self::Http1(socket) => socket.send_head(&head, has_body),
            Self::Http2(stream) => stream.send_head(&head, has_body),
            Self::Http3(stream) => stream.send_head(&head, has_body),
        }
    }

    pub fn send_part(&mut self, part: &[u8]) {
        match self {
            Self::Http1(socket) => socket.send_part(part),
            Self::Http2(stream) => stream.send_part(part),
            Self::Http3(stream) => stream.send_part(part),
        }
    }

    /// Ends the body, with a trailer for each line of `trailers`.
    pub fn end(&mut self, trailers: &str) {
        let trailers = Head::parse(&format!("\n{trailers}"));
        match self {
            Self::Http1(socket) => socket.end(&trailers),
            Self::Http2(stream) => stream.end(&trailers),
            Self::Http3(stream) => stream.end(&trailers),
        }
    }

    /// Resets the connection or, over HTTP/2 and HTTP/3, the stream.
    pub fn reset(&mut self) {
        match self {
            Self::Http1(socket) => socket.reset(),
            Self::Http2(stream) => stream.reset(),
            Self::Http3(stream) => stream.reset(),
        }
    }

    /// The next head, interim or final. `None` if the connection or stream ends first.
    pub async fn head(&mut self) -> Option<Head> {
        match self {
            Self::Http1(socket) => soon("a head", socket.head()).await,
            Self::Http2(stream) => soon("a head", stream.head()).await,
            Self::Http3(stream) => soon("a head", stream.head()).await,
        }
    }

    /// The head of the final reply.
    pub async fn reply(&mut self) -> Head {
        loop {
            let head = self.head().await.expect("a reply, not a close or reset");
            if !head.is_interim() {
                return head;
            }
        }
    }

    /// Returns the next part of the body, or `None` at its end.
    pub async fn part(&mut self) -> Result<Option<Vec<u8>>, Cut> {
        match self {
            Self::Http1(socket) => soon("more of a body", socket.part()).await,
            Self::Http2(stream) => soon("more of a body", stream.part()).await,
            Self::Http3(stream) => soon("more of a body", stream.part()).await,
        }
    }

    /// Asserts that the body goes on with `expected`, without waiting for its end.
    pub async fn expect_part(&mut self, expected: &[u8]) {
        let mut bytes = Vec::new();
        while bytes.len() < expected.len() {
            let part = self.part().await.expect("a body that is not cut");
            bytes.extend(part.expect("a body that has not ended"));
        }
        assert!(bytes == expected, "{}", String::from_utf8_lossy(&bytes));
    }

    /// The rest of the body.
    pub async fn body(&mut self) -> Body {
        let mut bytes = Vec::new();
        let is_whole = loop {
            match self.part().await {
                Ok(Some(part)) => bytes.extend(part),
                Ok(None) => break true,
                Err(Cut) => break false,
            }
        };
        let trailers = match self {
            Self::Http1(socket) => std::mem::take(&mut socket.trailers),
            Self::Http2(stream) => std::mem::take(&mut stream.trailers),
            Self::Http3(stream) => std::mem::take(&mut stream.trailers),
        };
        Body {
            bytes,
            trailers,
            is_whole,
        }
    }

    /// The body of the final reply, which must be a 200 and whole.
    pub async fn success(&mut self) -> String {
        let head = self.reply().await;
        assert_eq!(head.status(), 200, "{head:?}");
        self.body().await.text().to_owned()
    }
}
