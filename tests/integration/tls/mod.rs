//! Tests TLS from clients, as curl sees it.

mod clients;
mod fabio;
mod http3;
mod options;
mod settings;
mod vault;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{ClientConfig, ClientConnection, HandshakeKind, RootCertStore, StreamOwned};
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::support::{Backend, Outcome, Request, Tagway, eventually, eventually_eq, in_time, tool};

/// An authority in `ca.pem`, and a folder `certs`.
struct Site {
    folder: TempDir,
    authority: CertifiedIssuer<'static, KeyPair>,
    backend: Backend,
}

impl Site {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let site = Self {
            folder: tempfile::tempdir().unwrap(),
            authority: CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap(),
            backend: Backend::start("app"),
        };
        site.write("ca.pem", &site.authority.pem());
        fs::create_dir(site.path("certs")).unwrap();
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    /// A certificate whose subject is `label`, and its key.
    fn issue(&self, label: &str, host: &str) -> [String; 2] {
        self.issue_until(2100, label, host)
    }

    fn issue_until(&self, year: i32, label: &str, host: &str) -> [String; 2] {
        let mut params = CertificateParams::new([host.to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, label);
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.authority).unwrap();
        [certificate.pem(), key.serialize_pem()]
    }

    async fn start(&self, config: &str) -> Tagway {
        self.write("certs/shop.pem", &self.issue("shop", "shop.test").concat());
        let config = self.config(config);
        let launch = Tagway::run()
            .config(&config)
            .args(&["--listen-tls", "127.0.0.1:0"]);
        let tagway = launch.start().await;
        tagway.wait_for_answerer("/", "app").await;
        tagway
    }

    fn config(&self, text: &str) -> String {
        let (certs, app) = (self.path("certs"), self.backend.address());
        let text = text.replace("$CA", &format!("{:?}", self.path("ca.pem")));
        format!(
            "cert_dir = {certs:?}\n{text}\n[[service]]\nname = 'app'\naddress = '{app}'\ntags = ['tagway.route=/']"
        )
    }

    fn client_config(&self) -> Arc<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.der().clone()).unwrap();
        #[allow(deprecated, reason = "the shared client has installed ring")]
        let config = ClientConfig::builder().with_root_certificates(roots);
        Arc::new(config.with_no_client_auth())
    }

    /// Prints the response with its head.
    async fn curl(&self, tagway: &Tagway, host: &str, args: &[&str]) -> Outcome {
        let mut curl = Command::new(tool("curl"));
        curl.env_clear().current_dir(self.folder.path());
        curl.args(["-q", "-siv", "--cacert", "ca.pem", "--connect-to"]);
        curl.arg(format!("::{}", tagway.listener("websecure")));
        curl.args(args).arg(format!("https://{host}/"));
        Outcome::of(curl).await
    }

    /// The label of the certificate that `host` gets.
    async fn shown(&self, tagway: &Tagway, host: &str) -> String {
        let log = self.curl(tagway, host, &["--insecure"]).await.stderr;
        let subject = log.lines().find_map(|line| line.split_once("subject: CN"));
        let label = subject.map_or("", |(_, label)| label);
        label.trim_matches([' ', '=']).to_owned()
    }
}

type Secure = StreamOwned<ClientConnection, std::net::TcpStream>;

fn connect(tagway: &Tagway, config: &Arc<ClientConfig>) -> Secure {
    let mut session =
        ClientConnection::new(config.clone(), "shop.test".try_into().unwrap()).unwrap();
    let mut socket = std::net::TcpStream::connect(tagway.listener("websecure")).unwrap();
    session.complete_io(&mut socket).unwrap();
    StreamOwned::new(session, socket)
}

fn assert_served(stream: &mut Secure) {
    std::io::Write::write_all(stream, b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let reply = std::io::read_to_string(stream).unwrap();
    assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
}

#[tokio::test]
async fn the_name_chooses_among_all_kinds_of_file_and_alpn_the_protocol() {
    let site = Site::new();
    let [chain, key] = site.issue("wild", "*.Test.test");
    site.write("certs/a.crt", &chain.replace('\n', "\r\n"));
    site.write("certs/a.key", &key);
    site.write(
        "certs/default.pem",
        &site.issue("default", "other.test").concat(),
    );
    site.write("certs/bot/README", "");
    let pair = site.issue("bot", "bot.test.test");
    for (file, text) in ["fullchain.pem", "privkey.pem"].iter().zip(pair) {
        site.write(&format!("archive/{file}"), &text);
        symlink(
            format!("../../archive/{file}"),
            site.path("certs/bot").join(file),
        )
        .unwrap();
    }
    let tagway = site.start("").await;
    for (host, label) in [
        ("SHOP.test", "shop"),
        ("x.test.test", "wild"),
        ("bot.test.test", "bot"),
        ("y.x.test.test", "default"),
        ("test.test", "default"),
        ("127.0.0.1", "default"),
    ] {
        assert_eq!(site.shown(&tagway, host).await, label, "{host}");
    }
    for (args, status) in [
        (&["--http2"][..], "HTTP/2 200"),
        (&["--http1.1", "--tls-max", "1.2"], "HTTP/1.1 200"),
    ] {
        let reply = site.curl(&tagway, "shop.test", args).await.success();
        assert!(reply.starts_with(status), "{reply}");
        assert!(reply.contains(r#""x-forwarded-proto":"https""#), "{reply}");
    }
    let expiry = r#"tagway_certificate_expiry_timestamp_seconds{name="bot"}"#;
    assert_eq!(tagway.series(expiry).await, Some(4_102_444_800.0));
    assert!(tagway.problems().await.is_empty());
}

#[tokio::test]
async fn a_bad_renewal_keeps_the_old_certificate_and_a_good_one_replaces_it() {
    let site = Site::new();
    let tagway = site.start("").await;
    let mut open = connect(&tagway, &site.client_config());
    let ([chain, key], [_, other_key]) = (site.issue("new", "shop.test"), site.issue("x", "x"));
    for (bad_key, words) in [(&*other_key, "does not match"), (&key[..120], "cut short")] {
        site.write("certs/shop.pem", &format!("{chain}{bad_key}"));
        tagway
            .wait_for_problem(&["shop.pem", "stays in use", words])
            .await;
        assert_eq!(site.shown(&tagway, "shop.test").await, "shop");
    }
    site.write("certs/shop.pem", &format!("{chain}{key}"));
    let shown = async || site.shown(&tagway, "shop.test").await;
    eventually_eq("the certificate", shown, "new").await;
    assert_served(&mut open);
    eventually("no problem", async || tagway.problems().await.is_empty()).await;
    assert!(!tagway.process.log().contains(key.lines().nth(1).unwrap()));
}

#[tokio::test]
async fn client_certificates_follow_the_config_and_fail_shut() {
    let site = Site::new();
    site.write("client.pem", &site.issue("client", "client").concat());
    site.write(
        "stranger.pem",
        &Site::new().issue("client", "client").concat(),
    );
    let tagway = site.start("[tls]\nclient_ca = $CA").await;
    let reply = async |args: &[&str]| site.curl(&tagway, "shop.test", args).await.stdout;
    let known = reply(&["--cert", "client.pem"]).await;
    assert!(
        known.contains(r#""x-forwarded-client-cert":"Hash="#),
        "{known}"
    );
    assert_eq!(reply(&["--cert", "stranger.pem"]).await, "");
    assert_eq!(reply(&[]).await, "");

    tagway.replace_config(&site.config("[tls]\nclient_ca = $CA\nclient_auth = 'Optional'"));
    eventually("a reply", async || !reply(&[]).await.is_empty()).await;
    let forged = reply(&["-H", "X-Forwarded-Client-Cert: forged"]).await;
    assert!(forged.starts_with("HTTP/2 200") && !forged.contains("forged"));
    assert_eq!(reply(&["--cert", "stranger.pem"]).await, "");

    let missing = format!("[tls]\nclient_ca = {:?}", site.path("missing.pem"));
    tagway.replace_config(&site.config(&missing));
    tagway.wait_for_problem(&["missing.pem"]).await;
    assert_eq!(reply(&[]).await, "");
}

#[tokio::test]
async fn plain_requests_are_redirected_and_only_secure_ones_get_hsts() {
    let site = Site::new();
    let tagway = site.start("").await;
    let config = "trusted_proxies = ['127.0.0.1']\n[tls]\nredirect = true\nhsts = '1d'";
    tagway.replace_config(&site.config(config));
    tagway.wait_for_answerer("shop.test", "308").await;
    let port = tagway.listener("websecure").port();
    let moved = tagway.get("shop.test:80/a?b=c").reply().await;
    assert_eq!(
        moved.header("location"),
        Some(&*format!("https://shop.test:{port}/a?b=c"))
    );
    let proxied = tagway.get("shop.test").header("x-forwarded-proto", "https");
    let proxied = proxied.reply().await.success();
    assert_eq!(proxied.header("strict-transport-security"), None);
    let secure = site.curl(&tagway, "shop.test", &[]).await.success();
    assert!(secure.contains("strict-transport-security: max-age=86400\r\n"));
}

#[tokio::test]
async fn sessions_resume_and_silent_clients_are_dropped() {
    let site = Site::new();
    let tagway = site.start("[limits]\nheader_timeout = '2s'").await;
    let address = tagway.listener("websecure");
    let mut silent = TcpStream::connect(address).await.unwrap();
    let config = site.client_config();
    for kind in [HandshakeKind::Full, HandshakeKind::Resumed] {
        let mut stream = connect(&tagway, &config);
        assert_served(&mut stream);
        assert_eq!(stream.conn.handshake_kind(), Some(kind));
    }
    assert!(in_time("the close", silent.read_u8()).await.is_err());
}

#[tokio::test]
async fn the_port_passes_only_to_a_successor_with_a_certificate() {
    let site = Site::new();
    let mut tagway = site.start("").await;
    let address = tagway.listener("websecure");
    let empty = tempfile::tempdir().unwrap();
    let mut bare = tagway.spawn_successor(&["--cert-dir", empty.path().to_str().unwrap()]);
    assert!(!bare.exited().await.success());
    assert!(bare.log().contains("the old process stays"));
    assert!(tagway.upgrade(&[]).await.exited().await.success());
    assert_eq!(tagway.listener("websecure"), address);
    assert_eq!(site.shown(&tagway, "shop.test").await, "shop");
}
