//! Tests which requests are retried when an instance fails, and where they go.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures::future::join_all;
use parking_lot::Mutex;
use reqwest::Method;
use serde_json::json;
use tokio::time::sleep;

use crate::support::{App, Backend, Breaker, Consul, DELAY_HEADER, Kind, Load, Port, PostLog};
use crate::support::{Puppet, Reply, Request, Service, Tagway, Tally, eventually_eq};

const ROUTE: &str = "tagway.route=/";

/// Three apps that pass their checks in Consul whatever becomes of them.
async fn three_apps(consul: &Consul, tagway: &Tagway, posts: &PostLog) -> Vec<App> {
    let mut apps = Vec::new();
    for name in ["a", "b", "c"] {
        let app = App::start(name, &[posts.variable()]).await;
        let instance = app.instance_of("shop").tags(&[ROUTE]).check("passing");
        consul.register(&instance).await;
        apps.push(app);
    }
    tagway.wait_for_instances("shop", 3).await;
    apps
}

/// Adds an instance of `shop` at each address.
async fn add(tagway: &Tagway, addresses: impl IntoIterator<Item = SocketAddr>, tags: &[&str]) {
    let mut count = tagway.instances("shop").await.len();
    for address in addresses {
        count += 1;
        let instance = Service::at("shop", &format!("i{count}"), address);
        tagway.register(&instance.tags(tags)).await;
    }
    tagway.wait_for_instances("shop", count).await;
}

async fn breakers(tagway: &Tagway, count: usize, last_words: &'static str) -> Vec<Breaker> {
    let breakers = join_all((0..count).map(|_| Breaker::start(last_words))).await;
    add(tagway, breakers.iter().map(|b| b.address), &[ROUTE]).await;
    breakers
}

fn deliveries(breakers: &[Breaker]) -> usize {
    breakers.iter().map(Breaker::requests).sum()
}

async fn retries(tagway: &Tagway) -> f64 {
    tagway.metric_sum("retries_total", &[]).await
}

#[tokio::test]
async fn killing_instances_that_consul_calls_passing_loses_no_get() {
    let (consul, posts) = (Consul::start().await, PostLog::create());
    let tagway = Tagway::run().consul(&consul).start().await;
    let mut apps = three_apps(&consul, &tagway, &posts).await;

    let load = Load::mixed_gets(tagway.get("/"));
    load.advance(300).await;
    for app in &mut apps[..2] {
        load.reaches(app.name()).await;
        app.process.kill();
        load.advance(500).await;
    }
    let tally = load.finish().await;
    tally.assert_no_failures();
    let retries = retries(&tagway).await;
    assert!(retries > 0.0);
    println!("{} requests, {retries} retries", tally.total());
}

#[tokio::test]
async fn posts_succeed_with_two_of_three_instances_dead_but_passing() {
    let (consul, posts) = (Consul::start().await, PostLog::create());
    let tagway = Tagway::run().consul(&consul).start().await;
    let mut apps = three_apps(&consul, &tagway, &posts).await;
    // The warm-up leaves idle connections to the instances that are about to die.
    let warm = Load::sample(tagway.get("/"), 200).await;
    assert_eq!(warm.backends(), ["a", "b", "c"]);
    apps[0].process.kill();
    apps[1].process.kill();

    let kinds = [Kind::Post, Kind::Post, Kind::Post, Kind::SlowPost];
    let load = Load::of(tagway.get("/"), &kinds);
    // The load runs past the end of the first ejections, when the dead instances are tried again.
    tokio::join!(load.advance(1000), sleep(Duration::from_millis(1500)));
    let tally = load.finish().await;
    tally.assert_share("c", 100.0);
    posts.assert_delivered_once(&tally);
    println!(
        "{} POSTs, {} retries",
        tally.total(),
        retries(&tagway).await
    );
}

#[tokio::test]
async fn a_backend_that_closes_idle_connections_early_fails_no_get_and_doubles_no_post() {
    const CLIENTS: usize = 20;
    let (consul, posts) = (Consul::start().await, PostLog::create());
    let tagway = Tagway::run().consul(&consul).start().await;
    let app = App::start("a", &[posts.variable(), ("APP_IDLE_TIMEOUT_MS", "100")]).await;
    // An instance for each client, so that no other client keeps its connection busy.
    for client in 0..CLIENTS {
        let instance = Service::at("shop", &format!("a{client}"), app.address());
        let route = format!("tagway.route=/{client}");
        consul.register(&instance.tags(&[&route])).await;
    }
    tagway.wait_for_instances("shop", CLIENTS).await;

    let tally = Mutex::new(Tally::default());
    join_all((0..CLIENTS).map(async |client| {
        let request = tagway.get(&format!("/{client}"));
        for kind in [Kind::Plain, Kind::Post].repeat(20) {
            Tally::send(&tally, kind.of(&request)).await;
            // The pause makes the next request arrive just as the instance closes its idle
            // connection.
            sleep(Duration::from_micros(fastrand::u64(94_000..101_000))).await;
        }
    }))
    .await;
    let tally = tally.into_inner();
    let failed_get = tally.failures.iter().find(|f| !f.starts_with("POST"));
    assert_eq!(failed_get, None);
    posts.assert_delivered_once(&tally);
    let (failed, retries) = (tally.failures.len(), retries(&tagway).await);
    println!(
        "{} requests, {failed} failed POSTs, {retries} retries",
        tally.total()
    );
}

#[tokio::test]
async fn a_reused_connection_that_breaks_is_retried_for_a_get_but_not_for_a_post() {
    let (tagway, puppet) = (Tagway::run(), Puppet::listen().await);
    let tagway = tagway
        .config("[upstream]\nidle_timeout = '1h'")
        .start()
        .await;
    add(&tagway, [puppet.address()], &[ROUTE]).await;
    let send_on_reused_connection = async |method| {
        let first = tokio::spawn(tagway.get("/").send());
        let mut connection = puppet.accept().await;
        connection.answer().await;
        first.await.unwrap().unwrap();
        let in_flight = async || tagway.instances("shop").await[0]["in_flight"].clone();
        eventually_eq("the requests in flight", in_flight, 0).await;
        let second = tokio::spawn(tagway.request(method, "/").send());
        assert!(connection.next_request().await.is_some());
        (second, connection)
    };

    let (post, connection) = send_on_reused_connection(Method::POST).await;
    drop(connection);
    assert_eq!(post.await.unwrap().unwrap().status(), 502);
    let (get, connection) = send_on_reused_connection(Method::GET).await;
    drop(connection);
    puppet.accept().await.answer().await;
    assert_eq!(get.await.unwrap().unwrap().status(), 200);
    assert_eq!(retries(&tagway).await, 1.0);
}

#[tokio::test]
async fn only_idempotent_requests_that_fit_the_buffer_are_replayed_and_at_most_twice() {
    let tagway = Tagway::run().start().await;
    let breakers = breakers(&tagway, 5, "").await;
    for (method, body_size, expected) in [
        (Method::GET, 0, 3),
        (Method::DELETE, 0, 3),
        (Method::PUT, 60_000, 3),
        (Method::PUT, 70_000, 1),
        (Method::POST, 0, 1),
        (Method::POST, 10, 1),
        (Method::PATCH, 10, 1),
    ] {
        let before = deliveries(&breakers);
        let request = tagway.request(method.clone(), "/").body(vec![0; body_size]);
        let outcome = (request.reply().await.status, deliveries(&breakers) - before);
        assert_eq!(outcome, (502, expected), "{method} of {body_size} bytes");
    }
}

#[tokio::test]
async fn a_replayed_body_arrives_whole_and_counts_once_against_the_limit() {
    let tagway = Tagway::run().config("[limits]\nbody_size = '50KB'");
    let (tagway, backend) = (tagway.start().await, Backend::start("a"));
    let breakers = breakers(&tagway, 1, "").await;
    add(&tagway, [backend.address()], &[ROUTE]).await;
    let body = "0123456789".repeat(4000);
    for _ in 0..40 {
        let request = tagway.request(Method::PUT, "/").body(body.clone());
        assert!(request.reply().await.success().json()["body"] == body);
    }
    assert!(deliveries(&breakers) > 0);
}

#[tokio::test]
async fn a_request_is_not_replayed_once_its_reply_has_begun() {
    let tagway = Tagway::run().start().await;
    let half = "HTTP/1.1 200 OK\r\ncontent-length: 8\r\n\r\nhalf";
    let breakers = breakers(&tagway, 2, half).await;
    let outcome = Reply::to(tagway.get("/")).await;
    assert!(!outcome.is_ok_and(|reply| reply.status == 200));
    assert_eq!(deliveries(&breakers), 1);
}

#[tokio::test]
async fn a_timeout_is_504_and_neither_it_nor_an_error_status_is_retried() {
    let tagway = Tagway::run().start().await;
    let app = App::start("a", &[("APP_FAIL_PERCENT", "100")]).await;
    let tags = [ROUTE, "tagway.route=/hasty timeout=200ms"];
    add(&tagway, [app.address(); 2], &tags).await;
    let slow = tagway.get("/hasty").header(DELAY_HEADER, 60_000);
    assert_eq!(slow.reply().await.status, 504);
    assert_eq!(tagway.get("/").reply().await.status, 500);
    assert_eq!(retries(&tagway).await, 0.0);
}

#[tokio::test]
async fn a_large_post_finds_the_last_living_instance_of_a_large_pool() {
    let (tagway, backend) = (Tagway::run().start().await, Backend::start("a"));
    let dead = Port::reserve();
    add(&tagway, [dead.address(); 60], &[ROUTE]).await;
    add(&tagway, [backend.address()], &[ROUTE]).await;
    // Together these requests need more retries than the budget for replays allows.
    let body = "x".repeat(100_000);
    let post = || tagway.request(Method::POST, "/").body(body.clone()).reply();
    for reply in join_all((0..20).map(|_| post())).await {
        assert!(reply.success().json()["body"] == body);
    }
    assert_eq!(backend.replies(), 20);
}

#[tokio::test]
async fn retries_reach_other_pools_with_weight_but_no_idle_color_and_no_canary() {
    let tagway = Tagway::run().start().await;
    let (dead, green_port) = (Port::reserve(), Port::reserve());
    let green = Backend::on(green_port.address(), "green", axum::Router::new());
    let [yellow, canary] = ["yellow", "canary"].map(Backend::start);
    let pinned = "tagway.route=/blue pool=blue";
    add(&tagway, [dead.address()], &[ROUTE, pinned, "blue"]).await;
    add(&tagway, [green.address()], &[ROUTE, pinned, "green"]).await;
    add(&tagway, [yellow.address()], &[ROUTE, "yellow"]).await;
    let split = ["split", "shop", "blue=50", "green=50"];
    tagway.command(&split).await.success();
    let shares = async || tagway.shares("shop").await;
    eventually_eq("the shares", shares, json!({"blue": 50.0, "green": 50.0})).await;

    let post = tagway.request(Method::POST, "/");
    Load::sample(post, 100).await.assert_share("green", 100.0);
    assert_eq!(tagway.answerer("/blue").await, "502");

    drop(green);
    let tags = [ROUTE, "blue", "canary", "tagway.canary=20"];
    add(&tagway, [canary.address()], &tags).await;
    let mut tally = Load::sample(tagway.get("/"), 400).await;
    assert_eq!(tally.backends(), ["canary"]);
    // The canary has its own share, and none of the failures.
    let failed = std::mem::take(&mut tally.failures).len();
    tally.answers.insert("failed".into(), failed);
    tally.assert_share("canary", 10.0);
}

#[tokio::test]
async fn replays_stay_within_a_budget_when_every_instance_breaks_every_request() {
    let (started, tagway) = (Instant::now(), Tagway::run().start().await);
    let breakers = breakers(&tagway, 3, "").await;
    let tally = Load::sample(tagway.get("/"), 1000).await;
    assert_eq!(tally.failures.len(), 1000);
    let replays = (deliveries(&breakers) - 1000) as f64;
    let budget = 100.0 + 0.2 * 1000.0 + 10.0 * started.elapsed().as_secs_f64();
    assert!((100.0..=budget).contains(&replays), "{replays} of {budget}");
    assert_eq!(retries(&tagway).await, replays);
}
