//! Tests that a request is counted once and logged once, however it ends.

use super::rig::{Pair, Rig};

for_every_client!(
    connect_is_405,
    a_head_over_the_size_limit_is_431,
    three_hundred_headers_are_served_and_over_a_thousand_are_431,
    a_client_that_leaves_before_the_reply_is_499,
);

/// Ends with a request that is served, by which time any second record would have been made.
async fn assert_only_records(rig: &Rig, statuses: &[u16]) {
    rig.assert_records(statuses).await;
    let (mut client, call) = rig.ask("GET /last").await;
    assert_eq!(call.head.start, "GET /last");
    call.answer("200", "").await;
    client.success().await;
    rig.assert_records(&[statuses, &[200]].concat()).await;
}

async fn assert_each_refused(rig: &Rig, requests: &[&str], status: u16) {
    for (index, request) in requests.iter().enumerate() {
        println!("sending {request:.80?}");
        let mut client = rig.socket().await;
        client.write(request);
        client.reply().await.0.assert_own(status);
        rig.log_lines(index + 1).await;
    }
    assert_only_records(rig, &vec![status; requests.len()]).await;
}

async fn refusals(rig: &Rig, reason: &str) -> f64 {
    let label = format!("reason=\"{reason}\"");
    rig.tagway
        .metric_sum("connections_refused_total", &[&label])
        .await
}

#[tokio::test]
async fn a_malformed_head_is_400() {
    let requests = [
        "GET /% HTTP/1.1\r\nHost: a\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: user@a\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: a\r\nNo colon\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: a\r\nX: a\0b\r\n\r\n",
        "GET info/x HTTP/1.1\r\nHost: a\r\n\r\n",
        "GET / NONSENSE\r\n\r\n",
    ];
    assert_each_refused(&Rig::start(Pair::HTTP1).await, &requests, 400).await;
}

#[tokio::test]
async fn ambiguous_framing_is_400() {
    let requests = [
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Content-Length: 5\r\nContent-Length: 4",
        "Content-Length: +5",
        "Content-Length: 99999999999999999999",
    ]
    .map(|framing| format!("POST / HTTP/1.1\r\nHost: a\r\n{framing}\r\n\r\n0\r\n\r\n"));
    let requests = requests.each_ref().map(String::as_str);
    assert_each_refused(&Rig::start(Pair::HTTP1).await, &requests, 400).await;
}

#[tokio::test]
async fn another_protocol_is_400_and_a_refused_connection() {
    let rig = Rig::start(Pair::HTTP1).await;
    let tls_handshake = "\x16\x03\x01";
    assert_each_refused(&rig, &[tls_handshake], 400).await;
    assert_eq!(refusals(&rig, "not_http").await, 1.0);
}

#[tokio::test]
async fn a_head_that_stalls_is_408_and_a_refused_connection() {
    let rig = Rig::with(Pair::HTTP1, "[limits]\nheader_timeout = '300ms'", "").await;
    assert_each_refused(&rig, &["GE", "GET / HTTP/1.1\r\nHost: a\r\n"], 408).await;
    assert_eq!(refusals(&rig, "header_timeout").await, 2.0);
}

#[tokio::test]
async fn a_head_that_never_ends_is_431_and_a_refused_connection() {
    let rig = Rig::with(Pair::HTTP1, "[limits]\nheader_size = '4KiB'", "").await;
    let filler = "x".repeat(5000);
    let request = format!("GET / HTTP/1.1\r\nHost: a\r\nX: {filler}");
    assert_each_refused(&rig, &[&request], 431).await;
    assert_eq!(refusals(&rig, "header_size").await, 1.0);
}

#[tokio::test]
async fn a_connection_that_sends_no_request_has_no_record() {
    let rig = Rig::start(Pair::HTTP1).await;
    for bytes in ["", "\r\n"] {
        let mut client = rig.socket().await;
        client.write(bytes);
        client.half_close();
        client.expect_close().await;
    }
    assert_only_records(&rig, &[]).await;
}

async fn connect_is_405(pair: Pair) {
    let rig = Rig::start(pair).await;
    let (mut client, target) = (rig.client().await, rig.instance.address);
    client.send(&format!("CONNECT {target}\nhost: {target}"), b"");
    client.reply().await.assert_own(405);
    assert_only_records(&rig, &[405]).await;
}

async fn a_head_over_the_size_limit_is_431(pair: Pair) {
    let rig = Rig::with(pair, "[limits]\nheader_size = '4KiB'", "").await;
    let mut client = rig.client().await;
    client.send(&format!("GET /\nx: {}", "x".repeat(5000)), b"");
    client.reply().await.assert_own(431);
    assert_only_records(&rig, &[431]).await;
}

async fn three_hundred_headers_are_served_and_over_a_thousand_are_431(pair: Pair) {
    let fields = |count| String::from_iter((0..count).map(|n| format!("\nx{n}: a")));
    let rig = Rig::start(pair).await;
    let (mut client, call) = rig.ask(&format!("GET /{}", fields(300))).await;
    assert!((0..300).all(|n| call.head.get(&format!("x{n}")) == Some("a")));
    call.answer("200", "").await;
    client.success().await;
    rig.log_lines(1).await;
    client.send(&format!("GET /{}", fields(1001)), b"");
    client.reply().await.assert_own(431);
    assert_only_records(&rig, &[200, 431]).await;
}

async fn a_client_that_leaves_before_the_reply_is_499(pair: Pair) {
    let rig = Rig::start(pair).await;
    let cases = [(false, false), (false, true), (true, false), (true, true)];
    for (index, (is_uploading, resets)) in cases.into_iter().enumerate() {
        let mut client = rig.client().await;
        if is_uploading {
            client.begin("POST /\ncontent-length: 100");
            client.send_part(b"part");
        } else {
            client.send("GET /", b"");
        }
        let _call = rig.instance.next().await;
        if resets {
            client.reset();
        } else {
            drop(client);
        }
        assert_eq!(rig.log_lines(index + 1).await[index]["service"], "app");
    }
    assert_only_records(&rig, &[499; 4]).await;
}
