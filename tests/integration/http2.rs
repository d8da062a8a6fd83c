//! Tests HTTP/2 from clients, without TLS.

use axum::Router;
use axum::body::Bytes;
use axum::http::HeaderMap;
use axum::routing::{get, post};
use futures::{StreamExt, stream};
use reqwest::{Body, Client, Version};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{Backend, Reply, Request, Signal, Tagway, client, eventually, in_time};

/// The connection preface, with an empty SETTINGS frame.
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
/// `GET http://a/` on stream 1.
const GET: &[u8] = b"\0\0\x06\x01\x05\0\0\0\x01\x82\x86\x84\x01\x01a";
const HEADERS: u8 = 1;
const GOAWAY: u8 = 7;

async fn start(config: &str) -> (Tagway, Backend, Client) {
    let config = format!("h2c = true\n{config}");
    let tagway = Tagway::run().config(&config).start().await;
    let cookies =
        async |headers: HeaderMap| format!("{:?}", Vec::from_iter(headers.get_all("cookie")));
    let routes = Router::new()
        .route("/cookies", get(cookies))
        .route("/length", post(async |body: Bytes| body.len().to_string()));
    let backend = Backend::with_routes("app", routes);
    tagway.publish("app", &backend, &["tagway.route=/"]).await;
    // The shared client installs the crypto provider.
    drop(client());
    let client = Client::builder().no_proxy().http2_prior_knowledge();
    (tagway, backend, client.build().unwrap())
}

async fn wait_for_frame(socket: &mut TcpStream, kind: u8) {
    let mut head = [0; 9];
    while head[3] != kind {
        in_time("a frame", socket.read_exact(&mut head))
            .await
            .unwrap();
        let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
        socket
            .read_exact(&mut vec![0; length as usize])
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn both_versions_share_a_port_and_cookies_are_joined() {
    let (tagway, _backend, client) = start("").await;
    let url = |path| format!("http://{}{path}", tagway.address());
    let request = client.get(url("/cookies")).header("cookie", "a=1");
    let response = request.header("cookie", "b=2").send().await.unwrap();
    assert_eq!(response.version(), Version::HTTP_2);
    assert_eq!(response.text().await.unwrap(), r#"["a=1; b=2"]"#);
    let upload = client.post(url("/length")).body(vec![0; 1_500_000]);
    assert_eq!(upload.reply().await.body, "1500000");
    // This request is shorter than the HTTP/2 preface.
    let short = Reply::to_raw(tagway.address(), "GET / HTTP/1.0\r\n\r\n").await;
    assert_eq!(short.answerer(), "app");
}

#[tokio::test]
async fn silence_and_large_headers_meet_the_limits() {
    let limits = "[limits]\nheader_timeout = '1s'\nidle_timeout = '1s'\nread_timeout = '1s'\nheader_size = '4KiB'";
    let (tagway, _backend, client) = start(limits).await;
    let url = format!("http://{}/length", tagway.address());
    let large = client.post(&url).header("x-large", "a".repeat(5000));
    assert_eq!(large.reply().await.status, 431);
    let closed_after = async |bytes| {
        let mut socket = TcpStream::connect(tagway.address()).await.unwrap();
        socket.write_all(bytes).await.unwrap();
        in_time("the close", socket.read_to_end(&mut Vec::new()))
            .await
            .unwrap();
    };
    let body = stream::iter([std::io::Result::Ok("a")]).chain(stream::pending());
    let stalled = client.post(&url).body(Body::wrap_stream(body)).send();
    let (stalled, (), ()) = tokio::join!(
        in_time("the refusal", stalled),
        closed_after(&PREFACE[..20]),
        closed_after(PREFACE)
    );
    assert_eq!(stalled.unwrap().status(), 408);
    let counted = async || {
        tagway
            .metric_sum("requests_total", &[r#"code="408""#])
            .await
            == 1.0
    };
    eventually("the stalled request to be counted", counted).await;
}

#[tokio::test]
async fn goaway_comes_with_the_stop_signal_and_new_clients_are_still_served() {
    let (mut tagway, _backend, client) = start("shutdown_delay = '10m'").await;
    let mut socket = TcpStream::connect(tagway.address()).await.unwrap();
    socket.write_all(&[PREFACE, GET].concat()).await.unwrap();
    wait_for_frame(&mut socket, HEADERS).await;
    tagway.process.signal(Signal::SIGTERM);
    wait_for_frame(&mut socket, GOAWAY).await;
    let late = client.get(format!("http://{}/", tagway.address()));
    assert_eq!(late.reply().await.answerer(), "app");
}

#[tokio::test]
async fn a_request_in_flight_outlasts_the_listener() {
    let (mut tagway, _backend, client) = start("").await;
    let (finish, finished) = tokio::sync::oneshot::channel::<&str>();
    let upload = client.post(format!("http://{}/length", tagway.address()));
    let upload = upload.body(Body::wrap_stream(stream::once(finished)));
    let upload = tokio::spawn(Reply::to(upload));
    let in_flight = async || tagway.instances("app").await[0]["in_flight"] == 1;
    eventually("the request to reach the app", in_flight).await;
    tagway.process.signal(Signal::SIGTERM);
    tagway.wait_for_log("draining connections=").await;
    finish.send("end").unwrap();
    assert_eq!(upload.await.unwrap().unwrap().body, "3");
    assert!(tagway.process.exited().await.success());
    assert!(!tagway.process.log().contains("the drain timeout passed"));
}

#[tokio::test]
async fn resetting_streams_does_not_pile_up_requests() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = format!(
        "listener_filters.web = ['sso']
        filter.sso = {{ type = 'forward_auth', url = 'http://{}/', timeout = '10m' }}",
        silent.local_addr().unwrap()
    );
    let (tagway, _backend, _) = start(&config).await;
    let socket = TcpStream::connect(tagway.address()).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let (mut sender, mut connection) = h2::client::handshake(socket).await.unwrap();
    let mut pings = connection.ping_pong().unwrap();
    tokio::spawn(connection);
    let mut ask = || {
        let request = http::Request::get("http://a/").body(()).unwrap();
        sender.send_request(request, true).unwrap()
    };
    for _ in 0..400 {
        let (_reply, mut stream) = ask();
        // The request must leave before its reset, or neither is sent.
        pings.ping(h2::Ping::opaque()).await.unwrap();
        stream.send_reset(h2::Reason::CANCEL);
    }
    let refused = in_time("a reset", ask().0).await.unwrap_err();
    assert!(refused.is_reset() && refused.is_remote(), "{refused}");
}
