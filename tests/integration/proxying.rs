//! Tests what tagway does to a request and its response on the way through.

use axum::Router;
use axum::routing::get;
use reqwest::Method;
use serde_json::Value;

use crate::support::{Backend, Port, Reply, Request, Service, Tagway, client};

const EVERYTHING: &str = "tagway.route=/";

/// A proxy with `config`, in front of one backend with these `tags`.
async fn proxy(config: &str, backend: &Backend, tags: &[&str]) -> Tagway {
    let tagway = Tagway::run().config(config).start().await;
    tagway.publish("app", backend, tags).await;
    tagway
}

async fn raw_get(tagway: &Tagway, target: &str, headers: &str) -> Reply {
    let request = format!("GET {target} HTTP/1.1\r\nHost: a\r\n{headers}Connection: close\r\n\r\n");
    Reply::to_raw(tagway.address(), &request).await
}

/// The headers that reach the backend when the client claims to be forwarding for someone.
async fn forwarded_headers(config: &str) -> Value {
    let backend = Backend::start("app");
    let tagway = proxy(config, &backend, &[EVERYTHING]).await;
    let request = tagway
        .get("shop.example.com")
        .header("x-forwarded-for", "203.0.113.7")
        .header("x-forwarded-proto", "https")
        .header("x-forwarded-host", "claimed.example.com")
        .header("x-request-id", "claimed");
    request.reply().await.json()["headers"].take()
}

#[tokio::test]
async fn method_query_host_and_body_arrive_unchanged() {
    let backend = Backend::start("app");
    let tagway = proxy("", &backend, &[EVERYTHING]).await;
    let request = tagway.request(Method::PATCH, "Shop.example.com:81/a?b=%2e%2E&c=/../&d");
    let body = "0123456789".repeat(100_000);
    let seen = request.body(body.clone()).reply().await.json();
    assert_eq!(seen["method"], "PATCH");
    assert_eq!(seen["target"], "/a?b=%2e%2E&c=/../&d");
    assert_eq!(seen["headers"]["host"], "Shop.example.com:81");
    assert!(seen["body"] == body);
}

#[tokio::test]
async fn hop_by_hop_headers_go_no_further_in_either_direction() {
    let hops = [
        ("connection", "x-hop"),
        ("x-hop", "1"),
        ("keep-alive", "timeout=77"),
        ("x-kept", "1"),
    ];
    let routes = Router::new().route("/hops", get(async move || hops));
    let backend = Backend::with_routes("app", routes);
    let tagway = proxy("", &backend, &[EVERYTHING]).await;

    let sent = "Connection: X-Hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=77\r\n\
                Proxy-Connection: keep-alive\r\nProxy-Authorization: Basic eDp5\r\nX-Kept: 1\r\n";
    let seen = raw_get(&tagway, "/", sent).await.json();
    let reply = tagway.get("/hops").reply().await;
    for name in [
        "x-hop",
        "keep-alive",
        "proxy-connection",
        "proxy-authorization",
    ] {
        assert_eq!(
            seen["headers"].get(name),
            None,
            "{name} reached the backend"
        );
        assert_eq!(reply.header(name), None, "{name} reached the client");
    }
    assert_eq!(seen["headers"]["x-kept"], "1");
    assert_eq!(reply.header("x-kept"), Some("1"));
}

#[tokio::test]
async fn forwarding_headers_from_a_stranger_are_replaced() {
    let headers = forwarded_headers("").await;
    assert_eq!(headers["x-forwarded-for"], "127.0.0.1");
    assert_eq!(headers["x-forwarded-proto"], "http");
    assert_eq!(headers["x-forwarded-host"], "shop.example.com");
    assert!(headers["x-request-id"].as_str().unwrap().len() >= 16);
}

#[tokio::test]
async fn forwarding_headers_from_a_trusted_proxy_are_kept() {
    let headers = forwarded_headers("trusted_proxies = ['127.0.0.0/8']").await;
    assert_eq!(headers["x-forwarded-for"], "203.0.113.7, 127.0.0.1");
    assert_eq!(headers["x-forwarded-proto"], "https");
    assert_eq!(headers["x-forwarded-host"], "claimed.example.com");
    assert_eq!(headers["x-request-id"], "claimed");
}

#[tokio::test]
async fn the_normalised_path_is_both_matched_and_forwarded() {
    let backend = Backend::start("app");
    let tagway = proxy("", &backend, &["tagway.route=/api"]).await;
    for (sent, forwarded) in [
        ("/api/a/./b/../c", "/api/a/c"),
        ("/other/%2e%2E/api/", "/api/"),
        ("/%61pi/%7Euser", "/api/~user"),
        ("//api///a", "/api/a"),
        (
            "/api/a%2fb%20c%252e?q=//../%61",
            "/api/a%2fb%20c%252e?q=//../%61",
        ),
    ] {
        assert_eq!(raw_get(&tagway, sent, "").await.json()["target"], forwarded);
    }
    for (sent, status) in [
        ("/api/../other", 404),
        ("/apix", 404),
        ("/api%2fa", 404),
        ("/api/%zz", 400),
    ] {
        assert_eq!(raw_get(&tagway, sent, "").await.status, status, "{sent}");
    }
}

#[tokio::test]
async fn a_setting_keeps_doubled_slashes() {
    let backend = Backend::start("app");
    let tagway = proxy("merge_slashes = false", &backend, &[EVERYTHING]).await;
    assert_eq!(
        raw_get(&tagway, "/a//b/./c", "").await.json()["target"],
        "/a//b/c"
    );
}

#[tokio::test]
async fn options_rewrite_the_path_and_the_host() {
    let backend = Backend::start("app");
    let tags = [
        "tagway.route=/cut strip=/cut",
        "tagway.route=/old strip=/old prepend=/v2 host=internal.example.com",
    ];
    let tagway = proxy("", &backend, &tags).await;
    for (sent, target, host) in [
        ("a.example.com/cut", "/", "a.example.com"),
        ("a.example.com/cut/x/?y", "/x/?y", "a.example.com"),
        ("a.example.com/old/x?y", "/v2/x?y", "internal.example.com"),
    ] {
        let seen = tagway.get(sent).reply().await.json();
        assert_eq!(seen["target"], target);
        assert_eq!(seen["headers"]["host"], host);
        assert_eq!(seen["headers"]["x-forwarded-host"], "a.example.com");
    }
}

#[tokio::test]
async fn redirect_and_respond_never_reach_the_backend() {
    let backend = Backend::start("app");
    let tags = [
        "tagway.route=/moved redirect=308,https://$host$path",
        "tagway.route=/gone respond=410",
    ];
    let tagway = proxy("", &backend, &tags).await;
    let moved = tagway.get("shop.example.com/moved/x?y=1").reply().await;
    assert_eq!(moved.status, 308);
    assert_eq!(
        moved.header("location"),
        Some("https://shop.example.com/moved/x?y=1")
    );
    assert_eq!(tagway.answerer("/gone").await, "410");
    assert_eq!(backend.replies(), 0);
}

#[tokio::test]
async fn the_most_specific_route_wins() {
    let tagway = Tagway::run().start().await;
    let mut backends = Vec::new();
    for (name, route) in [
        ("any-host", "/api/deep"),
        ("wildcard", "*.example.com/api"),
        ("exact", "shop.example.com"),
        ("path", "shop.example.com/api"),
        ("header", "shop.example.com/api if-header=X-Beta:yes"),
        ("cookie", "shop.example.com/api if-cookie=beta:yes"),
        (
            "both",
            "shop.example.com/api if-header=X-Beta:yes if-method=POST",
        ),
    ] {
        let backend = Backend::start(name);
        tagway
            .publish(name, &backend, &[&format!("tagway.route={route}")])
            .await;
        backends.push(backend);
    }

    let api = |method| tagway.request(method, "shop.example.com/api");
    for (request, expected) in [
        (tagway.get("example.org/api/deep"), "any-host"),
        (tagway.get("blog.example.com/api/deep"), "wildcard"),
        (tagway.get("SHOP.example.com.:80/apix"), "exact"),
        (api(Method::POST).header("x-beta", "no"), "path"),
        (api(Method::GET).header("x-beta", "yes"), "header"),
        (api(Method::GET).header("cookie", "a=1; beta=yes"), "cookie"),
        (api(Method::POST).header("x-beta", "yes"), "both"),
    ] {
        assert_eq!(request.reply().await.answerer(), expected);
    }
}

#[tokio::test]
async fn a_private_listener_has_only_the_routes_that_name_it() {
    let backend = Backend::start("app");
    let launch = Tagway::run().args(&["--listen", "internal=127.0.0.1:0"]);
    let tagway = launch
        .config("private_listeners = ['internal']")
        .start()
        .await;
    let tags = [
        "tagway.route=/open",
        "tagway.route=/inner listener=internal",
    ];
    tagway.publish("app", &backend, &tags).await;
    for (listener, path, expected) in [
        ("web", "open", "app"),
        ("web", "inner", "404"),
        ("internal", "open", "404"),
        ("internal", "inner", "app"),
    ] {
        let url = format!("http://{}/{path}", tagway.listener(listener));
        assert_eq!(client().get(url).reply().await.answerer(), expected);
    }
}

#[tokio::test]
async fn each_failure_has_its_status_and_a_proxy_status() {
    let hangs = Router::new().route("/slow", get(std::future::pending::<()>));
    let (backend, closed) = (Backend::with_routes("app", hangs), Port::reserve());
    let tags = ["tagway.route=/slow timeout=100ms", "tagway.route=/wide"];
    let tagway = proxy("", &backend, &tags).await;
    tagway
        .publish(
            "idle",
            &backend,
            &["tagway.route=/wide/idle", "tagway.weight=0"],
        )
        .await;
    tagway
        .register(&Service::at("dead", "dead", closed.address()).tags(&["tagway.route=/dead"]))
        .await;
    tagway.wait_for_instances("dead", 1).await;

    for (path, status, error) in [
        ("/unknown", 404, "destination_not_found"),
        ("/dead", 502, "connection_refused"),
        ("/wide/idle", 503, "destination_unavailable"),
        ("/slow", 504, "http_response_timeout"),
    ] {
        let reply = tagway.get(path).reply().await;
        assert_eq!(reply.status, status, "{path}");
        let proxy_status = reply.header("proxy-status").unwrap();
        assert!(
            proxy_status.contains(&format!("error={error}")),
            "{proxy_status}"
        );
    }
}
