//! Tests HTTP/3 from clients, as aioquic and Chromium see it.
//!
//! `limits.rs` and `stopping.rs` also use the tests' own client, which can misbehave.

mod limits;
mod stopping;

use std::fs;
use std::process::Command;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use rcgen::{KeyPair, PublicKeyData};
use serde_json::{Value, json};
use tagway_config::{Config, Overrides};

use super::Site;
use crate::support::{Browser, Outcome, Puppet, Request, Tagway};
use crate::support::{eventually_eq, eventually_some, tool};

const CLIENT: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/integration/tls/http3/client.py"
);

impl Site {
    /// A config with HTTP/3 and an access log.
    fn with_http3(&self, text: &str) -> String {
        let log = self.path("access.log");
        format!("http3 = true\naccess_log = {log:?}\n{text}")
    }

    /// Starts tagway with a puppet behind `/held`.
    async fn start_http3(&self, text: &str) -> (Tagway, Puppet) {
        let puppet = Puppet::listen().await;
        let held = format!(
            "{text}\n[[service]]\nname = 'held'\naddress = '{}'\ntags = ['tagway.route=/held']",
            puppet.address()
        );
        (self.start(&self.with_http3(&held)).await, puppet)
    }

    /// Runs `client.py`, and returns its report. The future does not borrow `tagway`.
    fn aioquic(&self, tagway: &Tagway, args: &[&str]) -> impl Future<Output = Value> + use<> {
        let mut client = Command::new(tool("aioquic-python"));
        client.current_dir(self.folder.path()).args(["-B", CLIENT]);
        client.arg(tagway.listener("websecure").port().to_string());
        client.args(args);
        async { serde_json::from_str(&Outcome::of(client).await.success()).unwrap() }
    }

    /// Waits for an HTTP/3 request with this status in the access log.
    async fn logged(&self, status: u16) -> Value {
        eventually_some(&format!("{status} in the access log"), async || {
            let log = fs::read_to_string(self.path("access.log")).ok()?;
            let mut records = log.lines().flat_map(serde_json::from_str::<Value>);
            records.find(|it| it["status"] == status && it["protocol"] == "HTTP/3.0")
        })
        .await
    }

    /// The `Alt-Svc` header that curl gets over TCP.
    async fn alt_svc(&self, tagway: &Tagway, host: &str, args: &[&str]) -> Option<String> {
        let args = [args, &["--insecure"]].concat();
        let reply = self.curl(tagway, host, &args).await.success();
        let reply = reply.to_ascii_lowercase();
        let value = reply.lines().find_map(|it| it.strip_prefix("alt-svc: "));
        value.map(str::to_owned)
    }
}

/// The status of the first reply in a report, or else why the connection was closed.
fn outcome(report: &Value) -> &str {
    let status = report["replies"][0][":status"].as_str();
    status.or(report["closed"].as_str()).unwrap_or_default()
}

/// The request that the backend has echoed in the first reply.
fn echoed(report: &Value) -> Value {
    serde_json::from_str(report["replies"][0]["body"].as_str().unwrap()).unwrap()
}

async fn refused(tagway: &Tagway, reason: &str) -> f64 {
    let label = format!("reason=\"{reason}\"");
    tagway
        .metric_sum("connections_refused_total", &[&label])
        .await
}

#[tokio::test]
async fn aioquic_is_served_logged_and_counted() {
    let site = Site::new();
    let (tagway, _puppet) = site.start_http3("").await;
    let report = site.aioquic(&tagway, &["shop.test", "/a?b", "/c"]).await;
    assert_eq!(report["replies"][1][":status"], "200", "{report}");
    assert_eq!(report["retried"], false);
    let request = echoed(&report);
    assert_eq!(request["target"], "/a?b");
    let headers = &request["headers"];
    assert_eq!(headers["host"], "shop.test");
    assert_eq!(headers["x-forwarded-proto"], "https");
    assert_eq!(headers["x-forwarded-for"], "127.0.0.1");
    assert_eq!(headers["transfer-encoding"], Value::Null);

    let record = site.logged(200).await;
    assert_eq!(record["path"], "/a");
    assert_eq!(record["request_id"], report["replies"][0]["x-request-id"]);
    // The start has made one request too.
    let count = async || tagway.metric_sum("requests_total", &["app"]).await >= 3.0;
    eventually_eq("the requests to be counted", count, true).await;
}

#[tokio::test]
async fn a_small_response_comes_in_one_stream_frame() {
    let site = Site::new();
    let (tagway, _puppet) = site.start_http3("").await;
    let client = limits::connect(&tagway).await;
    let mut fewest = u64::MAX;
    for _ in 0..10 {
        let before = client.quic().stats().frame_rx.stream;
        assert_eq!(client.get("https://shop.test/").await.unwrap().status, 200);
        fewest = fewest.min(client.quic().stats().frame_rx.stream - before);
    }
    assert_eq!(fewest, 1);
}

#[tokio::test]
async fn chromium_loads_a_page_and_uploads() {
    let site = Site::new();
    let (tagway, _puppet) = site.start_http3("").await;
    let key = fs::read_to_string(site.path("certs/shop.pem")).unwrap();
    let key = KeyPair::from_pem(&key[key.find("-----BEGIN PRIVATE").unwrap()..]).unwrap();
    fs::write(site.path("key.der"), key.subject_public_key_info()).unwrap();
    let mut digest = Command::new(tool("openssl"));
    digest.current_dir(site.folder.path());
    digest.args(["dgst", "-sha256", "-binary", "-out", "key.sum", "key.der"]);
    Outcome::of(digest).await.success();
    let pin = STANDARD.encode(fs::read(site.path("key.sum")).unwrap());

    let port = tagway.listener("websecure").port();
    let origin = format!("{}:{port}", Browser::REMOTE_HOST);
    let force = format!("--origin-to-force-quic-on={origin}");
    let trust = format!("--ignore-certificate-errors-spki-list={pin}");
    let browser = Browser::open_with(&format!("https://{origin}/page"), &[&force, &trust]).await;
    let protocol = "performance.getEntriesByType('navigation')[0].nextHopProtocol";
    assert_eq!(browser.evaluate(protocol).await, "h3");

    // More than a stream's window, in both directions and on several streams at once.
    let uploads = "Promise.all([1, 2, 3].map(async size => {
        const reply = await fetch('/upload', {method: 'POST', body: 'x'.repeat(size * 200000)});
        return (await reply.json()).body.length;
    }))";
    let sizes = browser.evaluate(uploads).await;
    assert_eq!(sizes, json!([200_000, 400_000, 600_000]));
    assert_eq!(site.logged(200).await["path"], "/page");
}

#[tokio::test]
async fn tls_replies_say_where_http3_is() {
    let site = Site::new();
    let routes = "[[route]]\nmatch = 'own.test'\nrespond = 403";
    let (tagway, puppet) = site.start_http3(routes).await;
    let port = tagway.listener("websecure").port();
    let own_port = Some(format!("h3=\":{port}\"; ma=86400"));
    for host in ["shop.test", "own.test"] {
        for version in ["--http1.1", "--http2"] {
            assert_eq!(site.alt_svc(&tagway, host, &[version]).await, own_port);
        }
    }
    assert_eq!(tagway.get("/").reply().await.header("alt-svc"), None);

    for (sent, expected) in [("h3=\":1\"", own_port), ("clear", Some("clear".into()))] {
        let answer = async {
            let mut instance = puppet.accept().await;
            let head = format!("HTTP/1.1 204 \r\nConnection: close\r\nAlt-Svc: {sent}\r\n\r\n");
            instance.send(&head).await;
        };
        let held = site.alt_svc(&tagway, "shop.test", &["--request-target", "/held"]);
        assert_eq!(tokio::join!(held, answer).0, expected);
    }

    tagway.replace_config(&site.config(&site.with_http3("http3_port = 443")));
    let advertised = async || site.alt_svc(&tagway, "shop.test", &[]).await;
    let public_port = Some("h3=\":443\"; ma=86400".to_owned());
    eventually_eq("the public port", advertised, public_port).await;

    let without = site.start("").await;
    assert_eq!(site.alt_svc(&without, "shop.test", &[]).await, None);
    let no_tls = Tagway::run().args(&["--http3"]).outcome().await;
    no_tls.assert_failure(&["--http3", "--listen-tls"]);
}

#[tokio::test]
async fn the_host_decides_the_tls_options_and_no_session_passes_them() {
    let site = Site::new();
    site.write("client.pem", &site.issue("ann", "ann.test").concat());
    site.write("stranger.pem", &Site::new().issue("x", "x").concat());
    let config = format!(
        "[tls.options.staff]\nclient_ca = $CA
        [tls.options.old]\nmax_version = '1.2'
        [tls.options.single]\nalpn = ['http/1.1']
        [[service]]\nname = 'more'\naddress = '{}'\ntags = [
            'tagway.route=staff.test tls-options=staff',
            'tagway.route=old.test tls-options=old',
            'tagway.route=single.test tls-options=single',
            'tagway.route=passed.test proto=tcp',
        ]",
        site.backend.address()
    );
    let (tagway, _puppet) = site.start_http3(&config).await;
    let ask = |args: &[&str]| site.aioquic(&tagway, args);

    let report = ask(&["staff.test", "/", "--cert", "client.pem"]).await;
    let hash = echoed(&report)["headers"]["x-forwarded-client-cert"].take();
    assert!(hash.as_str().unwrap().starts_with("Hash="), "{report}");
    // A TLS alert has the code 0x100 plus its own.
    for (args, expected) in [
        (&["staff.test", "/"][..], "0x174"),
        (&["staff.test", "/", "--cert", "stranger.pem"], "0x1"),
        (&["staff.test", "/", "--resume", "shop.test"], "0x174"),
        (&["old.test", "/"], "0x128 the host's TLS options do not"),
        (&["single.test", "/"], "0x128 the host's TLS options do not"),
        (&["passed.test", "/"], "0x128 the host is served only over"),
    ] {
        let report = ask(args).await;
        assert!(outcome(&report).starts_with(expected), "{args:?}: {report}");
    }
    assert_eq!(refused(&tagway, "tls_handshake").await, 6.0);
    for host in ["old.test", "single.test"] {
        assert_eq!(site.alt_svc(&tagway, host, &[]).await, None);
    }

    let address = tagway.listener("websecure");
    let other = crate::support::http3::Client::connect(address, "shop.test").await;
    let misdirected = other.unwrap().get("https://staff.test/").await;
    assert_eq!(misdirected.unwrap().status, 421);

    // The client sends its request as 0-RTT, and has to send it again.
    let report = ask(&["shop.test", "/", "--resume", "shop.test"]).await;
    assert_eq!(outcome(&report), "200");
    assert_eq!(report["resumed"], true);
    assert_eq!(report["early_data"], false);

    tagway.replace_config(&site.config(&site.with_http3("[tls]\nclient_ca = $CA")));
    let needs_certificate = async || outcome(&ask(&["shop.test", "/"]).await).starts_with("0x174");
    eventually_eq("the new options", needs_certificate, true).await;
}

#[tokio::test]
async fn a_load_balancer_that_sends_proxy_headers_is_refused() {
    let site = Site::new();
    let config = "[proxy_protocol]\nwebsecure = ['127.0.0.1']";
    let (tagway, _puppet) = site.start_http3(config).await;
    let report = site.aioquic(&tagway, &["shop.test", "/"]).await;
    assert_eq!(outcome(&report).trim(), "0x2", "CONNECTION_REFUSED");
    assert!(refused(&tagway, "proxy_protocol").await >= 1.0);
}

#[test]
fn traefiks_entry_points_turn_http3_on() {
    let site = Site::new();
    let load = |entry_points: &str| {
        site.write("traefik.yml", &format!("entryPoints: {{{entry_points}}}"));
        let mut flags = Overrides::default();
        flags.traefik_config = Some(site.path("traefik.yml"));
        let printed = Config::print(None, &flags).unwrap();
        Config::parse("", &printed, &Overrides::default()).unwrap()
    };
    let config = load("websecure: {address: ':8443', http3: {advertisedPort: 443}}");
    let port = config.entry_point("websecure").unwrap().http3_port;
    assert_eq!(
        (config.startup.http3, port.map(u16::from)),
        (true, Some(443))
    );
    assert!(
        load("websecure: {address: ':443', http3: {}}")
            .startup
            .http3
    );
    assert!(!load("websecure: {address: ':443'}").startup.http3);
    assert!(!load("web: {address: ':80', http3: {}}").startup.http3);
}
