//! Tests the settings for traces, and what happens when the collector fails.

use serde_json::json;

use super::collector::{Collector, assert_has};
use super::{PARENT, TRACE, headers_seen};
use crate::support::{
    Backend, Launch, Port, Puppet, Request, Signal, Tagway, eventually, eventually_eq,
};

const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
const TRACES_ENDPOINT: &str = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT";

async fn start(launch: Launch, app: &Backend) -> Tagway {
    let tagway = launch.start().await;
    tagway.publish("shop", app, &["tagway.route=/"]).await;
    tagway
}

async fn stop(tagway: &mut Tagway) {
    tagway.process.signal(Signal::SIGTERM);
    assert!(tagway.process.exited().await.success());
}

async fn spans(tagway: &Tagway, outcome: &str) -> f64 {
    tagway.metric_sum("trace_spans_total", &[outcome]).await
}

#[tokio::test]
async fn each_way_to_name_the_collector_works_and_a_shutdown_sends_the_last_spans() {
    let collector = Collector::start();
    let url = collector.url().replace("://", "://ann:p%40ss@");
    for (index, (variable, path, posted_to)) in [
        (ENDPOINT, "/\n", "/v1/traces"),
        (ENDPOINT, "/otlp", "/otlp/v1/traces"),
        (TRACES_ENDPOINT, "/spans", "/spans"),
        ("TAGWAY_OTLP_ENDPOINT", "/v1/traces/", "/v1/traces"),
    ]
    .into_iter()
    .enumerate()
    {
        let launch = Tagway::run()
            .env(variable, &format!("{url}{path}"))
            .env("OTEL_BSP_SCHEDULE_DELAY", "600000");
        let (mut tagway, path) = (launch.start().await, format!("/{index}"));
        tagway.get(&path).reply().await;
        stop(&mut tagway).await;
        let expected = json!({"posted_to": posted_to, "authorization": "Basic YW5uOnBAc3M="});
        assert_has(&collector.request_to(&path).await.0, expected);
        assert!(!tagway.process.log().contains("p%40ss"));
    }
}

#[tokio::test]
async fn the_standard_variables_hold() {
    let (collector, app) = (Collector::start(), Backend::start("app"));
    let launch = collector
        .tagway()
        .env("OTEL_SERVICE_NAME", "edge\n")
        .env("OTEL_RESOURCE_ATTRIBUTES", "service.name=other, zone=a%2Cb")
        .env(
            "OTEL_EXPORTER_OTLP_HEADERS",
            "a=b, Authorization=Bearer%20t\r\n",
        )
        .env("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "")
        .env("OTEL_SDK_DISABLED", "")
        .env("OTEL_TRACES_SAMPLER", " ParentBased_TraceIdRatio")
        .env("OTEL_TRACES_SAMPLER_ARG", "0.5 ");
    let mut tagway = start(launch, &app).await;
    assert!(tagway.problems().await.is_empty());
    let mut sampled = 0;
    for _ in 0..64 {
        let seen = headers_seen(&tagway, "/", &[]).await;
        sampled += usize::from(seen["traceparent"].as_str().unwrap().ends_with("-01"));
    }
    assert!((1..64).contains(&sampled), "{sampled}");
    // The ratio alone would leave this trace out.
    let parent = format!("00-{}-{PARENT}-01", "f".repeat(32));
    headers_seen(&tagway, "/asked", &[&parent]).await;
    stop(&mut tagway).await;

    assert_eq!(collector.spans().len(), 2 * (sampled + 1));
    let (span, _) = collector.request_to("/asked").await;
    assert_eq!(span["authorization"], "Bearer t");
    assert_has(
        &span["resource"],
        json!({"service.name": "edge", "zone": "a,b"}),
    );
}

#[tokio::test]
async fn a_bad_variable_is_a_problem_and_a_bad_flag_an_error() {
    let (collector, app) = (Collector::start(), Backend::start("app"));
    let bad = [
        ("OTEL_TRACES_SAMPLER", "sometimes"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: hunter2"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "99999999999"),
        ("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "0"),
    ];
    let set = |launch: Launch, (name, value): &(&str, &str)| launch.env(name, value);
    let tagway = start(bad.iter().fold(collector.tagway(), set), &app).await;
    for (name, _) in bad {
        assert_eq!(tagway.wait_for_problem(&[name]).await["kind"], "traces");
    }
    tagway.get("/still").reply().await.success();
    collector.request_to("/still").await;
    assert!(!tagway.process.log().contains("hunter2"));

    // With tracing off, the client's headers pass untouched.
    let parent = format!("00-{TRACE}-{PARENT}-01");
    for (name, value, problems) in [
        (TRACES_ENDPOINT, "ann:hunter2@localhost:4318", 1),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", 1),
        ("OTEL_SDK_DISABLED", "TRUE", 0),
        ("OTEL_TRACES_EXPORTER", "none", 0),
    ] {
        let launch = Tagway::run().env(ENDPOINT, &collector.url());
        let tagway = start(launch.env(name, value), &app).await;
        assert_eq!(
            headers_seen(&tagway, "/", &[&parent]).await["traceparent"],
            parent
        );
        assert_eq!(tagway.problems().await.len(), problems, "{name}");
        assert!(!tagway.process.log().contains("hunter2"));
    }

    let launch = Tagway::run().args(&["--otlp-endpoint", "ann:hunter2@localhost:4318"]);
    let outcome = launch.outcome().await;
    outcome.assert_failure(&["--otlp-endpoint", "http://"]);
    assert!(!outcome.stderr.contains("hunter2"));
}

#[tokio::test]
async fn a_dead_collector_is_a_problem_until_it_is_back() {
    let (port, app) = (Port::reserve(), Backend::start("app"));
    let config = format!("otlp_endpoint = 'http://{}'", port.address());
    let tagway = start(Tagway::run().config(&config), &app).await;
    tagway.get("/lost").reply().await.success();
    tagway.wait_for_problem(&["traces", "refused"]).await;
    eventually_eq("failed spans", async || spans(&tagway, "failed").await, 2.0).await;

    let collector = Collector::on(port.address());
    eventually("no problem", async || tagway.problems().await.is_empty()).await;
    tagway.get("/kept").reply().await.success();
    collector.request_to("/kept").await;
    eventually_eq(
        "exported spans",
        async || spans(&tagway, "exported").await,
        2.0,
    )
    .await;
}

#[tokio::test]
async fn a_hanging_collector_holds_up_neither_requests_nor_the_shutdown() {
    let (collector, app) = (Puppet::listen().await, Backend::start("app"));
    let launch = Tagway::run()
        .env(ENDPOINT, &format!("http://{}", collector.address()))
        .env("OTEL_EXPORTER_OTLP_TIMEOUT", "600000")
        .env("OTEL_BSP_MAX_QUEUE_SIZE", "8");
    let mut tagway = start(launch, &app).await;
    for _ in 0..20 {
        tagway.get("/").reply().await.success();
    }
    eventually_eq(
        "dropped spans",
        async || spans(&tagway, "dropped").await,
        32.0,
    )
    .await;
    tagway.wait_for_problem(&["traces", "dropped"]).await;
    stop(&mut tagway).await;
    tagway.wait_for_log("did not take the last spans").await;
}
