//! Tests that no request or connection in flight is lost when an instance leaves.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::time::sleep;

use crate::support::{App, Chat, Consul, Load, PostLog, Puppet, Request, Service, Signal, Tagway};
use crate::support::{eventually, eventually_eq};

const ROUTE: &[&str] = &["tagway.route=/"];
const SHUTDOWN_DELAY: Duration = Duration::from_millis(1500);
/// A long idle timeout, so that no idle connection closes merely because it is old.
const KEEP_IDLE: &str = "[upstream]\nidle_timeout = '1h'";
const STREAM_HEAD: &str =
    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n";

async fn draining(tagway: &Tagway) -> Vec<Value> {
    let service = tagway.read("/v1/services/shop").await;
    service["draining"].as_array().unwrap().clone()
}

async fn wait_for_draining(tagway: &Tagway, count: usize) {
    let listed = async || draining(tagway).await.len();
    eventually_eq("the draining instances", listed, count).await;
}

/// Makes a backend that the test drives the only instance of `shop`, as `a`.
async fn only_instance(tagway: &Tagway) -> Puppet {
    let puppet = Puppet::listen().await;
    let instance = Service::at("shop", "a", puppet.address()).tags(ROUTE);
    tagway.register(&instance).await;
    tagway.wait_for_instances("shop", 1).await;
    puppet
}

#[tokio::test]
async fn killing_instances_soon_after_they_deregister_loses_no_request() {
    let (consul, posts) = (Consul::start().await, PostLog::create());
    let tagway = Tagway::run().consul(&consul).start().await;
    let mut apps = Vec::new();
    for name in ["a", "b", "c"] {
        let app = App::start(name, &[posts.variable()]).await;
        let instance = app.instance_of("shop").tags(ROUTE).check("passing");
        consul.register(&instance).await;
        apps.push(app);
    }
    tagway.wait_for_instances("shop", 3).await;

    let load = Load::mixed(tagway.get("/"));
    load.advance(200).await;
    for app in &mut apps[..2] {
        load.reaches(app.name()).await;
        consul.deregister(app.name()).await;
        sleep(SHUTDOWN_DELAY).await;
        app.process.signal(Signal::SIGKILL);
        load.advance(200).await;
    }
    let tally = load.finish().await;
    tally.assert_no_failures();
    posts.assert_delivered_once(&tally);
    assert_eq!(tagway.problems().await, [] as [Value; 0]);
    println!("{} requests, {} POSTs", tally.total(), tally.posts.len());
}

#[tokio::test]
async fn a_draining_instance_is_shown_gets_nothing_new_and_finishes_its_work() {
    let tagway = Tagway::run().start().await;
    let puppet = only_instance(&tagway).await;
    let request = tokio::spawn(tagway.get("/").send());
    let mut connection = puppet.accept().await;

    let successor = App::start("b", &[]).await;
    tagway
        .register(&successor.instance_of("shop").tags(ROUTE))
        .await;
    tagway.deregister("shop", "a").await;
    wait_for_draining(&tagway, 1).await;
    let mut shown = draining(&tagway).await.remove(0);
    assert!(shown["seconds"].take().is_number());
    let expected = json!({
        "id": "a", "pool": "stable", "address": puppet.address(), "in_flight": 1, "seconds": null,
    });
    assert_eq!(shown, expected);
    let gauges = async || {
        let instances = tagway.metric_sum("instances", &[r#"state="draining""#]);
        let requests = tagway.metric_sum("draining_requests", &[r#"service="shop""#]);
        (instances.await, requests.await)
    };
    assert_eq!(gauges().await, (1.0, 1.0));
    let later = Load::sample(tagway.get("/"), 40).await;
    later.assert_share("b", 100.0);

    connection.answer().await;
    assert_eq!(request.await.unwrap().unwrap().status(), 200);
    wait_for_draining(&tagway, 0).await;
    assert_eq!(gauges().await, (0.0, 0.0));
}

#[tokio::test]
async fn each_connection_to_a_draining_instance_closes_as_soon_as_it_is_idle() {
    // The end of the drain would close the connections too.
    let launch = Tagway::run().args(&["--drain-timeout", "1h"]);
    let tagway = launch.config(KEEP_IDLE).start().await;
    let puppet = only_instance(&tagway).await;
    let mut open = Vec::new();
    for _ in 0..3 {
        let request = tokio::spawn(tagway.get("/").send());
        open.push((request, puppet.accept().await));
    }
    let (request, mut idle) = open.pop().unwrap();
    idle.answer().await;
    request.await.unwrap().unwrap();

    tagway.deregister("shop", "a").await;
    assert_eq!(idle.next_request().await, None);
    for (request, mut busy) in open {
        busy.answer().await;
        assert_eq!(request.await.unwrap().unwrap().status(), 200);
        assert_eq!(busy.next_request().await, None);
    }
}

#[tokio::test]
async fn a_new_instance_at_the_same_address_gets_no_old_connection() {
    let tagway = Tagway::run().config(KEEP_IDLE).start().await;
    let puppet = only_instance(&tagway).await;
    let request = tokio::spawn(tagway.get("/").send());
    let mut old = puppet.accept().await;
    old.answer().await;
    request.await.unwrap().unwrap();

    // The successor registers while the first instance is still there, so that it could take over
    // that connection.
    let successor = Service::at("shop", "b", puppet.address()).tags(&["tagway.route=/new"]);
    tagway.register(&successor).await;
    tagway.wait_for_instances("shop", 2).await;
    let request = tokio::spawn(tagway.get("/new").send());
    tokio::select! {
        mut new = puppet.accept() => new.answer().await,
        head = old.next_request() => panic!("the old connection got {head:?}"),
    }
    assert_eq!(request.await.unwrap().unwrap().status(), 200);
}

#[tokio::test]
async fn a_stream_goes_on_after_its_instance_leaves_until_the_drain_timeout() {
    let tagway = Tagway::run().args(&["--drain-timeout", "3s"]).start().await;
    let puppet = only_instance(&tagway).await;
    let request = tokio::spawn(tagway.get("/").send());
    let mut connection = puppet.accept().await;
    connection.send(STREAM_HEAD).await;
    let mut response = request.await.unwrap().unwrap();

    let left = Instant::now();
    tagway.deregister("shop", "a").await;
    wait_for_draining(&tagway, 1).await;
    connection.send("data: 1\n\n").await;
    assert_eq!(response.chunk().await.unwrap().unwrap(), "data: 1\n\n");

    assert_eq!(connection.next_request().await, None);
    assert!(left.elapsed() >= Duration::from_secs(3));
    let end = response.chunk().await;
    assert!(!end.is_err_and(|error| error.is_timeout()), "never closed");
    wait_for_draining(&tagway, 0).await;
    assert_eq!(tagway.problems().await, [] as [Value; 0]);
}

#[tokio::test]
async fn a_websocket_goes_on_after_its_instance_leaves_until_the_drain_timeout() {
    let tagway = Tagway::run().args(&["--drain-timeout", "3s"]).start().await;
    let app = App::start("a", &[]).await;
    tagway.register(&app.instance_of("shop").tags(ROUTE)).await;
    tagway.wait_for_instances("shop", 1).await;
    let mut chat = Chat::open(tagway.address()).await;

    let left = Instant::now();
    tagway.deregister("shop", "a").await;
    wait_for_draining(&tagway, 1).await;
    chat.assert_echo().await;
    chat.goes_away().await;
    assert!(left.elapsed() >= Duration::from_secs(3));
    wait_for_draining(&tagway, 0).await;
}

#[tokio::test]
async fn dying_with_requests_in_flight_around_deregistration_is_a_short_shutdown_delay() {
    for seen_in_time in [true, false] {
        let tagway = Tagway::run().start().await;
        let puppet = only_instance(&tagway).await;
        let request = tokio::spawn(tagway.request(reqwest::Method::POST, "/").send());
        let connection = puppet.accept().await;
        if seen_in_time {
            tagway.deregister("shop", "a").await;
            wait_for_draining(&tagway, 1).await;
        }
        drop((connection, puppet));
        assert_eq!(request.await.unwrap().unwrap().status(), 502);
        if !seen_in_time {
            tagway.deregister("shop", "a").await;
        }
        let words = ["short-shutdown-delay", "shop", "shutdown_delay"];
        let problem = tagway.wait_for_problem(&words).await;
        let message = problem["message"].as_str().unwrap();
        assert!(message.contains(char::is_numeric), "no time: {message}");
    }
}

#[tokio::test]
async fn a_hundred_websockets_outlive_a_thousand_table_swaps() {
    let consul = Consul::start().await;
    let tagway = Tagway::run().consul(&consul).start().await;
    let app = App::start("a", &[]).await;
    consul.register(&app.instance_of("shop").tags(ROUTE)).await;
    tagway.wait_for_answerer("/", "a").await;
    let mut chats = Vec::new();
    for _ in 0..100 {
        chats.push(Chat::open(tagway.address()).await);
    }

    // Consul's changes are coalesced, so most swaps come from the registry, to the same service.
    let generation = async || tagway.read("/v1/status").await["generation"].as_u64();
    let last = generation().await.unwrap() + 1000;
    for change in 0..10_000 {
        let route = format!("tagway.route=/extra/{change}");
        if change % 10 == 0 {
            let instance = app.instance_of("shop").tags(ROUTE).tags(&[&route]);
            consul.register(&instance).await;
        }
        let extra = Service::at("shop", "extra", app.address()).tags(&[&route]);
        tagway.register(&extra).await;
        // The other half stays silent throughout.
        chats[change % 50].assert_echo().await;
        if generation().await >= Some(last) {
            break;
        }
    }
    eventually("1,000 swaps", async || generation().await >= Some(last)).await;
    for chat in &mut chats {
        chat.assert_echo().await;
    }
    assert_eq!(tagway.get("/").reply().await.answerer(), "a");
}

/// The race that this guards against needs a reply within microseconds, so it takes many tries.
#[tokio::test]
async fn a_websocket_survives_a_handshake_that_is_answered_at_once() {
    let (tagway, app) = (Tagway::run().start().await, App::start("a", &[]).await);
    tagway.register(&app.instance_of("shop").tags(ROUTE)).await;
    tagway.wait_for_instances("shop", 1).await;
    for _ in 0..1000 {
        Chat::open(tagway.address()).await.assert_echo().await;
    }
}
