//! Tests what a flow carries, where its replies come from, and its limits and records.

use std::fs;
use std::net::SocketAddr;

use serde_json::Value;

use super::{Client, Echo, ON_UDP, ROUTE, dropped, publish};
use crate::support::{Port, Tagway, eventually, eventually_eq, eventually_some};

#[tokio::test]
async fn datagrams_pass_whole_and_in_order_from_the_address_that_the_client_sent_to() {
    let listen = ["--listen-udp", "v4=0.0.0.0:0,v6=[::]:0"];
    let tagway = Tagway::run().args(&listen).start().await;
    let port = Port::reserve();
    let echo = Echo::start("echo", &port).await;
    let route = "tagway.route=listener=v4,v6 proto=UDP";
    publish(&tagway, echo.of("app", &[route])).await;
    for (listener, ip) in [
        ("v4", "127.0.0.1"),
        ("v4", "127.0.0.2"),
        ("v6", "127.0.0.2"),
        ("v6", "::1"),
    ] {
        let address = SocketAddr::new(ip.parse().unwrap(), tagway.listener(listener).port());
        let client = Client::to(address).await;
        for length in [0, 1, 1500, 65_507] {
            let datagram = Vec::from_iter((0..length).map(|it: u32| it as u8));
            assert!(
                client.ask(&datagram).await == datagram,
                "{address} {length}"
            );
        }
        for number in 0..100 {
            client.send([number]).await;
        }
        for number in 0..100 {
            assert_eq!(client.hear().await, [number]);
        }
    }
    assert_eq!(tagway.series("tagway_udp_flows").await, Some(4.0));
}

#[tokio::test]
async fn a_flow_is_logged_when_it_falls_idle_and_a_denied_datagram_is_only_counted() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("access.log");
    let launch = Tagway::run()
        .args(ON_UDP)
        .args(&["--access-log", path.to_str().unwrap()]);
    let tagway = launch.start().await;
    let (address, port) = (tagway.listener("udp"), Port::reserve());
    let denied = Client::between("127.0.0.9:0", address).await;
    denied.send("unrouted").await;
    eventually_eq("the drop", async || dropped(&tagway, "no_route").await, 1.0).await;

    let echo = Echo::start("echo", &port).await;
    let route = format!("{ROUTE} deny=127.0.0.9 timeout=1500ms");
    publish(&tagway, echo.of("app", &[&route])).await;
    denied.send("denied").await;
    eventually_eq("the drop", async || dropped(&tagway, "denied").await, 1.0).await;
    Client::to(address).await.send("note").await;
    assert_eq!(Client::to(address).await.who().await, "echo");

    let both_lines = async || {
        let text = fs::read_to_string(&path).ok()?;
        let lines = text
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok());
        Some(Vec::<Value>::from_iter(lines)).filter(|lines| lines.len() >= 2)
    };
    let mut lines = eventually_some("the flows to end", both_lines).await;
    lines.sort_by_key(|line| line["bytes_in"].as_u64());
    for (line, (bytes_in, bytes_out)) in lines.iter().zip([(3, 4), (4, 0)]) {
        assert!(
            line["protocol"] == "UDP" && line["instance"] == "echo",
            "{line}"
        );
        assert!(line["status"] == 200 && line["cause"].is_null(), "{line}");
        assert!(
            line["bytes_in"] == bytes_in && line["bytes_out"] == bytes_out,
            "{line}"
        );
    }
    assert_eq!((lines.len(), echo.count("")), (2, 2));
    assert_eq!(tagway.series("tagway_udp_flows").await, Some(0.0));
    let relayed = tagway.metric_sum("udp_flows_total", &["outcome=\"relayed\""]);
    assert_eq!(relayed.await, 2.0);
    assert_eq!(tagway.metric_sum("errors_total", &[]).await, 0.0);
}

#[tokio::test]
async fn at_the_limit_answered_flows_make_room_and_sessions_do_not() {
    let launch = Tagway::run().args(ON_UDP).config("[limits]\nudp_flows = 3");
    let tagway = launch.start().await;
    let (address, port) = (tagway.listener("udp"), Port::reserve());
    let echo = Echo::start("echo", &port).await;
    publish(&tagway, echo.of("app", &[ROUTE])).await;
    let mut clients = Vec::new();
    for _ in 0..100 {
        let client = Client::to(address).await;
        assert_eq!(client.who().await, "echo");
        clients.push(client);
    }
    assert_eq!(dropped(&tagway, "flow_limit").await, 0.0);
    assert_eq!(tagway.series("tagway_udp_flows").await, Some(3.0));

    let newcomer = Client::to(address).await;
    let is_turned_away = async || {
        for session in &clients[..3] {
            for _ in 0..2 {
                assert_eq!(session.who().await, "echo");
            }
        }
        newcomer.send("note").await;
        dropped(&tagway, "flow_limit").await > 0.0
    };
    eventually("a new flow to be turned away", is_turned_away).await;
    assert_eq!(echo.count("note"), 0);
}
