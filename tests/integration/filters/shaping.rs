//! Tests the filters that change a request, its response or where it goes.

use std::sync::Arc;

use axum::Router;
use axum::routing::post;
use reqwest::Method;
use tokio::sync::Notify;

use super::proxy;
use crate::support::{Backend, Load, Reply, Request, in_time};

#[tokio::test]
async fn headers_are_set_and_removed_both_ways() {
    let config = "[filter.h]\ntype = 'headers'\nrequest = { X-Env = 'prod', X-Debug = '' }\nresponse = { X-Frame-Options = 'DENY', X-Backend = '' }";
    let (tagway, _backend) = proxy(config, "use=h").await;
    let reply = tagway
        .get("/")
        .header("x-debug", "1")
        .header("x-env", "dev")
        .reply()
        .await;
    let seen = &reply.json()["headers"];
    assert!(
        seen["x-env"] == "prod" && seen["x-debug"].is_null(),
        "{seen}"
    );
    assert_eq!(
        (reply.header("x-frame-options"), reply.header("x-backend")),
        (Some("DENY"), None)
    );
}

#[tokio::test]
async fn cors_answers_preflights_and_marks_even_a_refusal() {
    let config = "[filter.c]\ntype = 'cors'\norigins = ['https://app.test']";
    let (tagway, _backend) = proxy(config, "use=c deny=127.0.0.1").await;
    let from = async |method, origin| {
        let request = tagway.request(method, "/").header("origin", origin);
        let reply = request
            .header("access-control-request-method", "PUT")
            .reply()
            .await;
        (
            reply.status,
            reply.header("access-control-allow-origin").is_some(),
            reply.header("access-control-allow-methods").is_some(),
        )
    };
    assert_eq!(
        from(Method::OPTIONS, "https://app.test").await,
        (204, true, true)
    );
    assert_eq!(
        from(Method::OPTIONS, "https://app.test.evil").await,
        (204, false, false)
    );
    assert_eq!(
        from(Method::GET, "https://app.test").await,
        (403, true, false)
    );
}

#[tokio::test]
async fn paths_are_redirected_and_rewritten_by_pattern() {
    let config = "[filter.moved]\ntype = 'redirect'\nfrom = '^/old(.*)'\nto = '/$1'\ncode = 308\n\
                  [filter.files]\ntype = 'rewrite'\nfrom = '^/files(.*)'\nto = '/static/$1'";
    let (tagway, _backend) = proxy(config, "use=moved,files").await;
    let moved = Reply::to_raw(
        tagway.address(),
        "GET /old/evil.test?a HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n",
    )
    .await;
    assert_eq!(
        (moved.status, moved.header("location")),
        (308, Some("/evil.test?a"))
    );
    assert_eq!(
        tagway.get("/files1/x?y").reply().await.json()["target"],
        "/static/1/x?y"
    );
    assert_eq!(tagway.answerer("/files../secret").await, "400");
}

#[tokio::test]
async fn responses_are_compressed_for_clients_that_ask() {
    let (tagway, _backend) = proxy("[filter.z]\ntype = 'compress'", "use=z").await;
    for (accepted, encoding) in [("br", Some("br")), ("identity", None)] {
        let reply = tagway
            .get("/")
            .header("accept-encoding", accepted)
            .reply()
            .await;
        assert_eq!(reply.header("content-encoding"), encoding);
    }
    // This client asks for gzip and unpacks it, which shows that the body is whole.
    let unpacking = reqwest::Client::builder()
        .no_proxy()
        .gzip(true)
        .build()
        .unwrap();
    let reply = unpacking
        .get(format!("http://{}/x", tagway.address()))
        .reply()
        .await;
    assert_eq!(reply.json()["headers"]["accept-encoding"], "gzip");
}

#[tokio::test]
async fn a_cookie_keeps_a_client_on_its_instance_until_that_leaves() {
    let (tagway, _app) = proxy("[filter.s]\ntype = 'sticky'\ncookie = 'node'", "use=s").await;
    let first = tagway.get("/").reply().await;
    let cookie = first
        .header("set-cookie")
        .unwrap()
        .split(';')
        .next()
        .unwrap();
    let other = Backend::start("other");
    tagway
        .publish(
            "shop",
            &other,
            &["tagway.route=/ use=s", "tagway.weight=100"],
        )
        .await;
    let request = || tagway.get("/").header("cookie", cookie);
    assert_eq!(Load::sample(request(), 40).await.backends(), ["app"]);

    tagway.deregister("shop", "app").await;
    tagway.wait_for_instances("shop", 1).await;
    let moved = request().reply().await;
    assert_eq!(moved.answerer(), "other");
    assert!(!moved.header("set-cookie").unwrap().starts_with(cookie));
}

#[tokio::test]
async fn a_mirror_gets_the_body_and_a_hung_one_delays_nothing() {
    let (tagway, _app) = proxy("[filter.m]\ntype = 'mirror'\npool = 'canary'", "use=m").await;
    let copied = Arc::new(Notify::new());
    let notice = copied.clone();
    let hang = async move |body: String| {
        assert_eq!(body, "order");
        notice.notify_one();
        std::future::pending::<()>().await;
    };
    let canary = Backend::with_routes("canary", Router::new().route("/buy", post(hang)));
    tagway.publish("shop", &canary, &["canary"]).await;
    for _ in 0..3 {
        let reply = tagway
            .request(Method::POST, "/buy")
            .body("order")
            .reply()
            .await;
        assert_eq!(reply.answerer(), "app");
        in_time("the copy", copied.notified()).await;
    }
}
