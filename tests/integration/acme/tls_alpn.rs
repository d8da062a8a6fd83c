//! Tests the TLS-ALPN-01 challenge: who answers it, and who is shown its certificate.

use std::net::SocketAddr;
use std::process::{Command, Stdio};

use serde_json::Value;

use super::front::Front;
use super::pebble::Pebble;
use super::{DAY, route};
use crate::support::{Backend, Consul, Outcome, Port, Service, Tagway, eventually, tool};

/// What OpenSSL prints about a handshake that offers `protocols`.
async fn handshake(address: SocketAddr, host: &str, protocols: &str) -> String {
    let mut command = Command::new(tool("openssl"));
    command.args(["s_client", "-connect", &address.to_string()]);
    command.args(["-servername", host, "-alpn", protocols]);
    command.stdin(Stdio::null());
    Outcome::of(command).await.stdout
}

#[tokio::test]
async fn any_replica_answers_whatever_its_tls_options_and_tcp_routes() {
    let (pebble, consul) = tokio::join!(Pebble::start(DAY), Consul::start());
    let table = pebble.table() + "challenge = 'TLS-ALPN-01'\n";
    // The replica that the CA reaches has no certificate, and would refuse the CA as a client.
    let options =
        "[tls.options.default]\nsni_strict = true\nalpn = ['h2']\nclient_auth = 'require_any'\n";
    let reached = Tagway::run()
        .consul(&consul)
        .config(&format!("{options}{table}"));
    let reached = reached.args(&["--listen-tls", &pebble.tls_challenge_address()]);
    let reached = reached.start().await;
    let ordering = Tagway::run()
        .consul(&consul)
        .config(&(route("a.shop.test/") + &table));
    let ordering = ordering
        .args(&["--listen-tls", "127.0.0.1:0"])
        .start()
        .await;
    pebble.certificate(&ordering, "a.shop.test").await;
    let refused = reached.metric_sum("connections_refused_total", &[]).await;
    assert_eq!(refused, 0.0);

    let instance = Backend::start("passthrough");
    reached
        .publish("db", &instance, &["tagway.route=*.shop.test proto=tcp"])
        .await;
    ordering.replace_config(&(route("b.shop.test/") + &table));
    pebble.certificate(&ordering, "b.shop.test").await;
    assert_eq!(ordering.problems().await, [] as [Value; 0]);
    assert_eq!(pebble.orders(), 2);
}

#[tokio::test]
async fn only_a_ca_sees_the_certificate_and_only_during_the_challenge() {
    let pebble = Pebble::start(DAY).await;
    let front = Front::start(&pebble).await;
    // The polls for the order are held up, so its challenge stands for a while.
    front.refuse("/my-order", 503, "5", 2);
    let config = format!(
        "{}{}{}challenge = 'tls_alpn_01'",
        route("shop.test/"),
        route("/"),
        front.table(&pebble)
    );
    let launch = Tagway::run().config(&config);
    let tagway = launch
        .args(&["--listen-tls", &pebble.tls_challenge_address()])
        .start()
        .await;
    let address = tagway.listener("websecure");
    eventually("the validation", async || {
        !front.requests("/my-order").is_empty()
    })
    .await;

    let answered = "ALPN protocol: acme-tls/1";
    assert!(
        handshake(address, "SHOP.test", "acme-tls/1")
            .await
            .contains(answered)
    );
    for (host, protocols) in [
        ("shop.test", "h2"),
        ("shop.test", "acme-tls/1,h2"),
        ("other.shop.test", "acme-tls/1"),
    ] {
        let shown = handshake(address, host, protocols).await;
        assert!(
            shown.contains("no peer certificate"),
            "{host} {protocols}: {shown}"
        );
    }
    pebble.certificate(&tagway, "shop.test").await;
    assert!(
        !handshake(address, "shop.test", "acme-tls/1")
            .await
            .contains(answered)
    );
}

#[tokio::test]
async fn an_instances_own_challenge_passes_through() {
    let pebble = Pebble::start(DAY).await;
    let launch = Tagway::run().config(&pebble.table());
    let edge = launch
        .args(&["--listen-tls", &pebble.tls_challenge_address()])
        .start()
        .await;
    // The instance is a tagway with a store of its own.
    let config = route("shop.test/") + &pebble.table() + "challenge = 'tls-alpn-01'\n";
    let port = Port::reserve();
    let service = Service::at("inner", "inner", port.address());
    edge.register(&service.tags(&["tagway.route=shop.test proto=tcp"]))
        .await;
    edge.wait_for_instances("inner", 1).await;
    let instance = Tagway::run().config(&config);
    let _instance = instance
        .args(&["--listen-tls", &port.address().to_string()])
        .start()
        .await;
    pebble.certificate(&edge, "shop.test").await;
}
