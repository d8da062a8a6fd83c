//! Tests flows through deploys, drains, refusals and a stop.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::sleep;

use super::{Client, Echo, ON_UDP, ROUTE, dropped, publish};
use crate::support::{
    Consul, Knot, Port, Process, Service, Signal, Tagway, eventually, eventually_eq, tool,
};

/// A query for the address of `www.shop.test`.
const QUERY: &[u8] = b"id\0\0\0\x01\0\0\0\0\0\0\x03www\x04shop\x04test\0\0\x01\0\x01";

/// Starts and registers a DNS server whose answer ends in `version`.
async fn deploy(consul: &Consul, route: &str, version: u8) -> Knot {
    let records = format!("www A 10.0.0.{version}");
    let knot = Knot::start(Port::reserve(), &[("shop.test", &records)], None).await;
    let service = Service::at("dns", &format!("v{version}"), knot.address());
    consul.register(&service.tags(&[route])).await;
    knot
}

/// The version of the server that answers. A lost query fails the test.
async fn version(client: &Client) -> u8 {
    *client.ask(QUERY).await.last().unwrap()
}

async fn version_from_new_port(address: SocketAddr) -> u8 {
    version(&Client::to(address).await).await
}

#[tokio::test]
async fn no_dns_query_is_lost_in_a_rolling_deploy() {
    let (consul, port) = (Consul::start().await, Port::reserve());
    let address = port.address();
    let listen = ["--listen-udp", &address.to_string()];
    let tagway = Tagway::run().consul(&consul).args(&listen).start().await;
    let route = format!("tagway.route=:{} proto=udp", port.number());
    let mut old = deploy(&consul, &route, 1).await;
    tagway.wait_for_instances("dns", 1).await;

    // dnsperf keeps one socket busy, and never asks again.
    let queries = tempfile::NamedTempFile::new().unwrap();
    fs::write(&queries, "www.shop.test A\n").unwrap();
    let mut command = Command::new(tool("dnsperf"));
    command.args(["-s", "127.0.0.1", "-p", &port.number().to_string()]);
    command.args(["-Q", "500", "-l", "120", "-t", "20", "-d"]);
    command.arg(queries.path());
    let mut dnsperf = Process::spawn(command);
    let is_busy = async || tagway.metric_sum("udp_datagrams_total", &[]).await > 20.0;
    eventually("dnsperf to ask", is_busy).await;

    let is_done = AtomicBool::new(false);
    let from_new_ports = async {
        while !is_done.load(Ordering::Relaxed) {
            version_from_new_port(address).await;
            sleep(Duration::from_millis(2)).await;
        }
    };
    let rolling = async {
        let resolver = Client::to(address).await;
        for next in 2..=4 {
            let new = deploy(&consul, &route, next).await;
            tagway.wait_for_instances("dns", 2).await;
            assert_eq!(version(&resolver).await.min(next - 1), next - 1);
            consul.deregister(&format!("v{}", next - 1)).await;
            tagway.wait_for_instances("dns", 1).await;
            assert_eq!(version(&resolver).await, next);
            let draining = async || tagway.metric_sum("draining_requests", &[]).await;
            eventually_eq("the flows to leave", draining, 0.0).await;
            old.process.kill();
            old = new;
        }
        is_done.store(true, Ordering::Relaxed);
    };
    tokio::join!(from_new_ports, rolling);

    // An interrupted dnsperf does not wait for the query that it has just sent, or count it as lost.
    dnsperf.signal(Signal::SIGINT);
    dnsperf.exited().await;
    let report = dnsperf.log();
    let number = |label: &str| -> u64 {
        let rest = report.split_once(label).map(|(_, rest)| rest);
        let word = rest.and_then(|rest| rest.split_whitespace().next());
        word.map_or(0, |word| word.parse().unwrap())
    };
    assert!(number("Queries completed:") > 10, "{report}");
    assert_eq!(number("Queries lost:"), 0, "{report}");
    let datagrams = async |direction| tagway.metric_sum("udp_datagrams_total", &[direction]).await;
    let unanswered =
        async || datagrams("direction=\"in\"").await - datagrams("direction=\"out\"").await;
    eventually_eq("the unanswered queries", unanswered, 0.0).await;
    assert_eq!(
        tagway.metric_sum("udp_dropped_datagrams_total", &[]).await,
        0.0
    );
    assert_eq!(tagway.metric_sum("ejections_total", &[]).await, 0.0);
}

#[tokio::test]
async fn a_dns_socket_follows_a_split_and_outlives_an_instance_that_stops_reading() {
    let consul = Consul::start().await;
    let tagway = Tagway::run().consul(&consul).args(ON_UDP).start().await;
    let register = async |version: u8, color: &str| {
        let records = format!("www A 10.0.0.{version}");
        let knot = Knot::start(Port::reserve(), &[("shop.test", &records)], None).await;
        let service = Service::at("dns", &format!("v{version}"), knot.address());
        consul.register(&service.tags(&[ROUTE, color])).await;
        knot
    };
    let (_blue, mut green) = (register(1, "blue").await, register(2, "green").await);
    tagway.wait_for_instances("dns", 2).await;
    let resolver = Client::to(tagway.listener("udp")).await;
    for (split, expected) in [("blue=100", 1), ("green=100", 2)] {
        tagway.command(&["split", "dns", split]).await.success();
        eventually_eq(split, async || version(&resolver).await, expected).await;
    }

    // The query meets an open port, so no ICMP error tells of its loss.
    let mut next = register(3, "green").await;
    tagway.wait_for_instances("dns", 3).await;
    green.process.kill();
    let _unread = std::net::UdpSocket::bind(green.address()).unwrap();
    resolver.send(QUERY).await;
    consul.deregister("v2").await;
    assert_eq!(resolver.hear().await.last(), Some(&3));

    next.process.signal(Signal::SIGSTOP);
    let is_listed = async || {
        resolver.send(QUERY).await;
        let problems = tagway.problems().await;
        problems.iter().any(|it| it["kind"] == "service-failing")
    };
    eventually("the silence to be listed", is_listed).await;
}

#[tokio::test]
async fn a_session_stays_through_a_drain_and_a_one_way_flow_moves_at_once() {
    let config = |timeout| format!("drain_timeout = '{timeout}'");
    let mut tagway = Tagway::run()
        .args(ON_UDP)
        .config(&config("5m"))
        .start()
        .await;
    let (address, ports) = (tagway.listener("udp"), [Port::reserve(), Port::reserve()]);
    let old = Echo::start("old", &ports[0]).await;
    let new = Echo::start("new", &ports[1]).await;
    publish(&tagway, old.of("app", &[ROUTE])).await;
    let (session, one_way) = (Client::to(address).await, Client::to(address).await);
    assert_eq!(session.who().await, "old");
    one_way.send("hold").await;
    eventually("the datagram", async || old.count("hold") == 1).await;

    publish(&tagway, new.of("app", &[ROUTE])).await;
    tagway.deregister("app", "old").await;
    tagway.wait_for_instances("app", 1).await;
    assert_eq!(Client::to(address).await.who().await, "new");
    assert_eq!(session.who().await, "old");
    assert_eq!(one_way.who().await, "new");
    // A reply that was still due comes through after the move.
    Client::to(old.address).await.send("release").await;
    assert_eq!(one_way.hear().await, b"held");

    tagway.replace_config(&config("100ms"));
    eventually_eq("the session to move", async || session.who().await, "new").await;

    // A stop waits for a reply that is due, and not for idle flows.
    tagway.replace_config(&config("5m"));
    let reloads = async || tagway.process.log().matches("config reloaded").count();
    eventually_eq("the reloads", reloads, 2).await;
    session.send("hold").await;
    eventually("the datagram", async || new.count("hold") == 1).await;
    tagway.process.signal(Signal::SIGTERM);
    tagway.wait_for_log("draining").await;
    Client::to(new.address).await.send("release").await;
    assert_eq!(session.hear().await, b"held");
    assert!(tagway.process.exited().await.success());
}

#[tokio::test]
async fn a_refusal_ejects_the_instance_and_only_what_it_refused_is_sent_again() {
    let launch = Tagway::run()
        .args(ON_UDP)
        .config("[upstream]\nslow_start = '0s'");
    let tagway = launch.start().await;
    let (address, ports) = (tagway.listener("udp"), [Port::reserve(), Port::reserve()]);
    let mut first = Echo::start("first", &ports[0]).await;
    let mut second = Echo::start("second", &ports[1]).await;
    publish(&tagway, first.of("app", &[ROUTE])).await;
    let client = Client::to(address).await;
    assert_eq!(client.who().await, "first");
    publish(&tagway, second.of("app", &[ROUTE])).await;
    client.send("note").await;
    eventually("the datagram", async || first.count("note") == 1).await;

    first.stop().await;
    for datagram in ["note", "1", "2", "3"] {
        client.send(datagram).await;
    }
    for expected in ["1", "2", "3"] {
        assert_eq!(client.hear().await, expected.as_bytes());
    }
    assert_eq!(second.count("note"), 1);
    assert!(tagway.metric_sum("ejections_total", &[]).await >= 1.0);
    let new_flow = async || Client::to(address).await.who().await;
    for _ in 0..20 {
        assert_eq!(new_flow().await, "second");
    }

    let mut first = Echo::start("first", &ports[0]).await;
    eventually_eq("the instance to come back", new_flow, "first").await;
    assert_eq!(
        tagway.metric_sum("udp_dropped_datagrams_total", &[]).await,
        0.0
    );

    first.stop().await;
    second.stop().await;
    for _ in 0..200 {
        Client::to(address).await.send("who").await;
    }
    tagway
        .wait_for_problem(&["app", "connection refused"])
        .await;
    assert!(dropped(&tagway, "no_instance").await > 0.0);
}
