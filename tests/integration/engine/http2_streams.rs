//! Tests many HTTP/2 streams on one connection, from a client and to an instance.

use std::collections::HashSet;

use futures::future::join_all;

use super::rig::{Call, Instance, Manner, Pair, Peer, Rig, Version};

const GRPC: &str = "content-type: application/grpc";

async fn start(manner: Manner) -> Rig {
    let instance = Instance::start(Version::Http2, manner).await;
    Rig::around(instance, Version::Http2, "", "").await
}

/// A connection that has served one request, and the number of streams that tagway allows on it.
async fn open_channel(rig: &Rig) -> (Peer, usize) {
    let (mut channel, call) = rig.ask("GET /").await;
    call.answer("200", "").await;
    channel.success().await;
    let Peer::Http2(stream) = &channel else {
        panic!("not an HTTP/2 client");
    };
    let limit = stream.stream_limit();
    (channel, limit)
}

/// Opens streams at once, and returns when all of them are open at the instance too.
async fn open_streams(rig: &Rig, channel: &Peer, count: usize) -> (Vec<Peer>, Vec<Call>) {
    let mut clients = Vec::from_iter((0..count).map(|_| channel.sibling()));
    for (number, client) in clients.iter_mut().enumerate() {
        client.begin(&format!("POST /{number}\n{GRPC}\nte: trailers"));
    }
    let mut calls = Vec::new();
    for _ in 0..count {
        calls.push(rig.instance.next().await);
    }
    (clients, calls)
}

/// Asserts that each stream gets its own reply.
async fn finish_streams(mut clients: Vec<Peer>, calls: Vec<Call>) {
    for client in &mut clients {
        client.end("");
    }
    for call in calls {
        let start = call.head.start.clone();
        call.answer(&format!("200\n{GRPC}"), &start).await;
    }
    for (number, client) in clients.iter_mut().enumerate() {
        assert_eq!(client.success().await, format!("POST /{number}"));
    }
}

#[tokio::test]
async fn a_channel_carries_250_streams_however_few_the_instance_allows_on_a_connection() {
    for manner in [Manner::Plain, Manner::LimitsStreamsTo(4)] {
        let rig = start(manner).await;
        let (channel, limit) = open_channel(&rig).await;
        assert_eq!(limit, 250);
        let (clients, calls) = open_streams(&rig, &channel, 250).await;
        finish_streams(clients, calls).await;
    }
}

/// Until the instance's SETTINGS have come, tagway cannot know its limit.
#[tokio::test]
async fn a_first_burst_loses_nothing_to_an_instances_low_limit() {
    let rig = start(Manner::LimitsStreamsTo(2)).await;
    let (clients, calls) = open_streams(&rig, &rig.client().await, 50).await;
    finish_streams(clients, calls).await;
}

#[tokio::test]
async fn the_number_of_streams_is_a_setting() {
    for count in [3, 500] {
        let config = format!("[limits]\nhttp2_streams = {count}");
        let rig = Rig::with(Pair::HTTP2, &config, "").await;
        let (channel, limit) = open_channel(&rig).await;
        assert_eq!(limit, count);
        let (clients, calls) = open_streams(&rig, &channel, count).await;
        finish_streams(clients, calls).await;
    }
}

#[tokio::test]
async fn a_burst_of_requests_shares_one_dial() {
    let rig = start(Manner::Plain).await;
    let (clients, calls) = open_streams(&rig, &rig.client().await, 50).await;
    finish_streams(clients, calls).await;
    assert_eq!(rig.instance.connections(), 1);
}

#[tokio::test]
async fn a_post_that_a_goaway_leaves_out_is_sent_again() {
    let rig = start(Manner::DeclinesFirstRequest).await;
    let mut client = rig.client().await;
    client.send("POST /", b"order");
    let call = rig.instance.next().await;
    assert_eq!(call.connection, 1);
    assert_eq!(call.answer("200", "placed").await, "order");
    assert_eq!(client.success().await, "placed");
}

#[tokio::test]
async fn a_stream_that_is_open_at_a_goaway_goes_on() {
    let rig = start(Manner::GoesAwayAfter(1)).await;
    let channel = rig.client().await;
    let (old_clients, old_calls) = open_streams(&rig, &channel, 1).await;
    let (clients, calls) = open_streams(&rig, &channel, 1).await;
    finish_streams(clients, calls).await;
    finish_streams(old_clients, old_calls).await;
}

#[tokio::test]
async fn goaways_under_load_lose_no_request_and_repeat_none() {
    const CLIENTS: usize = 8;
    const REQUESTS_EACH: usize = 25;
    let rig = start(Manner::GoesAwayAfter(10)).await;
    let post = async |number| {
        let mut client = rig.client().await;
        for round in 0..REQUESTS_EACH {
            client.send("POST /", format!("{number} {round}").as_bytes());
            assert_eq!(client.success().await, "placed");
        }
    };
    let serve = async {
        let mut orders = HashSet::new();
        while orders.len() < CLIENTS * REQUESTS_EACH {
            let order = rig.instance.next().await.answer("200", "placed").await;
            assert!(orders.insert(order), "a POST ran twice");
        }
    };
    tokio::join!(join_all((0..CLIENTS).map(post)), serve);
    assert!(rig.instance.connections() > 1);
    assert_eq!(rig.ejections().await, 0);
}

#[tokio::test]
async fn a_connection_on_which_a_request_timed_out_gets_no_other() {
    let rig = Rig::with(
        Pair::HTTP2,
        "[upstream]\nidle_timeout = '1h'",
        "timeout=500ms",
    )
    .await;
    let (mut client, hung) = rig.ask("GET /").await;
    client.reply().await.assert_own(504);
    let (_client, call) = rig.ask("GET /").await;
    assert_ne!(call.connection, hung.connection);
}
