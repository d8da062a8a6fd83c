//! Tests a request and its response that are under way at the same time.

use axum::Router;
use axum::body::Body;
use axum::routing::post;

use super::rig::{LARGE, Pair, Peer, Rig, proxy_for, service};
use crate::support::Backend;

for_every_pair!(
    each_part_is_passed_on_as_it_comes,
    a_reply_ahead_of_a_large_upload_reaches_the_client,
    an_upload_goes_on_after_the_replys_head,
    a_final_status_in_place_of_continue_reaches_the_client,
);
for_every_client!(
    a_large_upload_is_echoed,
    a_connection_that_answered_early_carries_no_other_request
);

async fn each_part_is_passed_on_as_it_comes(pair: Pair) {
    let rig = Rig::start(pair).await;
    for framing in ["content-length: 3", ""] {
        let mut client = rig.client().await;
        client.begin(&format!("POST /\n{framing}"));
        let mut call = rig.instance.next().await;
        call.begin(&format!("200\n{framing}"));
        assert_eq!(client.reply().await.status(), 200);
        for byte in [b"a", b"b", b"c"] {
            client.send_part(byte);
            call.expect_part(byte).await;
            call.send_part(byte);
            client.expect_part(byte).await;
        }
        client.end("");
        call.end("");
        assert_eq!(client.body().await.text(), "");
        assert_eq!(call.body().await.text(), "");
        call.keep();
    }
}

async fn a_reply_ahead_of_a_large_upload_reaches_the_client(pair: Pair) {
    let rig = Rig::start(pair).await;
    for hangs_up in [false, true] {
        let mut client = rig.client().await;
        client.send("POST /", &vec![0; LARGE]);
        let mut call = rig.instance.next().await;
        call.send("413", b"too large");
        let _held = (!hangs_up).then_some(call);
        assert_eq!(client.reply().await.status(), 413, "hangs up: {hangs_up}");
        assert_eq!(client.body().await.text(), "too large");
    }
    rig.assert_records(&[413; 2]).await;
}

async fn an_upload_goes_on_after_the_replys_head(pair: Pair) {
    let rig = Rig::start(pair).await;
    let mut client = rig.client().await;
    client.send("POST /", &vec![0; LARGE]);
    let mut call = rig.instance.next().await;
    call.begin("200");
    assert_eq!(client.reply().await.status(), 200);
    assert_eq!(call.body().await.text().len(), LARGE);
    call.send_part(b"stored");
    call.end("");
    assert_eq!(client.body().await.text(), "stored");
}

async fn a_final_status_in_place_of_continue_reaches_the_client(pair: Pair) {
    let rig = Rig::start(pair).await;
    for status in [401, 417] {
        let mut client = rig.client().await;
        client.begin("POST /\nexpect: 100-continue\ncontent-length: 100");
        let mut refused = rig.instance.next().await;
        refused.send(&status.to_string(), b"no");
        assert_eq!(client.head().await.unwrap().status(), status);
        assert_eq!(client.body().await.text(), "no");

        // The instance still expects a body, and must not be given the next request in its place.
        let (mut next, call) = rig.ask("GET /next").await;
        call.answer("200", "next").await;
        assert_eq!(next.success().await, "next");
    }
}

/// The instance reads only as fast as it can write, so a relay that takes turns would hang.
async fn a_large_upload_is_echoed(pair: Pair) {
    let routes = Router::new().route("/", post(async |body: Body| body));
    let echo = Backend::with_routes("echo", routes);
    let service = service("echo", echo.address(), pair.instance, "");
    let tagway = proxy_for(pair.client, &service).start().await;
    let upload = b"0123456".repeat(LARGE / 7);
    let mut client = Peer::connect(&tagway, pair.client).await;
    client.send("POST /", &upload);
    assert!(client.success().await.as_bytes() == upload);
}

/// An instance that never reads the body would take it for the start of the next client's request.
async fn a_connection_that_answered_early_carries_no_other_request(pair: Pair) {
    let rig = Rig::start(pair).await;
    let mut client = rig.client().await;
    client.begin("POST /\ncontent-length: 4");
    let mut early = rig.instance.next().await;
    early.send("200", b"ok");
    assert_eq!(client.success().await, "ok");
    client.send_part(b"late");
    client.end("");
    assert_eq!(early.body().await.text(), "late");
    let answered_early = early.connection;
    early.keep();
    rig.assert_records(&[200]).await;
    let (_next, call) = rig.ask("GET /next").await;
    assert_ne!(call.connection, answered_early);
}
