//! Tests guards: the filters that decide who may pass.

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{AppendHeaders, IntoResponse};
use axum::routing::get;

use super::proxy;
use crate::support::{Backend, Port, Reply, Request, Service, Tagway};

async fn status_from(tagway: &Tagway, client: &str) -> u16 {
    tagway
        .get("/")
        .header("x-forwarded-for", client)
        .reply()
        .await
        .status
}

#[tokio::test]
async fn networks_are_judged_by_the_client_and_not_by_what_it_claims() {
    let options = "allow=10.0.0.0/8, ::1 deny=10.9.0.0/16";
    let (direct, _backend) = proxy("", options).await;
    assert_eq!(status_from(&direct, "10.0.0.1").await, 403);
    let (behind, _backend) = proxy("trusted_proxies = ['127.0.0.1']", options).await;
    for (client, status) in [
        ("10.0.0.1", 200),
        ("10.9.0.1", 403),
        ("10.0.0.1, 192.0.2.1", 403),
        ("junk", 403),
    ] {
        assert_eq!(status_from(&behind, client).await, status, "{client}");
    }
}

#[tokio::test]
async fn one_instances_guard_holds_for_all_but_a_canarys_only_for_itself() {
    let (tagway, _open) = proxy("", "").await;
    let (canary, guarded) = (Backend::start("canary"), Backend::start("guarded"));
    tagway
        .publish(
            "shop",
            &canary,
            &["canary", "tagway.route=/ allow=10.0.0.1"],
        )
        .await;
    assert_eq!(tagway.answerer("/").await, "app");
    let twice = [
        "tagway.weight=0",
        "tagway.route=/",
        "tagway.route=/ allow=10.0.0.1",
    ];
    tagway.publish("shop", &guarded, &twice).await;
    assert_eq!(tagway.answerer("/").await, "403");
}

#[tokio::test]
async fn no_spelling_of_a_path_gets_round_a_guard() {
    let config =
        "merge_slashes = false\n[[route]]\nmatch = '/admin'\nservice = 'shop'\ndeny = '127.0.0.1'";
    let (tagway, backend) = proxy(config, "").await;
    let status = async |path: &str| {
        let request = format!("GET {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n");
        Reply::to_raw(tagway.address(), &request).await.status
    };
    for path in [
        "/admin",
        "/x/../admin/",
        "/x/%2e%2E/%61dmin",
        "http://a/admin",
    ] {
        assert_eq!(status(path).await, 403, "{path}");
    }
    for path in [
        "//admin",
        "/admin%2fx",
        "/admin%2F..%2fx",
        "/x%2f..%2fadmin",
        "/x/..%5cadmin",
        "/admin;a",
        "/x/..;/admin",
        "/x%5cy/..%2fadmin",
        "/x%2fy/..%5cadmin",
        "/x;a%2fy/..%2fadmin",
    ] {
        assert_eq!(status(path).await, 400, "{path}");
    }
    assert_eq!(backend.replies(), 0);
    assert_eq!(status("/projects/a%2Fb;v=1").await, 200);
}

#[tokio::test]
async fn a_canarys_narrower_route_hides_no_guard_from_an_odd_path() {
    let tagway = Tagway::run().start().await;
    let (app, canary) = (Backend::start("app"), Backend::start("canary"));
    let tags = ["tagway.route=/", "tagway.route=/admin allow=10.0.0.1"];
    tagway.publish("shop", &app, &tags).await;
    let tags = ["canary", "tagway.route=/admin/new"];
    tagway.publish("shop", &canary, &tags).await;
    assert_eq!(tagway.answerer("/admin/new").await, "403");
    assert_eq!(tagway.answerer("/admin%2fnew").await, "400");
}

#[tokio::test]
async fn a_canary_keeps_its_guard_on_a_configured_route() {
    let config = "[[route]]\nmatch = '/'\nservice = 'shop'\npool = 'canary'";
    let (tagway, _app) = proxy(config, "").await;
    let canary = Backend::start("canary");
    let tags = ["canary", "tagway.route=/", "tagway.route=/ allow=10.0.0.1"];
    tagway.publish("shop", &canary, &tags).await;
    assert_eq!(tagway.answerer("/").await, "403");
}

#[tokio::test]
async fn an_unknown_filter_shuts_its_route_and_a_listeners_filter_covers_all() {
    let config = "[filter.Office]\ntype = 'allow'\nnetworks = ['10.0.0.0/8']";
    let (tagway, _backend) = proxy(config, "use=ofice").await;
    tagway.wait_for_problem(&["did you mean `office`"]).await;
    assert_eq!(tagway.answerer("/").await, "503");
    let (tagway, _backend) = proxy(
        &format!("listener_filters.web = ['office']\n{config}"),
        "respond=200",
    )
    .await;
    assert_eq!(tagway.answerer("/").await, "403");
}

#[tokio::test]
async fn basic_auth_admits_only_the_right_password_and_keeps_it_from_the_instance() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        format!("# staff\r\nann:{}\r\n", bcrypt::hash("right", 4).unwrap()),
    )
    .unwrap();
    let config = format!(
        "[filter.staff]\ntype = 'basic_auth'\nfile = {:?}",
        file.path()
    );
    let (tagway, _backend) = proxy(&config, "use=staff").await;
    let as_user = async |user, password| {
        tagway
            .get("/")
            .basic_auth(user, Some(password))
            .header("x_forwarded_user", "root")
            .reply()
            .await
    };
    for _before_and_after_caching in 0..2 {
        assert_eq!(as_user("ann", "wrong").await.status, 401);
        assert_eq!(as_user("bob", "right").await.status, 401);
        let seen = as_user("ann", "right").await.json()["headers"].take();
        assert_eq!(seen["x-forwarded-user"], "ann");
        assert!(seen["authorization"].is_null() && seen["x_forwarded_user"].is_null());
    }
    let challenge = tagway.get("/").reply().await;
    assert!(
        challenge
            .header("www-authenticate")
            .unwrap()
            .starts_with("Basic realm=\"staff\"")
    );
}

#[tokio::test]
async fn forward_auth_passes_on_its_verdict_and_fails_shut() {
    let verdict = async |headers: HeaderMap| {
        if !headers.contains_key("cookie") {
            return (StatusCode::FOUND, [("location", "/login")], "log in").into_response();
        }
        let user = [("x-user", headers["x-forwarded-uri"].clone())];
        let groups = AppendHeaders([("x-group", "a"), ("x-group", "b")]);
        (user, groups, ()).into_response()
    };
    let port = Port::reserve();
    let auth = Backend::on(
        port.address(),
        "auth",
        Router::new().route("/verify", get(verdict)),
    );
    let config = format!(
        "[filter.sso]\ntype = 'forward_auth'\nurl = 'http://{}/verify'\ncopy_headers = ['X-User', 'X-Role', 'X-Group']",
        port.address()
    );
    let (tagway, backend) = proxy(&config, "use=sso").await;
    let refused = Reply::to_raw(
        tagway.address(),
        "GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n",
    )
    .await;
    assert_eq!(
        (refused.status, refused.header("location"), &*refused.body),
        (302, Some("/login"), "log in")
    );

    let request = || {
        tagway
            .get("/a?b")
            .header("cookie", "s=1")
            .header("x-role", "admin")
    };
    let seen = request().reply().await.json()["headers"].take();
    assert!(
        seen["x-user"] == "/a?b" && seen["x-role"].is_null() && seen["x-group"] == "a, b",
        "{seen}"
    );
    drop(auth);
    assert_eq!(
        (request().reply().await.status, backend.replies()),
        (502, 1)
    );
}

#[tokio::test]
async fn a_rate_limit_counts_a_request_once_however_often_it_is_retried() {
    let config = "[filter.slow]\ntype = 'rate_limit'\nrequests = 20\nper = '10h'";
    let (tagway, _backend) = proxy(config, "use=slow").await;
    let closed = Port::reserve();
    tagway
        .register(&Service::at("shop", "dead", closed.address()).tags(&["tagway.route=/ use=slow"]))
        .await;
    tagway.wait_for_instances("shop", 2).await;
    for _ in 0..20 {
        assert_eq!(tagway.answerer("/").await, "app");
    }
    let refused = tagway.get("/").reply().await;
    assert_eq!(refused.status, 429);
    assert!(
        refused
            .header("retry-after")
            .unwrap()
            .parse::<u32>()
            .unwrap()
            <= 1800
    );
}

#[tokio::test]
async fn a_hash_that_cannot_be_checked_stops_the_start_and_is_not_quoted() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let config = format!(
        "filter.staff = {{ type = 'basic_auth', file = {:?} }}",
        file.path()
    );
    for hash in [
        "hunter2",
        "$apr1$salt$short",
        "{SHA}short=",
        "$6$salt$unknown",
    ] {
        std::fs::write(&file, format!("# staff\nann:{hash}\n")).unwrap();
        let outcome = Tagway::run().config(&config).outcome().await;
        outcome.assert_failure(&[":2 is not USER:HASH"]);
        assert!(!outcome.stderr.contains(hash), "{outcome:?}");
    }
}
