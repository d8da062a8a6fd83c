//! Tests the connections to instances that are idle between requests.

use super::rig::{Instance, Manner, Pair, Rig, service};

const NO_IDLE_TIMEOUT: &str = "[upstream]\nidle_timeout = '1h'\nslow_start = '0s'\n";

for_both_instances!(they_do_not_use_up_the_open_files);

async fn they_do_not_use_up_the_open_files(pair: Pair) {
    const FILES: usize = 100;
    let instance = Instance::start(pair.instance, Manner::Plain).await;
    let mut config = NO_IDLE_TIMEOUT.to_owned();
    for id in 0..2 * FILES {
        config += &service(&id.to_string(), instance.address, pair.instance, "");
    }
    let mut rig = Rig::around(instance, pair.client, &config, "").await;
    rig.tagway.restart_with_open_files(FILES, FILES).await;
    let serve = async {
        loop {
            rig.instance.next().await.answer("200", "").await;
        }
    };
    let ask = async {
        // Each new client needs a file descriptor too.
        for _ in 0..4 * FILES {
            let mut client = rig.client().await;
            client.send("GET /", b"");
            client.success().await;
        }
    };
    tokio::select! {
        () = serve => {}
        () = ask => {}
    }
    assert_eq!(rig.ejections().await, 0);
}

#[tokio::test]
async fn one_that_speaks_out_of_turn_is_closed() {
    let rig = Rig::with(Pair::HTTP1, NO_IDLE_TIMEOUT, "").await;
    let (mut client, mut call) = rig.ask("GET /").await;
    call.send("200", b"asked for");
    assert_eq!(client.success().await, "asked for");
    call.send("200", b"not asked for");
    call.socket().expect_close().await;
}

#[tokio::test]
async fn bytes_behind_a_reply_are_not_taken_for_the_next_one() {
    let rig = Rig::with(Pair::HTTP1, NO_IDLE_TIMEOUT, "").await;
    let (mut client, mut call) = rig.ask("GET /").await;
    let reply = |body| format!("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n{body}");
    call.socket().write(reply("first") + &reply("stray"));
    assert_eq!(client.success().await, "first");
    client.send("GET /", b"");
    rig.instance.next().await.answer("200", "second").await;
    assert_eq!(client.success().await, "second");
}
