//! Tests how tagway stops on a signal.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use futures::future::join_all;
use tokio::sync::Semaphore;

use crate::support::{Backend, Consul, Port, Request, Signal, Tagway, Wire};
use crate::support::{eventually, eventually_eq, in_time};

/// An app that holds requests for `/held` until it is told to answer.
pub struct HoldingApp {
    _backend: Backend,
    arrived: Arc<Semaphore>,
    released: Arc<Semaphore>,
}

impl HoldingApp {
    pub async fn behind(tagway: &Tagway) -> Self {
        let (arrived, released) = (Arc::new(Semaphore::new(0)), Arc::new(Semaphore::new(0)));
        let (arrival, release) = (arrived.clone(), released.clone());
        let hold = async move || {
            arrival.add_permits(1);
            release.acquire().await.unwrap().forget();
        };
        let backend = Backend::with_routes("app", Router::new().route("/held", get(hold)));
        tagway.publish("app", &backend, &["tagway.route=/"]).await;
        Self {
            _backend: backend,
            arrived,
            released,
        }
    }

    /// A connection whose request has reached the app.
    pub async fn hold(&self, tagway: &Tagway) -> Wire {
        let mut wire = Wire::open(tagway.address()).await;
        wire.ask("/held").await;
        in_time("the request", self.arrived.acquire())
            .await
            .unwrap()
            .forget();
        wire
    }

    pub fn release(&self) {
        self.released.add_permits(1);
    }
}

/// Sends requests until a connection is refused. Every one that is sent must succeed.
async fn load_until_refused(address: SocketAddr, requests_per_connection: usize) {
    loop {
        let mut wire = match Wire::try_open(address).await {
            Ok(wire) => wire,
            Err(error) => return assert_eq!(error.kind(), ErrorKind::ConnectionRefused),
        };
        for _ in 0..requests_per_connection {
            if wire.get("/").await.success().header("connection") == Some("close") {
                break;
            }
        }
    }
}

#[tokio::test]
async fn a_stop_signal_under_load_loses_no_request() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        // The port is reserved, so that no other test's server takes it once it is closed.
        let port = Port::reserve();
        let launch = Tagway::run().listen(Some(&port.address().to_string()));
        let mut tagway = launch.args(&["--drain-timeout", "1h"]).start().await;
        let backend = Backend::start("app");
        tagway.publish("app", &backend, &["tagway.route=/"]).await;
        let clients = [1, 1, 1, 3, usize::MAX, usize::MAX, usize::MAX];
        let load = join_all(clients.map(|each| load_until_refused(port.address(), each)));
        let stop = async {
            eventually("some load", async || backend.replies() > 200).await;
            tagway.process.signal(signal);
            tagway.process.exited().await
        };
        let (_, status) = tokio::join!(in_time("the load to end", load), stop);
        assert!(status.success());
    }
}

#[tokio::test]
async fn during_the_delay_it_serves_and_closes_every_connection_after_its_reply() {
    let mut tagway = Tagway::run()
        .args(&["--shutdown-delay", "1h"])
        .start()
        .await;
    let app = HoldingApp::behind(&tagway).await;
    let mut in_flight = app.hold(&tagway).await;
    let mut idle = Wire::open(tagway.address()).await;
    assert_eq!(idle.get("/").await.header("connection"), Some("keep-alive"));

    tagway.process.signal(Signal::SIGTERM);
    tagway.wait_for_log("shutting down").await;
    app.release();
    let replies = [
        (in_flight.reply().await, 200),
        (idle.get("/").await, 200),
        (Wire::open(tagway.address()).await.get("/").await, 200),
        (Wire::open(tagway.address()).await.get("/%").await, 400),
    ];
    for (reply, status) in replies {
        assert_eq!(
            (reply.status, reply.header("connection")),
            (status, Some("close"))
        );
    }
    idle.closed().await;
}

#[tokio::test]
async fn the_drain_finishes_what_has_begun_and_waits_for_nothing_else() {
    let launch = Tagway::run().config("drain_timeout = \"1h\"\n[limits]\nheader_timeout = \"1h\"");
    let mut tagway = launch.start().await;
    let app = HoldingApp::behind(&tagway).await;
    let mut half_sent = Wire::open(tagway.address()).await;
    half_sent.send("GET / HTTP/1.1\r\nHo").await;
    let mut silent = Wire::open(tagway.address()).await;
    let mut idle = Wire::open(tagway.address()).await;
    idle.get("/").await.success();
    let mut in_flight = app.hold(&tagway).await;

    tagway.process.signal(Signal::SIGINT);
    idle.closed().await;
    silent.closed().await;
    let mut probe = Wire::open(tagway.admin_address()).await;
    assert_eq!(probe.get("/readyz").await.status, 503);
    half_sent.send("st: a\r\n\r\n").await;
    half_sent.reply().await.success();
    app.release();
    in_flight.reply().await.success();
    assert!(tagway.process.exited().await.success());
}

#[tokio::test]
async fn connections_still_in_the_accept_queue_are_served() {
    let mut tagway = Tagway::run().start().await;
    let _app = HoldingApp::behind(&tagway).await;
    tagway.process.signal(Signal::SIGSTOP);
    let mut queued = Vec::new();
    for _ in 0..100 {
        let mut wire = Wire::open(tagway.address()).await;
        wire.ask("/").await;
        queued.push(wire);
    }
    tagway.process.signal(Signal::SIGTERM);
    tagway.process.signal(Signal::SIGCONT);
    for mut wire in queued {
        let echo = wire.reply().await.success().json();
        assert_eq!(echo["headers"]["x-forwarded-for"], "127.0.0.1");
    }
    assert!(tagway.process.exited().await.success());
}

#[tokio::test]
async fn the_drain_timeout_ends_a_request_that_does_not() {
    let mut tagway = Tagway::run()
        .args(&["--drain-timeout", "200ms"])
        .start()
        .await;
    let app = HoldingApp::behind(&tagway).await;
    let mut stuck = app.hold(&tagway).await;
    tagway.process.signal(Signal::SIGTERM);
    assert!(tagway.process.exited().await.success());
    assert!(tagway.process.log().contains("the drain timeout passed"));
    stuck.closed().await;
}

#[tokio::test]
async fn a_second_signal_cuts_the_delay_or_the_drain_short() {
    for wait in ["--shutdown-delay", "--drain-timeout"] {
        let mut tagway = Tagway::run().args(&[wait, "1h"]).start().await;
        let app = HoldingApp::behind(&tagway).await;
        let _stuck = app.hold(&tagway).await;
        tagway.process.signal(Signal::SIGTERM);
        tagway.wait_for_log("shutting down").await;
        tagway.process.signal(Signal::SIGINT);
        assert!(tagway.process.exited().await.success());
        assert!(tagway.process.log().contains("second signal"));
    }
}

#[tokio::test]
async fn it_is_in_consul_through_an_upgrade_and_leaves_before_it_stops_serving() {
    let consul = Consul::start().await;
    let args = ["--register-as", "edge", "--shutdown-delay", "1h"];
    let mut tagway = Tagway::run().consul(&consul).args(&args).start().await;
    let ports = async || {
        let services = consul.get("/v1/agent/services").await;
        let services = services.as_object().unwrap().values();
        services
            .filter(|service| service["Service"] == "edge")
            .map(|service| service["Port"].clone())
            .collect::<Vec<_>>()
    };
    let port = tagway.address().port();
    eventually_eq("the registration", &ports, [port]).await;

    assert!(tagway.upgrade(&[]).await.exited().await.success());
    assert_eq!(ports().await, [port]);

    tagway.process.signal(Signal::SIGTERM);
    eventually("the deregistration", async || ports().await.is_empty()).await;
    assert_eq!(tagway.get("/").reply().await.status, 404);
}

#[tokio::test]
async fn registering_needs_consul() {
    let outcome = Tagway::run()
        .args(&["--register-as", "edge"])
        .outcome()
        .await;
    outcome.assert_failure(&["--register-as", "--consul"]);
}
