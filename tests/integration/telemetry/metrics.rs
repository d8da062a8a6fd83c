//! Tests the counts that `/metrics` reports.

use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use reqwest::Method;
use tokio::time::{Instant, sleep};

use super::{ON_TCP, SENT_BY_TCP, TCP_ROUTE, talk_by_tcp};
use crate::support::{Backend, Request, Tagway, eventually, eventually_eq};

#[tokio::test]
async fn a_pool_counts_its_traffic_until_its_service_goes() {
    let (tagway, app) = (
        Tagway::run().args(ON_TCP).start().await,
        Backend::start("app"),
    );
    tagway.publish("shop", &app, &["tagway.route=/"]).await;
    tagway.publish("db", &app, &[TCP_ROUTE]).await;
    let scrape = async || tagway.admin(Method::GET, "/metrics").reply().await.body;
    assert!(!scrape().await.contains("tagway_request_duration"));
    for name in ["process_open_fds", "tagway_process_open_fds"] {
        assert!(tagway.series(name).await > Some(0.0), "{name}");
    }

    let reply = tagway
        .request(Method::POST, "/")
        .body("12345")
        .reply()
        .await;
    talk_by_tcp(&tagway).await;
    for (name, service, expected) in [
        ("request_duration_seconds_count", "shop", 1),
        ("request_bytes_total", "shop", 5),
        ("response_bytes_total", "shop", reply.body.len()),
        ("upstream_connections", "shop", 1),
        ("request_bytes_total", "db", SENT_BY_TCP.len()),
        ("upstream_connections", "db", 0),
    ] {
        let series = format!("tagway_{name}{{service=\"{service}\",pool=\"stable\"}}");
        let value = async || tagway.series(&series).await;
        eventually_eq(&series, value, Some(expected as f64)).await;
    }
    assert!(tagway.metric_sum("response_bytes_total", &["\"db\""]).await > 0.0);

    tagway.publish("shop", &app, &[]).await;
    tagway.deregister("shop", "app").await;
    eventually("the series to go", async || {
        !scrape().await.contains("shop")
    })
    .await;
}

#[tokio::test]
async fn a_long_body_adds_nothing_to_the_latency() {
    const PAUSE: Duration = Duration::from_millis(300);
    let (end, ended) = tokio::sync::watch::channel(false);
    let stream = async move || {
        let mut ended = ended.clone();
        let last = async move { ended.wait_for(|ended| *ended).await.map(|_| "last") };
        let first = futures::stream::iter([Ok("first")]);
        Body::from_stream(futures::StreamExt::chain(
            first,
            futures::stream::once(last),
        ))
    };
    let app = Backend::with_routes("app", Router::new().route("/", get(stream)));
    let tagway = Tagway::run().start().await;
    tagway.publish("shop", &app, &["tagway.route=/"]).await;

    let sent = Instant::now();
    let response = tagway.get("/").send().await.unwrap();
    let until_head = sent.elapsed();
    sleep(PAUSE).await;
    end.send_replace(true);
    assert_eq!(response.text().await.unwrap(), "firstlast");
    let count = async || {
        tagway
            .metric_sum("request_duration_seconds_count", &[])
            .await
    };
    eventually_eq("the request to be counted", count, 1.0).await;
    let measured = tagway.metric_sum("request_duration_seconds_sum", &[]).await;
    assert!(0.0 < measured && measured <= until_head.as_secs_f64());
}
