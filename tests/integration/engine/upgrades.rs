//! Tests protocol upgrades, which turn the connection into a tunnel.

use super::rig::{Call, Pair, Rig, Socket};

fn request(method: &str, protocol: &str, fields: &str) -> String {
    let upgrade = format!("Connection: Upgrade\r\nUpgrade: {protocol}\r\n");
    format!("{method} / HTTP/1.1\r\nHost: a\r\n{upgrade}{fields}\r\n")
}

fn switch(protocol: &str) -> String {
    let upgrade = format!("Connection: Upgrade\r\nUpgrade: {protocol}\r\n");
    format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}\r\n")
}

/// Sends `bytes`, and asserts that the instance is asked for `protocol`.
async fn ask(rig: &Rig, bytes: &str, protocol: &str) -> (Socket, Call) {
    let mut client = rig.socket().await;
    client.write(bytes);
    let call = rig.instance.next().await;
    assert_eq!(call.head.get("upgrade"), Some(protocol), "{:?}", call.head);
    assert!(call.head.lists("connection", "upgrade"), "{:?}", call.head);
    (client, call)
}

async fn expect_switch(client: &mut Socket, protocol: &str) {
    let (head, _) = client.reply().await;
    assert_eq!((head.status(), head.get("upgrade")), (101, Some(protocol)));
    assert!(head.lists("connection", "upgrade"), "{head:?}");
}

async fn tunnel(rig: &Rig, protocol: &str) -> (Socket, Call) {
    let (mut client, mut call) = ask(rig, &request("GET", protocol, ""), protocol).await;
    call.socket().write(switch(protocol));
    expect_switch(&mut client, protocol).await;
    (client, call)
}

#[tokio::test]
async fn any_protocol_is_tunnelled_whatever_the_method() {
    let rig = Rig::start(Pair::HTTP1).await;
    for (method, protocol, fields, body) in [
        ("GET", "websocket", "", ""),
        ("GET", "DERP", "", ""),
        ("POST", "SPDY/3.1", "", ""),
        ("POST", "mesh-control", "Content-Length: 0\r\n", ""),
        ("POST", "tcp", "Content-Length: 2\r\n", "{}"),
    ] {
        let bytes = request(method, protocol, fields) + body;
        let (mut client, mut call) = ask(&rig, &bytes, protocol).await;
        assert_eq!(call.body().await.text(), body);
        call.socket().write(switch(protocol));
        expect_switch(&mut client, protocol).await;
        for message in ["ping", "GET / HTTP/1.1\r\n\r\n", "0\r\n\r\n"] {
            client.write(message);
            call.socket().expect(message).await;
            call.socket().write(message);
            client.expect(message).await;
        }
    }
}

#[tokio::test]
async fn bytes_right_behind_either_head_go_through_the_tunnel() {
    let rig = Rig::start(Pair::HTTP1).await;
    for (method, protocol) in [("GET", "websocket"), ("POST", "mesh-control")] {
        let bytes = request(method, protocol, "") + "from the client";
        let (mut client, mut call) = ask(&rig, &bytes, protocol).await;
        call.socket().write(switch(protocol) + "from the instance");
        expect_switch(&mut client, protocol).await;
        client.expect("from the instance").await;
        call.socket().expect("from the client").await;
    }
}

async fn half_close(first: &mut Socket, second: &mut Socket) {
    first.write("question");
    first.half_close();
    second.expect("question").await;
    second.expect_close().await;
    second.write("answer");
    first.expect("answer").await;
    second.half_close();
    first.expect_close().await;
}

#[tokio::test]
async fn a_half_close_from_either_side_is_passed_on() {
    let rig = Rig::start(Pair::HTTP1).await;
    for protocol in ["websocket", "tcp"] {
        let (mut client, mut call) = tunnel(&rig, protocol).await;
        half_close(&mut client, call.socket()).await;
        let (mut client, mut call) = tunnel(&rig, protocol).await;
        half_close(call.socket(), &mut client).await;
    }
}

/// Requests inside an h2c tunnel would meet no route and no guard.
#[tokio::test]
async fn h2c_is_not_passed_on() {
    let rig = Rig::start(Pair::HTTP1).await;
    for offer in ["h2c", "H2C", "websocket, h2c", "h2c\r\nUpgrade: tcp"] {
        let mut client = rig.socket().await;
        let settings = "Connection: HTTP2-Settings\r\nHTTP2-Settings: AA\r\n";
        client.write(request("GET", offer, settings));
        let call = rig.instance.next().await;
        assert!(!call.head.lists("upgrade", "h2c"), "{:?}", call.head);
        assert_eq!(call.head.get("http2-settings"), None);
        call.answer("200", "plain").await;
        assert_eq!(client.reply().await.1, "plain");
    }
}

#[tokio::test]
async fn bytes_behind_a_declined_upgrade_are_the_next_request() {
    let rig = Rig::start(Pair::HTTP1).await;
    let next = "GET /a/../next HTTP/1.1\r\nHost: a\r\nX-Real-Ip: 192.0.2.1\r\n\r\n";
    for (protocol, status) in [("websocket", "200"), ("websocket", "426"), ("tcp", "403")] {
        let (mut client, call) = ask(&rig, &(request("GET", protocol, "") + next), protocol).await;
        call.answer(status, "declined").await;
        assert_eq!(client.reply().await.1, "declined");
        // A tunnel would have left the path and the forged address as they were.
        let call = rig.instance.next().await;
        assert_eq!(call.head.start, "GET /next");
        assert_eq!(call.head.get("x-real-ip"), Some("127.0.0.1"));
        call.answer("200", "next").await;
        assert_eq!(client.reply().await.1, "next");
    }
}

#[tokio::test]
async fn bytes_behind_a_declined_upgrade_that_are_no_request_reach_no_instance() {
    let rig = Rig::start(Pair::HTTP1).await;
    let bytes = request("GET", "websocket", "") + "\x01\x02 frame";
    let (mut client, mut call) = ask(&rig, &bytes, "websocket").await;
    call.send("426", b"declined");
    assert_eq!(client.reply().await.1, "declined");
    client.reply().await.0.assert_own(400);
    call.socket().half_close();
    call.socket().expect_close().await;
}
