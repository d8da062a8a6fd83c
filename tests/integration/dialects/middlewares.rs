//! Tests that tagway's middlewares respond as real Traefik's do, with both on one Consul.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::any;

use super::middleware_cases::{BEHIND_A_PROXY, Case, DIRECT};
use crate::support::{Backend, Consul, Reply, Service, Tagway, Traefik, eventually};

/// Headers that differ between any two proxies, or between their local replies.
const OWN_RESPONSE_HEADERS: [&str; 8] = [
    "date",
    "connection",
    "content-length",
    "content-type",
    "cache-control",
    "proxy-status",
    "x-request-id",
    "x-retry-in",
];
const OWN_REQUEST_HEADERS: [&str; 8] = [
    "via",
    "accept-encoding",
    "connection",
    "x-request-id",
    "x-forwarded-server",
    "x-forwarded-port",
    "x-real-ip",
    "x-forwarded-host",
];

/// Admits `X-Token: good`, and reports what it was asked about.
async fn verdict(request: Request) -> Response {
    let sent = |name| {
        request
            .headers()
            .get(name)
            .map_or("none", |value| value.to_str().unwrap())
    };
    let asked = [
        "x-forwarded-method",
        "x-forwarded-host",
        "x-forwarded-uri",
        "x-other",
    ]
    .map(sent);
    let asked = format!("{} {}", request.method(), asked.join(" "));
    let headers = [
        ("x-auth-asked", asked.as_str()),
        ("x-auth-user", "ann"),
        ("set-cookie", "session=1"),
    ];
    match sent("x-token") {
        "good" => headers.into_response(),
        "stale" => (StatusCode::FOUND, [("location", "/login")]).into_response(),
        "wordy" => (headers, "a long answer").into_response(),
        _ => (StatusCode::UNAUTHORIZED, headers).into_response(),
    }
}

/// `request` is a method, a target and headers, parted by ` | `.
async fn ask(proxy: SocketAddr, host: &str, request: &str) -> Reply {
    let (line, headers) = request
        .split_once(" | ")
        .unwrap_or((request, "Accept: */*"));
    let (headers, body) = match headers.strip_prefix("body ") {
        Some(body) => (format!("Content-Length: {}", body.len()), body),
        None => (headers.replace(" | ", "\r\n"), ""),
    };
    let (line, port) = line
        .split_once(" :")
        .map_or((line, String::new()), |(line, port)| {
            (line, format!(":{port}"))
        });
    let request = format!(
        "{line} HTTP/1.1\r\nHost: {host}{port}\r\n{headers}\r\nConnection: close\r\n\r\n{body}"
    );
    Reply::to_raw(proxy, &request).await
}

/// Describes the response that the client got, and the request that the backend saw.
fn observed(reply: &Reply) -> BTreeMap<String, String> {
    let mut seen = BTreeMap::from([("status".to_owned(), reply.status.to_string())]);
    for (name, value) in &reply.headers {
        let mut value = value.to_str().unwrap().to_owned();
        // Each proxy has its own name for an instance.
        if let (true, Some(start), Some(end)) =
            (name == "set-cookie", value.find('='), value.find(';'))
        {
            value.replace_range(start..end, "");
        }
        let is_of_an_error_page = name == "x-content-type-options" && reply.status >= 400;
        if !OWN_RESPONSE_HEADERS.contains(&name.as_str()) && !is_of_an_error_page {
            seen.entry(format!("< {name}"))
                .or_default()
                .push_str(&value);
        }
    }
    if reply.body.starts_with('{') {
        let echo = reply.json();
        seen.insert("target".into(), echo["target"].to_string());
        for (name, value) in echo["headers"].as_object().unwrap() {
            if !OWN_REQUEST_HEADERS.contains(&name.as_str()) {
                seen.insert(format!("> {name}"), value.to_string());
            }
        }
    }
    seen
}

fn tags(service: &str, case: &Case, auth: SocketAddr) -> Vec<String> {
    let router = format!("traefik.http.routers.{service}");
    let mut tags = vec![
        "traefik.enable=true".to_owned(),
        format!("{router}.rule=Host(`{service}.test`)"),
    ];
    let mut names = Vec::new();
    for (index, fields) in case.middlewares.iter().enumerate() {
        let (kind, fields) = fields.split_once(' ').unwrap();
        let mut at = format!("traefik.http.services.{service}.loadbalancer.sticky");
        if kind != "cookie" {
            at = format!("traefik.http.middlewares.{service}-{index}");
            names.push(format!("{service}-{index}"));
        }
        let fields = fields.replace("AUTH", &format!("http://{auth}/verdict"));
        tags.extend(
            fields
                .split(" | ")
                .map(|field| format!("{at}.{kind}.{field}")),
        );
    }
    tags.extend((!names.is_empty()).then(|| format!("{router}.middlewares={}", names.join(","))));
    // A router with no middleware shows that a proxy has read the service.
    tags.push(format!("{router}-ready.rule=Host(`ready.{service}.test`)"));
    tags
}

async fn both_answer_alike(cases: &[Case], traefik_args: &[&str], config: &str) {
    let consul = Consul::start().await;
    let backend = Backend::start("app");
    let auth = Backend::with_routes("auth", Router::new().route("/verdict", any(verdict)));
    for (index, case) in cases.iter().enumerate() {
        let name = format!("case{index}");
        let tags = tags(&name, case, auth.address());
        let service = Service::at(&name, &name, backend.address());
        consul
            .register(&service.tags(&Vec::from_iter(tags.iter().map(String::as_str))))
            .await;
    }
    let traefik = Traefik::start(&consul, traefik_args).await;
    let tagway = Tagway::run().consul(&consul).config(config);
    let tagway = tagway.args(&["--tags", "traefik"]).start().await;

    let mut differences = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        let host = format!("case{index}.test");
        for proxy in [traefik.address(), tagway.address()] {
            let is_ready =
                async || ask(proxy, &format!("ready.{host}"), "GET /").await.status == 200;
            eventually("the service to be routed", is_ready).await;
        }
        for (status, request) in case.requests {
            let theirs = observed(&ask(traefik.address(), &host, request).await);
            let ours = observed(&ask(tagway.address(), &host, request).await);
            if ours != theirs || ours["status"] != status.to_string() {
                let middlewares = case.middlewares;
                differences.push(format!("{middlewares:?}, {request}: expected {status}\n  Traefik {theirs:?}\n  tagway  {ours:?}"));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[tokio::test]
async fn middlewares_answer_as_in_traefik() {
    both_answer_alike(DIRECT, &[], "").await;
}

#[tokio::test]
async fn middlewares_answer_as_in_traefik_behind_a_trusted_proxy() {
    let trust = "--entrypoints.web.forwardedheaders.trustedips=127.0.0.1";
    both_answer_alike(
        BEHIND_A_PROXY,
        &[trust],
        "trusted_proxies = [\"127.0.0.1\"]",
    )
    .await;
}
