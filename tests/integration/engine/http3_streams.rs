//! Tests the streams of an HTTP/3 connection: many at once, and one that ends early or stalls.

use super::rig::{LARGE, Pair, Peer, Rig};

async fn assert_served(rig: &Rig, client: &mut Peer) {
    client.send("GET /next", b"");
    let call = rig.instance.next().await;
    assert_eq!(call.head.start, "GET /next");
    call.answer("200", "next").await;
    assert_eq!(client.success().await, "next");
}

#[tokio::test]
async fn a_connection_carries_250_streams_at_once_and_any_number_in_turn() {
    assert_carries_250_streams(&Rig::start(Pair::HTTP3_TO_HTTP1).await, 1).await;
    // quinn gives streams back an eighth of the limit at a time, so a second round needs that spare.
    let rig = Rig::with(Pair::HTTP3_TO_HTTP1, "[limits]\nhttp2_streams = 300", "").await;
    assert_carries_250_streams(&rig, 2).await;
}

async fn assert_carries_250_streams(rig: &Rig, rounds: usize) {
    let connection = rig.client().await;
    for _ in 0..rounds {
        let mut clients = Vec::from_iter((0..250).map(|_| connection.sibling()));
        let mut calls = Vec::new();
        for (number, client) in clients.iter_mut().enumerate() {
            client.send(&format!("GET /{number}"), b"");
            calls.push(rig.instance.next().await);
        }
        for call in calls.into_iter().rev() {
            let start = call.head.start.clone();
            call.answer("200", &start).await;
        }
        for (number, client) in clients.iter_mut().enumerate() {
            assert_eq!(client.success().await, format!("GET /{number}"));
        }
    }
}

/// The instance says nothing more, so tagway cannot learn of the cancellation from a failed write.
#[tokio::test]
async fn a_cancelled_request_closes_the_instances_connection_and_spares_the_clients() {
    let rig = Rig::with(Pair::HTTP3_TO_HTTP1, "timeout = '10m'", "").await;
    let mut client = rig.client().await;
    for reply in ["", "200", "200\ncontent-length: 1000"] {
        client.send("GET /", b"");
        let mut call = rig.instance.next().await;
        if !reply.is_empty() {
            call.begin(reply);
            call.send_part(b"part");
            assert_eq!(client.reply().await.status(), 200);
            client.expect_part(b"part").await;
        }
        client.reset();
        call.socket().expect_close().await;
    }
    assert_served(&rig, &mut client).await;
}

#[tokio::test]
async fn a_cancelled_upload_never_looks_whole() {
    let rig = Rig::start(Pair::HTTP3_TO_HTTP1).await;
    for closes_connection in [false, true] {
        let mut client = rig.client().await;
        client.begin("POST /");
        client.send_part(b"part");
        let mut call = rig.instance.next().await;
        call.expect_part(b"part").await;
        if closes_connection {
            drop(client);
        } else {
            client.reset();
        }
        assert!(!call.body().await.is_whole);
    }
    rig.assert_records(&[499; 2]).await;
}

/// Together the uploads are larger than the connection's window, which each must give back.
#[tokio::test]
async fn uploads_that_are_answered_early_leave_the_connection_usable() {
    let rig = Rig::start(Pair::HTTP3_TO_HTTP1).await;
    let mut client = rig.client().await;
    for _ in 0..20 {
        client.send("POST /", &vec![0; 1 << 20]);
        let mut call = rig.instance.next().await;
        call.send("413\nconnection: close", b"too large");
        assert_eq!(client.reply().await.status(), 413);
        assert_eq!(client.body().await.text(), "too large");
    }
    client.send("POST /", &vec![0; 1 << 20]);
    let stored = rig.instance.next().await.answer("200", "stored").await;
    assert_eq!(stored.len(), 1 << 20);
    assert_eq!(client.success().await, "stored");
}

#[tokio::test]
async fn a_download_that_is_not_read_takes_little_memory_and_is_cut_at_the_write_timeout() {
    let rig = Rig::with(Pair::HTTP3_TO_HTTP1, "[limits]\nwrite_timeout = '2s'", "").await;
    let mut client = rig.client().await;
    assert_served(&rig, &mut client).await;
    let before = rig.tagway.process.peak_memory();

    let mut stalled = client.sibling();
    stalled.send("GET /large", b"");
    let mut call = rig.instance.next().await;
    call.send("200", &vec![0; 4 * LARGE]);
    assert_eq!(stalled.reply().await.status(), 200);
    assert_served(&rig, &mut client).await;

    rig.log_lines(3).await;
    let growth = rig.tagway.process.peak_memory().saturating_sub(before);
    assert!(growth < LARGE, "tagway grew by {growth} bytes");
    assert!(!stalled.body().await.is_whole);
    assert_served(&rig, &mut client).await;
    assert_eq!(rig.ejections().await, 0);
}

#[tokio::test]
async fn an_upload_that_the_instance_does_not_read_holds_up_no_other_stream() {
    let rig = Rig::start(Pair::HTTP3_TO_HTTP1).await;
    let mut stalled = rig.client().await;
    stalled.send("POST /large", &vec![0; LARGE]);
    let paused = rig.instance.next().await;

    let mut other = stalled.sibling();
    other.send("POST /other", &vec![0; LARGE]);
    let stored = rig.instance.next().await.answer("200", "stored").await;
    assert_eq!(stored.len(), LARGE);
    assert_eq!(other.success().await, "stored");

    assert_eq!(paused.answer("200", "stored").await.len(), LARGE);
    assert_eq!(stalled.success().await, "stored");
}
