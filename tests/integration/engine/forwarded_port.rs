//! Tests that `X-Forwarded-Port` is the port that the client used, which a port mapping may hide
//! from the listener.

use super::rig::{Pair, Rig, Version};

for_every_client!(
    it_is_the_hosts_port_or_else_the_schemes,
    a_trusted_proxys_port_and_scheme_count,
);

/// The port of the client's own scheme. Of the rig's clients, only that for HTTP/3 uses TLS.
fn default_port(pair: Pair) -> &'static str {
    if pair.client == Version::Http3 {
        "443"
    } else {
        "80"
    }
}

async fn assert_ports(rig: &Rig, cases: &[(&str, &str)]) {
    for (fields, port) in cases {
        let (mut client, call) = rig.ask(&format!("GET /\n{fields}")).await;
        let is_port = |(name, _): &&(String, String)| name == "x-forwarded-port";
        let sent = Vec::from_iter(
            call.head
                .fields
                .iter()
                .filter(is_port)
                .map(|(_, value)| value),
        );
        assert_eq!(sent, [port], "{fields:?}");
        call.answer("200", "").await;
        client.success().await;
    }
}

async fn it_is_the_hosts_port_or_else_the_schemes(pair: Pair) {
    let cases = [
        ("host: a", default_port(pair)),
        ("host: a:8443", "8443"),
        ("host: [::1]", default_port(pair)),
        ("host: [::1]:81", "81"),
        ("host: a\nx-forwarded-port: 9", default_port(pair)),
        ("host: a:81\nx-forwarded-port: 9", "81"),
        ("host: a\nx-forwarded-proto: https", default_port(pair)),
    ];
    assert_ports(&Rig::start(pair).await, &cases).await;
}

async fn a_trusted_proxys_port_and_scheme_count(pair: Pair) {
    let rig = Rig::with(pair, "trusted_proxies = ['127.0.0.1']", "").await;
    let cases = [
        ("host: a:81\nx-forwarded-port: 9", "9"),
        (
            "host: a\nx-forwarded-proto: https\nx-forwarded-port: 9",
            "9",
        ),
        ("host: a:81\nx-forwarded-proto: https", "81"),
        ("host: a\nx-forwarded-proto: https", "443"),
        ("host: a\nx-forwarded-proto: http", "80"),
        ("host: a", default_port(pair)),
    ];
    assert_ports(&rig, &cases).await;
}
