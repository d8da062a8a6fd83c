//! Tests UDP routes. This file has the echo server and the client that the tests share.

mod deploys;
mod flows;
mod routes;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::net::UdpSocket;
use tokio::task::JoinHandle;

use crate::support::{Port, Service, Tagway, eventually, in_time};

const ON_UDP: &[&str] = &["--listen-udp", "127.0.0.1:0"];
const ROUTE: &str = "tagway.route=listener=udp proto=udp";

/// A UDP server. It answers `who` with its name, ignores what begins with `note`, holds its answer
/// to `hold` until it gets `release`, and echoes all else.
struct Echo {
    name: &'static str,
    address: SocketAddr,
    received: Arc<Mutex<Vec<Vec<u8>>>>,
    task: JoinHandle<()>,
}

impl Echo {
    async fn start(name: &'static str, port: &Port) -> Self {
        let socket = UdpSocket::bind(port.address()).await.unwrap();
        let received = Arc::<Mutex<Vec<Vec<u8>>>>::default();
        let log = received.clone();
        let task = tokio::spawn(async move {
            let (mut buffer, mut held) = (vec![0; 1 << 16], None);
            while let Ok((length, from)) = socket.recv_from(&mut buffer).await {
                let datagram = &buffer[..length];
                log.lock().unwrap().push(datagram.to_vec());
                let (reply, to) = match datagram {
                    b"who" => (name.as_bytes(), from),
                    b"hold" => {
                        held = Some(from);
                        continue;
                    }
                    b"release" => (&b"held"[..], held.unwrap()),
                    _ if datagram.starts_with(b"note") => continue,
                    _ => (datagram, from),
                };
                socket.send_to(reply, to).await.unwrap();
            }
        });
        Self {
            name,
            address: port.address(),
            received,
            task,
        }
    }

    fn of(&self, service: &str, tags: &[&str]) -> Service {
        Service::at(service, self.name, self.address).tags(tags)
    }

    fn count(&self, start: &str) -> usize {
        let received = self.received.lock().unwrap();
        let is_wanted = |datagram: &&Vec<u8>| datagram.starts_with(start.as_bytes());
        received.iter().filter(is_wanted).count()
    }

    /// Closes the port.
    async fn stop(&mut self) {
        self.task.abort();
        (&mut self.task).await.unwrap_err();
    }
}

/// A connected socket, which takes replies only from the address that it sends to.
struct Client(UdpSocket);

impl Client {
    async fn to(address: SocketAddr) -> Self {
        let own = if address.is_ipv4() {
            "127.0.0.1:0"
        } else {
            "[::1]:0"
        };
        Self::between(own, address).await
    }

    async fn between(own: &str, address: SocketAddr) -> Self {
        let socket = UdpSocket::bind(own).await.unwrap();
        socket.connect(address).await.unwrap();
        Self(socket)
    }

    async fn send(&self, datagram: impl AsRef<[u8]>) {
        self.0.send(datagram.as_ref()).await.unwrap();
    }

    async fn hear(&self) -> Vec<u8> {
        let mut buffer = vec![0; 1 << 16];
        let length = in_time("a reply", self.0.recv(&mut buffer)).await.unwrap();
        buffer.truncate(length);
        buffer
    }

    async fn ask(&self, datagram: impl AsRef<[u8]>) -> Vec<u8> {
        self.send(datagram).await;
        self.hear().await
    }

    /// The name of the flow's instance.
    async fn who(&self) -> String {
        String::from_utf8(self.ask("who").await).unwrap()
    }
}

/// Registers an instance, and waits until the table has it.
async fn publish(tagway: &Tagway, service: Service) {
    tagway.register(&service).await;
    let is_listed = async || {
        let instances = tagway.instances(&service.name).await;
        instances.iter().any(|it| it["id"] == service.id.as_str())
    };
    eventually("the instance", is_listed).await;
}

async fn dropped(tagway: &Tagway, reason: &str) -> f64 {
    let label = format!("reason=\"{reason}\"");
    tagway
        .metric_sum("udp_dropped_datagrams_total", &[&label])
        .await
}
