//! Tests `tagway drain` and `tagway undrain`.

use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use tokio::sync::Semaphore;

use crate::support::{Backend, Consul, Load, Request, Service, Tagway, eventually, eventually_eq};

const ROUTE: &[&str] = &["tagway.route=/"];

async fn answerers(tagway: &Tagway) -> String {
    let tally = Load::sample(tagway.get("/"), 60).await;
    tally.assert_no_failures();
    tally.backends().join(" ")
}

#[tokio::test]
async fn a_drain_holds_on_every_replica_and_the_wait_ends_with_the_last_request() {
    let (consul, release) = (Consul::start().await, Arc::new(Semaphore::new(0)));
    let held = release.clone();
    let slow = Router::new().route("/slow", get(async move || drop(held.acquire().await)));
    let (a, b) = (Backend::with_routes("a", slow), Backend::start("b"));
    consul.register(&Service::on("shop", &a).tags(ROUTE)).await;
    let start = || Tagway::run().consul(&consul).start();
    let (first, mut second) = tokio::join!(start(), start());
    first.wait_for_answerer("/", "a").await;
    let in_flight = tokio::spawn(first.get("/slow").send());
    let counted = async || first.instances("shop").await[0]["in_flight"] == 1;
    eventually("the request to be in flight", counted).await;
    let refused = first.command(&["drain", "a"]).await;
    assert!(refused.stderr.contains("last instance"), "{refused:?}");
    consul.register(&Service::on("shop", &b).tags(ROUTE)).await;
    first.wait_for_instances("shop", 2).await;

    let impatient = first
        .command(&["drain", "a", "--wait", "--timeout", "200ms"])
        .await;
    assert!(
        impatient.stderr.contains("1 still in flight"),
        "{impatient:?}"
    );
    assert_eq!(answerers(&first).await, "b");
    eventually_eq("the other replica", async || answerers(&second).await, "b").await;
    let (waited, ()) = tokio::join!(first.command(&["drain", "a", "--wait"]), async {
        release.add_permits(1)
    });
    assert!(waited.success().contains("with 0 in flight"));
    assert_eq!(in_flight.await.unwrap().unwrap().status(), 200);

    second.restart().await;
    assert_eq!(answerers(&second).await, "b");
    second
        .command(&["undrain", &a.address().to_string()])
        .await
        .success();
    assert_eq!(consul.kv_get("tagway/shop/drain").await, None);
    eventually_eq("both to serve", async || answerers(&first).await, "a b").await;
    consul.kv_put("tagway/shop/drain", " B\r\n").await;
    eventually_eq(
        "a hand edit to count",
        async || answerers(&first).await,
        "a",
    )
    .await;
}

#[tokio::test]
async fn the_last_instance_is_kept_while_checks_fail() {
    let (consul, app) = (Consul::start().await, Backend::start("app"));
    for id in ["a", "b"] {
        let instance = Service::at("shop", id, app.address()).tags(ROUTE);
        consul.register(&instance.check("critical")).await;
    }
    let tagway = Tagway::run().consul(&consul).start().await;
    tagway.wait_for_instances("shop", 2).await;
    tagway.command(&["drain", "a"]).await.success();
    let refused = tagway.command(&["drain", "b"]).await;
    refused.assert_failure(&["last instance"]);
}

#[tokio::test]
async fn an_instance_must_be_named_beyond_doubt_and_may_have_left() {
    let tagway = Tagway::run().start().await;
    let (web, spare) = (Backend::start("web"), Backend::start("spare"));
    tagway.publish("shop", &web, ROUTE).await;
    tagway.publish("shop", &spare, ROUTE).await;
    tagway.publish("blog", &web, &["tagway.route=/blog"]).await;
    for (id, cause) in [("web", "names 2 instances"), ("nobody", "no instance")] {
        let refused = tagway.command(&["drain", id]).await;
        assert!(refused.stderr.contains(cause), "{refused:?}");
    }
    tagway
        .command(&["drain", "web", "--service", "blog", "--force"])
        .await
        .success();
    assert_eq!(tagway.get("/blog").reply().await.status, 503);
    tagway.wait_for_problem(&["drained-out", "blog"]).await;

    tagway
        .command(&["drain", "web", "--service", "shop"])
        .await
        .success();
    tagway.deregister("shop", "web").await;
    tagway.wait_for_instances("shop", 1).await;
    tagway
        .command(&["undrain", "web", "--service", "shop"])
        .await
        .success();
    tagway.publish("shop", &web, ROUTE).await;
    eventually_eq(
        "both to serve",
        async || answerers(&tagway).await,
        "spare web",
    )
    .await;
}

#[tokio::test]
async fn the_only_instance_of_a_route_is_kept_and_one_that_has_left_is_waited_for() {
    let (tagway, release) = (Tagway::run().start().await, Arc::new(Semaphore::new(0)));
    let held = release.clone();
    let slow = Router::new().route("/slow", get(async move || drop(held.acquire().await)));
    let (a, b) = (Backend::with_routes("a", slow), Backend::start("b"));
    tagway.publish("shop", &a, &["tagway.route=/slow"]).await;
    tagway.publish("shop", &b, ROUTE).await;
    let refused = tagway.command(&["drain", "a"]).await;
    refused.assert_failure(&["last instance", "/slow"]);

    let in_flight = tokio::spawn(tagway.get("/slow").send());
    let counted = async || tagway.instances("shop").await[0]["in_flight"] == 1;
    eventually("the request to be in flight", counted).await;
    tagway.deregister("shop", "a").await;
    tagway.wait_for_instances("shop", 1).await;
    let impatient = ["drain", "a", "--wait", "--timeout", "200ms"];
    tagway
        .command(&impatient)
        .await
        .assert_failure(&["1 still in flight"]);
    release.add_permits(1);
    assert_eq!(in_flight.await.unwrap().unwrap().status(), 200);
}
