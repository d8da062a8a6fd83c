//! Tests interim (1xx) responses and trailers.

use super::rig::{Pair, Rig};

for_every_client!(a_length_on_a_reply_that_has_no_body_is_dropped);
for_every_pair!(
    continue_reaches_a_client_that_waits_for_it,
    early_hints_come_ahead_of_the_reply,
    request_trailers_pass,
    reply_trailers_pass,
    trailers_and_hints_get_past_no_header_rule,
    a_flood_of_interim_replies_is_a_502,
);

const TRAILERS: &str = "x-sum: 1\nx-outcome: partial";

async fn continue_reaches_a_client_that_waits_for_it(pair: Pair) {
    let rig = Rig::start(pair).await;
    let mut client = rig.client().await;
    for framing in ["content-length: 4", ""] {
        client.begin(&format!("POST /\nexpect: 100-continue\n{framing}"));
        let mut call = rig.instance.next().await;
        assert_eq!(call.head.get("expect"), Some("100-continue"));
        call.send("100", b"");
        assert_eq!(client.head().await.unwrap().status(), 100);
        client.send_part(b"body");
        client.end("");
        assert_eq!(call.answer("200", "stored").await, "body");
        let head = client.reply().await;
        assert!(!head.lists("connection", "close"), "{head:?}");
        assert_eq!(client.body().await.text(), "stored");
    }
}

async fn early_hints_come_ahead_of_the_reply(pair: Pair) {
    let rig = Rig::start(pair).await;
    let (mut client, mut call) = rig.ask("GET /").await;
    for link in ["</a.css>; rel=preload", "</b.js>; rel=preload"] {
        call.send(&format!("103\nlink: {link}"), b"");
        let hints = client.head().await.unwrap();
        assert_eq!((hints.status(), hints.get("link")), (103, Some(link)));
    }
    call.answer("200", "page").await;
    assert_eq!(client.success().await, "page");
    rig.assert_records(&[200]).await;
}

async fn request_trailers_pass(pair: Pair) {
    let rig = Rig::start(pair).await;
    let mut client = rig.client().await;
    for (announced, body) in [
        ("trailer: x-sum, x-outcome", "body"),
        ("", "body"),
        ("", ""),
    ] {
        client.begin(&format!("POST /\n{announced}"));
        if !body.is_empty() {
            client.send_part(body.as_bytes());
        }
        client.end(TRAILERS);
        let mut call = rig.instance.next().await;
        let received = call.body().await;
        assert_eq!(received.text(), body);
        assert_eq!(received.trailers.get("x-sum"), Some("1"));
        assert_eq!(received.trailers.get("x-outcome"), Some("partial"));
        call.answer("200", "stored").await;
        assert_eq!(client.success().await, "stored");
    }
}

async fn reply_trailers_pass(pair: Pair) {
    let rig = Rig::start(pair).await;
    let mut client = rig.client().await;
    for (announced, body) in [
        ("trailer: x-sum, x-outcome", "body"),
        ("", "body"),
        ("", ""),
    ] {
        client.send("GET /\nte: trailers", b"");
        let mut call = rig.instance.next().await;
        call.begin(&format!("200\n{announced}"));
        if !body.is_empty() {
            call.send_part(body.as_bytes());
        }
        call.end(TRAILERS);
        call.keep();
        assert_eq!(client.reply().await.status(), 200);
        let received = client.body().await;
        assert_eq!(received.text(), body);
        assert_eq!(received.trailers.get("x-sum"), Some("1"));
        assert_eq!(received.trailers.get("x-outcome"), Some("partial"));
    }
}

async fn trailers_and_hints_get_past_no_header_rule(pair: Pair) {
    let filter = "[filter.h]\ntype = 'headers'\nrequest.X-Admin = ''\nresponse.X-Internal = ''";
    let rig = Rig::with(pair, filter, "use=h").await;
    let mut client = rig.client().await;
    client.begin("POST /\nte: trailers");
    client.send_part(b"body");
    client.end("x_admin: 1\nx-forwarded-for: 10.0.0.1\nauthorization: a\nx-sum: 1");
    let mut call = rig.instance.next().await;
    let only_the_sum = [("x-sum".to_owned(), "1".to_owned())];
    assert_eq!(call.body().await.trailers.fields, only_the_sum);

    call.send("103\nx-internal: 1", b"");
    assert_eq!(client.head().await.unwrap().get("x-internal"), None);
    call.begin("200");
    call.end("x-internal: 1\nx-sum: 1");
    assert_eq!(client.reply().await.status(), 200);
    assert_eq!(client.body().await.trailers.fields, only_the_sum);
}

async fn a_flood_of_interim_replies_is_a_502(pair: Pair) {
    let rig = Rig::start(pair).await;
    let (mut client, mut call) = rig.ask("GET /").await;
    let hint = format!("103\nlink: {}", "a".repeat(8000));
    for _ in 0..40 {
        call.send(&hint, b"");
    }
    client.reply().await.assert_own(502);
}

async fn a_length_on_a_reply_that_has_no_body_is_dropped(pair: Pair) {
    let rig = Rig::start(pair).await;
    let (mut client, mut call) = rig.ask("GET /").await;
    for status in [103, 204] {
        let head = format!("HTTP/1.1 {status} X\r\nContent-Length: 5\r\n\r\n");
        call.socket().write(head);
        let head = client.head().await.unwrap();
        assert_eq!((head.status(), head.get("content-length")), (status, None));
    }
}
