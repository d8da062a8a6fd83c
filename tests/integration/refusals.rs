//! Tests requests that tagway must refuse, or cut off once they have begun.

use std::convert::Infallible;
use std::time::Duration;

use reqwest::{Body, Method};

use crate::support::eventually_eq;
use crate::support::{App, Backend, Breaker, Chat, Puppet, Reply, Request, Service, Tagway};

const ROUTE: &[&str] = &["tagway.route=/"];

#[tokio::test]
async fn a_body_over_the_limit_is_413_with_a_length_or_in_chunks() {
    let tagway = Tagway::run().config("[limits]\nbody_size = '1KiB'");
    let (tagway, backend) = (tagway.start().await, Backend::start("a"));
    tagway.publish("shop", &backend, ROUTE).await;
    let status = async |body: Body| {
        let request = tagway.request(Method::POST, "/").body(body);
        request.reply().await.status
    };
    let in_chunks = |size: usize| {
        let chunks = [vec![b'x'; 512], vec![b'x'; size - 512]];
        Body::wrap_stream(futures::stream::iter(chunks.map(Ok::<_, Infallible>)))
    };

    // The request is refused for its `Content-Length`, before any of the body is sent.
    let head = "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1025\r\nConnection: close\r\n\r\n";
    assert_eq!(Reply::to_raw(tagway.address(), head).await.status, 413);
    assert_eq!(backend.replies(), 0);
    assert_eq!(status(vec![b'x'; 1024].into()).await, 200);
    assert_eq!(status(in_chunks(1024)).await, 200);
    assert_eq!(status(in_chunks(1025)).await, 413);
}

#[tokio::test]
async fn a_full_instance_is_passed_over_and_a_full_pool_is_503() {
    let tagway = Tagway::run().config("[upstream]\nmax_requests = 2");
    let (tagway, puppet) = (tagway.start().await, Puppet::listen().await);
    let full = Service::at("shop", "full", puppet.address()).tags(ROUTE);
    tagway.register(&full).await;
    tagway.wait_for_instances("shop", 1).await;
    let requests = [(); 2].map(|()| tokio::spawn(tagway.get("/").send()));
    let connections = [puppet.accept().await, puppet.accept().await];
    let refusal = tagway.get("/").reply().await;
    assert_eq!(refusal.status, 503);
    assert!(refusal.header("proxy-status").is_some());

    let spare = Backend::start("spare");
    tagway.publish("shop", &spare, ROUTE).await;
    for _ in 0..30 {
        assert_eq!(tagway.answerer("/").await, "spare");
    }
    for mut connection in connections {
        connection.answer().await;
    }
    for request in requests {
        assert_eq!(request.await.unwrap().unwrap().status(), 200);
    }
}

#[tokio::test]
async fn a_silent_websocket_is_bound_by_the_stream_timeout_alone() {
    let limits = "[limits]\nread_timeout = '300ms'\nstream_timeout = '4s'";
    let tagway = Tagway::run().config(limits).start().await;
    let app = App::start("a", &[]).await;
    let instance = app
        .instance_of("shop")
        .tags(&["tagway.route=/ timeout=300ms"]);
    tagway.register(&instance).await;
    tagway.wait_for_instances("shop", 1).await;

    let mut chat = Chat::open(tagway.address()).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    chat.assert_echo().await;
    chat.closed().await;
}

#[tokio::test]
async fn a_route_that_leads_back_to_the_proxy_ends_in_508() {
    let tagway = Tagway::run().start().await;
    let itself = Service::at("shop", "itself", tagway.address()).tags(ROUTE);
    tagway.register(&itself).await;
    tagway.wait_for_instances("shop", 1).await;
    assert_eq!(tagway.get("/").reply().await.status, 508);
    let in_flight = async || tagway.instances("shop").await[0]["in_flight"].clone();
    eventually_eq("the requests in flight", in_flight, 0).await;
}

#[tokio::test]
async fn ambiguous_framing_never_reaches_a_backend() {
    let tagway = Tagway::run().start().await;
    let backend = Breaker::start("HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n").await;
    let instance = Service::at("shop", "a", backend.address).tags(ROUTE);
    tagway.register(&instance).await;
    tagway.wait_for_instances("shop", 1).await;
    let status = async |version: &str, framing: &str| {
        let head = format!("POST / HTTP/{version}\r\nHost: a\r\nConnection: close\r\n{framing}");
        let request = format!("{head}\r\n\r\n0\r\n\r\n");
        Reply::to_raw(tagway.address(), &request).await.status
    };

    let mut let_through = Vec::new();
    for (version, framing) in [
        ("1.1", "Transfer-Encoding: chunked\r\nContent-Length: 5"),
        ("1.1", "Content-Length: 5\r\nTransfer-Encoding: chunked"),
        ("1.1", "Content-Length: 5\r\nContent-Length: 4"),
        ("1.1", "Content-Length: 5, 4"),
        ("1.1", "Content-Length: +5"),
        ("1.1", "Content-Length: -5"),
        ("1.1", "Content-Length: 0x5"),
        ("1.1", "Content-Length : 5"),
        ("1.1", "Transfer-Encoding: identity"),
        ("1.1", "Transfer-Encoding: xchunked"),
        ("1.1", "Transfer-Encoding: gzip, chunked"),
        ("1.1", "Transfer-Encoding: chunked, gzip"),
        ("1.1", "Transfer-Encoding: chunked, chunked"),
        (
            "1.1",
            "Transfer-Encoding: gzip\r\nTransfer-Encoding: chunked",
        ),
        ("1.1", "Transfer-Encoding:\r\n chunked"),
        ("1.0", "Transfer-Encoding: chunked"),
    ] {
        let status = status(version, framing).await;
        if !matches!(status, 400..=499 | 501) {
            let_through.push((version, framing, status));
        }
    }
    assert_eq!(let_through, []);
    assert_eq!(backend.requests(), 0);
    assert_eq!(status("1.1", "Content-Length: 5").await, 204);
}
