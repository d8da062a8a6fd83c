//! Backends at the level of bytes: to watch single connections, and for faults that no server makes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::in_time;

/// A backend whose every step the test takes by hand.
pub struct Puppet(TcpListener);

impl Puppet {
    pub async fn listen() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").await.unwrap())
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    /// A new connection, with its first request read.
    pub async fn accept(&self) -> Connection {
        let (stream, _) = in_time("a connection", self.0.accept()).await.unwrap();
        let mut connection = Connection(BufReader::new(stream));
        assert!(connection.next_request().await.is_some());
        connection
    }
}

/// A connection from tagway that a `Puppet` has accepted.
pub struct Connection(BufReader<TcpStream>);

impl Connection {
    /// The request's head, or `None` if the proxy closes the connection instead.
    pub async fn next_request(&mut self) -> Option<String> {
        in_time("a request or a close", self.read_request()).await
    }

    pub async fn send(&mut self, bytes: &str) {
        self.0.write_all(bytes.as_bytes()).await.unwrap();
    }

    /// A whole reply that leaves the connection open.
    pub async fn answer(&mut self) {
        self.send("HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
            .await;
    }

    async fn read_request(&mut self) -> Option<String> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            self.0
                .read_line(&mut head)
                .await
                .ok()
                .filter(|&length| length > 0)?;
        }
        let length = head.lines().find_map(|line| {
            let line = line.to_ascii_lowercase();
            line.strip_prefix("content-length: ")?.parse().ok()
        });
        let mut body = vec![0; length.unwrap_or(0)];
        self.0.read_exact(&mut body).await.ok()?;
        Some(head)
    }
}

/// A backend that reads a request, sends some fixed bytes, and closes the connection.
pub struct Breaker {
    pub address: SocketAddr,
    requests: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl Breaker {
    pub async fn start(last_words: &'static str) -> Self {
        let (puppet, requests) = (Puppet::listen().await, Arc::new(AtomicUsize::new(0)));
        let (address, count) = (puppet.address(), requests.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = puppet.0.accept().await {
                let (mut connection, count) = (Connection(BufReader::new(stream)), count.clone());
                connections.spawn(async move {
                    if connection.read_request().await.is_some() {
                        count.fetch_add(1, Ordering::Relaxed);
                        connection.send(last_words).await;
                    }
                });
            }
        });
        Self {
            address,
            requests,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn requests(&self) -> usize {
        self.requests.load(Ordering::Relaxed)
    }
}
