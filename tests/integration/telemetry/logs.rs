//! Tests the access log, and tagway's own log.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{ON_TCP, SENT_BY_TCP, TCP_ROUTE, talk_by_tcp};
use crate::support::{
    Backend, Launch, Outcome, Port, Reply, Request, Service, Signal, Tagway, eventually,
    eventually_some,
};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";

fn log_file() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("access.log");
    (folder, path)
}

fn logging_to(path: &Path) -> Launch {
    Tagway::run().args(&["--access-log", path.to_str().unwrap()])
}

async fn line_with(path: &Path, text: &str) -> String {
    eventually_some(text, async || {
        let log = fs::read_to_string(path).ok()?;
        let mut lines = log.split_inclusive('\n');
        lines
            .find(|line| line.contains(text) && line.ends_with('\n'))
            .map(str::to_owned)
    })
    .await
}

async fn entry_with(path: &Path, text: &str, expected: Value) -> Value {
    let entry: Value = serde_json::from_str(&line_with(path, text).await).unwrap();
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(entry.get(field), Some(value), "{field} in {entry}");
    }
    entry
}

#[tokio::test]
async fn a_line_says_where_a_request_went_and_holds_no_secret() {
    let ((_folder, path), app) = (log_file(), Backend::start("app"));
    let tagway = logging_to(&path).args(ON_TCP).start().await;
    tagway
        .publish("shop", &app, &["tagway.route=shop.test/cart strip=/cart"])
        .await;
    let parent = format!("00-{TRACE}-b7ad6b7169203331-01");
    let reply = tagway
        .request(Method::POST, "shop.test/cart/1?key=secret")
        .header("traceparent", &parent)
        .header("tracestate", "a=1, b=2")
        .header("referer", "https://me:secret@shop.test/from?secret")
        .header("user-agent", "a\"b\\")
        .bearer_auth("secret")
        .body("12345")
        .reply()
        .await;
    assert_eq!(reply.json()["headers"]["traceparent"], parent);
    assert_eq!(reply.json()["headers"]["tracestate"], "a=1, b=2");
    let expected = json!({
        "client": "127.0.0.1", "method": "POST", "host": "shop.test", "path": "/cart/1",
        "protocol": "HTTP/1.1", "status": 200, "bytes_in": 5, "bytes_out": reply.body.len(),
        "referer": "https://shop.test/from", "user_agent": "a\"b\\", "trace_id": TRACE,
        "request_id": reply.header("x-request-id"), "listener": "web", "route": "shop.test/cart",
        "service": "shop", "pool": "stable", "instance": "app", "address": app.address(), "retries": 0,
    });
    let entry = entry_with(&path, "POST", expected).await;
    let times = ["connect_ms", "head_ms", "total_ms"].map(|name| entry[name].as_f64().unwrap());
    assert!(times.is_sorted(), "{entry}");

    let with_login =
        "GET http://me:secret@x/login HTTP/1.1\r\nhost: me:secret@x\r\nconnection: close\r\n\r\n";
    assert_eq!(
        Reply::to_raw(tagway.address(), with_login).await.status,
        400
    );
    tagway.get("/nowhere").reply().await;
    entry_with(
        &path,
        "/nowhere",
        json!({"status": 404, "route": null, "instance": null}),
    )
    .await;

    tagway.publish("db", &app, &[TCP_ROUTE]).await;
    talk_by_tcp(&tagway).await;
    let expected = json!({"service": "db", "instance": "app", "client": "127.0.0.1", "bytes_in": SENT_BY_TCP.len()});
    entry_with(&path, "TCP", expected).await;
    let log = fs::read_to_string(&path).unwrap();
    assert!(!log.contains("secret"), "{log}");
}

#[tokio::test]
async fn a_line_counts_retries_and_names_the_last_instance_tried() {
    let ((_folder, path), ports) = (log_file(), [Port::reserve(), Port::reserve()]);
    let tagway = logging_to(&path).start().await;
    for (id, port) in ["dead-1", "dead-2"].into_iter().zip(&ports) {
        let dead = Service::at("shop", id, port.address());
        tagway.register(&dead.tags(&["tagway.route=/"])).await;
    }
    tagway.wait_for_instances("shop", 2).await;
    let status = tagway.get("/").reply().await.status;
    let expected = json!({"status": status, "retries": 1, "connect_ms": null, "head_ms": null});
    entry_with(&path, r#""instance":"dead-"#, expected).await;
}

#[tokio::test]
async fn combined_lines_go_to_standard_output_beside_a_json_log() {
    let config = "access_log = '-'\naccess_log_format = 'Combined'\naccess_log_query = true";
    let launch = Tagway::run()
        .config(config)
        .env("TAGWAY_LOG_FORMAT", "JSON");
    let tagway = launch.start().await;
    let reply = tagway
        .get("/a?b=c")
        .header("user-agent", "x\" y")
        .reply()
        .await;
    tagway.wait_for_log("total_ms=").await;
    let log = tagway.process.log();
    let (access, own): (Vec<_>, Vec<_>) = log
        .lines()
        .partition(|line| line.starts_with("127.0.0.1 - - ["));
    let middle = format!(
        r#" +0000] "GET /a?b=c HTTP/1.1" 404 {} "-" "x\x22 y" host="#,
        reply.body.len()
    );
    assert!(access[0].contains(&middle), "{log}");
    let events: Vec<Value> = own
        .iter()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(
        events
            .iter()
            .any(|event| event["message"] == "listening" && event["name"] == "web")
    );
}

#[tokio::test]
async fn the_file_is_reopened_on_sighup_and_complete_at_exit() {
    let (_folder, path) = log_file();
    let mut tagway = logging_to(&path).start().await;
    tagway.get("/before").reply().await;
    line_with(&path, "/before").await;
    fs::rename(&path, path.with_extension("1")).unwrap();
    tagway.process.signal(Signal::SIGHUP);
    eventually("a new file", async || path.exists()).await;
    tagway.get("/after").reply().await;
    tagway.process.signal(Signal::SIGTERM);
    assert!(tagway.process.exited().await.success());
    let log = fs::read_to_string(&path).unwrap();
    assert!(log.contains("/after") && !log.contains("/before"), "{log}");
}

#[tokio::test]
async fn a_pipe_that_nobody_reads_holds_up_neither_requests_nor_the_exit() {
    let (_folder, path) = log_file();
    let mut mkfifo = Command::new("mkfifo");
    mkfifo.arg(&path);
    Outcome::of(mkfifo).await.success();
    let mut tagway = logging_to(&path).start().await;
    // Once the pipe is open for reading, the writer can fill it, and then blocks.
    let _unread = fs::File::options()
        .read(true)
        .write(true)
        .open(&path)
        .unwrap();
    let long = format!("/{}", "a".repeat(7000));
    eventually("lines to be dropped", async || {
        for _ in 0..100 {
            assert_eq!(tagway.answerer(&long).await, "404");
        }
        tagway
            .metric_sum("access_log_dropped_lines_total", &[])
            .await
            > 0.0
    })
    .await;
    tagway.process.signal(Signal::SIGTERM);
    assert!(tagway.process.exited().await.success());
}

#[tokio::test]
async fn a_file_that_cannot_be_opened_stops_the_start() {
    let (_folder, path) = log_file();
    let outcome = logging_to(&path.join("below")).outcome().await;
    outcome.assert_failure(&["cannot open the access log", "below"]);
}
