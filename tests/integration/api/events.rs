//! Tests the event stream of the admin API, and the limits on its connections.

use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::blue_and_green;
use crate::support::{Backend, Request, Service, Signal, Tagway, client, eventually_eq, in_time};

pub struct Stream {
    response: Response,
    unread: String,
    seen: Vec<(String, Value)>,
}

impl Stream {
    pub async fn open(tagway: &Tagway) -> Self {
        Self::from_request(tagway.admin(Method::GET, "/v1/events")).await
    }

    pub async fn from_request(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        Self {
            response,
            unread: String::new(),
            seen: Vec::new(),
        }
    }

    /// Reads more of the stream. Returns false at its end.
    pub async fn read(&mut self) -> bool {
        let Some(chunk) = self.response.chunk().await.unwrap() else {
            return false;
        };
        self.unread += str::from_utf8(&chunk).unwrap();
        while let Some((event, rest)) = self.unread.split_once("\n\n") {
            let (name, data) = event.split_once("\ndata: ").unwrap();
            let name = name.strip_prefix("event: ").unwrap();
            self.seen
                .push((name.into(), serde_json::from_str(data).unwrap()));
            self.unread = rest.to_owned();
        }
        true
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &Value> {
        self.seen
            .iter()
            .filter(move |(kind, _)| kind == name)
            .map(|(_, fields)| fields)
    }

    /// Waits for an event that has `value` at the JSON `pointer`.
    pub async fn expect(&mut self, name: &str, pointer: &str, value: Value) -> Value {
        loop {
            if let Some(found) = self.all(name).find(|e| e.pointer(pointer) == Some(&value)) {
                return found.clone();
            }
            assert!(self.read().await, "{:?}", self.seen);
        }
    }
}

#[tokio::test]
async fn writes_changes_problems_and_traffic_are_events_until_shutdown() {
    let mut tagway = Tagway::run()
        .args(&["--shutdown-delay", "1h"])
        .start()
        .await;
    let _backends = blue_and_green(&tagway).await;
    let mut stream = Stream::open(&tagway).await;
    stream.expect("hello", "/can_write", json!(true)).await;

    tagway
        .command(&["colors", "shop", "--live", "green"])
        .await
        .success();
    stream
        .expect("policy", "/policy/live", json!("green"))
        .await;
    stream.expect("change", "/services", json!(["shop"])).await;
    let cleared = stream.expect("problem", "/state", json!("cleared")).await;
    assert_eq!(cleared["kind"], "no-live-color");
    assert_eq!(tagway.answerer("/").await, "green");
    stream
        .expect("traffic", "/pools/0/pool", json!("green"))
        .await;

    let backend = Backend::start("cart-1");
    let cart = Service::on("cart", &backend);
    tagway.register(&cart).await;
    tagway.register(&cart).await;
    tagway.register(&cart.tags(&["tagway.wieght=2"])).await;
    stream.expect("problem", "/instance", json!("cart-1")).await;
    tagway.deregister("cart", "cart-1").await;
    stream.expect("write", "/action", json!("deregister")).await;
    let actions: Vec<_> = stream.all("write").map(|write| &write["action"]).collect();
    assert_eq!(actions, ["colors", "register", "register", "deregister"]);
    tagway
        .wait_for_log(r#"action="colors" service="shop" detail="live=green""#)
        .await;

    tagway.process.signal(Signal::SIGTERM);
    in_time("the stream to end", async { while stream.read().await {} }).await;
}

#[tokio::test]
async fn streams_and_idle_connections_are_bounded_and_leave_room_for_probes() {
    let tagway = Tagway::run().start().await;
    let mut streams = Vec::new();
    for _ in 0..32 {
        streams.push(Stream::open(&tagway).await);
    }
    let url = |path| format!("http://{}{path}", tagway.admin_address());
    let status = async |path| client().get(url(path)).send().await.unwrap().status();
    assert_eq!(status("/v1/events").await, 503);

    let mut idle = Vec::new();
    for _ in 0..150 {
        idle.push(TcpStream::connect(tagway.admin_address()).await.unwrap());
    }
    assert_eq!(status("/healthz").await, 200);
    let closed = in_time("the oldest to close", idle[0].read(&mut [0])).await;
    assert_eq!(closed.unwrap(), 0);

    let request = client().put(url("/v1/registry/cart/a"));
    let backend = Backend::start("a");
    request
        .json(&Service::on("cart", &backend).for_registry())
        .reply()
        .await
        .success();
    streams[0].expect("write", "/service", json!("cart")).await;
    streams.pop();
    eventually_eq("a new stream", async || status("/v1/events").await, 200).await;
}
