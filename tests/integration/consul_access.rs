//! Tests how tagway reaches Consul: with tokens, over TLS or a Unix socket, and while Consul is
//! absent.

use std::fs;

use reqwest::Method;

use crate::support::*;

const READ_SERVICES: &str = r#"service_prefix "" { policy = "read" }"#;
pub const CONSUL_FLEET: &str = include_str!("../../deploy/acl/consul-fleet.hcl");
pub const READ_CATALOG: &str = r#"
    service_prefix "" { policy = "read" }
    node_prefix "" { policy = "read" }
"#;

async fn consul_with_shop(options: ConsulOptions) -> (Consul, Backend) {
    let (consul, app) = (Consul::start_with(options).await, Backend::start("app"));
    consul.register(&shop(&app)).await;
    (consul, app)
}

fn shop(backend: &Backend) -> Service {
    Service::on("shop", backend).tags(&["tagway.route=shop.test"])
}

pub fn with_acls() -> ConsulOptions {
    ConsulOptions {
        acl: true,
        ..ConsulOptions::default()
    }
}

pub async fn wait_for_status(tagway: &Tagway, text: &str) {
    let shown = async || tagway.read("/v1/status").await.to_string().contains(text);
    eventually(&format!("{text:?} in the status"), shown).await;
}

#[tokio::test]
async fn a_token_is_sent_and_never_shown() {
    let (consul, _app) = consul_with_shop(with_acls()).await;
    let token = consul.token(READ_CATALOG).await;
    let launch = Tagway::run().env("CONSUL_HTTP_TOKEN", &token);
    let launch = launch.env("CONSUL_HTTP_ADDR", &consul.url());
    let tagway = launch.args(&["--consul"]).start().await;
    assert_eq!(tagway.answerer("shop.test").await, "app");
    tagway.wait_for_problem(&["policy-denied", "tagway/"]).await;
    assert!(!tagway.process.log().contains(&token));
    assert!(!tagway.read("/v1/status").await.to_string().contains(&token));
}

#[tokio::test]
async fn a_token_file_is_read_again_when_it_rotates() {
    let (consul, _app) = consul_with_shop(with_acls()).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "00000000-0000-0000-0000-00000000dead\n").unwrap();
    let launch = Tagway::run().env("CONSUL_HTTP_TOKEN_FILE", file.path().to_str().unwrap());
    let tagway = launch.consul(&consul).start_unready().await;
    wait_for_status(&tagway, "403").await;
    assert_eq!(
        tagway.admin(Method::GET, "/readyz").reply().await.status,
        503
    );

    fs::write(&file, consul.token(READ_CATALOG).await + "\r\n").unwrap();
    tagway.wait_for_answerer("shop.test", "app").await;
}

#[tokio::test]
async fn a_token_that_sees_names_but_no_instances_is_diagnosed() {
    let (consul, _app) = consul_with_shop(with_acls()).await;
    let launch = Tagway::run().env("CONSUL_HTTP_TOKEN", &consul.token(READ_SERVICES).await);
    let tagway = launch.consul(&consul).start().await;
    tagway.wait_for_problem(&["shop", "node:read"]).await;
}

#[tokio::test]
async fn the_certificate_is_verified_as_the_variables_say() {
    let options = ConsulOptions {
        tls: true,
        ..ConsulOptions::default()
    };
    let (consul, _app) = consul_with_shop(options).await;
    let ca_file = consul.ca_file();
    let launch = || Tagway::run().args(&["--consul", &consul.tls_url()]);
    let trusting = || launch().env("CONSUL_CACERT", ca_file.to_str().unwrap());

    let misnamed = trusting().env("CONSUL_TLS_SERVER_NAME", "other.test");
    wait_for_status(&misnamed.start_unready().await, "other.test").await;
    for launch in [
        trusting().env("CONSUL_TLS_SERVER_NAME", "localhost"),
        launch().env("CONSUL_CAPATH", ca_file.parent().unwrap().to_str().unwrap()),
        launch().env("CONSUL_HTTP_SSL_VERIFY", "false"),
    ] {
        assert_eq!(launch.start().await.answerer("shop.test").await, "app");
    }
}

#[tokio::test]
async fn a_client_certificate_is_presented() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name).to_str().unwrap().to_owned();
    let own = rcgen::generate_simple_self_signed(["tagway.test".to_owned()]).unwrap();
    fs::write(path("own.pem"), own.cert.pem()).unwrap();
    fs::write(path("own.key"), own.signing_key.serialize_pem()).unwrap();
    let options = ConsulOptions {
        tls: true,
        hcl: format!(
            "verify_incoming_https = true\nca_file = {:?}",
            path("own.pem")
        ),
        ..ConsulOptions::default()
    };
    let (consul, _app) = consul_with_shop(options).await;
    let launch = Tagway::run()
        .args(&["--consul", &consul.tls_url()])
        .env("CONSUL_CACERT", consul.ca_file().to_str().unwrap())
        .env("CONSUL_CLIENT_CERT", &path("own.pem"))
        .env("CONSUL_CLIENT_KEY", &path("own.key"));
    assert_eq!(launch.start().await.answerer("shop.test").await, "app");
}

#[tokio::test]
async fn consul_is_reached_over_a_unix_socket() {
    let folder = tempfile::tempdir().unwrap();
    let socket = format!("unix://{}/consul", folder.path().display());
    let options = ConsulOptions {
        hcl: format!(r#"addresses {{ http = "127.0.0.1 {socket}" }}"#),
        ..ConsulOptions::default()
    };
    let (consul, _app) = consul_with_shop(options).await;
    let tagway = Tagway::run().args(&["--consul", &socket]).start().await;
    assert_eq!(tagway.answerer("shop.test").await, "app");
    consul.deregister("app").await;
    tagway.wait_for_answerer("shop.test", "503").await;
}

#[tokio::test]
async fn an_outage_keeps_the_last_good_state_and_resets_the_index() {
    let (mut consul, _old) = consul_with_shop(ConsulOptions::default()).await;
    let (relay, new) = (Relay::to(&consul.url()).await, Backend::start("new"));
    let launch = Tagway::run().args(&["--consul", &relay.address.to_string()]);
    let tagway = launch.start().await;
    let watched = async || relay.gets().iter().any(|get| get.contains("shop?index="));
    eventually("a watch", watched).await;

    consul.stop();
    wait_for_status(&tagway, "cannot reach Consul").await;
    assert_eq!(tagway.answerer("shop.test").await, "app");

    let before = relay.gets().len();
    consul.restart().await;
    consul.register(&shop(&new)).await;
    tagway.wait_for_answerer("shop.test", "new").await;
    let gets = relay.gets().split_off(before);
    for path in ["/v1/catalog/services", "/v1/health/service/shop", "/v1/kv/"] {
        let first = gets.iter().find(|get| get.starts_with(path));
        assert!(first.is_none_or(|get| !get.contains("index=")), "{gets:?}");
    }
}

#[tokio::test]
async fn a_hung_consul_is_noticed() {
    let (mut consul, _old) = consul_with_shop(ConsulOptions::default()).await;
    let tagway = Tagway::run().consul(&consul).start().await;
    consul.signal(Signal::SIGSTOP);
    wait_for_status(&tagway, "cannot reach Consul").await;
    assert_eq!(tagway.answerer("shop.test").await, "app");

    consul.signal(Signal::SIGCONT);
    let new = Backend::start("new");
    consul.register(&shop(&new)).await;
    tagway.wait_for_answerer("shop.test", "new").await;
}
