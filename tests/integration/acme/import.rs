//! Tests Traefik's certificate resolvers, and the takeover of the certificates in `acme.json`.

use std::fs;
use std::path::Path;
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rcgen::{CertificateParams, KeyPair};
use serde_json::{Value, json};

use super::DAY;
use super::pebble::Pebble;
use crate::support::{Backend, Launch, Outcome, Port, Process, Tagway, eventually, tool};

/// Writes a static file, and returns its path.
pub(super) fn write_static(folder: &Path, text: &str) -> String {
    let file = folder.join("traefik.yml");
    fs::write(&file, text).unwrap();
    file.display().to_string()
}

/// A replica that reads Traefik's file, and that `pebble` asks for challenges.
pub(super) fn from_traefik(file: &str, pebble: &Pebble) -> Launch {
    let launch = Tagway::run().listen(Some(&pebble.challenge_address()));
    let launch = launch.args(&["--traefik-config", file, "--tags", "traefik"]);
    launch.args(&["--listen-tls", "127.0.0.1:0"])
}

/// Publishes a TLS router for `host`, with one more key.
async fn publish(tagway: &Tagway, app: &Backend, host: &str, key: &str) {
    let name = host.replace('.', "-");
    let rule = format!("traefik.http.routers.{name}.rule=Host(`{host}`)");
    let key = format!("traefik.http.routers.{name}.{key}");
    let tags = ["traefik.enable=true", &rule, &key];
    tagway.publish(&name, app, &tags).await;
}

/// A self-signed entry of `acme.json`, which is valid from 2020 until `year`.
pub(super) fn entry(name: &str, year: i32) -> Value {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.not_before = rcgen::date_time_ymd(2020, 1, 1);
    params.not_after = rcgen::date_time_ymd(year, 1, 1);
    let key = KeyPair::generate().unwrap();
    json!({
        "domain": {"main": name},
        "certificate": STANDARD.encode(params.self_signed(&key).unwrap().pem()),
        "key": STANDARD.encode(key.serialize_pem()),
    })
}

#[tokio::test]
async fn a_switch_from_traefik_orders_no_certificate() {
    let (pebble, app) = (Pebble::start(90 * DAY).await, Backend::start("app"));
    let (folder, secure) = (tempfile::tempdir().unwrap(), Port::reserve());
    let (storage, dynamic) = (folder.path().join("acme.json"), folder.path().join("d.yml"));
    let router = "{rule: 'Host(`a.shop.test`) || Host(`b.shop.test`)', service: noop@internal, tls: {certResolver: le}}";
    fs::write(&dynamic, format!("http: {{routers: {{shop: {router}}}}}")).unwrap();
    let resolvers = format!(
        "certificatesResolvers:\n  le: {}\n",
        pebble.resolver(&storage)
    );
    let rest = format!(
        "global: {{checkNewVersion: false}}\nproviders: {{file: {{filename: {dynamic:?}}}}}\n\
         entryPoints: {{web: {{address: '{}'}}, websecure: {{address: '{}'}}}}",
        pebble.challenge_address(),
        secure.address()
    );
    let file = write_static(folder.path(), &format!("{resolvers}{rest}"));
    let mut command = Command::new(tool("traefik"));
    command.arg(format!("--configFile={file}"));
    let mut traefik = Process::spawn(command);
    let original = pebble.certificate_at(secure.address(), "a.shop.test").await;
    let read = || fs::read_to_string(&storage).unwrap_or_default();
    eventually("acme.json", async || read().contains("b.shop.test")).await;
    traefik.kill();
    let (written, orders) = (read(), pebble.orders());

    let file = write_static(folder.path(), &resolvers);
    let mut tagway = from_traefik(&file, &pebble).start().await;
    assert_eq!(pebble.certificate(&tagway, "b.shop.test").await, original);
    // Hosts are ordered alphabetically, so a needless order would come before the last host's.
    for host in ["a.shop.test", "b.shop.test", "z.shop.test"] {
        publish(&tagway, &app, host, "tls.certresolver=le").await;
    }
    pebble.certificate(&tagway, "z.shop.test").await;
    assert_eq!(pebble.certificate(&tagway, "a.shop.test").await, original);
    assert_eq!((pebble.orders(), read()), (orders + 1, written));
    assert_eq!(tagway.problems().await, [] as [Value; 0]);

    fs::remove_file(&storage).unwrap();
    tagway.restart().await;
    assert_eq!(pebble.certificate(&tagway, "a.shop.test").await, original);
}

#[tokio::test]
async fn imports_are_renewed_when_due_and_a_damaged_one_costs_no_other() {
    let (pebble, other) = tokio::join!(Pebble::start(DAY), Pebble::start(DAY));
    let (app, folder) = (Backend::start("app"), tempfile::tempdir().unwrap());
    let storage = folder.path().join("acme.json");
    fs::write(&storage, "").unwrap();
    let resolvers = format!(
        "certificatesResolvers:\n  le: {}\n  other: {}\n",
        pebble.resolver(&storage),
        other
            .resolver(&storage)
            .replace("httpChallenge", "dnsChallenge"),
    );
    let file = write_static(folder.path(), &resolvers);
    let second_door = format!("door={}", other.challenge_address());
    let launch = from_traefik(&file, &pebble).args(&["--listen", &second_door]);
    let tagway = launch.start().await;
    tagway.wait_for_problem(&["dnsChallenge", "port 80"]).await;
    fs::write(&storage, "{\"le\": {").unwrap();
    tagway.wait_for_problem(&["acme.json", "not JSON"]).await;

    let mut mismatched = entry("bad.test", 2100);
    mismatched["key"] = entry("x.test", 2100)["key"].clone();
    let entries = [
        mismatched,
        entry("*.good.test", 2100),
        entry("*.worn.test", 2021),
    ];
    let document = json!({"le": {"Certificates": entries}, "other": {"Certificates": null}});
    fs::write(&storage, document.to_string()).unwrap();
    tagway.wait_for_problem(&["bad.test", "not match"]).await;
    tagway.wait_for_problem(&["*.worn.test", "is due"]).await;

    publish(&tagway, &app, "a.good.test", "tls.certresolver=le").await;
    publish(&tagway, &app, "a.nobody.test", "tls=true").await;
    publish(&tagway, &app, "a.other.test", "tls.certresolver=other").await;
    publish(&tagway, &app, "a.worn.test", "tls=true").await;
    pebble.certificate(&tagway, "a.worn.test").await;
    other.certificate(&tagway, "a.other.test").await;
    assert_eq!((pebble.orders(), other.orders()), (1, 1));

    let mut curl = Command::new(tool("curl"));
    curl.env_clear().args(["-q", "-skv", "--connect-to"]);
    curl.arg(format!("::{}", tagway.listener("websecure")));
    curl.arg("https://unrouted.good.test/");
    let log = Outcome::of(curl).await.stderr;
    assert!(log.contains("2100 GMT"), "{log}");
}
