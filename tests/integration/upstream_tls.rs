//! Tests instances that speak TLS.

use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request as Received;
use futures::StreamExt;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use reqwest::Method;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::support::{Backend, Chat, Request, Service, Tagway, eventually_eq};

/// A CA, with `ca.pem`, `client.pem` and `client.key` in a folder.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

impl Authority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "CA");
        let ca = Self {
            issuer: CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap(),
            folder: tempfile::tempdir().unwrap(),
        };
        let (client, key) = ca.issue("tagway");
        fs::write(ca.path("ca.pem"), ca.issuer.pem()).unwrap();
        fs::write(ca.path("client.pem"), client.pem()).unwrap();
        fs::write(ca.path("client.key"), key.serialize_pem()).unwrap();
        ca
    }

    fn issue(&self, name: &str) -> (rcgen::Certificate, KeyPair) {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new([name.to_owned()]).unwrap();
        (params.signed_by(&key, &self.issuer).unwrap(), key)
    }

    pub fn path(&self, file: &str) -> String {
        self.folder.path().join(file).display().to_string()
    }

    /// The config that trusts this CA.
    pub fn trusted(&self) -> String {
        format!("[upstream]\nca = {:?}\n", self.path("ca.pem"))
    }

    fn client_keys(&self) -> String {
        let (certificate, key) = (self.path("client.pem"), self.path("client.key"));
        format!("client_cert = {certificate:?}\nclient_key = {key:?}\n")
    }

    pub fn acceptor(&self, name: &str, needs_client_certificate: bool) -> TlsAcceptor {
        #[allow(deprecated, reason = "ring is the provider that Pingora uses")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let clients = if needs_client_certificate {
            clients.build().unwrap()
        } else {
            WebPkiClientVerifier::no_client_auth()
        };
        let (certificate, key) = self.issue(name);
        let key = key.serialize_der().try_into().unwrap();
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![certificate.der().clone()], key)
            .unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Arc::new(config).into()
    }
}

/// Answers with the SNI and the path that it was sent.
pub async fn serve(acceptor: TlsAcceptor) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let handshake = acceptor.accept(socket);
            tokio::spawn(async move {
                let stream = handshake.await.ok()?;
                let name = stream.get_ref().1.server_name().unwrap_or("-").to_owned();
                let tell = async move |request: Received| format!("{name} {}", request.uri());
                let app = TowerToHyperService::new(Router::new().fallback(tell));
                let served = http1::Builder::new().serve_connection(TokioIo::new(stream), app);
                served.await.ok()
            });
        }
    });
    address
}

/// Makes `address` the only instance of `name`, at the host `name`.
async fn publish(tagway: &Tagway, name: &str, address: SocketAddr, options: &str) {
    let route = format!("tagway.route={name}/ proto=https {options}");
    tagway
        .register(&Service::at(name, name, address).tags(&[&route]))
        .await;
    tagway.wait_for_instances(name, 1).await;
}

/// The body, or else the status and `Proxy-Status`.
async fn outcome(tagway: &Tagway, url: &str) -> String {
    let reply = tagway.get(url).reply().await;
    match reply.header("proxy-status") {
        Some(cause) => format!("{} {cause}", reply.status),
        None => reply.body,
    }
}

const UNTRUSTED: &str = "502 tagway; error=tls_certificate_error";

#[tokio::test]
async fn the_certificate_must_name_the_route_host_or_else_the_instance() {
    let ca = Authority::new();
    let named = serve(ca.acceptor("app.internal", false)).await;
    let by_ip = serve(ca.acceptor("127.0.0.1", false)).await;
    let local = serve(ca.acceptor("localhost", false)).await.port();
    let fixed = format!(
        "[[service]]\nname = 'local'\naddress = 'localhost:{local}'\n\
         tags = ['tagway.route=local/ proto=HTTPS']\n"
    );
    let tagway = Tagway::run().config(&(ca.trusted() + &fixed)).start().await;
    publish(&tagway, "named", named, "host=app.internal:8443 strip=/a").await;
    publish(&tagway, "ip", by_ip, "").await;
    publish(&tagway, "app.internal", named, "").await;

    assert_eq!(outcome(&tagway, "named/a/b").await, "app.internal /b");
    assert_eq!(outcome(&tagway, "ip/").await, "- /");
    assert_eq!(outcome(&tagway, "local/").await, "localhost /");
    // The client's Host does not choose the name.
    assert_eq!(outcome(&tagway, "app.internal/").await, UNTRUSTED);
}

#[tokio::test]
async fn an_unknown_ca_is_refused_unless_the_route_opts_out() {
    let address = serve(Authority::new().acceptor("127.0.0.1", false)).await;
    let tagway = Tagway::run().start().await;
    publish(&tagway, "lax", address, "tls-verify=false").await;
    publish(&tagway, "strict", address, "").await;
    assert_eq!(outcome(&tagway, "lax/").await, "- /");
    assert_eq!(outcome(&tagway, "strict/").await, UNTRUSTED);
}

#[tokio::test]
async fn a_reload_changes_the_ca_for_kept_connections_too() {
    let (ca, other) = (Authority::new(), Authority::new());
    let address = serve(ca.acceptor("127.0.0.1", false)).await;
    let config = |ca: &Authority| ca.trusted() + "idle_timeout = '5m'";
    let tagway = Tagway::run().config(&config(&ca)).start().await;
    publish(&tagway, "app", address, "").await;
    assert_eq!(outcome(&tagway, "app/").await, "- /");
    tagway.replace_config(&config(&other));
    eventually_eq(
        "a refusal",
        async || outcome(&tagway, "app/").await,
        UNTRUSTED,
    )
    .await;
}

#[tokio::test]
async fn the_client_certificate_is_shown() {
    let ca = Authority::new();
    let address = serve(ca.acceptor("127.0.0.1", true)).await;
    let tagway = Tagway::run().config(&ca.trusted()).start().await;
    publish(&tagway, "app", address, "").await;
    assert_eq!(tagway.get("app/").reply().await.status, 502);
    tagway.replace_config(&(ca.trusted() + &ca.client_keys()));
    eventually_eq("an answer", async || outcome(&tagway, "app/").await, "- /").await;
}

#[tokio::test]
async fn a_failed_handshake_is_a_failed_connect() {
    let (ca, plain) = (
        Authority::new(),
        Backend::with_routes("plain", Router::new()),
    );
    let tagway = Tagway::run().config(&ca.trusted()).start().await;
    let route = ["tagway.route=app/ proto=https"];
    tagway
        .publish("plain", &plain, &["tagway.route=plain/ proto=https"])
        .await;
    let refusal = outcome(&tagway, "plain/").await;
    assert_eq!(refusal, "502 tagway; error=tls_protocol_error");

    for name in ["127.0.0.1", "wrong", "wrong.too"] {
        let address = serve(ca.acceptor(name, false)).await;
        tagway
            .register(&Service::at("app", name, address).tags(&route))
            .await;
    }
    tagway.wait_for_instances("app", 3).await;
    let retried = async || {
        let post = tagway.request(Method::POST, "app/").body("order");
        assert_eq!(post.reply().await.body, "- /");
        tagway
            .metric_sum("retries_total", &["service=\"app\""])
            .await
            > 0.0
    };
    eventually_eq("a retry", retried, true).await;
}

#[tokio::test]
async fn websockets_pass_over_tls() {
    let (ca, listener) = (
        Authority::new(),
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let (acceptor, address) = (
        ca.acceptor("127.0.0.1", false),
        listener.local_addr().unwrap(),
    );
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            let stream = acceptor.accept(socket).await.unwrap();
            let (sink, messages) = tokio_tungstenite::accept_async(stream)
                .await
                .unwrap()
                .split();
            tokio::spawn(messages.forward(sink));
        }
    });
    let tagway = Tagway::run().config(&ca.trusted()).start().await;
    publish(&tagway, "127.0.0.1", address, "").await;
    for _ in 0..30 {
        Chat::open(tagway.address()).await.assert_echo().await;
    }
}

#[tokio::test]
async fn unusable_files_stop_the_start_and_name_the_cause() {
    let (ca, other) = (Authority::new(), Authority::new());
    let (certificate, key) = (ca.path("client.pem"), other.path("client.key"));
    let damaged = ca.path("damaged.pem");
    fs::write(
        &damaged,
        "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n",
    )
    .unwrap();
    for (keys, cause) in [
        (format!("ca = {:?}", ca.path("absent")), "cannot read"),
        (format!("ca = {key:?}"), "holds no PEM certificate"),
        (format!("ca = {damaged:?}"), "holds a damaged certificate"),
        (
            format!("client_key = {certificate:?}"),
            "holds no unencrypted PEM private key",
        ),
        (format!("client_cert = {certificate:?}"), "set both"),
        (
            format!("client_cert = {certificate:?}\nclient_key = {key:?}"),
            "does not fit",
        ),
    ] {
        let outcome = Tagway::run()
            .config(&format!("[upstream]\n{keys}"))
            .outcome()
            .await;
        assert!(outcome.stderr.contains(cause), "{}", outcome.stderr);
    }
}
