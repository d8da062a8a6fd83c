//! Tests TCP routes and the PROXY protocol.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;

use rcgen::generate_simple_self_signed;
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use crate::support::{
    Backend, Consul, Outcome, Port, Service, Signal, Tagway, Wire, eventually, eventually_eq,
    in_time, tool,
};

/// A TCP server that first sends its name on a line, and then echoes.
struct Greeter {
    name: &'static str,
    address: SocketAddr,
    _accepting: AbortOnDropHandle<()>,
}

impl Greeter {
    async fn start(name: &'static str) -> Self {
        Self::serve(name, move |mut socket| async move {
            socket.write_all(format!("{name}\n").as_bytes()).await?;
            let (mut from, mut to) = socket.split();
            tokio::io::copy(&mut from, &mut to).await?;
            to.write_all(b"bye\n").await
        })
        .await
    }

    /// Ends TLS itself, and answers any request with its name.
    async fn start_https(name: &'static str) -> Self {
        let made = generate_simple_self_signed([]).unwrap();
        let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
        #[allow(deprecated, reason = "the shared client has installed ring")]
        let config = ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(vec![made.cert.into()], key.into());
        let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
        Self::serve(name, move |socket| {
            let accepting = acceptor.accept(socket);
            async move {
                let mut stream = BufReader::new(accepting.await?);
                while stream.read_line(&mut String::new()).await? > 2 {}
                let reply = format!("HTTP/1.0 200 OK\r\nx-backend: {name}\r\n\r\n");
                stream.write_all(reply.as_bytes()).await?;
                stream.shutdown().await
            }
        })
        .await
    }

    async fn serve<F>(name: &'static str, serve: impl Fn(TcpStream) -> F + Send + 'static) -> Self
    where
        F: Future<Output = std::io::Result<()>> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        Self {
            name,
            address: listener.local_addr().unwrap(),
            _accepting: AbortOnDropHandle::new(tokio::spawn(async move {
                loop {
                    let (socket, _) = listener.accept().await.unwrap();
                    tokio::spawn(serve(socket));
                }
            })),
        }
    }

    fn of(&self, service: &str, tags: &[&str]) -> Service {
        Service::at(service, self.name, self.address).tags(tags)
    }
}

struct Line(BufReader<TcpStream>);

impl Line {
    async fn open(tagway: &Tagway) -> Self {
        let socket = TcpStream::connect(tagway.listener("tcp")).await;
        Self(BufReader::new(socket.unwrap()))
    }

    /// Returns the next line, which is empty once the connection is closed.
    async fn hear(&mut self) -> String {
        let mut line = String::new();
        let _ = in_time("a line", self.0.read_line(&mut line)).await;
        line.trim_end().to_owned()
    }

    async fn echo(&mut self, text: &str) -> String {
        let _ = self.0.write_all(format!("{text}\n").as_bytes()).await;
        self.hear().await
    }
}

async fn greeting(tagway: &Tagway) -> String {
    Line::open(tagway).await.hear().await
}

async fn wait_for_greeting(tagway: &Tagway, name: &str) {
    eventually_eq("the greeting", async || greeting(tagway).await, name).await;
}

const ON_TCP: &[&str] = &["--listen-tcp", "127.0.0.1:0"];
const ROUTE: &str = "tagway.route=listener=tcp proto=tcp";

#[tokio::test]
async fn a_connection_outlives_a_deploy_and_new_ones_follow_it() {
    let (consul, port) = (Consul::start().await, Port::reserve());
    let listen = ["--listen-tcp", &port.address().to_string()];
    let tagway = Tagway::run().consul(&consul).args(&listen).start().await;
    let route = format!("tagway.route=:{} proto=tcp", port.number());
    let (old, new) = (Greeter::start("old").await, Greeter::start("new").await);
    assert_eq!(greeting(&tagway).await, "");
    consul.register(&old.of("db", &[&route])).await;
    wait_for_greeting(&tagway, "old").await;
    let mut held = Line::open(&tagway).await;
    assert_eq!(held.hear().await, "old");

    consul.register(&new.of("db", &[&route])).await;
    consul.deregister("old").await;
    let draining = async || {
        assert_ne!(greeting(&tagway).await, "");
        tagway.metric_sum("draining_requests", &[]).await
    };
    eventually_eq("the connections to the old instance", draining, 1.0).await;
    assert_eq!(greeting(&tagway).await, "new");
    assert_eq!(held.echo("still here").await, "still here");
    held.0.shutdown().await.unwrap();
    assert_eq!(held.hear().await, "bye");
    eventually_eq("the drain to end", draining, 0.0).await;
}

#[tokio::test]
async fn the_drain_timeout_cuts_a_connection_and_shutdown_waits_for_one() {
    let config = |timeout| format!("drain_timeout = '{timeout}'");
    let launch = Tagway::run().args(ON_TCP).config(&config("200ms"));
    let mut tagway = launch.start().await;
    let app = Greeter::start("app").await;
    // Neither this server nor its client closes after the cut, and shutdown must not wait for them.
    let mute = Greeter::serve("app", |mut socket| async move {
        socket.write_all(b"app\n").await?;
        std::future::pending().await
    })
    .await;
    let connect = async |tagway: &Tagway, app: &Greeter| {
        tagway.register(&app.of("db", &[ROUTE])).await;
        wait_for_greeting(tagway, "app").await;
        let mut line = Line::open(tagway).await;
        assert_eq!(line.hear().await, "app");
        line
    };
    let mut cut = connect(&tagway, &mute).await;
    tagway.deregister("db", "app").await;
    assert_eq!(cut.hear().await, "");

    tagway.replace_config(&config("5m"));
    tagway.wait_for_log("config reloaded").await;
    let mut held = connect(&tagway, &app).await;
    tagway.process.signal(Signal::SIGTERM);
    tagway.wait_for_log("draining").await;
    assert_eq!(held.echo("still here").await, "still here");
    drop(held);
    assert!(tagway.process.exited().await.success());
}

#[tokio::test]
async fn connections_follow_the_split_and_pass_a_dead_instance_by() {
    let (tagway, dead) = (Tagway::run().args(ON_TCP).start().await, Port::reserve());
    let (blue, green) = (Greeter::start("blue").await, Greeter::start("green").await);
    let corpse = Service::at("db", "dead", dead.address()).tags(&[ROUTE, "blue"]);
    tagway.register(&corpse).await;
    tagway.register(&blue.of("db", &[ROUTE, "blue"])).await;
    tagway.register(&green.of("db", &[ROUTE, "green"])).await;
    tagway.wait_for_instances("db", 3).await;
    let heard = async || {
        let mut names = BTreeSet::new();
        for _ in 0..40 {
            names.insert(greeting(&tagway).await);
        }
        Vec::from_iter(names)
    };
    assert_eq!(heard().await, ["blue"]);
    assert!(tagway.metric_sum("retries_total", &[]).await >= 1.0);
    let split = tagway.command(&["split", "db", "blue=1", "green=1"]).await;
    split.success();
    eventually_eq("both colors", heard, ["blue", "green"]).await;
    let relayed = ["pool=\"green\"", "relayed"];
    assert!(tagway.metric_sum("tcp_connections_total", &relayed).await >= 1.0);
}

#[tokio::test]
async fn guards_and_the_idle_timeout_close_connections() {
    let config = "[filter.office]\ntype = 'allow'\nnetworks = ['192.0.2.0/24']";
    let tagway = Tagway::run().args(ON_TCP).config(config).start().await;
    let app = Greeter::start("app").await;
    let with = |options: &str| app.of("db", &[&format!("{ROUTE} {options}")]);
    for guard in ["use=office", "deny=127.0.0.1", "alow=127.0.0.1"] {
        tagway.register(&with("allow=127.0.0.1")).await;
        wait_for_greeting(&tagway, "app").await;
        tagway.register(&with(guard)).await;
        wait_for_greeting(&tagway, "").await;
    }
    tagway.register(&with("timeout=500ms")).await;
    wait_for_greeting(&tagway, "app").await;
    let mut silent = Line::open(&tagway).await;
    assert_eq!([silent.hear().await, silent.hear().await], ["app", ""]);
}

#[tokio::test]
async fn names_are_passed_through_on_the_port_that_ends_tls_for_others() {
    let certs = tempfile::tempdir().unwrap();
    let made = generate_simple_self_signed(["shop.test".into()]).unwrap();
    let pem = made.cert.pem() + &made.signing_key.serialize_pem();
    std::fs::write(certs.path().join("shop.pem"), pem).unwrap();
    let folder = certs.path().to_str().unwrap();
    let launch = Tagway::run().args(&["--listen-tls", "127.0.0.1:0", "--cert-dir", folder]);
    let tagway = launch.start().await;
    let (shop, vault) = (Backend::start("shop"), Greeter::start_https("vault").await);
    let passed = vault.of("vault", &["tagway.route=*.test proto=tcp"]);
    tagway.register(&passed).await;
    let routes = ["tagway.route=shop.test", "tagway.route=/"];
    tagway.publish("shop", &shop, &routes).await;
    for (host, answerer) in [
        ("Vault.test", "vault"),
        ("shop.test", "shop"),
        ("other.example", "shop"),
    ] {
        let mut curl = Command::new(tool("curl"));
        curl.env_clear().args(["-q", "-sik", "--connect-to"]);
        curl.arg(format!("::{}", tagway.listener("websecure")));
        curl.arg(format!("https://{host}/"));
        let reply = Outcome::of(curl).await.stdout;
        assert!(reply.contains(&format!("x-backend: {answerer}")), "{reply}");
    }
    assert_eq!(tagway.answerer("vault.test").await, "shop");
}

#[tokio::test]
async fn a_tcp_listener_gets_its_first_certificates_at_a_reload() {
    let certs = tempfile::tempdir().unwrap();
    let made = generate_simple_self_signed(["shop.test".into()]).unwrap();
    let pem = made.cert.pem() + &made.signing_key.serialize_pem();
    std::fs::write(certs.path().join("shop.pem"), pem).unwrap();
    let launch = Tagway::run().args(&["--listen-tcp", "tcp=127.0.0.1:0"]);
    let (tagway, shop) = (launch.config("").start().await, Backend::start("shop"));
    assert!(tagway.problems().await.is_empty());

    tagway.replace_config(&format!("cert_dir = {:?}", certs.path()));
    let route = "tagway.route=shop.test proto=tcp listener=tcp end-tls=true";
    tagway.publish("shop", &shop, &[route]).await;
    eventually("tagway to end TLS", async || {
        let mut curl = Command::new(tool("curl"));
        curl.env_clear().args(["-q", "-sik", "--connect-to"]);
        curl.arg(format!("::{}", tagway.listener("tcp")));
        curl.arg("https://shop.test/");
        Outcome::of(curl).await.stdout.contains("x-backend: shop")
    })
    .await;
}

#[tokio::test]
async fn a_proxy_header_is_required_of_trusted_senders_and_unread_from_others() {
    let config = "[proxy_protocol]\nweb = ['127.0.0.1']\nopen = ['192.0.2.1']";
    let launch = Tagway::run().args(&["--listen", "open=127.0.0.1:0"]);
    let (tagway, app) = (launch.config(config).start().await, Backend::start("app"));
    tagway.publish("app", &app, &["tagway.route=/"]).await;
    let request = "PROXY TCP4 203.0.113.7 192.0.2.9 4000 80\r\nGET / HTTP/1.1\r\nHost: a\r\n\r\n";

    let mut trusted = Wire::open(tagway.address()).await;
    trusted.send(request).await;
    for reply in [trusted.reply().await, trusted.get("/").await] {
        assert_eq!(reply.json()["headers"]["x-forwarded-for"], "203.0.113.7");
    }
    let mut forged = Wire::open(tagway.listener("open")).await;
    forged.send(request).await;
    assert_eq!(forged.reply().await.status, 400);

    let mut bare = Wire::open(tagway.address()).await;
    bare.ask("/").await;
    bare.closed().await;
    let refusals = ["proxy_protocol"];
    let refused = async || {
        tagway
            .metric_sum("connections_refused_total", &refusals)
            .await
            == 1.0
    };
    eventually("the refusal to be counted", refused).await;
}

#[tokio::test]
async fn the_client_of_one_proxy_header_is_named_in_the_next() {
    const V1: &[u8] = b"PROXY TCP4 203.0.113.7 192.0.2.9 4000 80\r\n";
    const V2: &[u8] =
        b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xcb\0\x71\x07\xc0\0\x02\x09\x0f\xa0\0\x50";
    let app = Greeter::start("app").await;
    for (sent, version, passed_on) in [(V1, "v2", V2), (V2, "v1", V1)] {
        let config = "[proxy_protocol]\ntcp = ['127.0.0.0/8']";
        let tagway = Tagway::run().args(ON_TCP).config(config).start().await;
        let route = format!("{ROUTE} proxy-protocol={version} allow=203.0.113.7");
        tagway.register(&app.of("db", &[&route])).await;
        tagway.wait_for_instances("db", 1).await;
        let Line(mut socket) = Line::open(&tagway).await;
        socket.write_all(&[sent, b"data"].concat()).await.unwrap();
        socket.shutdown().await.unwrap();
        let mut heard = Vec::new();
        let reading = in_time("the echo", socket.read_to_end(&mut heard));
        reading.await.unwrap();
        assert_eq!(heard, [b"app\n", passed_on, b"databye\n"].concat());
    }
}
