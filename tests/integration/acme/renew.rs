//! Tests `tagway certs` and `tagway certs renew`, on the command line, in the API and in a browser.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rcgen::{CertificateParams, KeyPair};
use serde_json::{Value, json};

use super::pebble::Pebble;
use super::{CONSUL_RULES, DAY, NOMAD_RULES, reachable, replica, route};
use crate::support::{
    Backend, Browser, Consul, ConsulOptions, Launch, Nomad, NomadOptions, Request, Tagway, client,
    eventually, eventually_eq, eventually_some,
};

/// Waits until the certificate with this name is in `state`, and returns its entry.
async fn listed(tagway: &Tagway, name: &str, state: &str) -> Value {
    eventually_some(&format!("{name} to be {state}"), async || {
        let all = tagway.read("/v1/certificates").await;
        let mut all = all.as_array().unwrap().iter();
        all.find(|it| it["name"] == name && it["state"] == state)
            .cloned()
    })
    .await
}

/// A chain and its key for `hosts`, which have been valid for years and end in `days`.
fn pair(hosts: &[&str], days: u32) -> [String; 2] {
    let hosts = Vec::from_iter(hosts.iter().map(ToString::to_string));
    let mut params = CertificateParams::new(hosts).unwrap();
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    params.not_after =
        rcgen::date_time_ymd(1970, 1, 1) + now + Duration::from_secs(u64::from(days * DAY));
    let key = KeyPair::generate().unwrap();
    [params.self_signed(&key).unwrap().pem(), key.serialize_pem()]
}

fn write_pem(folder: &Path, name: &str, hosts: &[&str], days: u32) {
    fs::write(folder.join(name), pair(hosts, days).concat()).unwrap();
}

async fn every_replica_changes_with_one_order(join: impl Fn(Launch) -> Launch) {
    let (pebble, config) = (Pebble::start(DAY).await, route("shop.test/"));
    let one = join(reachable(&pebble, &config)).start().await;
    let (two, mut late) = tokio::join!(
        join(replica(&pebble, &config)).start(),
        join(replica(&pebble, &config)).start()
    );
    let first = pebble.certificate(&one, "shop.test").await;
    assert_eq!(pebble.certificate(&two, "shop.test").await, first);
    assert_eq!(pebble.certificate(&late, "shop.test").await, first);
    let old = listed(&late, "acme/shop.test", "valid").await;
    late.process.kill();

    let renewed = two.command(&["certs", "renew", " SHOP.test.", "--json"]);
    let renewed: Value = serde_json::from_str(&renewed.await.success()).unwrap();
    assert_ne!(renewed["serial"], old["serial"]);
    let second = pebble.certificate(&two, "shop.test").await;
    assert_ne!(second, first);
    late.restart().await;
    for tagway in [&one, &late, &two] {
        let has_changed = async || pebble.certificate(tagway, "shop.test").await == second;
        eventually("the new certificate", has_changed).await;
        assert_eq!(listed(tagway, "acme/shop.test", "valid").await, renewed);
        assert_eq!(tagway.problems().await, [] as [Value; 0]);
    }
    assert_eq!(pebble.orders(), 2);

    let requested = late.command(&["certs", "renew", "acme/shop.test", "--no-wait"]);
    requested.await.success();
    for tagway in [&one, &late, &two] {
        let has_changed = async || pebble.certificate(tagway, "shop.test").await != second;
        eventually("the third certificate", has_changed).await;
    }
    assert_eq!(pebble.orders(), 3);
}

#[tokio::test]
async fn a_renewal_reaches_every_replica_through_consul() {
    let options = ConsulOptions {
        acl: true,
        ..ConsulOptions::default()
    };
    let consul = Consul::start_with(options).await;
    let write = include_str!("../../../deploy/acl/consul-write.hcl");
    let rules = [write, CONSUL_RULES[1], CONSUL_RULES[2]];
    let token = consul.token(&rules.concat()).await;
    let join = |launch: Launch| launch.consul(&consul).env("CONSUL_HTTP_TOKEN", &token);
    every_replica_changes_with_one_order(join).await;
}

#[tokio::test]
async fn a_renewal_reaches_every_replica_through_nomad() {
    let options = NomadOptions {
        acl: true,
        ..NomadOptions::default()
    };
    let nomad = Nomad::start_with(options).await;
    let write = include_str!("../../../deploy/acl/nomad-write.hcl");
    let rules = [write, NOMAD_RULES[1], NOMAD_RULES[2]];
    let token = nomad.token(&rules.concat()).await;
    let join = |launch: Launch| launch.nomad(&nomad).env("NOMAD_TOKEN", &token);
    every_replica_changes_with_one_order(join).await;
}

#[tokio::test]
async fn a_request_skips_the_backoff_once_and_reports_the_cas_reason() {
    let (pebble, consul) = tokio::join!(Pebble::start(DAY), Consul::start());
    let config = route("shop.test/");
    let tagway = replica(&pebble, &config).consul(&consul).start().await;
    let failing = listed(&tagway, "acme/shop.test", "failing").await;
    assert_eq!(failing["serial"], Value::Null);
    let table = tagway.command(&["certs"]).await.success();
    assert!(table.contains("could not validate"), "{table}");

    let renew = ["certs", "renew", "shop.test"];
    let outcome = tagway.command(&renew).await;
    outcome.assert_failure(&["was not renewed", "could not validate", "tries again at"]);
    // The next host's order shows that rounds have passed, in which the backoff held again.
    let config = config + &route("z.shop.test/");
    let front = reachable(&pebble, &config).consul(&consul).start().await;
    pebble.certificate(&front, "z.shop.test").await;
    assert_eq!(pebble.orders(), 3);

    let damaged = "tagway-secrets/renewals/requests";
    consul.kv_put(damaged, "not a record").await;
    tagway.command(&renew).await.success();
    pebble.certificate(&front, "shop.test").await;
    assert_eq!(pebble.orders(), 4);
}

#[tokio::test]
async fn files_and_imports_are_listed_and_what_runs_out_is_a_problem() {
    let (pebble, folder) = (Pebble::start(DAY).await, tempfile::tempdir().unwrap());
    let (certs, import) = (folder.path(), folder.path().join("acme.json"));
    write_pem(certs, "own.pem", &["*.own.test"], 2);
    write_pem(certs, "kept.pem", &["kept.test"], 300);
    fs::write(certs.join("broken.pem"), "half").unwrap();
    let entries = ["a.old.test", "gone.test"].map(|host| {
        let [chain, key] = pair(&[host], 3).map(|pem| STANDARD.encode(pem));
        json!({"domain": {"main": host}, "certificate": chain, "key": key})
    });
    let document = json!({"le": {"Certificates": entries}});
    fs::write(&import, document.to_string()).unwrap();
    let (routes, table) = (route("*.old.test/"), pebble.table());
    let config = format!("cert_dir = {certs:?}\n{routes}{table}import = {import:?}");
    let launch = Tagway::run().config(&config);
    let tagway = launch.args(&["--listen-tls", "127.0.0.1:0"]).start().await;

    let kept = listed(&tagway, "kept", "valid").await;
    assert_eq!(kept["hosts"], json!(["kept.test"]));
    listed(&tagway, "own", "expiring").await;
    listed(&tagway, "broken", "failing").await;
    listed(&tagway, "acme/a.old.test", "expiring").await;
    listed(&tagway, "acme/gone.test", "unused").await;
    for name in ["own", "acme/a.old.test"] {
        let words = ["bad-certificate", name, "does not renew it"];
        tagway.wait_for_problem(&words).await;
    }
    assert_eq!(tagway.problems().await.len(), 3);

    let [chain, _] = pair(&["kept.test"], 300);
    let [_, other_key] = pair(&["kept.test"], 300);
    fs::write(certs.join("kept.pem"), chain + &other_key).unwrap();
    let stale = listed(&tagway, "kept", "failing").await;
    assert_eq!(stale["serial"], kept["serial"]);
    let printed = tagway.command(&["certs", "--json"]).await.success();
    assert!(printed.contains("stays in use") && !printed.contains("PRIVATE KEY"));

    for (host, advice) in [
        ("www.own.test", "replace the file"),
        ("*.OWN.test", "replace the file"),
        ("a.old.test", "a route of its own"),
        ("a.b.own.test", "`tagway certs` lists them"),
    ] {
        let refused = tagway.command(&["certs", "--json", "renew", host]).await;
        refused.assert_failure(&[advice]);
    }
    assert_eq!(pebble.orders(), 0);
}

#[tokio::test]
async fn a_confined_token_sees_and_renews_only_its_own_and_is_audited() {
    let (pebble, app) = (Pebble::start(DAY).await, Backend::start("app"));
    let tokens = ["write", "read"].map(|can| {
        format!(
            "[[token]]\nname = 'shop-{can}'\nsecret = '{can}'\ncan = '{can}'\nservices = ['shop']\n"
        )
    });
    let launch = reachable(&pebble, &tokens.concat());
    let tagway = launch.env("TAGWAY_ADMIN_TOKEN", "root").start().await;
    for service in ["shop", "bank"] {
        let own = format!("tagway.route={service}.shop.test/");
        let shared = format!("tagway.route=both.shop.test/{service}");
        tagway.publish(service, &app, &[&own, &shared]).await;
    }
    for host in ["bank", "both", "shop"] {
        listed(&tagway, &format!("acme/{host}.shop.test"), "valid").await;
    }
    let url = format!("http://{}/v1/certificates", tagway.admin_address());
    let seen = client().get(&url).bearer_auth("read").reply().await;
    assert_eq!(seen.json().as_array().unwrap().len(), 2);
    assert!(!seen.body.contains("bank"), "{}", seen.body);

    for (token, host, status) in [
        ("wrong", "shop", 401),
        ("read", "shop", 403),
        ("write", "bank", 403),
        ("write", "both", 403),
        ("write", "shop", 202),
    ] {
        let request = client().post(format!("{url}/{host}.shop.test/renew"));
        let reply = request.bearer_auth(token).reply().await;
        assert_eq!(reply.status, status, "{token} {host}");
    }
    eventually_eq("orders", async || pebble.orders(), 4).await;
    let history = tagway.command(&["history", "shop"]).await.success();
    let entry = "asked to renew the certificate acme/shop.shop.test";
    assert!(history.contains(entry), "{history}");
}

#[tokio::test]
async fn the_dashboard_lists_certificates_as_text_and_renews_one() {
    const PANEL: &str = "[aria-label=Certificates]";
    const MARKUP: &str = "<img src=x id=injected>";
    let (pebble, certs) = (Pebble::start(DAY).await, tempfile::tempdir().unwrap());
    write_pem(certs.path(), "own.pem", &["own.test"], 3);
    fs::write(certs.path().join(format!("{MARKUP}.pem")), "half").unwrap();
    let config = format!("cert_dir = {:?}\n{}", certs.path(), route("shop.test/"));
    let tagway = reachable(&pebble, &config).start().await;
    let first = pebble.certificate(&tagway, "shop.test").await;
    let browser = Browser::open(&format!("http://{}/#/", tagway.admin_address())).await;

    let (bad, warn) = (format!("{PANEL} tbody.bad"), format!("{PANEL} tbody.warn"));
    browser.wait_for_text(&bad, MARKUP).await;
    browser.wait_for_text(&bad, "is not in use").await;
    browser
        .wait_for_text(&warn, "file expiring in 2 days")
        .await;
    browser.wait_for_text(PANEL, "acme valid in 24 h").await;
    assert_eq!(browser.count("#injected").await, 0);
    assert_eq!(browser.count(&format!("{PANEL} button")).await, 1);

    browser.click("Renew acme/shop.test").await;
    browser.click("Renew it").await;
    let has_changed = async || pebble.certificate(&tagway, "shop.test").await != first;
    eventually("a new certificate", has_changed).await;
    browser.wait_for_text("#events", "asked to renew").await;
    assert_eq!(json!(browser.errors().await), json!([]));
}

#[tokio::test]
async fn a_replica_with_no_issuer_reads_no_requests() {
    let options = ConsulOptions {
        hcl: "log_level = \"debug\"".into(),
        ..ConsulOptions::default()
    };
    let (pebble, consul) = tokio::join!(Pebble::start(DAY), Consul::start_with(options));
    let (certs, routes) = (tempfile::tempdir().unwrap(), route("shop.test/"));
    write_pem(certs.path(), "own.pem", &["shop.test"], 300);
    let launch = Tagway::run().config(&format!("cert_dir = {:?}\n{routes}", certs.path()));
    let launch = launch.args(&["--listen-tls", "127.0.0.1:0", "--secret-prefix", "idle"]);
    let _idle = launch.consul(&consul).start().await;
    let _issuing = replica(&pebble, &routes).consul(&consul).start().await;
    let reads = |prefix: &str| consul.log().matches(&format!("{prefix}/renewals")).count();
    eventually("the issuer's reads", async || reads("tagway-secrets") > 2).await;
    assert_eq!(reads("idle"), 0);
}
