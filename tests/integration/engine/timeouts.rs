//! Tests which timeout applies, and which side is blamed when it passes.
//!
//! To show that a timeout does not apply, a test waits until it has ended a later exchange.

use super::rig::{Call, LARGE, Pair, Peer, Rig};

const EVENTS: &str = "200\ncontent-type: text/event-stream";
const SHORT_READ_TIMEOUT: &str = "[limits]\nread_timeout = '500ms'";

for_every_pair!(
    an_event_stream_outlasts_the_routes_timeout,
    an_event_stream_ends_at_the_stream_timeout,
    a_stalled_upload_gets_408_and_a_record_with_its_service,
    an_instance_that_does_not_read_is_timed_out_by_the_route_and_ejected,
    an_instance_that_pauses_reading_is_not_the_clients_fault,
);

async fn begin_reply(rig: &Rig, request: &str, reply: &str) -> (Peer, Call) {
    let (mut client, mut call) = rig.ask(request).await;
    call.begin(reply);
    call.send_part(b"data: 1\n\n");
    assert_eq!(client.reply().await.status(), 200);
    client.expect_part(b"data: 1\n\n").await;
    (client, call)
}

async fn begin_large_upload(rig: &Rig) -> (Peer, Call) {
    let mut client = rig.client().await;
    client.send("POST /large", &vec![0; LARGE]);
    (client, rig.instance.next().await)
}

async fn stall_an_upload(rig: &Rig, head: &str) {
    let mut client = rig.client().await;
    client.begin(head);
    client.send_part(b"part");
    let mut call = rig.instance.next().await;
    client.reply().await.assert_own(408);
    assert!(!call.body().await.is_whole);
}

async fn an_event_stream_outlasts_the_routes_timeout(pair: Pair) {
    let rig = Rig::with(pair, "timeout = '1s'", "").await;
    let with_charset = "200\ncontent-type: Text/Event-Stream; charset=utf-8";
    let streams = [
        begin_reply(&rig, "GET /\naccept: text/event-stream", EVENTS).await,
        begin_reply(&rig, "POST /\naccept: */*", EVENTS).await,
        begin_reply(&rig, "GET /", with_charset).await,
    ];
    let (mut ordinary, _call) = begin_reply(&rig, "GET /", "200\ncontent-type: text/plain").await;
    assert!(!ordinary.body().await.is_whole);
    for (mut client, mut call) in streams {
        call.send_part(b"data: 2\n\n");
        call.end("");
        assert_eq!(client.body().await.text(), "data: 2\n\n");
    }
}

async fn an_event_stream_ends_at_the_stream_timeout(pair: Pair) {
    let rig = Rig::with(pair, "[limits]\nstream_timeout = '500ms'", "").await;
    let (mut client, _call) = begin_reply(&rig, "GET /\naccept: */*", EVENTS).await;
    assert!(!client.body().await.is_whole);
}

async fn a_stalled_upload_gets_408_and_a_record_with_its_service(pair: Pair) {
    let rig = Rig::with(pair, SHORT_READ_TIMEOUT, "").await;
    stall_an_upload(&rig, "POST /stalls\ncontent-length: 100").await;
    let line = &rig.assert_records(&[408]).await[0];
    assert_eq!([&line["service"], &line["path"]], ["app", "/stalls"]);
    assert_eq!(rig.requests(&[r#"service="app""#]).await, 1);
}

async fn an_instance_that_does_not_read_is_timed_out_by_the_route_and_ejected(pair: Pair) {
    let rig = Rig::with_peer(pair, SHORT_READ_TIMEOUT, "timeout=700ms").await;
    let mut uploads = Vec::new();
    for _ in 0..5 {
        uploads.push(begin_large_upload(&rig).await);
    }
    for (client, _call) in &mut uploads {
        client.reply().await.assert_own(504);
    }
    rig.assert_records(&[504; 5]).await;
    rig.wait_for_ejection().await;
}

async fn an_instance_that_pauses_reading_is_not_the_clients_fault(pair: Pair) {
    let rig = Rig::with(pair, SHORT_READ_TIMEOUT, "").await;
    let (mut client, paused) = begin_large_upload(&rig).await;
    // The test stalls twice, since the large upload moves for a while before the buffers are full.
    for _ in 0..2 {
        stall_an_upload(&rig, "POST /stalls").await;
    }
    assert_eq!(paused.answer("200", "read").await.len(), LARGE);
    assert_eq!(client.success().await, "read");
}
