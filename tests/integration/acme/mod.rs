//! Tests that tagway orders, shares and renews certificates, against a real ACME server.

mod dns;
mod eab;
mod front;
mod import;
mod pebble;
mod renew;
mod renewal_info;
mod retry_after;
mod store;
mod tls_alpn;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use futures::future::join_all;
use serde_json::Value;

use crate::support::{
    Backend, Consul, ConsulOptions, Launch, Nomad, NomadOptions, Request, Tagway, eventually,
    eventually_eq,
};
use pebble::Pebble;

const DAY: u32 = 24 * 3600;
const CONSUL_RULES: [&str; 3] = [
    include_str!("../../../deploy/acl/consul-read.hcl"),
    include_str!("../../../deploy/acl/consul-secrets.hcl"),
    include_str!("../../../deploy/acl/consul-fleet.hcl"),
];
const NOMAD_RULES: [&str; 3] = [
    include_str!("../../../deploy/acl/nomad-read.hcl"),
    include_str!("../../../deploy/acl/nomad-secrets.hcl"),
    include_str!("../../../deploy/acl/nomad-fleet.hcl"),
];

/// A replica that the CA does not reach.
fn replica(pebble: &Pebble, config: &str) -> Launch {
    let launch = Tagway::run().config(&format!("{config}\n{}", pebble.table()));
    launch.args(&["--listen-tls", "127.0.0.1:0"])
}

/// The replica that the CA asks for challenges.
fn reachable(pebble: &Pebble, config: &str) -> Launch {
    replica(pebble, config).listen(Some(&pebble.challenge_address()))
}

fn route(matcher: &str) -> String {
    format!("[[route]]\nmatch = '{matcher}'\nrespond = 204\n")
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|e| e.unwrap().path());
    let flatten = |path: PathBuf| {
        if path.is_dir() {
            files_in(&path)
        } else {
            vec![path]
        }
    };
    paths.flat_map(flatten).collect()
}

/// Returns a replica that has a certificate for `shop.test`.
async fn replicas_share(pebble: &Pebble, join: impl Fn(Launch) -> Launch) -> Tagway {
    let config = format!("tls.redirect = true\n{}", route("shop.test/"));
    let front = join(reachable(pebble, &route("/"))).start().await;
    let (mut one, two) = tokio::join!(
        join(replica(pebble, &config)).start(),
        join(replica(pebble, &config)).start()
    );
    // The replica in front has no route for the host, so it answered the challenge of another
    // replica's order.
    let certificate = pebble.certificate(&one, "shop.test").await;
    assert_eq!(pebble.certificate(&two, "shop.test").await, certificate);

    front.replace_config(&format!(
        "{config}{}{}",
        route("a.shop.test/"),
        pebble.table()
    ));
    assert_eq!(pebble.certificate(&front, "shop.test").await, certificate);
    pebble.certificate(&front, "a.shop.test").await;

    fs::remove_dir_all(one.state_dir().join("shared")).ok();
    one.restart().await;
    assert_eq!(pebble.certificate(&one, "shop.test").await, certificate);
    assert_eq!((pebble.accounts(), pebble.orders()), (1, 2));
    for tagway in [&front, &one, &two] {
        assert_eq!(tagway.problems().await, [] as [Value; 0]);
        assert!(!tagway.process.log().contains("PRIVATE KEY"));
    }
    one
}

#[tokio::test]
async fn replicas_share_one_order_through_consul_and_outlast_it() {
    let options = ConsulOptions {
        acl: true,
        ..ConsulOptions::default()
    };
    let (pebble, mut consul) = tokio::join!(Pebble::start(DAY), Consul::start_with(options));
    let token = consul.token(&CONSUL_RULES.concat()).await;
    let reader = consul.token(CONSUL_RULES[0]).await;
    let denied = replica(&pebble, &route("shop.test/")).consul(&consul);
    let denied = denied.env("CONSUL_HTTP_TOKEN", &reader).start().await;
    denied.wait_for_problem(&["acme", "403"]).await;
    drop(denied);
    let join = |launch: Launch| launch.consul(&consul).env("CONSUL_HTTP_TOKEN", &token);
    let mut tagway = replicas_share(&pebble, join).await;

    let certificate = pebble.certificate(&tagway, "shop.test").await;
    let copies = tagway.state_dir().join("shared");
    let is_copied = async || {
        let is_shop = |file: &PathBuf| file.to_string_lossy().contains("/shop_test-");
        copies.exists() && files_in(&copies).iter().any(is_shop)
    };
    eventually("a copy in the state folder", is_copied).await;
    consul.stop();
    tagway.restart_unready().await;
    assert_eq!(pebble.certificate(&tagway, "shop.test").await, certificate);
    tagway
        .wait_for_problem(&["acme", "cannot reach Consul"])
        .await;
    assert_eq!(pebble.orders(), 2);
}

#[tokio::test]
async fn replicas_share_one_order_through_nomad() {
    let options = NomadOptions {
        acl: true,
        ..NomadOptions::default()
    };
    let (pebble, nomad) = tokio::join!(Pebble::start(DAY), Nomad::start_with(options));
    let token = nomad.token(&NOMAD_RULES.concat()).await;
    // Nomad writes nothing to the wildcard, so the records must go to the default namespace.
    let join = |launch: Launch| {
        let launch = launch.nomad(&nomad).env("NOMAD_TOKEN", &token);
        launch.env("NOMAD_NAMESPACE", "*")
    };
    replicas_share(&pebble, join).await;
}

#[tokio::test]
async fn only_the_hosts_that_need_one_get_a_certificate() {
    let (pebble, app) = (Pebble::start(DAY).await, Backend::start("app"));
    let certs = tempfile::tempdir().unwrap();
    let own = rcgen::generate_simple_self_signed(["*.own.shop.test".to_owned()]).unwrap();
    let pem = own.cert.pem() + &own.signing_key.serialize_pem();
    fs::write(certs.path().join("own.pem"), pem).unwrap();
    let config = format!("cert_dir = {:?}", certs.path());
    let mut tagway = reachable(&pebble, &config).start().await;
    // Hosts are ordered alphabetically, so a needless order would come before the last host's.
    let tags = [
        "tagway.route=badshop.test/",
        "tagway.route=*.shop.test/",
        "tagway.route=a.own.shop.test/",
        "tagway.route=plain.shop.test/ listener=web",
        "tagway.route=tcp.shop.test proto=tcp",
        "tagway.route=www.shop.test/",
    ];
    tagway.publish("app", &app, &tags).await;
    let certificate = pebble.certificate(&tagway, "www.shop.test").await;
    assert_eq!(tagway.problems().await, [] as [Value; 0]);
    let series = "tagway_certificate_expiry_timestamp_seconds{name=\"acme/www.shop.test\"}";
    assert!(tagway.series(series).await.is_some());
    let unknown = "www.shop.test/.well-known/acme-challenge/other";
    assert_eq!(tagway.answerer(unknown).await, "app");

    // The lock is free for the next order only once this one is stored.
    let next = ["tagway.route=z.shop.test/"];
    tagway.publish("next", &app, &next).await;
    pebble.certificate(&tagway, "z.shop.test").await;
    for file in files_in(&tagway.state_dir().join("shared")) {
        let mode = fs::metadata(&file).map_or(0o600, |file| file.permissions().mode());
        assert_eq!(mode & 0o777, 0o600, "{file:?}");
    }
    tagway.restart().await;
    let again = pebble.certificate(&tagway, "www.shop.test").await;
    assert_eq!((again, pebble.orders()), (certificate, 2));
}

#[tokio::test]
async fn a_certificate_is_renewed() {
    let pebble = Pebble::start(15).await;
    let config = format!(
        "{}{}renew_before = '10s'",
        route("shop.test/"),
        pebble.table()
    );
    let launch = Tagway::run().config(&config);
    let launch = launch.listen(Some(&pebble.challenge_address()));
    let tagway = launch.args(&["--listen-tls", "127.0.0.1:0"]).start().await;
    let first = pebble.certificate(&tagway, "shop.test").await;
    let is_renewed = async || pebble.certificate(&tagway, "shop.test").await != first;
    eventually("a new certificate", is_renewed).await;
    assert_eq!(pebble.accounts(), 1);
}

#[tokio::test]
async fn a_failed_order_holds_back_every_replica_until_its_record_is_deleted() {
    let (pebble, consul) = tokio::join!(Pebble::start(DAY), Consul::start());
    let config = route("shop.test/");
    let mut first = replica(&pebble, &config).consul(&consul).start().await;
    let failure = ["the order for shop.test failed", "could not validate"];
    first.wait_for_problem(&failure).await;
    let config = config + &route("z.shop.test/");
    let second = reachable(&pebble, &config).consul(&consul).start().await;
    pebble.certificate(&second, "z.shop.test").await;
    second.wait_for_problem(&failure).await;
    first.restart().await;
    first.wait_for_problem(&failure).await;
    assert_eq!(pebble.orders(), 2);

    let keys = consul.get("/v1/kv/tagway-secrets/?keys").await;
    let mut keys = keys.as_array().unwrap().iter().filter_map(Value::as_str);
    let record = keys.find(|key| key.contains("/shop_test-")).unwrap();
    first.process.kill();
    consul.kv_delete(record).await;
    first.restart().await;
    pebble.certificate(&first, "shop.test").await;
    eventually_eq("problems", async || first.problems().await.len(), 0).await;
}

#[tokio::test]
async fn unknown_tokens_do_not_each_read_the_store() {
    let options = ConsulOptions {
        hcl: "log_level = \"debug\"".into(),
        ..ConsulOptions::default()
    };
    let (pebble, consul) = tokio::join!(Pebble::start(DAY), Consul::start_with(options));
    let tagway = replica(&pebble, &route("/")).consul(&consul).start().await;
    let reads = || consul.log().matches("/challenge").count();
    let began = Instant::now();
    let ask = |token| tagway.get(&format!("shop.test/.well-known/acme-challenge/{token}"));
    let replies = join_all((0..100).map(|token| ask(token).reply())).await;
    assert!(replies.iter().all(|reply| reply.status == 204));
    eventually("a read in Consul's log", async || reads() > 0).await;
    assert!(reads() as f64 <= 1.0 + 4.0 * began.elapsed().as_secs_f64());
}
