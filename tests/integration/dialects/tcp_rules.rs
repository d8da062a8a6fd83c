//! Tests Traefik's TCP routers: generated rules against real Traefik, and PostgreSQL's clients.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::sync::Arc;
use std::{fs, io};

use fastrand::Rng;
use rcgen::generate_simple_self_signed;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::task::AbortOnDropHandle;

use super::generated::{self, HTTPS_RULES, SERVER_NAMES, Syntax};
use crate::support::{
    Consul, Launch, Outcome, Port, Reply, Service, Tagway, Traefik, eventually_eq, in_time, tool,
};

const ROUNDS: u64 = 30;
const SERVICES: [&str; 4] = ["app1", "app2", "app3", "app4"];
const CONNECTIONS_PER_ROUND: usize = 40;
/// An HTTP listener, a TLS listener and a TCP listener.
const LISTENERS: [&str; 3] = ["plain", "websecure", "sql"];

const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];
const GSSENC_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 48];
/// The outcome of a connection that is closed, or that is served as HTTP.
const NO_TCP_ROUTE: &str = "no TCP route";

/// One certificate for all server names, which the proxies and the instances share.
struct Identity {
    folder: TempDir,
    acceptor: TlsAcceptor,
    client: ClientConfig,
}

impl Identity {
    fn new() -> Self {
        let made = generate_simple_self_signed(SERVER_NAMES.map(String::from)).unwrap();
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("a.crt"), made.cert.pem()).unwrap();
        let key = made.signing_key.serialize_pem();
        fs::write(folder.path().join("a.key"), key).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(made.cert.der().clone()).unwrap();
        let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
        #[allow(deprecated, reason = "ring is the provider that tagway uses")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![made.cert.into()], key.into());
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        client.resumption = rustls::client::Resumption::disabled();
        Self {
            folder,
            acceptor: Arc::new(server.unwrap()).into(),
            client,
        }
    }

    fn tagway(&self) -> Launch {
        Tagway::run()
            .listen(Some("web=127.0.0.1:0"))
            .args(&["--tags", "traefik", "--listen", "plain=127.0.0.1:0"])
            .args(&["--listen-tls", "websecure=127.0.0.1:0"])
            .args(&["--listen-tcp", "sql=127.0.0.1:0"])
            .args(&["--cert-dir", self.folder.path().to_str().unwrap()])
    }
}

/// An instance that says its name and how the client reached it. It puts that in a PostgreSQL
/// error message, so that `psql` prints it.
struct Instance {
    name: &'static str,
    address: SocketAddr,
    _accepting: AbortOnDropHandle<()>,
}

impl Instance {
    async fn start(name: &'static str, identity: &Identity) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let acceptor = identity.acceptor.clone();
        Self {
            name,
            address: listener.local_addr().unwrap(),
            _accepting: AbortOnDropHandle::new(tokio::spawn(async move {
                loop {
                    let (socket, _) = listener.accept().await.unwrap();
                    tokio::spawn(Self::serve(name, socket, acceptor.clone()));
                }
            })),
        }
    }

    async fn serve(name: &str, mut socket: TcpStream, acceptor: TlsAcceptor) -> io::Result<()> {
        let mut first = [0; 8];
        socket.peek(&mut first).await?;
        if first == SSL_REQUEST {
            socket.read_exact(&mut first).await?;
            socket.write_all(b"S").await?;
            Self::reply(acceptor.accept(socket).await?, name, "postgres").await
        } else if first[0] == 0x16 {
            Self::reply(acceptor.accept(socket).await?, name, "tls").await
        } else {
            Self::reply(socket, name, "plain").await
        }
    }

    async fn reply(
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
        name: &str,
        how: &str,
    ) -> io::Result<()> {
        stream.read_u8().await?;
        let fields = format!("SFATAL\0M[{name} {how}]\0\0");
        let length = (fields.len() as u32 + 4).to_be_bytes();
        let message = [&b"E"[..], &length[..], fields.as_bytes()].concat();
        stream.write_all(&message).await?;
        stream.shutdown().await?;
        stream.read_to_end(&mut Vec::new()).await.map(drop)
    }

    fn service(&self, tags: &[String]) -> Service {
        let tags: Vec<_> = tags.iter().map(String::as_str).collect();
        Service::at(self.name, self.name, self.address).tags(&tags)
    }
}

/// The words of an [`Instance`] in `text`.
fn said(text: &str) -> Option<String> {
    let (_, rest) = text.split_once("[app")?;
    Some(format!("app{}", rest.split_once(']')?.0))
}

#[derive(Debug, Default)]
struct Client {
    /// The last byte of the client's loopback address.
    host: u8,
    tls: bool,
    asks_for_gss: bool,
    asks_for_tls: bool,
    server_name: Option<&'static str>,
    protocols: &'static [&'static str],
}

impl Client {
    fn generate(rng: &mut Rng) -> Self {
        let tls = rng.u8(..5) > 0;
        // Traefik ends TLS only if the client offers no protocol, or one that Traefik knows.
        let offers: [&[&str]; 3] = [&[], &["x", "http/1.1"], &["http/1.1", "y"]];
        Self {
            host: rng.u8(1..=2),
            tls,
            asks_for_gss: false,
            asks_for_tls: tls && rng.u8(..5) == 0,
            server_name: SERVER_NAMES.get(rng.usize(..=SERVER_NAMES.len())).copied(),
            protocols: offers[rng.usize(..offers.len())],
        }
    }

    async fn outcome(&self, proxy: SocketAddr, identity: &Identity) -> String {
        let reply = in_time("a reply", self.talk(proxy, identity)).await;
        reply.unwrap_or(NO_TCP_ROUTE.into())
    }

    async fn talk(&self, proxy: SocketAddr, identity: &Identity) -> Option<String> {
        let socket = TcpSocket::new_v4().unwrap();
        let own = Ipv4Addr::new(127, 0, 0, self.host);
        socket.bind((own, 0).into()).unwrap();
        let mut socket = socket.connect(proxy).await.unwrap();
        socket.set_nodelay(true).unwrap();
        for (asks, request, expected) in [
            (self.asks_for_gss, GSSENC_REQUEST, b'N'),
            (self.asks_for_tls, SSL_REQUEST, b'S'),
        ] {
            if asks {
                socket.write_all(&request).await.ok()?;
                socket.read_u8().await.ok().filter(|it| *it == expected)?;
            }
        }
        if !self.tls {
            return Self::exchange(socket).await;
        }
        let mut config = identity.client.clone();
        config.enable_sni = self.server_name.is_some();
        config.alpn_protocols = self.protocols.iter().map(|it| Vec::from(*it)).collect();
        let name = self.server_name.unwrap_or("a.test").try_into().unwrap();
        let connector = TlsConnector::from(Arc::new(config));
        Self::exchange(connector.connect(name, socket).await.ok()?).await
    }

    async fn exchange(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Option<String> {
        let request = b"GET / HTTP/1.1\r\nHost: none\r\nConnection: close\r\n\r\n";
        stream.write_all(request).await.ok()?;
        let mut reply = Vec::new();
        // A proxy may end the connection with no TLS close.
        let _ = stream.read_to_end(&mut reply).await;
        said(&String::from_utf8_lossy(&reply))
    }
}

/// One service's tags: a TCP router, perhaps an HTTPS router, and a marker on `web` that shows that
/// a proxy has read them. Traefik leaves ties open, so no priority in `taken` is used again.
fn tags(rng: &mut Rng, name: &str, marked: &str, taken: &mut BTreeSet<i64>) -> Vec<String> {
    let (tcp, http) = (
        format!("tcp.routers.{name}"),
        format!("http.routers.{name}"),
    );
    let (syntax, version) = [(Syntax::V2, "v2"), (Syntax::V3, "v3")][rng.usize(..2)];
    let tls = [None, Some("tls"), Some("tls.passthrough")][rng.usize(..3)];
    let depth = rng.u8(..3);
    let rule = generated::tcp_rule(rng, syntax, tls.is_some(), depth);
    let mut listeners = LISTENERS.to_vec();
    listeners.remove(rng.usize(..LISTENERS.len()));
    let mut tags = vec![
        "enable=true".into(),
        format!("{tcp}.rule={rule}"),
        format!("{tcp}.rulesyntax={version}"),
        format!("{tcp}.entrypoints={}", listeners.join(",")),
        format!("{http}-marker.rule=Host(`{marked}`)"),
        format!("{http}-marker.entrypoints=web"),
        format!("{http}-marker.middlewares={name}"),
        format!("http.middlewares.{name}.redirectscheme.scheme=ftp"),
    ];
    tags.extend(tls.map(|key| format!("{tcp}.{key}=true")));
    let is_catch_all = rule == "HostSNI(`*`)";
    let default = if is_catch_all { -1 } else { rule.len() as i64 };
    if rng.u8(..4) == 0 || !taken.insert(default) {
        let mut priorities = std::iter::repeat_with(|| rng.i64(-20..100));
        let free = priorities.find(|&priority| priority != 0 && taken.insert(priority));
        tags.push(format!("{tcp}.priority={}", free.unwrap()));
    }
    if rng.u8(..3) == 0 {
        tags.extend([
            format!("{http}.rule={}", rng.choice(HTTPS_RULES).unwrap()),
            format!("{http}.entrypoints=websecure"),
            format!("{http}.tls=true"),
            format!("{http}.middlewares={name}"),
        ]);
    }
    tags.iter().map(|tag| format!("traefik.{tag}")).collect()
}

#[tokio::test]
async fn generated_tcp_rules_choose_the_same_instance_as_in_traefik() {
    let (consul, identity) = (Consul::start().await, Identity::new());
    let folder = identity.folder.path().display();
    let store = tempfile::Builder::new().suffix(".toml").tempfile().unwrap();
    let table = "[tls.stores.default.defaultCertificate]";
    let text = format!("{table}\ncertFile = '{folder}/a.crt'\nkeyFile = '{folder}/a.key'");
    fs::write(&store, text).unwrap();
    let ports = LISTENERS.map(|_| Port::reserve());
    let mut args = vec![format!(
        "--providers.file.filename={}",
        store.path().display()
    )];
    for (name, port) in LISTENERS.iter().zip(&ports) {
        args.push(format!("--entrypoints.{name}.address={}", port.address()));
    }
    let args: Vec<_> = args.iter().map(String::as_str).collect();
    let launch = identity.tagway().consul(&consul);
    let (traefik, tagway) = tokio::join!(Traefik::start(&consul, &args), launch.start());
    let mut instances = Vec::new();
    for name in SERVICES {
        instances.push(Instance::start(name, &identity).await);
    }

    let mut outcomes = BTreeSet::new();
    let mut disagreements = Vec::new();
    for seed in 0..ROUNDS {
        let mut rng = Rng::with_seed(seed);
        let marked = |name: &str| format!("{name}.round{seed}");
        let (mut priorities, mut all_tags) = (BTreeSet::new(), Vec::new());
        for instance in &instances {
            let name = instance.name;
            let tags = tags(&mut rng, name, &marked(name), &mut priorities);
            consul.register(&instance.service(&tags)).await;
            all_tags.extend(tags.into_iter().filter(|tag| !tag.contains("marker")));
        }
        for host in SERVICES.map(marked) {
            let probe = format!("GET / HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
            for proxy in [traefik.address(), tagway.listener("web")] {
                let answer = async || Reply::to_raw(proxy, &probe).await.answerer();
                eventually_eq("the marker", answer, "302").await;
            }
        }
        for _ in 0..CONNECTIONS_PER_ROUND {
            let (client, index) = (Client::generate(&mut rng), rng.usize(..LISTENERS.len()));
            let listener = LISTENERS[index];
            let (theirs, ours) = tokio::join!(
                client.outcome(ports[index].address(), &identity),
                client.outcome(tagway.listener(listener), &identity)
            );
            if theirs != ours {
                let tags = all_tags.join("\n");
                disagreements.push(format!(
                    "seed {seed}: Traefik chose {theirs} and tagway {ours} on {listener} for {client:?}\n{tags}"
                ));
                break;
            }
            outcomes.insert(theirs);
        }
    }
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n\n"));
    // Each instance was reached in each of three ways, and some connection reached none.
    assert_eq!(outcomes.len(), SERVICES.len() * 3 + 1, "{outcomes:?}");
}

#[tokio::test]
async fn postgresql_clients_are_routed_by_name() {
    let identity = Identity::new();
    let tagway = identity.tagway().start().await;
    let router = |host: &str, tls: &str| {
        vec![
            "traefik.enable=true".to_owned(),
            format!("traefik.tcp.routers.r.rule=HostSNI(`{host}`)"),
            format!("traefik.tcp.routers.r.entrypoints={}", LISTENERS.join(",")),
            format!("traefik.tcp.routers.r.{tls}=true"),
        ]
    };
    let native = vec!["tagway.route=c.other proto=tcp listener=sql".to_owned()];
    let mut instances = Vec::new();
    for (name, tags) in [
        ("app1", router("a.test", "tls.passthrough")),
        ("app2", router("b.test", "tls")),
        ("app3", native),
    ] {
        let instance = Instance::start(name, &identity).await;
        tagway.register(&instance.service(&tags)).await;
        tagway.wait_for_instances(name, 1).await;
        instances.push(instance);
    }

    for (listener, host, expected) in [
        ("sql", "a.test", Some("app1 postgres")),
        ("sql", "b.test", Some("app2 plain")),
        ("sql", "c.other", Some("app3 postgres")),
        ("sql", "x.a.test", None),
        ("websecure", "a.test", Some("app1 postgres")),
        ("plain", "b.test", Some("app2 plain")),
    ] {
        let address = tagway.listener(listener);
        let mut psql = Command::new(tool("psql"));
        psql.arg("--no-psqlrc").arg(format!(
            "host={host} hostaddr=127.0.0.1 port={} user=u sslmode=require gssencmode=disable",
            address.port()
        ));
        let printed = Outcome::of(psql).await.stderr;
        assert_eq!(said(&printed).as_deref(), expected, "{printed}");

        // psql asks for GSSAPI encryption only if it has a Kerberos ticket.
        let client = Client {
            host: 1,
            tls: true,
            asks_for_gss: true,
            asks_for_tls: true,
            server_name: Some(host),
            ..Client::default()
        };
        let outcome = client.outcome(address, &identity).await;
        assert_eq!(outcome, expected.unwrap_or(NO_TCP_ROUTE));
    }
    let request = "GET / HTTP/1.1\r\nHost: a.test\r\nConnection: close\r\n\r\n";
    let reply = Reply::to_raw(tagway.listener("plain"), request).await;
    assert_eq!(reply.answerer(), "404");
}

#[tokio::test]
async fn a_server_speaks_first_on_an_http_listener_and_odd_rules_are_listed() {
    // If tagway waited for the client's first bytes, it would outwait the test.
    let launch = Tagway::run().config("[limits]\nheader_timeout = '10m'");
    let tagway = launch.args(&["--tags", "traefik"]).start().await;
    let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let service = Service::at("mail", "mail", server.local_addr().unwrap()).tags(&[
        "traefik.enable=true",
        "traefik.tcp.routers.r.rule=HostSNI(`*`) && !ClientIP(`10.0.0.0/8`)",
        "traefik.tcp.routers.r.entrypoints=web",
        "traefik.http.routers.h.rule=Header(`X-Forwarded-Proto`, `https`)",
        r"traefik.http.routers.dot.rule=HostRegexp(`^a\.$`)",
        "traefik.http.routers.empty.rule=HostRegexp(`^a?$`)",
    ]);
    tagway.register(&service).await;
    for difference in ["x-forwarded-proto", "trailing dot", "the empty text"] {
        tagway.wait_for_problem(&[difference]).await;
    }
    tagway.wait_for_instances("mail", 1).await;
    let mut client = TcpStream::connect(tagway.address()).await.unwrap();
    let (mut accepted, _) = in_time("the connection", server.accept()).await.unwrap();
    accepted.write_all(b"2").await.unwrap();
    assert_eq!(
        in_time("the greeting", client.read_u8()).await.unwrap(),
        b'2'
    );
}
