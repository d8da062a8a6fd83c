//! Tests HTTP/3 over a network path that pauses, or changes the client's address.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use tempfile::TempDir;
use tokio::net::UdpSocket;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::support::http3::{Client, Failure, certificate_folder};
use crate::support::{Backend, Signal, Tagway, eventually, in_time};

const HOST: &str = "shop.test";
const LARGE: usize = 500_000;

/// A NAT for one client.
struct Nat {
    address: SocketAddr,
    commands: mpsc::Sender<(Command, oneshot::Sender<()>)>,
    _task: AbortOnDropHandle<()>,
}

enum Command {
    /// Goes on from a new port of this IP address.
    Rebind(&'static str),
    /// Passes nothing for this long, once a tenth of a large response has passed.
    PauseDownload(Duration),
}

impl Nat {
    async fn to(server: SocketAddr) -> Self {
        let inside = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let mut outside = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let address = inside.local_addr().unwrap();
        let (commands, mut received) = mpsc::channel::<(_, oneshot::Sender<()>)>(1);
        let task = tokio::spawn(async move {
            let (mut up, mut down) = (vec![0; 1 << 16], vec![0; 1 << 16]);
            let (mut client, mut pause, mut passed) = (address, None, 0);
            loop {
                tokio::select! {
                    Ok((length, from)) = inside.recv_from(&mut up) => {
                        client = from;
                        outside.send_to(&up[..length], server).await.unwrap();
                    }
                    Ok(length) = outside.recv(&mut down) => {
                        inside.send_to(&down[..length], client).await.unwrap();
                        passed += length;
                        if let Some(time) = pause.take_if(|_| passed > LARGE / 10) {
                            sleep(time).await;
                        }
                    }
                    Some((command, done)) = received.recv() => {
                        match command {
                            Command::Rebind(ip) => outside = UdpSocket::bind((ip, 0)).await.unwrap(),
                            Command::PauseDownload(time) => pause = Some(time),
                        }
                        done.send(()).unwrap();
                    }
                }
            }
        });
        Self {
            address,
            commands,
            _task: AbortOnDropHandle::new(task),
        }
    }

    async fn apply(&self, command: Command) {
        let (done, is_done) = oneshot::channel();
        assert!(self.commands.send((command, done)).await.is_ok());
        is_done.await.unwrap();
    }
}

async fn start(app: &Backend, certificates: &TempDir) -> (Tagway, Nat, Client) {
    let (app, route) = (app.address(), "tagway.route=/ allow=127.0.0.1");
    let tagway = Tagway::run()
        .config(&format!(
            "[[service]]\nname='app'\naddress='{app}'\ntags=['{route}']"
        ))
        .args(&[
            "--listen-tls",
            "127.0.0.1:0",
            "--http3",
            "--drain-timeout",
            "1h",
        ])
        .args(&["--cert-dir", certificates.path().to_str().unwrap()]);
    let tagway = tagway.start().await;
    let nat = Nat::to(tagway.listener("websecure")).await;
    let client = in_time("a connection", Client::connect(nat.address, HOST)).await;
    (tagway, nat, client.unwrap())
}

#[tokio::test]
async fn a_client_may_change_its_port_but_sends_no_request_from_another_address() {
    let (app, certificates) = (Backend::start("app"), certificate_folder(HOST));
    let (_tagway, nat, client) = start(&app, &certificates).await;
    let status = async || {
        let reply = in_time("a reply", client.get("https://shop.test/")).await;
        reply.map(|it| it.status)
    };
    assert_eq!(status().await, Ok(200));
    nat.apply(Command::Rebind("127.0.0.1")).await;
    assert_eq!(status().await, Ok(200));
    nat.apply(Command::Rebind("127.0.0.2")).await;
    assert_eq!(status().await, Err(Failure::Refused));
}

#[tokio::test]
async fn a_stop_waits_for_a_download_that_pauses() {
    let routes = Router::new().route("/large", get(async || vec![b'x'; LARGE]));
    let (app, certificates) = (
        Backend::with_routes("app", routes),
        certificate_folder(HOST),
    );
    let (mut tagway, nat, client) = start(&app, &certificates).await;
    // This is longer than a client may be silent after a small response.
    nat.apply(Command::PauseDownload(Duration::from_secs(8)))
        .await;
    let stop = async {
        let has_relayed = async || tagway.metric_sum("requests_total", &[]).await > 0.0;
        eventually("the response to be relayed", has_relayed).await;
        tagway.process.signal(Signal::SIGTERM);
    };
    let (reply, ()) = tokio::join!(client.get("https://shop.test/large"), stop);
    assert_eq!(reply.unwrap().body.len(), LARGE);
}
