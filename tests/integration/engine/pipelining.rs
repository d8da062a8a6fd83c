//! Tests pipelining: requests that are sent before the previous one has been answered.

use super::rig::{Pair, Rig, Socket};

const GET: &str = "GET /get HTTP/1.1\r\nHost: a\r\n\r\n";
const POST: &str = "POST /post HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nhi";
const CHUNKED: &str =
    "PUT /put HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n";

for_both_instances!(
    requests_in_one_write_are_answered_in_order,
    requests_are_all_answered_after_a_half_close,
    a_half_close_is_no_leaving_after_a_reply_of_our_own_either,
    a_request_that_comes_while_another_waits_is_answered,
    a_crlf_after_a_post_is_passed_over,
);

/// Asserts that `request` is the next at the instance, and its reply the next at the client.
async fn expect_served(rig: &Rig, client: &mut Socket, request: &str) {
    let call = rig.instance.next().await;
    let start = call.head.start.clone();
    assert!(request.starts_with(&start), "{start} for {request:?}");
    let body = if request == GET { "" } else { "hi" };
    assert_eq!(call.answer("200", &start).await, body);
    let (head, text) = client.reply().await;
    assert_eq!((head.status(), text), (200, start));
}

async fn requests_in_one_write_are_answered_in_order(pair: Pair) {
    let rig = Rig::start(pair).await;
    let mut client = rig.socket().await;
    let requests = [GET, GET, POST, GET, CHUNKED, POST, CHUNKED].repeat(10);
    client.write(requests.concat());
    for request in &requests {
        expect_served(&rig, &mut client, request).await;
    }
    rig.assert_records(&vec![200; requests.len()]).await;
}

async fn requests_are_all_answered_after_a_half_close(pair: Pair) {
    let rig = Rig::start(pair).await;
    let mut client = rig.socket().await;
    let requests = [GET, POST, CHUNKED, GET];
    client.write(requests.concat());
    client.half_close();
    for request in requests {
        expect_served(&rig, &mut client, request).await;
    }
    client.expect_close().await;
}

async fn a_half_close_is_no_leaving_after_a_reply_of_our_own_either(pair: Pair) {
    let rig = Rig::start(pair).await;
    let mut client = rig.socket().await;
    client.write(["OPTIONS * HTTP/1.1\r\nHost: a\r\n\r\n", GET].concat());
    client.half_close();
    assert_eq!(client.reply().await.0.status(), 200);
    expect_served(&rig, &mut client, GET).await;
}

async fn a_request_that_comes_while_another_waits_is_answered(pair: Pair) {
    let rig = Rig::start(pair).await;
    for first in [GET, POST, CHUNKED] {
        let mut client = rig.socket().await;
        client.write(first);
        let waiting = rig.instance.next().await;
        client.write(POST);
        // A round trip through tagway, in which it sees the second request.
        rig.tagway.wait_until_ready().await;
        waiting.answer("200", "first").await;
        assert_eq!(client.reply().await.1, "first");
        expect_served(&rig, &mut client, POST).await;
    }
}

async fn a_crlf_after_a_post_is_passed_over(pair: Pair) {
    let rig = Rig::start(pair).await;
    for (with_post, while_waiting, after_reply) in
        [("\r\n", "", ""), ("", "\r\n", ""), ("", "", "\r\n")]
    {
        let mut client = rig.socket().await;
        client.write([POST, with_post].concat());
        let waiting = rig.instance.next().await;
        client.write(while_waiting);
        // A round trip through tagway, in which it sees the CRLF.
        rig.tagway.wait_until_ready().await;
        assert_eq!(waiting.answer("200", "posted").await, "hi");
        assert_eq!(client.reply().await.1, "posted");
        client.write([after_reply, GET].concat());
        expect_served(&rig, &mut client, GET).await;
    }
    rig.assert_records(&[200; 6]).await;
}
