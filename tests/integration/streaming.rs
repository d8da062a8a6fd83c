//! Tests bodies and connections that stay open. Each side sends more only once its last part has
//! arrived, so a proxy that buffers would hang.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::routing::{get, post};
use futures::{SinkExt, Stream, StreamExt};
use parking_lot::Mutex;
use reqwest::{Method, Response};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::{accept_async, connect_async};

use crate::support::{Backend, Service, Tagway, in_time};

type Part = Result<&'static str, Infallible>;

/// A body that has what is sent to it, and ends when the sender is dropped.
fn open_body() -> (mpsc::UnboundedSender<Part>, impl Stream<Item = Part>) {
    let (sender, mut parts) = mpsc::unbounded_channel();
    (
        sender,
        futures::stream::poll_fn(move |context| parts.poll_recv(context)),
    )
}

async fn expect_part(response: &mut Response, part: &str) {
    let mut received = Vec::new();
    while received.len() < part.len() {
        received.extend(response.chunk().await.unwrap().expect("more of the body"));
    }
    assert_eq!(received, part.as_bytes());
}

#[tokio::test]
async fn bodies_stream_both_ways_at_once() {
    let mirror = Router::new().route("/", post(async |body: Body| body));
    let (tagway, backend) = (
        Tagway::run().start().await,
        Backend::with_routes("app", mirror),
    );
    tagway.publish("app", &backend, &["tagway.route=/"]).await;

    let (upload, body) = open_body();
    upload.send(Ok("first")).unwrap();
    let request = tagway
        .request(Method::POST, "/")
        .body(reqwest::Body::wrap_stream(body));
    let mut response = request.send().await.unwrap();
    expect_part(&mut response, "first").await;
    upload.send(Ok("second")).unwrap();
    expect_part(&mut response, "second").await;
    drop(upload);
    assert_eq!(response.chunk().await.unwrap(), None);
}

#[tokio::test]
async fn server_sent_events_arrive_one_by_one() {
    let (events, body) = open_body();
    let body = Arc::new(Mutex::new(Some(Body::from_stream(body))));
    let stream = async move || {
        (
            [("content-type", "text/event-stream")],
            body.lock().take().unwrap(),
        )
    };
    let backend = Backend::with_routes("app", Router::new().route("/", get(stream)));
    let tagway = Tagway::run().start().await;
    tagway.publish("app", &backend, &["tagway.route=/"]).await;

    // The head must come through before there is any event.
    let mut response = tagway.get("/").send().await.unwrap();
    for event in ["data: 1\n\n", "data: 2\n\n"] {
        events.send(Ok(event)).unwrap();
        expect_part(&mut response, event).await;
    }
}

#[tokio::test]
async fn a_websocket_carries_messages_and_outlives_a_change_of_routes() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let service = Service::at("chat", "a", listener.local_addr().unwrap());
    let tagway = Tagway::run().start().await;
    tagway
        .register(&service.clone().tags(&["tagway.route=/chat"]))
        .await;
    tagway.wait_for_instances("chat", 1).await;

    in_time("the conversation", async {
        let accept = async { accept_async(listener.accept().await?.0).await };
        let connect = connect_async(format!("ws://{}/chat", tagway.address()));
        let (mut server, (mut client, _)) = tokio::try_join!(accept, connect).unwrap();
        client.send(Message::text("hello")).await.unwrap();
        assert_eq!(
            server.next().await.unwrap().unwrap(),
            Message::text("hello")
        );

        tagway
            .register(&service.tags(&["tagway.route=/moved respond=204"]))
            .await;
        tagway.wait_for_answerer("/moved", "204").await;
        let bytes = Message::binary(vec![7; 10_000]);
        server.send(bytes.clone()).await.unwrap();
        assert_eq!(client.next().await.unwrap().unwrap(), bytes);

        client.close(None).await.unwrap();
        assert!(server.next().await.unwrap().unwrap().is_close());
    })
    .await;
}
