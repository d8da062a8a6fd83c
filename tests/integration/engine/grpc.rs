//! Tests that a gRPC call's status reaches the client, over each version that has trailers.

use super::rig::{Call, Pair, Peer, Rig};

const CALL: &str = "POST /shop.Cart/Watch\ncontent-type: application/grpc\nte: trailers";
const REPLY: &str = "200\ncontent-type: application/grpc";
const MESSAGE: &[u8] = b"\0\0\0\0\x02hi";

mod the_status_arrives_however_a_call_ends {
    pair!(the_status_arrives_however_a_call_ends, http2, Http2, Http2);
    pair!(the_status_arrives_however_a_call_ends, http3, Http3, Http2);
}

/// Returns once a message has gone each way.
async fn begin_call(rig: &Rig) -> (Peer, Call) {
    let mut client = rig.client().await;
    client.begin(CALL);
    client.send_part(MESSAGE);
    let mut call = rig.instance.next().await;
    assert_eq!(call.head.get("te"), Some("trailers"));
    call.expect_part(MESSAGE).await;
    call.begin(REPLY);
    call.send_part(MESSAGE);
    assert_eq!(client.reply().await.status(), 200);
    client.expect_part(MESSAGE).await;
    (client, call)
}

async fn assert_status(client: &mut Peer, status: &str) {
    let rest = client.body().await;
    assert_eq!(rest.text(), "");
    assert_eq!(rest.trailers.get("grpc-status"), Some(status));
}

async fn the_status_arrives_however_a_call_ends(pair: Pair) {
    let rig = Rig::start(pair).await;

    let (mut client, mut call) = begin_call(&rig).await;
    client.end("");
    assert_eq!(call.body().await.text(), "");
    call.end("grpc-status: 0");
    assert_status(&mut client, "0").await;

    // The instance ends the call while the client is still sending.
    let (mut client, mut call) = begin_call(&rig).await;
    call.end("grpc-status: 9");
    assert_status(&mut client, "9").await;

    // The instance breaks off, and tagway supplies the status.
    let (mut client, mut call) = begin_call(&rig).await;
    call.reset();
    assert_status(&mut client, "14").await;

    // A call that fails at once has its status in the head.
    let mut client = rig.client().await;
    client.send(CALL, MESSAGE);
    let call = rig.instance.next().await;
    call.answer(&format!("{REPLY}\ngrpc-status: 5"), "").await;
    assert_eq!(client.reply().await.get("grpc-status"), Some("5"));
    assert_eq!(client.body().await.text(), "");
}
