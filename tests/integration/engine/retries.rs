//! Tests which requests are sent again when the instance's connection breaks before the response.

use super::rig::{Pair, Rig};

for_every_client!(only_an_idempotent_request_within_the_replay_limit_is_sent_again);

async fn only_an_idempotent_request_within_the_replay_limit_is_sent_again(pair: Pair) {
    let rig = Rig::with_peer(pair, "", "").await;
    let past_the_limit = "a".repeat(100_000);
    for (start, body, is_sent_again) in [
        ("GET /", "", true),
        ("POST /", "order", false),
        ("PUT /", "document", true),
        ("PUT /", past_the_limit.as_str(), false),
        ("DELETE /", "", true),
    ] {
        let mut client = rig.client().await;
        client.send(start, body.as_bytes());
        let mut first = rig.instance.next().await;
        assert!(first.body().await.text() == body, "{start}");
        drop(first);
        if is_sent_again {
            let second = rig.instance.next().await;
            assert_eq!(second.head.start, start);
            assert_eq!(second.answer("200\nconnection: close", "done").await, body);
            assert_eq!(client.success().await, "done");
        } else {
            client.reply().await.assert_own(502);
        }
    }
    assert_eq!(rig.tagway.metric_sum("retries_total", &[]).await, 3.0);
}
