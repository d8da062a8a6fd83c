//! Tests the spans that tagway exports, and the context that it passes on.

mod collector;
mod export;

use axum::Router;
use axum::routing::get;
use http::{HeaderMap, Method, StatusCode};
use serde_json::{Value, json};

use crate::grpc::{peers, publish};
use crate::support::{
    App, Backend, Breaker, Chat, Port, Puppet, Reply, Request, Tagway, Wire, eventually,
    hashed_site,
};
use collector::{Collector, assert_has};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const PARENT: &str = "b7ad6b7169203331";
const ERROR: &str = "STATUS_CODE_ERROR";
const UNSET: &str = "STATUS_CODE_UNSET";

/// The `traceparent` that names a sampled span.
fn context_of(span: &Value) -> String {
    let field = |name| span[name].as_str().unwrap();
    format!("00-{}-{}-01", field("trace"), field("id"))
}

/// Sends a request with these `traceparent` lines, and returns the headers that the instance got.
async fn headers_seen(tagway: &Tagway, path: &str, parents: &[&str]) -> Value {
    let mut request = tagway.get(path).header("tracestate", "a=1,b=2");
    for parent in parents {
        request = request.header("traceparent", *parent);
    }
    request.reply().await.success().json()["headers"].take()
}

#[tokio::test]
async fn a_request_and_its_attempt_have_spans_in_the_clients_trace() {
    let (collector, app) = (Collector::start(), Backend::start("app"));
    let copy_context = async |headers: HeaderMap| [("x-auth-saw", headers["traceparent"].clone())];
    let auth = Backend::with_routes("auth", Router::new().route("/", get(copy_context)));
    let config = format!(
        "[filter.sso]\ntype = 'forward_auth'\nurl = 'http://{}/'\ncopy_headers = ['X-Auth-Saw']",
        auth.address()
    );
    let tagway = collector.tagway().config(&config).start().await;
    let route = "tagway.route=shop.test/cart strip=/cart use=sso";
    tagway.publish("shop", &app, &[route]).await;

    let request = tagway
        .request(Method::POST, "shop.test:81/cart/1?q=hunter2")
        .header("traceparent", format!("00-{TRACE}-{PARENT}-01"))
        .header("tracestate", "a=1,b=2")
        .header("user-agent", "probe/1");
    let reply = request.reply().await.success();
    let (server, attempts) = collector.request_to("/cart/1").await;
    let [attempt] = &attempts[..] else {
        panic!("{attempts:?}");
    };
    for span in [&server, attempt] {
        let shared = json!({
            "trace": TRACE, "state": "a=1,b=2", "status": UNSET, "error.type": null,
            "http.request.method": "POST", "http.response.status_code": 200,
            "network.protocol.version": "1.1", "tagway.route": "shop.test/cart",
            "tagway.service": "shop", "tagway.pool": "stable", "tagway.instance": "app",
            "posted_to": "/v1/traces",
        });
        assert_has(span, shared);
        assert_eq!(span["resource"]["service.name"], "tagway");
        assert!(!span.to_string().contains("hunter2"), "{span}");
    }
    let expected = json!({
        "name": "POST /cart", "kind": "SPAN_KIND_SERVER", "parent": PARENT, "http.route": "/cart",
        "url.scheme": "http", "server.address": "shop.test", "server.port": 81,
        "client.address": "127.0.0.1", "user_agent.original": "probe/1",
        "tagway.request_id": reply.header("x-request-id"),
    });
    assert_has(&server, expected);
    let expected = json!({
        "name": "POST", "kind": "SPAN_KIND_CLIENT", "url.full": format!("http://{}/1", app.address()),
        "server.address": "127.0.0.1", "server.port": app.address().port(),
        "http.request.resend_count": null,
    });
    assert_has(attempt, expected);
    let times = [
        &server["start"],
        &attempt["start"],
        &attempt["end"],
        &server["end"],
    ];
    assert!(times.map(|time| time.as_u64().unwrap()).is_sorted());
    let passed_on = json!({
        "traceparent": context_of(attempt), "tracestate": "a=1,b=2",
        "x-auth-saw": context_of(&server),
    });
    assert_has(&reply.json()["headers"], passed_on);
}

#[tokio::test]
async fn a_trace_starts_unless_the_client_names_a_valid_one() {
    let (collector, app) = (Collector::start(), Backend::start("app"));
    let config = "access_log = '-'\naccess_log_query = true";
    let tagway = collector.tagway().config(config).start().await;
    tagway.publish("shop", &app, &["tagway.route=/"]).await;

    let unsampled = format!("00-{TRACE}-{PARENT}-00");
    let seen = headers_seen(&tagway, "/unsampled", &[&unsampled]).await;
    let passed_on: Vec<_> = seen["traceparent"].as_str().unwrap().split('-').collect();
    assert!(matches!(passed_on[..], ["00", TRACE, id, "00"] if id != PARENT));
    assert_eq!(seen["tracestate"], "a=1,b=2");

    let valid = format!("00-{TRACE}-{PARENT}-01");
    let invalid: [&[&str]; 9] = [
        &[],
        &["nonsense"],
        &[&valid, &valid],
        &[&valid.to_uppercase()],
        &[&format!("{valid}-more")],
        &[&valid.replace("00-", "ff-")],
        &[&valid.replace(TRACE, &TRACE[1..])],
        &[&valid.replace(TRACE, &"0".repeat(32))],
        &[&valid.replace(PARENT, &"0".repeat(16))],
    ];
    for (index, parents) in invalid.into_iter().enumerate() {
        let path = format!("/new{index}");
        let seen = headers_seen(&tagway, &path, parents).await;
        let (server, attempts) = collector.request_to(&path).await;
        assert_has(&server, json!({"name": "GET /", "parent": "", "state": ""}));
        assert_ne!(server["trace"], TRACE, "{parents:?}");
        assert_has(
            &seen,
            json!({"traceparent": context_of(&attempts[0]), "tracestate": null}),
        );
        tagway
            .wait_for_log(&format!("\"trace_id\":{}", server["trace"]))
            .await;
    }
    assert!(collector.spans().iter().all(|span| span["trace"] != TRACE));

    let later_version = format!("01-{TRACE}-{PARENT}-01-more");
    headers_seen(&tagway, "/later?token=hunter2&page=2", &[&later_version]).await;
    let expected = json!({"trace": TRACE, "url.query": "token=REDACTED&page=2"});
    assert_has(&collector.request_to("/later").await.0, expected);
}

#[tokio::test]
async fn failures_mark_the_spans_that_the_conventions_say() {
    let collector = Collector::start();
    let routes = Router::new()
        .route("/app/404", get(async || StatusCode::NOT_FOUND))
        .route("/app/500", get(async || StatusCode::INTERNAL_SERVER_ERROR));
    let app = Backend::with_routes("app", routes);
    let cutter = Puppet::listen().await;
    let (closed, breaker) = (Port::reserve(), Breaker::start("").await);
    let tagway = collector.tagway().start().await;
    let routes = [
        "tagway.route=/app",
        "tagway.route=/private allow=10.0.0.0/8",
    ];
    tagway.publish("app", &app, &routes).await;
    publish(&tagway, "cut", "cutter", cutter.address(), "/cut").await;
    publish(&tagway, "down", "closed", closed.address(), "/down").await;
    publish(&tagway, "down", "breaker", breaker.address, "/down").await;

    for (path, code, server_error, attempt_errors) in [
        ("/app/404", 404, None, json!(["404"])),
        ("/app/500", 500, Some("500"), json!(["500"])),
        ("/nowhere", 404, None, json!([])),
        ("/private", 403, None, json!([])),
    ] {
        assert_eq!(tagway.get(path).reply().await.status, code);
        let (server, attempts) = collector.request_to(path).await;
        let status = server_error.map_or(UNSET, |_| ERROR);
        let expected = json!({"http.response.status_code": code, "error.type": server_error, "status": status});
        assert_has(&server, expected);
        assert!(attempts.iter().all(|span| span["status"] == ERROR));
        let errors: Value = attempts.iter().map(|it| it["error.type"].clone()).collect();
        assert_eq!(errors, attempt_errors, "{path}");
    }

    assert_eq!(tagway.get("/down").reply().await.status, 502);
    let (server, attempts) = collector.request_to("/down").await;
    assert_has(&server, json!({"error.type": "502", "status": ERROR}));
    for (resends, attempt) in attempts.iter().enumerate() {
        let expected = json!({
            "http.request.resend_count": (resends > 0).then_some(resends),
            "http.response.status_code": null, "status": ERROR,
        });
        assert_has(attempt, expected);
    }
    for (instance, error) in [
        ("closed", "connection_refused"),
        ("breaker", "connection_terminated"),
    ] {
        let attempt = attempts.iter().find(|it| it["tagway.instance"] == instance);
        assert_eq!(attempt.unwrap()["error.type"], error);
    }

    let mut client = Wire::open(tagway.address()).await;
    client.ask("/cut/short").await;
    let half = "HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf";
    cutter.accept().await.send(half).await;
    let (server, attempts) = collector.request_to("/cut/short").await;
    for span in [&server, &attempts[0]] {
        let expected =
            json!({"http.response.status_code": 200, "error.type": "connection_terminated"});
        assert_has(span, expected);
    }

    let mut client = Wire::open(tagway.address()).await;
    client.ask("/cut/left").await;
    let _unanswered = cutter.accept().await;
    drop(client);
    let (server, attempts) = collector.request_to("/cut/left").await;
    for span in [&server, &attempts[0]] {
        assert_has(
            span,
            json!({"http.response.status_code": null, "error.type": "client_left"}),
        );
    }

    let purge = Method::from_bytes(b"PURGE").unwrap();
    tagway.request(purge, "/app/odd").reply().await.success();
    let (server, attempts) = collector.request_to("/app/odd").await;
    for (span, name) in [(&server, "HTTP /app"), (&attempts[0], "HTTP")] {
        let expected = json!({
            "name": name, "http.request.method": "_OTHER", "http.request.method_original": "PURGE",
        });
        assert_has(span, expected);
    }

    let malformed = Reply::to_raw(tagway.address(), "GET / HTTP/1.1\r\nno colon\r\n\r\n").await;
    assert_eq!(malformed.status, 400);
    let is_refusal =
        |span: &Value| span["name"] == "HTTP" && span["http.response.status_code"] == 400;
    eventually("its span", async || {
        collector.spans().iter().any(is_refusal)
    })
    .await;
}

#[tokio::test]
async fn grpc_calls_and_websockets_end_their_spans() {
    let (collector, app) = (Collector::start(), App::start("app", &[]).await);
    let tagway = collector.tagway().config("h2c = true").start().await;
    let (rpc, _) = peers::serve("rpc", None).await;
    publish(&tagway, "rpc", "rpc", rpc, "/rpc proto=grpc").await;
    publish(&tagway, "chat", "app", app.address(), "/chat").await;

    let channel = peers::Channel::to(&tagway).await;
    for (path, status) in [("/rpc/Echo", UNSET), ("/rpc/Crash", ERROR)] {
        channel.call(path, &["a"]).await.rest().await;
        let (server, attempts) = collector.request_to(path).await;
        for span in [&server, &attempts[0]] {
            assert_has(
                span,
                json!({"network.protocol.version": "2", "status": status}),
            );
        }
    }

    let mut chat = Chat::open(tagway.address()).await;
    let (server, attempts) = collector.request_to("/chat").await;
    for span in [&server, &attempts[0]] {
        assert_has(
            span,
            json!({"http.response.status_code": 101, "status": UNSET}),
        );
    }
    chat.assert_echo().await;
}

#[tokio::test]
async fn each_version_that_is_asked_for_an_asset_has_a_span() {
    let collector = Collector::start();
    let tagway = collector.tagway().start().await;
    let [old, new] = ["v1", "v2"].map(|it| Backend::with_routes(it, hashed_site::routes(it)));
    for (backend, color) in [(&old, "blue"), (&new, "green")] {
        let tags = ["tagway.route=/", "tagway.assets=/assets", color];
        tagway.publish("web", backend, &tags).await;
    }
    tagway
        .command(&["colors", "web", "--live", "green"])
        .await
        .success();

    for (path, status, answerer) in [("/assets/v1.js", 200, "v1"), ("/assets/no.js", 404, "v2")] {
        assert_eq!(tagway.answerer(path).await, answerer);
        let (server, attempts) = collector.request_to(path).await;
        let [first, second] = &attempts[..] else {
            panic!("{attempts:?}");
        };
        for (span, instance, status) in [
            (first, "v2", 404),
            (second, "v1", status),
            (&server, answerer, status),
        ] {
            let expected =
                json!({"tagway.instance": instance, "http.response.status_code": status});
            assert_has(span, expected);
        }
    }
}
