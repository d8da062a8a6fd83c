//! Tests replacing the process while it serves a UDP route.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::net::UdpSocket;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::support::{Launch, Port, Signal, Tagway, eventually, in_time};

/// The app answers late, so that some queries await their replies at any moment.
const REPLY_DELAY: Duration = Duration::from_millis(20);
/// Enough clients that the kernel is all but sure to give some to each of two sockets.
const CLIENTS: usize = 12;
const QUERIES_AT_ONCE: u32 = 3;
const MAX_ROUNDS: u32 = 10_000;

/// An app that echoes each datagram, and a port for the processes that follow each other.
struct Site {
    app: SocketAddr,
    port: Port,
    _serving: AbortOnDropHandle<()>,
}

impl Site {
    async fn new() -> Self {
        let socket = Arc::new(UdpSocket::bind("127.0.0.1:0").await.unwrap());
        let app = socket.local_addr().unwrap();
        let serving = tokio::spawn(async move {
            loop {
                let mut query = [0; 4];
                let (_, client) = socket.recv_from(&mut query).await.unwrap();
                let socket = socket.clone();
                tokio::spawn(async move {
                    tokio::time::sleep(REPLY_DELAY).await;
                    socket.send_to(&query, client).await.unwrap();
                });
            }
        });
        Self {
            app,
            port: Port::reserve(),
            _serving: AbortOnDropHandle::new(serving),
        }
    }

    fn launch(&self) -> Launch {
        let (app, tag) = (self.app, "tagway.route=listener=echo proto=udp");
        let config = format!("[[service]]\nname='app'\naddress='{app}'\ntags=['{tag}']");
        let listener = format!("echo={}", self.port.address());
        Tagway::run()
            .config(&config)
            .args(&["--listen-udp", &listener, "--drain-timeout", "1h"])
    }
}

async fn connect(address: SocketAddr) -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    socket.connect(address).await.unwrap();
    socket
}

/// Sends a few queries, each only once, and waits for the reply to each.
async fn ask(socket: &UdpSocket, round: u32) {
    let first = round * QUERIES_AT_ONCE;
    let mut awaited: BTreeSet<u32> = (first..first + QUERIES_AT_ONCE).collect();
    for query in &awaited {
        socket.send(&query.to_be_bytes()).await.unwrap();
    }
    while !awaited.is_empty() {
        let mut reply = [0; 4];
        in_time("a reply", socket.recv(&mut reply)).await.unwrap();
        assert!(awaited.remove(&u32::from_be_bytes(reply)), "a stray reply");
    }
}

/// Queries without end. Most clients keep their flows, and one begins a new flow in each round.
struct Queries {
    rounds: Arc<AtomicUsize>,
    stop: CancellationToken,
    workers: Vec<AbortOnDropHandle<()>>,
}

impl Queries {
    async fn start(address: SocketAddr) -> Self {
        let (rounds, stop) = (Arc::new(AtomicUsize::new(0)), CancellationToken::new());
        let worker = |index: usize| {
            let (rounds, stop) = (rounds.clone(), stop.clone());
            AbortOnDropHandle::new(tokio::spawn(async move {
                let mut socket = connect(address).await;
                for round in (0..MAX_ROUNDS).take_while(|_| !stop.is_cancelled()) {
                    ask(&socket, round).await;
                    rounds.fetch_add(1, Relaxed);
                    if index == 0 {
                        socket = connect(address).await;
                    }
                }
            }))
        };
        let workers = (0..CLIENTS).map(worker).collect();
        let queries = Self {
            rounds,
            stop,
            workers,
        };
        queries.advance().await;
        queries
    }

    async fn advance(&self) {
        let target = self.rounds.load(Relaxed) + 10 * CLIENTS;
        let advanced = async || self.rounds.load(Relaxed) >= target;
        eventually("the load to advance", advanced).await;
    }

    async fn assert_none_lost(self) {
        self.advance().await;
        self.stop.cancel();
        for worker in self.workers {
            worker.await.unwrap();
        }
    }
}

#[tokio::test]
async fn upgrades_lose_no_query() {
    let site = Site::new().await;
    let mut tagway = site.launch().start().await;
    let queries = Queries::start(site.port.address()).await;

    let rival = site.launch().outcome().await;
    assert!(rival.stderr.contains("cannot listen on UDP"), "{rival:?}");

    // This successor has the sockets when it finds that it cannot bind its new listener.
    let mut failing = tagway.spawn_successor(&["--listen-udp", &site.app.to_string()]);
    assert_eq!(failing.exited().await.code(), Some(1));
    tagway.wait_for_log("hand-over failed").await;

    for _ in 0..2 {
        queries.advance().await;
        let mut old = tagway.upgrade(&[]).await;
        assert!(old.exited().await.success());
    }
    queries.assert_none_lost().await;
}

#[tokio::test]
async fn a_process_that_shares_the_port_replaces_the_old_one_without_loss() {
    let site = Site::new().await;
    let sharing = || site.launch().args(&["--reuse-port"]).start();
    let mut old = sharing().await;
    let queries = Queries::start(site.port.address()).await;
    let _new = sharing().await;
    queries.advance().await;
    old.process.signal(Signal::SIGTERM);
    assert!(old.process.exited().await.success());
    queries.assert_none_lost().await;
}
