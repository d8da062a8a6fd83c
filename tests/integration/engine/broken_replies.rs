//! Tests responses that end in the middle of their body, and which side tagway blames.

use super::rig::{Call, Pair, Peer, Rig};

const WITH_LENGTH: &str = "200\ncontent-length: 1000";
const STREAMED: &str = "200";

for_every_pair!(
    five_broken_replies_are_502s_and_eject_the_instance,
    five_replies_that_go_silent_are_504s_and_eject_the_instance,
    a_whole_reply_ends_a_run_of_broken_ones,
    a_client_that_leaves_a_download_does_not_count_against_the_instance,
    calls_whose_clients_stall_do_not_count_against_the_instance,
    streams_that_are_still_open_end_a_run_of_errors,
);

/// Returns once the client has the head and a part of the body.
async fn begin_download(rig: &Rig, reply: &str) -> (Peer, Call) {
    let (mut client, mut call) = rig.ask("GET /").await;
    call.begin(reply);
    call.send_part(b"part");
    assert_eq!(client.reply().await.status(), 200);
    client.expect_part(b"part").await;
    (client, call)
}

async fn break_a_reply(rig: &Rig, reply: &str, resets: bool) {
    let (mut client, mut call) = begin_download(rig, reply).await;
    if resets {
        call.reset();
    }
    drop(call);
    assert!(!client.body().await.is_whole, "{reply:?} looks whole");
}

async fn break_four_replies(rig: &Rig) {
    for reply in [WITH_LENGTH, STREAMED] {
        break_a_reply(rig, reply, false).await;
        break_a_reply(rig, reply, true).await;
    }
}

async fn five_broken_replies_are_502s_and_eject_the_instance(pair: Pair) {
    let rig = Rig::with_peer(pair, "", "").await;
    break_four_replies(&rig).await;
    rig.assert_records(&[502; 4]).await;
    assert_eq!(rig.ejections().await, 0);
    break_a_reply(&rig, WITH_LENGTH, false).await;
    rig.wait_for_ejection().await;
}

async fn five_replies_that_go_silent_are_504s_and_eject_the_instance(pair: Pair) {
    let rig = Rig::with_peer(pair, "", "timeout=700ms").await;
    let mut downloads = Vec::new();
    for reply in [WITH_LENGTH, STREAMED, WITH_LENGTH, STREAMED, STREAMED] {
        downloads.push(begin_download(&rig, reply).await);
    }
    for (client, _call) in &mut downloads {
        assert!(!client.body().await.is_whole);
    }
    rig.assert_records(&[504; 5]).await;
    rig.wait_for_ejection().await;
}

async fn a_whole_reply_ends_a_run_of_broken_ones(pair: Pair) {
    let rig = Rig::with_peer(pair, "", "").await;
    break_four_replies(&rig).await;
    rig.log_lines(4).await;
    let (mut client, call) = rig.ask("GET /").await;
    call.answer("200", "whole").await;
    client.success().await;
    rig.log_lines(5).await;
    break_four_replies(&rig).await;
    rig.log_lines(9).await;
    assert_eq!(rig.ejections().await, 0);
}

async fn a_client_that_leaves_a_download_does_not_count_against_the_instance(pair: Pair) {
    let rig = Rig::with_peer(pair, "", "").await;
    for round in 0..10 {
        let (mut client, _call) = begin_download(&rig, [WITH_LENGTH, STREAMED][round % 2]).await;
        if round < 5 {
            client.reset();
        } else {
            drop(client);
        }
        let line = &rig.log_lines(round + 1).await[round];
        assert!(line["status"] == 200 || line["status"] == 499, "{line}");
    }
    assert_eq!(rig.ejections().await, 0);
}

async fn calls_whose_clients_stall_do_not_count_against_the_instance(pair: Pair) {
    let rig = Rig::with_peer(pair, "[limits]\nread_timeout = '500ms'", "timeout=500ms").await;
    let mut stalled = Vec::new();
    for _ in 0..6 {
        let mut client = rig.client().await;
        client.begin("POST /\ncontent-type: application/grpc");
        stalled.push((client, rig.instance.next().await));
    }
    rig.log_lines(6).await;
    assert_eq!(rig.ejections().await, 0);
}

async fn streams_that_are_still_open_end_a_run_of_errors(pair: Pair) {
    let rig = Rig::with_peer(pair, "", "").await;
    let mut open = Vec::new();
    for _ in 0..6 {
        open.push(begin_download(&rig, STREAMED).await);
        let (mut client, call) = rig.ask("GET /").await;
        call.answer("500", "").await;
        assert_eq!(client.reply().await.status(), 500);
    }
    rig.log_lines(6).await;
    assert_eq!(rig.ejections().await, 0);
}
