//! Tests `tagway migrate --compare`, with real Traefik and tagway on one Consul.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request as Incoming;
use axum::middleware::{Next, from_fn};
use axum::routing::any;
use parking_lot::Mutex;
use serde_json::Value;

use crate::support::*;

/// Each router's rule, and the middleware that it has, if any.
const ROUTERS: [(&str, &str, &str); 12] = [
    ("shop", "Host(`shop.test`) || Host(`www.shop.test`)", ""),
    (
        "api",
        "Host(`shop.test`) && PathPrefix(`/api`) && !Path(`/api/private`)",
        "headers.customresponseheaders.X-Api=1",
    ),
    (
        "files",
        r"HostRegexp(`^cdn[0-9]{2}\.(eu|us)\.test$`) && PathRegexp(`\.(css|js)$`)",
        "",
    ),
    (
        "beta",
        "Host(`beta.test`) && Header(`X-Beta`, `yes`) && Query(`v`, `it's 2`)",
        "",
    ),
    ("old", "Host(`old.test`)", "redirectscheme.scheme=https"),
    (
        "staff",
        "Host(`staff.test`)",
        "basicauth.users=ann:{SHA}5en6G6MezRroT3XKqkdPOmY/BfQ=",
    ),
    ("upload", "Host(`up.test`) && Method(`POST`)", ""),
    (
        "keyed",
        "Host(`key.test`) && Header(`X-Api-Key`, `hunter2`)",
        "",
    ),
    ("literal", "Host(`127.0.0.2`)", ""),
    ("exact", "Host(`exact.test`) && Path(`/one`)", ""),
    ("gone", "Host(`gone.test`) && Path(`/missing`)", ""),
    ("secure", "Host(`secure.test`)", ""),
];

/// Traefik reads the tags with the prefix `old`, so that tagway's can be made to differ.
fn tags(prefix: &str) -> Vec<String> {
    let mut tags = vec!["enable=true".to_owned()];
    for (name, rule, middleware) in ROUTERS {
        let router = format!("http.routers.{name}");
        tags.push(format!("{router}.rule={rule}"));
        if name == "secure" {
            tags.push(format!("{router}.entrypoints=websecure"));
            tags.push(format!("{router}.tls=true"));
        } else {
            tags.push(format!("{router}.entrypoints=web"));
        }
        if !middleware.is_empty() {
            tags.push(format!("{router}.middlewares={name}"));
            tags.push(format!("http.middlewares.{name}.{middleware}"));
        }
    }
    tags.iter().map(|tag| format!("{prefix}.{tag}")).collect()
}

/// A backend that logs each request's head, and whose cookie and trace id are never the same twice.
fn backend(name: &str, log: &Arc<Mutex<Vec<String>>>) -> Backend {
    let log = log.clone();
    let watch = move |request: Incoming, next: Next| {
        let head = format!("{} {:?}", request.method(), request.headers());
        log.lock().push(head);
        async move {
            let (mut response, id) = (next.run(request).await, fastrand::u64(..));
            let headers = response.headers_mut();
            headers.insert("x-trace", id.into());
            headers.insert("set-cookie", format!("id={id}; Path=/").parse().unwrap());
            response
        }
    };
    let routes = Router::new()
        .route("/missing", any(async || http::StatusCode::NOT_FOUND))
        .route("/", any(async || "home"))
        .route("/{*rest}", any(async || "page"));
    Backend::with_routes(name, routes.layer(from_fn(watch)))
}

async fn wait_for(proxy: SocketAddr, host: &str, status: u16) {
    let request = format!("GET / HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
    let seen = async || Reply::to_raw(proxy, &request).await.status;
    eventually_eq(host, seen, status).await;
}

fn texts<'a>(list: &'a Value, field: &str) -> BTreeSet<&'a str> {
    let items = list.as_array().unwrap().iter();
    items.map(|item| item[field].as_str().unwrap()).collect()
}

#[tokio::test]
async fn equal_proxies_compare_equal_and_each_planted_difference_is_found() {
    let (consul, log) = (Consul::start().await, Arc::new(Mutex::new(Vec::new())));
    let backends = [backend("a", &log), backend("b", &log)];
    let register = async |ours: Vec<String>| {
        let all = [tags("old"), ours].concat();
        let all: Vec<_> = all.iter().map(String::as_str).collect();
        for backend in &backends {
            consul
                .register(&Service::on("app", backend).tags(&all))
                .await;
        }
    };
    register(tags("traefik")).await;
    let (old_tls, new_tls) = (Port::reserve(), Port::reserve());
    let folder = tempfile::tempdir().unwrap();
    let issued = rcgen::generate_simple_self_signed(["secure.test".to_owned()]).unwrap();
    let pem = issued.cert.pem() + &issued.signing_key.serialize_pem();
    std::fs::write(folder.path().join("secure.pem"), pem).unwrap();
    let entry_point = format!("--entrypoints.websecure.address={}", old_tls.address());
    let old_flags = ["--providers.consulcatalog.prefix=old", &entry_point];
    let (url, tls) = (consul.url(), format!("websecure={}", new_tls.address()));
    let flags = ["--consul", &url, "--tags", "traefik", "--listen-tls", &tls];
    let launch = Tagway::run().listen(Some("web=127.0.0.1:0")).args(&flags);
    let launch = launch.args(&["--cert-dir", folder.path().to_str().unwrap()]);
    let (traefik, tagway) = tokio::join!(Traefik::start(&consul, &old_flags), launch.start());
    let (old, new) = (traefik.address(), tagway.listener("web"));
    wait_for(old, "shop.test", 200).await;
    wait_for(new, "shop.test", 200).await;

    let plain = [old, new].map(|address| format!("http://{address}"));
    let secure = [&old_tls, &new_tls].map(|port| format!("https://{}", port.address()));
    let compare = async |more: &[&str]| {
        let first = ["migrate", "--consul", &url, "--rate", "1000", "--compare"];
        run_tagway(&[&first[..], &[&*plain[0], &*plain[1]], more].concat()).await
    };
    let both = compare(&["--compare", &secure[0], &secure[1], "--json"]).await;
    let report: Value = serde_json::from_str(&both.success()).unwrap();
    let gaps = Vec::from_iter(texts(&report["not_compared"], "route"));
    let expected = [
        "Host(`key.test`) && Header(`X-Api-Key`, REDACTED)",
        "Host(`staff.test`)",
        "Host(`up.test`) && Method(`POST`)",
    ];
    assert_eq!(gaps, expected, "{report:#}");
    for name in ["x-trace", "x-request-id", "set-cookie"] {
        assert!(report["ignored"].to_string().contains(name), "{report:#}");
    }
    let heads = log.lock().join("\n");
    for host in [
        "cdn11.eu.test",
        "cdn11.us.test",
        "beta.test",
        "127.0.0.2",
        "secure.test",
    ] {
        assert!(heads.contains(host), "{host}");
    }
    let is_safe = |head: &str| head.starts_with("GET ") || head.starts_with("HEAD ");
    assert!(heads.lines().all(is_safe) && !heads.contains("hunter2"));
    let text = compare(&[]).await.success();
    let words = ["No differences.", "leads to its listener, websecure"];
    assert!(words.iter().all(|word| text.contains(word)), "{text}");

    let plants = [
        ("X-Api=1", "X-Api=2"),
        ("Path(`/one`)", "PathPrefix(`/one`)"),
        (" && Header(`X-Beta`, `yes`)", ""),
        (
            "Path(`/missing`)",
            "Path(`/missing`) && Header(`X-New`, `1`)",
        ),
        ("scheme=https", "scheme=wss"),
        ("staff.middlewares=staff", "staff.middlewares=undefined"),
    ];
    let plant = |tag: String| plants.iter().fold(tag, |tag, (a, b)| tag.replace(a, b));
    register(tags("traefik").into_iter().map(plant).collect()).await;
    wait_for(new, "staff.test", 503).await;
    let outcome = compare(&["--json"]).await;
    outcome.assert_failure(&["the proxies differ"]);
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let differences = report["differences"].as_array().unwrap();
    let find = |url: &str, field: &str| {
        let is_it = |it: &&Value| it["url"] == url && it["fields"][0]["name"] == field;
        let found = differences.iter().find(is_it);
        found.unwrap_or_else(|| panic!("{url} {field}: {report:#}"))
    };
    assert_eq!(
        find("http://shop.test/api", "x-api")["fields"][0]["new"],
        "2"
    );
    find("http://exact.test/one/", "status");
    find("http://gone.test/missing", "answered by");
    find("http://old.test/", "location");
    find("http://staff.test/", "status");
    assert_eq!(texts(&report["differences"], "route").len(), plants.len());
    let beta = find("http://beta.test/?v=it%27s+2", "status");
    for (command, status) in [("curl_old", "404"), ("curl_new", "200")] {
        let mut shell = Command::new("sh");
        shell.args(["-c", beta[command].as_str().unwrap()]);
        shell.env("no_proxy", "*");
        let response = Outcome::of(shell).await.success();
        assert!(
            response.starts_with(&format!("HTTP/1.1 {status}")),
            "{response}"
        );
    }
    let words = [
        "x-api: 1 -> 2",
        "status: 401 -> 503",
        "old: curl ",
        "refused in app: ",
    ];
    compare(&[]).await.assert_failure(&words);
}

#[tokio::test]
async fn a_comparison_that_proves_nothing_fails() {
    let (empty, closed) = (Tagway::run().start().await, Port::reserve());
    let config = tempfile::NamedTempFile::new().unwrap();
    let service =
        "[[service]]\nname = 'db'\naddress = '127.0.0.1:1'\ntags = ['tagway.route=a.test']";
    std::fs::write(&config, service).unwrap();
    let compare = async |old: &str, new: &str| {
        let config = config.path().to_str().unwrap();
        run_tagway(&["migrate", "--config", config, "--compare", old, new]).await
    };
    let (up, down) = (empty.address().to_string(), closed.address().to_string());
    let only_404 = compare(&up, &up).await;
    only_404.assert_failure(&["no response other than 404"]);
    assert!(!only_404.stdout.contains("No differences"));
    compare(&down, &up)
        .await
        .assert_failure(&["cannot reach", &down]);
    compare(&format!("https://{up}"), &up)
        .await
        .assert_failure(&["same scheme"]);
    compare(&format!("ann:pw@{up}"), &up)
        .await
        .assert_failure(&["no credentials"]);
    assert_eq!(compare(&format!("{up}/path"), &up).await.code, Some(2));
}
