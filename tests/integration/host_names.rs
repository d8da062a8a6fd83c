//! Tests a host name with several addresses, of which only one answers.

use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::time::{Duration, SystemTime};

use axum::Router;
use reqwest::Method;
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::timeout;

use crate::support::*;

/// Gives a program a hosts file of its own.
const NSS_WRAPPER: &str = "libnss_wrapper.so";
const ADDRESSES: [&str; 4] = ["127.0.0.1", "127.0.0.2", "127.0.0.3", "::1"];

/// `node.test` has all of [`ADDRESSES`], and its app listens on one.
struct Node {
    app: Backend,
    port: Port,
    hosts: NamedTempFile,
    _black_holes: Vec<BlackHole>,
}

impl Node {
    async fn start(live: &str, others_hang: bool) -> Self {
        let (port, hosts) = (Port::reserve(), NamedTempFile::new().unwrap());
        let lines = ADDRESSES.map(|ip| format!("{ip} node.test\n"));
        std::fs::write(&hosts, lines.concat()).unwrap();
        let at = |ip: &str| SocketAddr::new(ip.parse::<IpAddr>().unwrap(), port.number());
        let mut black_holes = Vec::new();
        for ip in ADDRESSES.iter().filter(|ip| others_hang && **ip != live) {
            black_holes.push(BlackHole::at(at(ip)).await);
        }
        Self {
            app: Backend::on(at(live), "app", Router::new()),
            port,
            hosts,
            _black_holes: black_holes,
        }
    }

    /// Returns nodes for each address family: one whose other addresses refuse, and one whose other
    /// addresses hang.
    async fn of_each_kind() -> Vec<Self> {
        let mut nodes = Vec::new();
        for live in ["127.0.0.3", "::1"] {
            for others_hang in [false, true] {
                nodes.push(Self::start(live, others_hang).await);
            }
        }
        nodes
    }

    fn name(&self) -> String {
        format!("node.test:{}", self.port.number())
    }

    /// The config for a fixed instance of `shop` on this node.
    fn service(&self, tags: &[&str]) -> String {
        let address = self.name();
        format!("[[service]]\nname = 'shop'\naddress = '{address}'\ntags = {tags:?}\n")
    }

    fn tagway(&self) -> Launch {
        let trial = Command::new("true").env("LD_PRELOAD", NSS_WRAPPER).output();
        let is_installed = trial.unwrap().stderr.is_empty();
        assert!(
            is_installed,
            "no {NSS_WRAPPER}: run scripts/install-test-tools"
        );
        Tagway::run()
            .env("LD_PRELOAD", NSS_WRAPPER)
            .env("NSS_WRAPPER_HOSTS", self.hosts.path().to_str().unwrap())
    }
}

/// A listener whose queue is full, so that the kernel ignores every further connect.
struct BlackHole {
    _listener: TcpListener,
    _queued: TcpStream,
}

impl BlackHole {
    async fn at(address: SocketAddr) -> Self {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4().unwrap(),
            SocketAddr::V6(_) => TcpSocket::new_v6().unwrap(),
        };
        socket.set_reuseaddr(true).unwrap();
        socket.bind(address).unwrap();
        let hole = Self {
            _listener: socket.listen(0).unwrap(),
            _queued: TcpStream::connect(address).await.unwrap(),
        };
        let another = timeout(Duration::from_millis(50), TcpStream::connect(address));
        assert!(another.await.is_err(), "{address} does not hang");
        hole
    }
}

#[tokio::test]
async fn no_post_fails_and_the_log_names_the_address_that_answered() {
    for node in Node::of_each_kind().await {
        let log = NamedTempFile::new().unwrap();
        let launch = node.tagway().config(&node.service(&["tagway.route=/"]));
        let launch = launch.args(&["--access-log", log.path().to_str().unwrap()]);
        let tagway = launch.start().await;
        let tally = Load::sample(tagway.request(Method::POST, "/"), 40).await;
        tally.assert_no_failures();
        assert_eq!(node.app.replies(), 40);
        assert_eq!(tagway.metric_sum("ejections_total", &[]).await, 0.0);
        assert_eq!(tagway.instances("shop").await[0]["address"], node.name());

        let address = node.app.address().to_string();
        let read = || std::fs::read_to_string(&log).unwrap();
        let lines = async || read().matches(&address).count();
        eventually_eq("lines with the app's address", lines, 40).await;
    }
}

#[tokio::test]
async fn a_tcp_route_finds_the_address() {
    for node in Node::of_each_kind().await {
        let config = node.service(&["tagway.route=listener=tcp proto=tcp"]);
        let launch = node.tagway().args(&["--listen-tcp", "127.0.0.1:0"]);
        let tagway = launch.config(&config).start().await;
        let mut client = TcpStream::connect(tagway.listener("tcp")).await.unwrap();
        client.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
        let mut reply = String::new();
        let read = in_time("the reply", client.read_to_string(&mut reply));
        read.await.unwrap();
        assert!(reply.contains("x-backend: app"), "{reply:?}");
    }
}

#[tokio::test]
async fn a_mirror_finds_the_address() {
    for node in Node::of_each_kind().await {
        let canary = node.service(&["canary"]);
        let config = format!("[filter.copy]\ntype = 'mirror'\npool = 'canary'\n{canary}");
        let tagway = node.tagway().config(&config).start().await;
        let real = Backend::start("real");
        let tags = ["tagway.route=/ use=copy"];
        tagway.publish("shop", &real, &tags).await;
        assert_eq!(tagway.answerer("/").await, "real");
        eventually_eq("copies", async || node.app.replies(), 1).await;
    }
}

#[tokio::test]
async fn probes_find_the_address_within_their_timeout() {
    for node in Node::of_each_kind().await {
        let config = node.service(&["tagway.route=/", "tagway.check=/up timeout=700ms"]);
        let tagway = node.tagway().config(&config).start().await;
        let checks = json!([{"http": "/up", "timeout": "700ms"}, {"tcp": true}]);
        let entry = json!({"address": node.name(), "checks": checks});
        let put = tagway.admin(Method::PUT, "/v1/registry/shop/checked");
        put.json(&entry).reply().await.success();
        let serving = async || {
            let instances = tagway.instances("shop").await;
            instances.iter().filter(|it| it["serving"] == true).count()
        };
        eventually_eq("serving instances", serving, 2).await;
    }
}

#[tokio::test]
async fn forward_auth_finds_the_address() {
    for node in Node::of_each_kind().await {
        let url = format!("http://{}/", node.name());
        let config = format!("[filter.auth]\ntype = 'forward_auth'\nurl = '{url}'");
        let tagway = node.tagway().config(&config).start().await;
        let shop = Backend::start("shop");
        let tags = ["tagway.route=/ use=auth"];
        tagway.publish("shop", &shop, &tags).await;
        assert_eq!(tagway.answerer("/").await, "shop");
        assert_eq!(node.app.replies(), 1);
    }
}

#[tokio::test]
async fn a_route_that_fabio_adds_finds_the_address() {
    let (consul, node) = (Consul::start().await, Node::start("::1", true).await);
    let command = format!("route add outside / http://{}/", node.name());
    consul.kv_put("fabio/config", &command).await;
    let launch = node.tagway().consul(&consul).args(&["--tags", "fabio"]);
    launch.start().await.wait_for_answerer("/", "app").await;
}

#[tokio::test]
async fn a_name_that_leads_to_the_admin_listener_by_any_address_gets_no_traffic() {
    let node = Node::start("127.0.0.1", false).await;
    let admin = format!("127.0.0.2:{}", node.port.number());
    let launch = node.tagway().config(&node.service(&["tagway.route=/"]));
    let tagway = launch.admin(&admin).start().await;
    tagway.wait_for_problem(&["admin-port"]).await;
    assert_eq!(tagway.answerer("/").await, "503");
}

#[tokio::test]
async fn an_address_that_leaves_the_name_gets_no_more_requests_on_idle_connections() {
    let node = Node::start("127.0.0.3", false).await;
    let launch = node.tagway().config(&node.service(&["tagway.route=/"]));
    let tagway = launch.start().await;
    tagway.wait_for_answerer("/", "app").await;

    let first = SocketAddr::from(([127, 0, 0, 1], node.port.number()));
    let _other = Backend::on(first, "other", Router::new());
    std::fs::write(&node.hosts, "127.0.0.1 node.test\n").unwrap();
    // nss_wrapper reads the file again only if its time differs in whole seconds.
    let later = SystemTime::now() + Duration::from_secs(5);
    node.hosts.as_file().set_modified(later).unwrap();
    tagway.wait_for_answerer("/", "other").await;
}
