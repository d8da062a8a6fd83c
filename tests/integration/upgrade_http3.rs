//! Tests replacing the process while it has HTTP/3 connections.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::routing::post;
use bytes::Bytes;
use futures::future::join_all;
use http::Request;
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::support::http3::{Client, Download, Failure, Upload, certificate_folder, next_part};
use crate::support::{Backend, Launch, Port, Process, Signal, Tagway, eventually, in_time};

const HOST: &str = "shop.test";
/// Enough connections that the kernel is all but sure to give some to each of two sockets.
const CONNECTIONS: usize = 12;
const PART_LEN: usize = 8 << 10;
const MAX_REQUESTS_EACH: usize = 50_000;

/// An app, a certificate and a port, for the processes that follow each other.
struct Site {
    backend: Backend,
    certificates: TempDir,
    port: Port,
}

impl Site {
    fn new() -> Self {
        let routes = Router::new().route("/echo", post(async |body: Body| body));
        Self {
            backend: Backend::with_routes("app", routes),
            certificates: certificate_folder(HOST),
            port: Port::reserve(),
        }
    }

    fn address(&self) -> SocketAddr {
        self.port.address()
    }

    fn launch(&self) -> Launch {
        let app = self.backend.address();
        let config = format!("[[service]]\nname='app'\naddress='{app}'\ntags=['tagway.route=/']");
        Tagway::run()
            .config(&config)
            .args(&["--listen-tls", &self.address().to_string()])
            .args(&["--cert-dir", self.certificates.path().to_str().unwrap()])
            .args(&["--drain-timeout", "1h"])
    }

    /// A process that drains would refuse these connections, or tell them to go away.
    async fn assert_takes_new_connections(&self) {
        for _ in 0..CONNECTIONS {
            let client = connect(self.address()).await;
            assert_eq!(order(&client).await, Ok(200));
            assert!(!client.has_goaway());
        }
    }
}

async fn connect(address: SocketAddr) -> Client {
    let connected = in_time("a connection", Client::connect(address, HOST));
    connected.await.unwrap()
}

/// Sends a POST, which no client would repeat unless the server refused it, and returns the status.
async fn order(client: &Client) -> Result<u16, Failure> {
    let request = Request::post(format!("https://{HOST}/")).body(Bytes::from("order"));
    let reply = in_time("a reply", client.send(request.unwrap())).await?;
    Ok(reply.status)
}

/// Orders without end, on kept connections and on new ones.
struct Orders {
    served: Arc<AtomicUsize>,
    stop: CancellationToken,
    workers: Vec<AbortOnDropHandle<()>>,
}

impl Orders {
    async fn start(address: SocketAddr) -> Self {
        let (served, stop) = (Arc::new(AtomicUsize::new(0)), CancellationToken::new());
        let worker = |per_connection: usize| {
            let (served, stop) = (served.clone(), stop.clone());
            AbortOnDropHandle::new(tokio::spawn(async move {
                let mut client = connect(address).await;
                for sent in (1..MAX_REQUESTS_EACH).take_while(|_| !stop.is_cancelled()) {
                    let outcome = order(&client).await;
                    let is_refused = outcome == Err(Failure::Refused);
                    if !is_refused {
                        assert_eq!(outcome, Ok(200));
                        served.fetch_add(1, Relaxed);
                    }
                    if is_refused || sent % per_connection == 0 {
                        client = connect(address).await;
                    }
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
            }))
        };
        let workers = [2, usize::MAX, usize::MAX].map(worker).into();
        let orders = Self {
            served,
            stop,
            workers,
        };
        orders.advance().await;
        orders
    }

    async fn advance(&self) {
        let target = self.served.load(Relaxed) + 50;
        let advanced = async || self.served.load(Relaxed) >= target;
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

/// Requests whose uploads and downloads are both under way, each on a connection of its own.
struct Transfers(Vec<(Client, Upload, Download)>);

impl Transfers {
    async fn start(address: SocketAddr) -> Self {
        let mut transfers = Self(Vec::new());
        for _ in 0..CONNECTIONS {
            let client = connect(address).await;
            let head = Request::post(format!("https://{HOST}/echo")).body(());
            let (mut upload, mut download) = client.open(head.unwrap()).await.unwrap();
            upload.send_data(Bytes::from("!")).await.unwrap();
            let head = in_time("the head", download.recv_response()).await;
            assert_eq!(head.unwrap().status(), 200);
            let echo = in_time("the echo", next_part(&mut download)).await;
            assert_eq!(echo.unwrap().unwrap(), "!");
            transfers.0.push((client, upload, download));
        }
        transfers
    }

    /// Sends one more part of each upload, and reads it back.
    async fn advance(&mut self) {
        let echoes = self.0.iter_mut().map(|(_, upload, download)| async move {
            let part: Bytes = (0..PART_LEN).map(|_| fastrand::u8(..)).collect();
            upload.send_data(part.clone()).await.unwrap();
            let mut echo = Vec::new();
            while echo.len() < PART_LEN {
                echo.extend_from_slice(&next_part(download).await.unwrap().unwrap());
            }
            assert!(part == echo, "the echo differs");
        });
        in_time("the echoes", join_all(echoes)).await;
    }

    /// Finishes the requests, which are all that keeps their draining process running.
    async fn finish_on(mut self, old: &mut Process) {
        let told = async || self.0.iter().all(|(client, ..)| client.has_goaway());
        eventually("a GOAWAY on each connection", told).await;
        self.advance().await;
        old.assert_running();
        for (_, upload, download) in &mut self.0 {
            upload.finish().await.unwrap();
            assert_eq!(in_time("the end", next_part(download)).await.unwrap(), None);
        }
        assert!(old.exited().await.success());
    }
}

#[tokio::test]
async fn upgrades_lose_no_request_even_with_three_processes_on_the_socket() {
    let site = Site::new();
    let mut tagway = site.launch().args(&["--http3"]).start().await;
    let orders = Orders::start(site.address()).await;
    let mut on_first = Transfers::start(site.address()).await;

    // This successor has the sockets when it finds that it cannot bind its new listener.
    let occupied = site.backend.address().to_string();
    let mut failing = tagway.spawn_successor(&["--listen", &occupied]);
    assert_eq!(failing.exited().await.code(), Some(1));
    tagway.wait_for_log("hand-over failed").await;
    site.assert_takes_new_connections().await;

    let mut first = tagway.upgrade(&[]).await;
    site.assert_takes_new_connections().await;
    let mut on_second = Transfers::start(site.address()).await;
    on_first.advance().await;
    orders.advance().await;

    let mut second = tagway.upgrade(&[]).await;
    site.assert_takes_new_connections().await;
    on_second.advance().await;
    on_first.finish_on(&mut first).await;
    on_second.finish_on(&mut second).await;
    orders.assert_none_lost().await;
}

#[tokio::test]
async fn a_process_that_shares_the_port_replaces_the_old_one_without_loss() {
    let site = Site::new();
    let sharing = || site.launch().args(&["--http3", "--reuse-port"]).start();
    let mut old = sharing().await;
    let orders = Orders::start(site.address()).await;
    let mut transfers = Transfers::start(site.address()).await;

    let new = sharing().await;
    transfers.advance().await;
    orders.advance().await;

    old.process.signal(Signal::SIGTERM);
    old.wait_for_log("draining").await;
    site.assert_takes_new_connections().await;
    transfers.finish_on(&mut old.process).await;
    orders.assert_none_lost().await;
    new.wait_for_log("has left the HTTP/3 port").await;
    assert!(!new.process.log().contains("forwarded=0"));
}

#[tokio::test]
async fn a_process_that_drains_keeps_no_other_from_starting() {
    let site = Site::new();
    let start = || site.launch().args(&["--http3"]).start();
    let mut old = start().await;
    let transfers = Transfers::start(site.address()).await;
    let mut draining = old.upgrade(&[]).await;
    let is_draining = async || draining.log().contains("draining");
    eventually("the drain", is_draining).await;
    old.process.kill();

    let _new = start().await;
    site.assert_takes_new_connections().await;
    transfers.finish_on(&mut draining).await;
}

#[tokio::test]
async fn an_upgrade_turns_http3_on_and_off() {
    let site = Site::new();
    let mut tagway = site.launch().start().await;

    let occupant = UdpSocket::bind(site.address()).unwrap();
    let mut failing = tagway.spawn_successor(&["--http3"]);
    assert_eq!(failing.exited().await.code(), Some(1));
    assert!(failing.log().contains("cannot listen on UDP"));
    drop(occupant);

    let mut without = tagway.upgrade(&["--http3"]).await;
    assert!(without.exited().await.success());
    let transfers = Transfers::start(site.address()).await;

    let mut with = tagway.upgrade(&[]).await;
    transfers.finish_on(&mut with).await;
    UdpSocket::bind(site.address()).expect("the UDP port is free again");
}
