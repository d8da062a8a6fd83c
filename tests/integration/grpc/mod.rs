//! Tests instances that speak HTTP/2, and gRPC on top of it.

pub mod peers;
mod web;

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::SeqCst;

use crate::support::{Port, Reply, Request, Service, Tagway, eventually, eventually_eq};
use crate::upstream_tls::Authority;
use peers::{Channel, serve};

const GRPC: &str = "/ proto=grpc";

async fn start(config: &str) -> (Tagway, Channel) {
    let tagway = Tagway::run()
        .config(&format!("h2c = true\n{config}"))
        .start()
        .await;
    let channel = Channel::to(&tagway).await;
    (tagway, channel)
}

pub async fn publish(tagway: &Tagway, service: &str, id: &str, address: SocketAddr, route: &str) {
    let known = tagway.instances(service).await.len();
    let instance = Service::at(service, id, address).tags(&[&format!("tagway.route={route}")]);
    tagway.register(&instance).await;
    tagway.wait_for_instances(service, known + 1).await;
}

#[tokio::test]
async fn all_four_kinds_of_call_keep_their_trailers_with_and_without_tls() {
    let ca = Authority::new();
    let (tagway, channel) = start(&ca.trusted()).await;
    for (proto, scheme, tls) in [
        ("grpc", "http", None),
        ("grpcs", "https", Some(ca.acceptor("inner", false))),
    ] {
        let route = format!("/{proto} proto={proto} strip=/{proto} host=inner");
        publish(&tagway, proto, proto, serve(proto, tls).await.0, &route).await;
        let call =
            async |method, messages| channel.call(&format!("/{proto}/{method}"), messages).await;

        let unary = call("Echo", &["a"]).await;
        assert_eq!(unary.headers["seen-uri"], format!("{scheme}://inner/Echo"));
        assert_eq!(unary.rest().await, ["a", "0", "done"]);
        assert_eq!(
            call("Split", &["a b"]).await.rest().await,
            ["a", "b", "0", "done"]
        );
        assert_eq!(
            call("Join", &["a", "b"]).await.rest().await,
            ["ab", "0", "done"]
        );
        let mut both_ways = channel.open(&format!("/{proto}/Echo")).await;
        both_ways.assert_echo().await;
        both_ways.assert_echo().await;
        assert_eq!(both_ways.close().rest().await, ["0", "done"]);
        assert_eq!(call("Missing", &["a"]).await.rest().await, ["5"]);
    }
}

#[tokio::test]
async fn http1_clients_reach_http2_instances() {
    let (tagway, (address, _)) = (Tagway::run().start().await, serve("a", None).await);
    publish(&tagway, "web", "web", address, "/web proto=h2c strip=/web").await;
    publish(&tagway, "rpc", "rpc", address, "/rpc proto=grpc").await;
    let reply = tagway.get("shop.test:81/web/a?b").reply().await;
    assert_eq!(reply.header("seen-uri"), Some("http://shop.test:81/a?b"));
    assert_eq!(
        tagway.get("/rpc").reply().await.header("seen-te"),
        Some("trailers")
    );
    let hostless = Reply::to_raw(tagway.address(), "GET /web HTTP/1.0\r\n\r\n").await;
    assert_eq!(
        hostless.header("seen-uri"),
        Some(&*format!("http://{address}/"))
    );
}

#[tokio::test]
async fn calls_are_balanced_one_by_one_and_share_connections() {
    let (tagway, channel) = start("[upstream]\nslow_start = '0s'").await;
    let (a, b) = (serve("a", None).await, serve("b", None).await);
    publish(&tagway, "rpc", "a", a.0, GRPC).await;
    publish(&tagway, "rpc", "b", b.0, GRPC).await;
    let mut calls = Vec::new();
    for _ in 0..40 {
        calls.push(channel.open("/Echo").await);
    }
    let instances: HashSet<_> = calls.iter().map(|call| &call.headers["instance"]).collect();
    assert_eq!(instances.len(), 2);
    assert_eq!(
        [a.1.accepted.load(SeqCst), b.1.accepted.load(SeqCst)],
        [1, 1]
    );
}

#[tokio::test]
async fn streams_outlive_a_deregistration_and_the_last_one_closes_the_connection() {
    let ca = Authority::new();
    let (tagway, channel) = start(&(ca.trusted() + "idle_timeout = '5m'")).await;
    let (old, counts) = serve("old", Some(ca.acceptor("127.0.0.1", false))).await;
    publish(&tagway, "rpc", "old", old, "/ proto=grpcs").await;
    let (first, mut second) = (channel.open("/Echo").await, channel.open("/Echo").await);

    publish(&tagway, "rpc", "new", serve("new", None).await.0, GRPC).await;
    tagway.deregister("rpc", "old").await;
    let draining = async || tagway.read("/v1/services/rpc").await["draining"][0]["id"] == "old";
    eventually("the old instance to drain", draining).await;
    assert_eq!(
        channel.call("/Echo", &["a"]).await.headers["instance"],
        "new"
    );
    assert_eq!(first.close().rest().await, ["0", "done"]);
    second.assert_echo().await;
    assert_eq!(second.close().rest().await, ["0", "done"]);
    eventually_eq("open connections", async || counts.open.load(SeqCst), 0).await;
}

#[tokio::test]
async fn a_call_that_was_not_processed_is_sent_again() {
    let ((tagway, channel), (address, counts)) = (start("").await, serve("a", None).await);
    publish(&tagway, "rpc", "a", address, GRPC).await;
    for fault in [&counts.to_turn_away, &counts.to_refuse] {
        fault.store(1, SeqCst);
        assert_eq!(
            channel.call("/Echo", &["a"]).await.rest().await,
            ["a", "0", "done"]
        );
        assert_eq!(fault.load(SeqCst), 0);
    }
    counts.to_refuse.store(100, SeqCst);
    assert_eq!(channel.call("/Echo", &["a"]).await.rest().await[0], "14");
    assert!(counts.to_refuse.load(SeqCst) >= 97);
}

#[tokio::test]
async fn our_own_errors_carry_a_grpc_status() {
    let ((tagway, channel), closed) = (start("").await, Port::reserve());
    let unrouted = channel.open("/Echo").await;
    assert_eq!(unrouted.headers["grpc-status"], "12");
    assert_eq!(unrouted.rest().await, ["12", "tagway: no route matches"]);

    publish(
        &tagway,
        "dead",
        "dead",
        closed.address(),
        "/dead proto=grpc",
    )
    .await;
    let refused = channel.call("/dead/Echo", &["a"]).await.rest().await;
    assert_eq!(
        refused,
        ["14", "tagway: the backend refused the connection"]
    );
    let failures = async || {
        tagway
            .metric_sum("requests_total", &["service=\"dead\"", "\"5"])
            .await
    };
    eventually_eq("counted failures", failures, 1.0).await;

    publish(&tagway, "rpc", "a", serve("a", None).await.0, GRPC).await;
    assert_eq!(channel.call("/Crash", &["a"]).await.rest().await[0], "14");
}

#[tokio::test]
async fn silence_is_bounded_by_the_stream_timeout_or_the_route() {
    let silent = ["4", "tagway: the backend did not answer in time"];
    for (config, route) in [
        ("timeout = '1h'\n[limits]\nstream_timeout = '300ms'", GRPC),
        ("timeout = '1h'", "/ proto=grpc timeout=300ms"),
    ] {
        let (tagway, channel) = start(config).await;
        publish(&tagway, "rpc", "a", serve("a", None).await.0, route).await;
        assert_eq!(channel.open("/Echo").await.rest().await, silent);
    }
}

#[tokio::test]
async fn a_stream_outlives_the_handover_to_a_new_proxy() {
    let (address, _) = serve("a", None).await;
    let service =
        format!("[[service]]\nname = 'rpc'\naddress = '{address}'\ntags = ['tagway.route={GRPC}']");
    let (mut tagway, channel) = start(&service).await;
    let mut stream = channel.open("/Echo").await;
    let mut old = tagway.upgrade(&[]).await;
    eventually("a GOAWAY", async || channel.is_going_away().await).await;
    let fresh = Channel::to(&tagway).await.call("/Echo", &["a"]).await;
    assert_eq!(fresh.rest().await, ["a", "0", "done"]);
    stream.assert_echo().await;
    assert_eq!(stream.close().rest().await, ["0", "done"]);
    assert!(old.exited().await.success());
}

#[tokio::test]
async fn a_silent_client_keeps_its_stream_while_the_instance_talks() {
    let (tagway, channel) = start("[limits]\nread_timeout = '2s'\nstream_timeout = '2s'").await;
    publish(
        &tagway,
        "rpc",
        "a",
        serve("a", None).await.0,
        "/ proto=grpc timeout=1m",
    )
    .await;
    let watched = channel.open("/Watch").await.rest().await;
    assert_eq!(watched[watched.len() - 2..], ["0", "done"]);
}

#[tokio::test]
async fn checks_speak_the_protocol_of_the_route() {
    let ca = Authority::new();
    let (tagway, _) = start(&ca.trusted()).await;
    let secure = || Some(ca.acceptor("inner", false));
    let https = crate::upstream_tls::serve(ca.acceptor("inner", false)).await;
    let health = "/grpc.health.v1.Health/Check";
    for (name, address, options, path, status) in [
        ("https", https, "proto=https host=inner", "/up", "200"),
        ("misnamed", https, "proto=https host=other", "/up", "503"),
        ("h2c", serve("a", None).await.0, "proto=h2c", "/up", "200"),
        (
            "grpc",
            serve("a", None).await.0,
            "proto=grpc",
            health,
            "200",
        ),
        (
            "grpcs",
            serve("a", secure()).await.0,
            "proto=grpcs host=inner",
            health,
            "200",
        ),
        (
            "sick",
            serve("sick", None).await.0,
            "proto=grpc",
            health,
            "503",
        ),
    ] {
        let tags = [
            format!("tagway.route={name}/ {options}"),
            format!("tagway.check={path}"),
        ];
        tagway
            .register(&Service::at(name, name, address).tags(&[&tags[0], &tags[1]]))
            .await;
        if status == "200" {
            let serving = async || {
                tagway
                    .instances(name)
                    .await
                    .pop()
                    .map(|mut one| one["serving"].take())
            };
            eventually_eq(name, serving, Some(true.into())).await;
        }
        tagway.wait_for_answerer(name, status).await;
    }
}
