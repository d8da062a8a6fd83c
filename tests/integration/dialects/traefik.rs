//! Tests Traefik's tags, from Consul and from Nomad.

use std::process::Command;

use rcgen::generate_simple_self_signed;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// Tag sets with the answers of Traefik 3.7.1.
const CASES: &str = include_str!("traefik-tags.json");

fn launch() -> Launch {
    Tagway::run().args(&["--tags", "traefik"])
}

/// The tags lack their prefix.
fn enabled(name: &str, backend: &Backend, tags: &[&str]) -> Service {
    let tags = ["enable=true"].iter().chain(tags);
    let tags: Vec<_> = tags.map(|tag| format!("traefik.{tag}")).collect();
    Service::on(name, backend).tags(&tags.iter().map(String::as_str).collect::<Vec<_>>())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().unwrap().iter()
}

fn pairs(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// The reply, in the shape of what the case expects.
async fn answer(tagway: &Tagway, case: &Value) -> Value {
    let method = case["method"].as_str().unwrap_or("GET").parse().unwrap();
    let url = format!("{}{}", text(&case["host"]), text(&case["path"]));
    let mut request = tagway.request(method, &url);
    for (name, value) in pairs(&case["headers"]) {
        request = request.header(name, text(value));
    }
    let reply = Reply::to(request).await.unwrap();
    let mut seen = json!({"status": reply.status});
    for (name, _) in pairs(&case["expect"]["response_headers"]) {
        seen["response_headers"][name] = json!(reply.header(name));
    }
    if let Some(service) = reply.header("x-backend") {
        seen["service"] = json!(service);
        seen["upstream_path"] = reply.json()["target"].clone();
        for (name, _) in pairs(&case["expect"]["added_request_headers"]) {
            seen["added_request_headers"][name] = reply.json()["headers"][name].clone();
        }
    }
    seen
}

#[tokio::test]
async fn every_recorded_case_gets_traefiks_answer() {
    let cases: Value = serde_json::from_str(CASES).unwrap();
    let (consul, mut backends) = (Consul::start().await, Vec::new());
    for service in items(&cases).flat_map(|case| items(&case["services"])) {
        let backend = Backend::start(text(&service["name"]));
        let tags: Vec<_> = items(&service["tags"]).map(text).collect();
        let service = Service::on(backend.name(), &backend).tags(&tags);
        consul.register(&service).await;
        backends.push(backend);
    }
    let tagway = launch().consul(&consul).start().await;
    let mut wrong = Vec::new();
    for request in items(&cases).flat_map(|case| items(&case["requests"])) {
        let seen = answer(&tagway, request).await;
        if seen != request["expect"] {
            wrong.push(format!("{request} got {seen}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[tokio::test]
async fn version_1_gives_stable_and_canary_instances_their_own_hosts() {
    let consul = Consul::start().await;
    let backends = ["ui", "canary-ui"].map(Backend::start);
    for backend in &backends {
        let rule = format!("frontend.rule=Host:{}.test", backend.name());
        consul.register(&enabled("ui", backend, &[&rule])).await;
    }
    let tagway = launch().consul(&consul).start().await;
    for name in ["ui", "canary-ui"] {
        let tally = Load::sample(tagway.get(&format!("{name}.test")), 20).await;
        tally.assert_no_failures();
        assert_eq!(tally.backends(), [name]);
    }
}

#[tokio::test]
async fn two_services_may_use_the_same_names() {
    let consul = Consul::start().await;
    let backends = ["a", "b"].map(Backend::start);
    for backend in &backends {
        let name = backend.name();
        let rule = format!("http.routers.http.rule=Host(`{name}.test`)");
        let prefix = format!("http.middlewares.m.addprefix.prefix=/{name}");
        let tags = [&rule, &prefix, "http.routers.http.middlewares=m"];
        consul.register(&enabled(name, backend, &tags)).await;
    }
    let tagway = launch().consul(&consul).start().await;
    for name in ["a", "b"] {
        let reply = Reply::to(tagway.get(&format!("{name}.test/x"))).await;
        assert_eq!(reply.unwrap().json()["target"], format!("/{name}/x"));
    }
}

#[tokio::test]
async fn a_router_changed_in_a_rolling_deploy_loses_no_request() {
    let consul = Consul::start().await;
    let [old, new] = ["old", "new"].map(Backend::start);
    let rule = "http.routers.shop.rule=Host(`shop.test`)";
    consul.register(&enabled("shop", &old, &[rule])).await;
    let tagway = launch().consul(&consul).start().await;
    let load = Load::start(tagway.get("shop.test"));
    load.reaches("old").await;

    let changed = [
        &format!("{rule} || Host(`www.test`)"),
        "http.routers.shop.middlewares=zip",
        "http.middlewares.zip.compress=true",
    ];
    consul.register(&enabled("shop", &new, &changed)).await;
    tagway.wait_for_answerer("www.test", "new").await;
    load.advance(50).await;
    consul.deregister("old").await;
    load.reaches("new").await;
    load.advance(50).await;
    load.finish().await.assert_no_failures();
}

#[tokio::test]
async fn a_router_follows_the_middleware_and_service_that_others_define() {
    let consul = Consul::start().await;
    let [edge, app, shared] = ["edge", "app", "shared"].map(Backend::start);
    let router = [
        "http.routers.r.rule=Host(`a.test`)",
        "http.routers.r.service=app@consulcatalog",
        "http.routers.r.middlewares=m@consulcatalog",
    ];
    consul.register(&enabled("edge", &edge, &router)).await;
    let tagway = launch().consul(&consul).start().await;
    tagway.wait_for_problem(&["defines the service"]).await;

    consul.register(&enabled("app", &app, &[])).await;
    tagway.wait_for_problem(&["defines the middleware"]).await;
    tagway.wait_for_answerer("app", "app").await;
    assert_ne!(tagway.answerer("a.test").await, "app");

    for (range, answerer) in [("127.0.0.1", "app"), ("192.0.2.1", "403")] {
        let tag = format!("http.middlewares.m.ipallowlist.sourcerange={range}");
        consul.register(&enabled("shared", &shared, &[&tag])).await;
        tagway.wait_for_answerer("a.test", answerer).await;
    }
}

#[tokio::test]
async fn each_service_of_an_instance_has_its_own_port() {
    let tagway = launch().start().await;
    let [main, side] = ["main", "side"].map(Backend::start);
    let port = side.address().port();
    let tags = [
        "http.routers.main.service=main",
        "http.services.main.loadbalancer.server.scheme=http",
        "http.routers.side.rule=Host(`side.test`)",
        "http.routers.side.service=side",
        &format!("http.services.side.loadbalancer.server.port={port}"),
    ];
    tagway.register(&enabled("app", &main, &tags)).await;
    tagway.wait_for_answerer("app", "main").await;
    tagway.wait_for_answerer("side.test", "side").await;
}

/// Starts a proxy that has a certificate for `*.example.test`.
async fn with_tls() -> (Tagway, TempDir) {
    let certs = tempfile::tempdir().unwrap();
    let made = generate_simple_self_signed(["*.example.test".into()]).unwrap();
    let pem = made.cert.pem() + &made.signing_key.serialize_pem();
    std::fs::write(certs.path().join("site.pem"), pem).unwrap();
    let folder = certs.path().to_str().unwrap();
    let launch = launch().args(&["--listen-tls", "127.0.0.1:0", "--cert-dir", folder]);
    (launch.start().await, certs)
}

/// The response with its head.
async fn over_tls(tagway: &Tagway, name: &str) -> String {
    let mut curl = Command::new(tool("curl"));
    curl.env_clear();
    curl.args(["-q", "-sik", "--http1.1", "--connect-to"]);
    curl.arg(format!("::{}", tagway.listener("websecure")));
    curl.arg(format!("https://{name}.example.test/"));
    Outcome::of(curl).await.stdout
}

async fn wait_over_tls(tagway: &Tagway, name: &str) -> String {
    let attempt = async || {
        let reply = over_tls(tagway, name).await;
        reply
            .contains(&format!("x-backend: {name}"))
            .then_some(reply)
    };
    eventually_some(&format!("{name} over TLS"), attempt).await
}

#[tokio::test]
async fn tls_and_plain_routers_keep_to_their_listeners() {
    let (tagway, _certs) = with_tls().await;
    let shop = Backend::start("shop");
    let tags = [
        "http.routers.secure.rule=Host(`shop.example.test`)",
        "http.routers.secure.tls=true",
        "http.routers.up.rule=Host(`shop.example.test`)",
        "http.routers.up.service=noop@internal",
        "http.routers.up.middlewares=up",
        "http.middlewares.up.redirectscheme.scheme=https",
        "http.routers.plain.rule=Host(`plain.example.test`)",
    ];
    tagway.register(&enabled("shop", &shop, &tags)).await;
    wait_over_tls(&tagway, "shop").await;
    assert_eq!(tagway.answerer("shop.example.test").await, "302");
    assert_eq!(tagway.answerer("plain.example.test").await, "shop");
    assert!(over_tls(&tagway, "plain").await.starts_with("HTTP/1.1 404"));
}

#[tokio::test]
async fn a_tcp_router_ends_tls_or_passes_it_through() {
    let ((edge, _certs), (inner, _inner_certs)) = (with_tls().await, with_tls().await);
    let [ended, passed] = ["ended", "passed"].map(Backend::start);
    inner.publish("passed", &passed, &["tagway.route=/"]).await;
    let behind = Service::at("passed", "inner", inner.listener("websecure")).tags(&[
        "traefik.enable=true",
        "traefik.tcp.routers.r.rule=HostSNI(`passed.example.test`)",
        "traefik.tcp.routers.r.tls.passthrough=true",
    ]);
    edge.register(&behind).await;
    let tags = [
        "tcp.routers.r.rule=HostSNI(`ended.example.test`)",
        "tcp.routers.r.tls=true",
    ];
    edge.register(&enabled("ended", &ended, &tags)).await;
    wait_over_tls(&edge, "passed").await;
    let reply = wait_over_tls(&edge, "ended").await;
    assert!(!reply.contains("x-forwarded-for"), "{reply}");
    assert_eq!(edge.answerer("ended").await, "404");
}

#[tokio::test]
async fn nomads_own_services_are_read_too() {
    let nomad = Nomad::start().await;
    let job = Job::new("shop").provider(Provider::Nomad).tags(&[
        "traefik.enable=true",
        "traefik.http.routers.http.rule=Path(`/shop`)",
    ]);
    nomad.run(&job).await;
    let tagway = launch().nomad(&nomad).start().await;
    let answers = async || tagway.answerer("/shop").await.starts_with("v1-");
    eventually("the job's app", answers).await;
    assert_eq!(tagway.answerer("/shop/cart").await, "404");
}
