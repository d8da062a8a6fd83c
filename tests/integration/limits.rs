//! Tests the limits on clients that are too many, too slow or too large.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::routing::{get, post};
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use reqwest::Method;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use crate::support::{Backend, Reply, Request, Tagway, Wire, eventually, eventually_eq, in_time};

const CHUNK: Bytes = Bytes::from_static(&[b'x'; 64 << 10]);
const LARGE: usize = 256 << 20;

fn large_body() -> impl Stream<Item = Result<Bytes, Infallible>> {
    stream::repeat(Ok(CHUNK)).take(LARGE / CHUNK.len())
}

async fn limited(limits: &str) -> (Tagway, Backend) {
    limited_with(limits, Router::new()).await
}

async fn limited_with(limits: &str, routes: Router) -> (Tagway, Backend) {
    let launch = Tagway::run().config(&format!("[limits]\n{limits}"));
    let tagway = launch.start().await;
    let backend = Backend::with_routes("app", routes);
    tagway.publish("app", &backend, &["tagway.route=/"]).await;
    (tagway, backend)
}

async fn assert_refused(tagway: &Tagway, reply: Reply, status: u16, reason: &str) {
    assert_eq!(reply.status, status, "{reply:?}");
    assert_eq!(reply.header("connection"), Some("close"));
    assert!(reply.header("proxy-status").unwrap().starts_with("tagway"));
    let series = format!("tagway_connections_refused_total{{reason=\"{reason}\"}}");
    assert_eq!(tagway.series(&series).await, Some(1.0));
}

async fn wait_for_connections(tagway: &Tagway, count: u8) {
    let open = async || tagway.series("tagway_connections").await;
    eventually_eq("the open connections", open, Some(count.into())).await;
}

#[tokio::test]
async fn a_connection_over_the_limit_gets_503_until_there_is_room() {
    let (tagway, _backend) = limited("connections = 2").await;
    let mut held = Vec::new();
    for _ in 0..2 {
        let mut wire = Wire::open(tagway.address()).await;
        wire.get("/").await.success();
        held.push(wire);
    }
    let reply = Wire::open(tagway.address()).await.get("/").await;
    assert_refused(&tagway, reply, 503, "connections").await;
    held[0].get("/").await.success();

    held.pop();
    wait_for_connections(&tagway, 1).await;
    let mut second = Wire::open(tagway.address()).await;
    second.get("/").await.success();

    tagway.replace_config("[limits]\nconnections = 3");
    tagway.wait_for_answerer("/", "app").await;
}

#[tokio::test]
async fn headers_over_the_limit_get_431_even_while_the_client_is_still_sending() {
    let (tagway, backend) = limited("header_size = \"1KiB\"").await;
    let head = |length: usize| {
        let bare = "GET / HTTP/1.1\r\nHost: a\r\nX: \r\n\r\n";
        bare.replace("X: ", &format!("X: {}", "x".repeat(length - bare.len())))
    };
    let mut wire = Wire::open(tagway.address()).await;
    wire.send(&head(1024)).await;
    wire.reply().await.success();
    wire.send(&head(200_000)).await;
    assert_refused(&tagway, wire.reply().await, 431, "header_size").await;
    wire.closed().await;
    assert_eq!(backend.replies(), 1);
}

#[tokio::test]
async fn headers_that_trickle_in_get_408_at_the_deadline() {
    let (tagway, _backend) = limited("header_timeout = \"300ms\"").await;
    let mut stream = tokio::net::TcpStream::connect(tagway.address())
        .await
        .unwrap();
    let (mut reader, mut writer) = stream.split();
    writer.write_all(b"GET / HTTP/1.1\r\nX: ").await.unwrap();
    let trickle = async {
        while writer.write_all(b"x").await.is_ok() {
            sleep(Duration::from_millis(50)).await;
        }
        std::future::pending().await
    };
    let mut start = [0; 12];
    tokio::select! {
        read = in_time("a refusal", reader.read_exact(&mut start)) => drop(read.unwrap()),
        () = trickle => {}
    }
    assert_eq!(&start, b"HTTP/1.1 408");
    let series = "tagway_connections_refused_total{reason=\"header_timeout\"}";
    assert_eq!(tagway.series(series).await, Some(1.0));
}

#[tokio::test]
async fn idle_connections_are_closed_before_and_between_requests() {
    let (tagway, _backend) = limited("idle_timeout = \"2s\"").await;
    let mut silent = Wire::open(tagway.address()).await;
    let mut used = Wire::open(tagway.address()).await;
    used.get("/").await.success();
    used.get("/").await.success();
    // An empty line does not begin a request, so it earns no 408.
    used.send("\r\n").await;
    silent.closed().await;
    used.closed().await;
    wait_for_connections(&tagway, 0).await;
}

#[tokio::test]
async fn untidy_heads_are_served_and_other_protocols_are_refused_at_once() {
    let (tagway, _backend) = limited("header_timeout = \"1h\"").await;
    let mut wire = Wire::open(tagway.address()).await;
    wire.send("\r\n\nPOST / HTTP/1.1\nHost: a\nContent-Length: 2\n\nhi")
        .await;
    assert_eq!(wire.reply().await.json()["body"], "hi");
    // The start of a TLS handshake.
    wire.send("\x16\x03\x01").await;
    assert_refused(&tagway, wire.reply().await, 400, "not_http").await;
}

#[tokio::test]
async fn a_body_that_stalls_gets_408() {
    let (tagway, _backend) = limited("read_timeout = \"300ms\"").await;
    let mut wire = Wire::open(tagway.address()).await;
    wire.send("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nhalf")
        .await;
    assert_eq!(wire.reply().await.status, 408);
    wire.closed().await;
}

#[tokio::test]
async fn a_client_that_stops_reading_is_dropped() {
    let routes = Router::new().route("/", get(async || Body::from_stream(large_body())));
    let (tagway, _backend) = limited_with("write_timeout = \"1s\"", routes).await;
    let response = tagway.get("/").send().await.unwrap();
    wait_for_connections(&tagway, 0).await;
    assert!(response.bytes().await.is_err());
}

#[tokio::test]
async fn large_bodies_and_a_slow_reader_use_bounded_memory() {
    let sent = Arc::new(AtomicUsize::new(0));
    let progress = sent.clone();
    let download = async move || {
        Body::from_stream(large_body().inspect(move |_| {
            progress.fetch_add(1, Ordering::Relaxed);
        }))
    };
    let upload = async |body: Body| {
        let parts = body.into_data_stream();
        let length = parts.fold(0, async |sum, part| sum + part.unwrap().len());
        length.await.to_string()
    };
    let routes = Router::new()
        .route("/down", get(download))
        .route("/up", post(upload));
    let (tagway, _backend) = limited_with("", routes).await;
    tagway.get("/").reply().await.success();
    let before = tagway.process.peak_memory();

    let mut response = tagway.get("/down").send().await.unwrap();
    eventually("the backend to be held up", async || {
        let earlier = sent.load(Ordering::Relaxed);
        sleep(Duration::from_millis(300)).await;
        sent.load(Ordering::Relaxed) == earlier
    })
    .await;
    let mut received = 0;
    while let Some(part) = response.chunk().await.unwrap() {
        received += part.len();
    }
    assert_eq!(received, LARGE);
    let body = reqwest::Body::wrap_stream(large_body());
    let reply = tagway.request(Method::POST, "/up").body(body).reply().await;
    assert_eq!(reply.body, LARGE.to_string());

    let growth = tagway.process.peak_memory() - before;
    assert!(growth < LARGE / 8, "grew by {growth} bytes");
}

#[tokio::test]
async fn the_limit_on_open_files_is_raised_and_caps_connections() {
    let (mut tagway, _backend) = limited("").await;
    tagway.restart_with_open_files(40, 200).await;
    let mut held = Vec::new();
    // Half of the file descriptors are kept back, and each client may need two.
    for _ in 0..50 {
        let mut wire = Wire::open(tagway.address()).await;
        wire.get("/").await.success();
        held.push(wire);
    }
    let reply = Wire::open(tagway.address()).await.get("/").await;
    assert_refused(&tagway, reply, 503, "connections").await;
}

#[tokio::test]
async fn running_out_of_files_is_survived_by_every_listener() {
    const FILES: usize = 100;
    let (mut tagway, _backend) = limited("").await;
    tagway.restart_with_open_files(FILES, FILES).await;
    let mut crowd = Vec::new();
    for _ in 0..FILES {
        crowd.push(Wire::open(tagway.admin_address()).await);
    }
    let folder = format!("/proc/{}/fd", tagway.process.id());
    let open = async || {
        (0..FILES)
            .filter(|n| Path::new(&format!("{folder}/{n}")).is_symlink())
            .count()
    };
    eventually_eq("the open files", open, FILES).await;
    let mut client = Wire::open(tagway.address()).await;
    let mut probe = Wire::open(tagway.admin_address()).await;
    client.ask("/").await;
    probe.ask("/healthz").await;

    drop(crowd);
    probe.reply().await.success();
    // The client may be accepted while there is still no file descriptor for its backend.
    client.reply().await;
    tagway.wait_for_answerer("/", "app").await;
}
