//! The fast path: that it does what the general one does, and hands over what it cannot do.

mod cases;
mod differential;
mod message;

use std::net::SocketAddr;

use tokio::net::TcpListener;

use crate::support::{Backend, Puppet, Service, Tagway, Wire, eventually, in_time};

async fn start(fast: bool, config: &str) -> Tagway {
    let flag = format!("--fast-path={fast}");
    Tagway::run().config(config).args(&[&flag]).start().await
}

async fn general_attempts(tagway: &Tagway) -> f64 {
    let attempts = tagway.series("tagway_general_path_attempts_total").await;
    attempts.unwrap()
}

fn service_at(address: SocketAddr) -> String {
    format!("[[service]]\nname = 'app'\naddress = '{address}'\ntags = ['tagway.route=/']")
}

#[tokio::test]
async fn what_has_come_of_a_slow_reply_is_passed_on() {
    for fast in [true, false] {
        let puppet = Puppet::listen().await;
        let config = format!("h2c = true\n{}", service_at(puppet.address()));
        let tagway = start(fast, &config).await;
        drop(crate::support::client());
        let builder = || reqwest::Client::builder().no_proxy();
        for client in [builder(), builder().http2_prior_knowledge()] {
            let request = client
                .build()
                .unwrap()
                .get(format!("http://{}", tagway.address()));
            let (response, mut instance) =
                tokio::join!(in_time("the head", request.send()), async {
                    let mut instance = puppet.accept().await;
                    let head = "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\n";
                    instance.send(head).await;
                    instance
                });
            let mut response = response.unwrap();
            for byte in ["a", "b"] {
                instance.send(byte).await;
                assert_eq!(
                    in_time("a byte", response.chunk()).await.unwrap().unwrap(),
                    byte
                );
            }
        }
    }
}

#[tokio::test]
async fn a_body_that_has_not_come_yet_is_streamed_by_the_general_path() {
    let backend = Backend::start("app");
    let tagway = start(true, &service_at(backend.address())).await;
    let mut wire = Wire::open(tagway.address()).await;
    let head = "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 4\r\n\r\n";
    wire.send(&format!("{head}body")).await;
    wire.reply().await.success();
    assert_eq!(general_attempts(&tagway).await, 0.0);
    wire.send(&format!("{head}bo")).await;
    eventually("the head to go on", async || {
        general_attempts(&tagway).await == 1.0
    })
    .await;
}

#[tokio::test]
async fn a_retry_that_changes_path_keeps_its_body_and_meets_no_guard_twice() {
    let once = "[filter.once]\ntype = 'rate_limit'\nrequests = 1\nper = '1h'";
    let tagway = start(true, once).await;
    let (plain, h2c) = (
        Puppet::listen().await,
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let first = Service::at("app", "plain", plain.address());
    tagway
        .register(&first.tags(&["tagway.route=/ use=once"]))
        .await;
    tagway.wait_for_instances("app", 1).await;
    let mut wire = Wire::open(tagway.address()).await;
    wire.send(
        "PUT /a/../b HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: 4\r\n\r\nbody",
    )
    .await;
    let held = plain.accept().await;

    let second = Service::at("app", "h2c", h2c.local_addr().unwrap());
    tagway
        .register(&second.tags(&["tagway.route=/ use=once proto=h2c"]))
        .await;
    tagway.wait_for_instances("app", 2).await;
    drop(held);
    let (socket, _) = in_time("the retry", h2c.accept()).await.unwrap();
    let mut server = h2::server::handshake(socket).await.unwrap();
    let (mut request, mut responder) = server.accept().await.unwrap().unwrap();
    tokio::spawn(async move { server.accept().await.is_none() });
    assert_eq!(request.uri().path(), "/b");
    assert_eq!(
        in_time("the body", request.body_mut().data())
            .await
            .unwrap()
            .unwrap(),
        "body"
    );
    let reply = http::Response::builder()
        .header("content-length", 0)
        .body(());
    responder.send_response(reply.unwrap(), true).unwrap();
    assert_eq!(
        wire.reply().await.success().header("connection"),
        Some("close")
    );
}

#[tokio::test]
async fn a_kept_connection_that_speaks_out_of_turn_is_closed() {
    let puppet = Puppet::listen().await;
    let config = format!(
        "{}\n[upstream]\nidle_timeout = '1h'",
        service_at(puppet.address())
    );
    let tagway = start(true, &config).await;
    let mut wire = Wire::open(tagway.address()).await;
    wire.ask("/").await;
    let mut instance = puppet.accept().await;
    instance.answer().await;
    wire.reply().await.success();
    instance.answer().await;
    assert_eq!(instance.next_request().await, None);
}

#[tokio::test]
async fn a_switch_of_protocols_that_nobody_asked_for_is_refused() {
    let puppet = Puppet::listen().await;
    let tagway = Tagway::run()
        .config(&service_at(puppet.address()))
        .start()
        .await;
    let mut wire = Wire::open(tagway.address()).await;
    wire.ask("/").await;
    let mut instance = puppet.accept().await;
    instance
        .send("HTTP/1.1 101 Switching Protocols\r\n\r\n")
        .await;
    assert_eq!(wire.reply().await.status, 502);
}

#[tokio::test]
async fn a_reload_turns_the_fast_path_off() {
    let backend = Backend::start("app");
    let service = service_at(backend.address());
    let tagway = Tagway::run()
        .on_default_path()
        .config(&service)
        .start()
        .await;
    assert_eq!(tagway.answerer("a/").await, "app");
    assert_eq!(general_attempts(&tagway).await, 0.0);
    tagway.replace_config(&format!("fast_path = false\n{service}"));
    let is_off =
        async || tagway.answerer("a/").await == "app" && general_attempts(&tagway).await > 0.0;
    eventually("the general path", is_off).await;
}
