//! A TCP relay that shows what a client asks of a server.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

/// A TCP relay in front of a server, which counts connections and records what clients send.
pub struct Relay {
    pub address: SocketAddr,
    seen: Arc<Mutex<Seen>>,
    _task: AbortOnDropHandle<()>,
}

/// The connections and bytes that a `Relay` has seen so far.
#[derive(Default)]
struct Seen {
    open: usize,
    most_open: usize,
    sent: Vec<u8>,
    bytes_received: usize,
}

impl Relay {
    /// `url` is a scheme and a socket address.
    pub async fn to(url: &str) -> Self {
        let server: SocketAddr = url.split_once("://").unwrap().1.parse().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, seen) = (listener.local_addr().unwrap(), Arc::default());
        let shared = Arc::clone(&seen);
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, server, Arc::clone(&shared)));
            }
        });
        Self {
            address,
            seen,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// The most connections at once. One counts until the server closes it, whatever the client does.
    pub fn most_connections(&self) -> usize {
        self.seen.lock().most_open
    }

    pub fn bytes_received(&self) -> usize {
        self.seen.lock().bytes_received
    }

    /// The targets of all plain HTTP `GET`s so far.
    pub fn gets(&self) -> Vec<String> {
        let sent = String::from_utf8_lossy(&self.seen.lock().sent).into_owned();
        let target = |line: &str| Some(line.split_once("GET ")?.1.split(' ').next()?.to_owned());
        sent.lines().filter_map(target).collect()
    }
}

async fn relay(mut client: TcpStream, server: SocketAddr, seen: Arc<Mutex<Seen>>) {
    let Ok(mut server) = TcpStream::connect(server).await else {
        return;
    };
    {
        let mut seen = seen.lock();
        seen.open += 1;
        seen.most_open = seen.most_open.max(seen.open);
    }
    client.set_nodelay(true).ok();
    server.set_nodelay(true).ok();
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = server.split();
    let requests = async {
        let mut buffer = vec![0; 16 << 10];
        while let Ok(length @ 1..) = from_client.read(&mut buffer).await {
            seen.lock().sent.extend(&buffer[..length]);
            to_server.write_all(&buffer[..length]).await.ok();
        }
        to_server.shutdown().await.ok();
        std::future::pending().await
    };
    let replies = async {
        let mut buffer = vec![0; 16 << 10];
        while let Ok(length @ 1..) = from_server.read(&mut buffer).await {
            seen.lock().bytes_received += length;
            to_client.write_all(&buffer[..length]).await.ok();
        }
    };
    tokio::select! {
        () = requests => {}
        () = replies => {}
    }
    seen.lock().open -= 1;
}
