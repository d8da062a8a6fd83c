//! Tests how HTTP/3 connections end when tagway stops.

use super::limits::connect;
use super::{Site, outcome};
use crate::support::{Signal, eventually, in_time};

#[tokio::test]
async fn a_stop_sends_goaway_and_delivers_the_responses_in_flight() {
    let site = Site::new();
    let (mut tagway, puppet) = site.start_http3("").await;
    let idle = connect(&tagway).await;
    assert_eq!(idle.get("https://shop.test/").await.unwrap().status, 200);
    let waiting = site.aioquic(&tagway, &["shop.test", "/held", "/after"]);
    let body = "x".repeat(1 << 20);
    let stop_and_answer = async {
        let mut instance = puppet.accept().await;
        tagway.process.signal(Signal::SIGTERM);
        in_time("the idle connection to close", idle.quic().closed()).await;
        assert!(idle.has_goaway());
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
        instance.send(&(head + &body)).await;
    };
    let (report, ()) = tokio::join!(waiting, stop_and_answer);
    assert_eq!(outcome(&report), "200");
    assert!(report["replies"][0]["body"] == body);
    // The client ignores the GOAWAY, and is served all the same.
    assert_eq!(report["replies"][1][":status"], "200");
    assert!(tagway.process.exited().await.success());
    assert!(!tagway.process.log().contains("drain timeout"));
}

#[tokio::test]
async fn a_client_that_ignores_goaway_is_rejected_in_the_end_and_a_hung_one_is_closed() {
    let site = Site::new();
    let (mut tagway, puppet) = site.start_http3("drain_timeout = '4s'").await;
    let hung = site.aioquic(&tagway, &["shop.test", "/held"]);
    let busy = site.aioquic(&tagway, &["shop.test", "/", "--repeat", "50000"]);
    let before = site.backend.replies();
    let stop = async {
        let instance = puppet.accept().await;
        eventually("requests", async || site.backend.replies() > before + 10).await;
        tagway.process.signal(Signal::SIGTERM);
        instance
    };
    let (hung, busy, _instance) = tokio::join!(hung, busy, stop);

    let (last, served) = busy["replies"].as_array().unwrap().split_last().unwrap();
    assert!(served.iter().all(|reply| reply[":status"] == "200"));
    assert_eq!(last["reset"], "0x10b", "H3_REQUEST_REJECTED: {last}");
    assert_eq!(site.backend.replies(), before + served.len());
    assert_eq!(outcome(&hung).trim(), "0x100", "{hung}");
    assert!(tagway.process.exited().await.success());
    assert!(tagway.process.log().contains("drain timeout passed"));
}
