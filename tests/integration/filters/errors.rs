//! Tests the `errors` filter.

use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::Html;
use axum::routing::{any, get};
use reqwest::Method;

use crate::support::{Backend, Consul, Port, Request, Service, Tagway};

const CONFIG: &str = r#"
[filter.pages]
type = "errors"
status = [404, "418", "5xx"]
service = "pages"
status_rewrites = { 418 = 404 }
"#;

#[tokio::test]
async fn a_page_replaces_an_error_or_else_the_error_stands() {
    let tagway = Tagway::run().config(CONFIG).start().await;
    let fail = async |Path(code): Path<u16>| {
        let headers = [("retry-after", "7"), ("x-debug", "secret")];
        (
            StatusCode::from_u16(code).unwrap(),
            headers,
            "the app's own",
        )
    };
    let app = Backend::with_routes("app", Router::new().route("/{code}", any(fail)));
    tagway
        .publish("shop", &app, &["tagway.route=/ use=pages"])
        .await;
    let answer = async |url: &str| {
        let reply = tagway.get(url).header("accept", "text/html").reply().await;
        format!("{} {}", reply.status, reply.body)
    };
    assert_eq!(answer("/500").await, "500 the app's own");
    tagway
        .wait_for_log("an error page could not be fetched")
        .await;

    let page = async |Path(file): Path<String>| ([("etag", "\"1\"")], Html(format!("page {file}")));
    let routes = Router::new()
        .route("/505.html", get(StatusCode::NOT_FOUND))
        .route("/506.html", get(std::future::pending::<()>))
        .route("/507.html", get("x".repeat((1 << 20) + 1)))
        .route("/{file}", get(page));
    let pages = Backend::with_routes("pages", routes);
    // The page service has no route, and one of its instances is dead.
    let closed = Port::reserve();
    tagway
        .register(&Service::at("pages", "dead", closed.address()))
        .await;
    tagway.publish("pages", &pages, &[]).await;
    for (url, expected) in [
        ("/200", "200 the app's own"),
        ("/403", "403 the app's own"),
        ("/404", "404 page 404.html"),
        ("/418", "404 page 404.html"),
        ("/500", "500 page 500.html"),
        ("/505", "505 the app's own"),
        ("/506", "506 the app's own"),
        ("/507", "507 the app's own"),
    ] {
        assert_eq!(answer(url).await, expected);
    }
    let posted = tagway.request(Method::POST, "/503").body("x").reply().await;
    assert_eq!((posted.status, &*posted.body), (503, "page 503.html"));
    let headers = ["retry-after", "x-debug", "etag", "cache-control"].map(|it| posted.header(it));
    assert_eq!(headers, [Some("7"), None, None, Some("no-store")]);
    let head = tagway.request(Method::HEAD, "/404").reply().await;
    assert_eq!(
        (head.status, head.header("content-length")),
        (404, Some("13"))
    );

    // tagway's own errors get pages too.
    let down = Service::at("down", "down", closed.address());
    tagway
        .register(&down.tags(&["tagway.route=down.test use=pages"]))
        .await;
    tagway.wait_for_instances("down", 1).await;
    assert_eq!(answer("down.test/").await, "502 page 502.html");
    let empty = ["tagway.route=empty.test use=pages", "tagway.weight=0"];
    tagway.publish("empty", &app, &empty).await;
    assert_eq!(answer("empty.test/").await, "503 page 503.html");

    for (outcome, count) in [("outcome=\"served\"", 7.0), ("outcome=\"failed\"", 4.0)] {
        let metric = "error_page_fetches_total";
        assert_eq!(tagway.metric_sum(metric, &[outcome]).await, count);
    }
}

#[tokio::test]
async fn the_page_service_needs_no_tag_in_consul() {
    let consul = Consul::start().await;
    let page = Router::new().route("/{page}", get("the page"));
    let pages = Backend::with_routes("pages", page);
    let missing = Router::new().route("/missing", get(StatusCode::NOT_FOUND));
    let app = Backend::with_routes("app", missing);
    let shop = Service::at("shop", "app", app.address()).tags(&["tagway.route=/ use=pages"]);
    consul.register(&shop).await;
    let untagged = Service::at("pages", "pages", pages.address());
    consul.register(&untagged).await;
    let tagway = Tagway::run().config(CONFIG).consul(&consul).start().await;
    assert_eq!(tagway.get("/missing").reply().await.body, "the page");
}
