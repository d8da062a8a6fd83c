//! Tests that certificates are renewed when the CA's renewal information says so.

use std::io::Write;
use std::process::Command;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::Value;

use super::front::Front;
use super::pebble::Pebble;
use super::{DAY, route};
use crate::support::{Consul, Outcome, Tagway, eventually, tool};

const PAST: [&str; 2] = ["2020-01-01T00:00:00Z", "2020-01-02T00:00:00.5+01:00"];
const FUTURE: [&str; 2] = ["2200-01-01T00:00:00Z", "2200-01-02T00:00:00Z"];

/// The certificate's ID, from what OpenSSL reads in it.
async fn id_of(certificate: &[u8]) -> String {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(certificate).unwrap();
    let mut command = Command::new(tool("openssl"));
    command.args(["x509", "-inform", "DER", "-noout", "-serial"]);
    command
        .args(["-ext", "authorityKeyIdentifier", "-in"])
        .arg(file.path());
    let text = Outcome::of(command).await.success();
    let bytes = |line: Option<&str>| {
        let hex = line
            .unwrap()
            .trim()
            .replace("serial=", "")
            .replace("keyid", "")
            .replace(':', "");
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        Vec::from_iter((0..hex.len()).step_by(2).map(byte))
    };
    let (mut serial, authority) = (bytes(text.lines().next()), bytes(text.lines().nth(2)));
    if serial[0] >= 0x80 {
        serial.insert(0, 0);
    }
    [authority, serial]
        .map(|it| BASE64_URL_SAFE_NO_PAD.encode(it))
        .join(".")
}

async fn start(pebble: &Pebble, front: &Front, consul: &Consul, listen: &str) -> Tagway {
    let launch = Tagway::run().config(&(route("shop.test/") + &front.table(pebble)));
    let launch = launch.consul(consul).listen(Some(listen));
    launch.args(&["--listen-tls", "127.0.0.1:0"]).start().await
}

#[tokio::test]
async fn a_revoked_certificate_is_replaced_once_for_all_replicas() {
    let (pebble, consul) = tokio::join!(Pebble::start(DAY), Consul::start());
    let front = Front::start(&pebble).await;
    front.script().windows.insert("*".into(), FUTURE);
    let one = start(&pebble, &front, &consul, &pebble.challenge_address()).await;
    let two = start(&pebble, &front, &consul, "127.0.0.1:0").await;
    let first = pebble.certificate(&one, "shop.test").await;
    let id = id_of(&first).await;
    let question = format!("/renewal-info/{id} ");
    eventually("a question", async || !front.requests(&question).is_empty()).await;
    assert_eq!(pebble.orders(), 1);

    front.script().windows.insert(id.clone(), PAST);
    for tagway in [&one, &two] {
        let is_renewed = async || pebble.certificate(tagway, "shop.test").await != first;
        eventually("a new certificate", is_renewed).await;
        assert_eq!(tagway.problems().await, [] as [Value; 0]);
    }
    assert_eq!(front.requests(&format!(r#""replaces":"{id}""#)).len(), 1);
    assert_eq!((front.requests(&question).len(), pebble.orders()), (2, 2));
}

#[tokio::test]
async fn a_ca_that_refuses_replaces_and_calls_everything_due_gets_one_more_order() {
    let (pebble, consul) = tokio::join!(Pebble::start(DAY), Consul::start());
    let front = Front::start(&pebble).await;
    front.script().windows.insert("*".into(), PAST);
    front.script().is_already_replaced = true;
    let tagway = start(&pebble, &front, &consul, &pebble.challenge_address()).await;
    let asked = async || front.requests("/renewal-info/").len() >= 3;
    eventually("a second question on the second certificate", asked).await;
    let id = id_of(&pebble.certificate(&tagway, "shop.test").await).await;
    assert_eq!(front.requests(&id).len(), 2);
    assert_eq!((front.requests("replaces").len(), pebble.orders()), (1, 2));
    assert_eq!(tagway.problems().await, [] as [Value; 0]);
}

#[tokio::test]
async fn a_certificate_is_renewed_by_its_lifetime_while_the_information_is_refused() {
    let (pebble, consul) = tokio::join!(Pebble::start(15), Consul::start());
    let front = Front::start(&pebble).await;
    front.refuse("/renewal-info/", 503, "7200", usize::MAX);
    let tagway = start(&pebble, &front, &consul, &pebble.challenge_address()).await;
    tagway.wait_for_log("no renewal information").await;
    eventually("a renewal", async || !front.requests("replaces").is_empty()).await;
    assert_eq!(front.requests("/renewal-info/").len(), 1);
}
