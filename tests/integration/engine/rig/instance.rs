//! An instance that hands each request to the test, as soon as its head has come.

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, mpsc};

use super::http2::Stream;
use super::{Head, Peer, Socket, Version, soon};
use crate::support::eventually;

/// How an HTTP/2 instance treats its connections.
#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Plain,
    LimitsStreamsTo(u32),
    /// Shuts each connection down gracefully after so many requests.
    GoesAwayAfter(usize),
    /// Answers the first request of all with a GOAWAY that leaves it out.
    DeclinesFirstRequest,
}

/// An instance's tasks end with the test's runtime.
pub struct Instance {
    pub address: SocketAddr,
    pub version: Version,
    shared: Arc<Shared>,
    calls: Mutex<mpsc::UnboundedReceiver<Call>>,
}

struct Shared {
    version: Version,
    manner: Manner,
    calls: mpsc::UnboundedSender<Call>,
    connections: AtomicUsize,
    closed_while_idle: parking_lot::Mutex<Vec<usize>>,
}

/// A request at the instance. Dropping it closes its connection, or over HTTP/2 its stream.
pub struct Call {
    pub head: Head,
    /// The number of the connection that it came on.
    pub connection: usize,
    peer: Peer,
    shared: Arc<Shared>,
}

impl Instance {
    pub async fn start(version: Version, manner: Manner) -> Self {
        let (sender, calls) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            version,
            manner,
            calls: sender,
            connections: AtomicUsize::new(0),
            closed_while_idle: Default::default(),
        });
        Self {
            address: listen(shared.clone()).await,
            version,
            shared,
            calls: Mutex::new(calls),
        }
    }

    /// Listens on one more address, which tagway takes for another instance.
    pub async fn another_address(&self) -> SocketAddr {
        listen(self.shared.clone()).await
    }

    pub async fn next(&self) -> Call {
        let mut calls = self.calls.lock().await;
        let call = soon("a request at the instance", calls.recv()).await;
        call.unwrap()
    }

    /// How many connections it has ever accepted.
    pub fn connections(&self) -> usize {
        self.shared.connections.load(Ordering::Relaxed)
    }

    /// Waits for tagway to close an HTTP/1 connection that the instance has kept.
    pub async fn wait_for_close(&self, connection: usize) {
        let what = "tagway to close the instance's connection";
        let is_closed = async || self.shared.closed_while_idle.lock().contains(&connection);
        soon(what, eventually(what, is_closed)).await;
    }
}

impl Call {
    /// Reads the request's body and returns it, sends a whole reply, and keeps the connection.
    pub async fn answer(mut self, head: &str, body: &str) -> String {
        let received = self.body().await.text().to_owned();
        self.send(head, body.as_bytes());
        self.keep();
        received
    }

    /// Leaves the connection open for its next request.
    pub fn keep(self) {
        if let Peer::Http1(socket) = self.peer {
            tokio::spawn(self.shared.serve_http1(socket, self.connection));
        }
    }
}

impl Deref for Call {
    type Target = Peer;

    fn deref(&self) -> &Peer {
        &self.peer
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut Peer {
        &mut self.peer
    }
}

async fn listen(shared: Arc<Shared>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let number = shared.connections.fetch_add(1, Ordering::Relaxed);
            let shared = shared.clone();
            match shared.version {
                Version::Http1 => tokio::spawn(shared.serve_http1(Socket::new(stream), number)),
                Version::Http2 => tokio::spawn(shared.serve_http2(stream, number)),
                Version::Http3 => panic!("no instance speaks HTTP/3"),
            };
        }
    });
    address
}

impl Shared {
    async fn serve_http1(self: Arc<Self>, mut socket: Socket, connection: usize) {
        match socket.head().await {
            Some(head) => self.hand_over(head, Peer::Http1(socket), connection),
            None => self.closed_while_idle.lock().push(connection),
        }
    }

    async fn serve_http2(self: Arc<Self>, socket: TcpStream, connection: usize) {
        socket.set_nodelay(true).unwrap();
        if self.manner == Manner::DeclinesFirstRequest && connection == 0 {
            return decline_by_goaway(socket).await.unwrap();
        }
        let mut builder = h2::server::Builder::new();
        // A stream that the test does not read must not hold up the others.
        builder.initial_connection_window_size(16 << 20);
        if let Manner::LimitsStreamsTo(limit) = self.manner {
            builder.max_concurrent_streams(limit);
        }
        let Ok(mut server) = builder.handshake(socket).await else {
            return;
        };
        let mut requests = 0;
        while let Some(Ok((request, responder))) = server.accept().await {
            let (head, stream) = Stream::accepted(request, responder);
            self.hand_over(head, Peer::Http2(stream), connection);
            requests += 1;
            if self.manner == Manner::GoesAwayAfter(requests) {
                server.graceful_shutdown();
            }
        }
    }

    fn hand_over(self: &Arc<Self>, head: Head, peer: Peer, connection: usize) {
        let call = Call {
            head,
            connection,
            peer,
            shared: self.clone(),
        };
        self.calls.send(call).ok();
    }
}

/// Writes raw frames, because `h2` never sends a GOAWAY that leaves out a stream which it has read.
async fn decline_by_goaway(mut socket: TcpStream) -> std::io::Result<()> {
    const PREFACE_LENGTH: usize = 24;
    const HEADERS: u8 = 1;
    const SETTINGS_AND_ACK: &[u8] = b"\0\0\0\x04\0\0\0\0\0\0\0\0\x04\x01\0\0\0\0";
    const GOAWAY_AFTER_NO_STREAM: &[u8] = b"\0\0\x08\x07\0\0\0\0\0\0\0\0\0\0\0\0\0";
    socket.read_exact(&mut [0; PREFACE_LENGTH]).await?;
    socket.write_all(SETTINGS_AND_ACK).await?;
    let mut frame = [0; 9];
    while frame[3] != HEADERS {
        socket.read_exact(&mut frame).await?;
        let length = u32::from_be_bytes([0, frame[0], frame[1], frame[2]]);
        socket.read_exact(&mut vec![0; length as usize]).await?;
    }
    socket.write_all(GOAWAY_AFTER_NO_STREAM).await?;
    socket.read_to_end(&mut Vec::new()).await.ok();
    Ok(())
}
