//! Tests the admin listener, and the commands that read from it.

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Backend, Consul, Port, Request, Signal, Tagway};
use crate::support::{client, eventually, eventually_eq, run_tagway};

async fn status_of(tagway: &Tagway, path: &str) -> u16 {
    tagway.admin(Method::GET, path).reply().await.status
}

/// A proxy with one route to one blue instance, which also has a bad tag.
async fn shop() -> (Tagway, Backend) {
    let (tagway, backend) = (Tagway::run().start().await, Backend::start("shop-1"));
    let tags = [
        "blue",
        "tagway.route=shop.example.com/api",
        "tagway.wieght=2",
    ];
    tagway.publish("shop", &backend, &tags).await;
    (tagway, backend)
}

#[tokio::test]
async fn it_is_ready_from_its_first_table_until_it_starts_to_shut_down() {
    let mut consul = Consul::start().await;
    consul.stop();
    let launch = Tagway::run()
        .consul(&consul)
        .args(&["--shutdown-delay", "1h"]);
    let mut tagway = launch.start_unready().await;
    assert_eq!(status_of(&tagway, "/healthz").await, 200);
    assert_eq!(status_of(&tagway, "/readyz").await, 503);
    assert_eq!(tagway.answerer("/").await, "503");
    tagway
        .command(&["status", "--ready"])
        .await
        .assert_failure(&["loading"]);

    consul.restart().await;
    tagway.wait_until_ready().await;
    tagway.command(&["status", "--ready"]).await.success();

    tagway.process.signal(Signal::SIGTERM);
    eventually_eq("/readyz", async || status_of(&tagway, "/readyz").await, 503).await;
    assert_eq!(status_of(&tagway, "/healthz").await, 200);
    assert_eq!(tagway.answerer("/").await, "404");
}

#[tokio::test]
async fn a_stop_signal_ends_it_cleanly() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let mut tagway = Tagway::run().start().await;
        tagway.process.signal(signal);
        assert!(tagway.process.exited().await.success());
    }
}

#[tokio::test]
async fn metrics_count_requests_by_service_pool_and_code() {
    let (tagway, _backend) = shop().await;
    for url in ["shop.example.com/api", "shop.example.com/api/x", "/unknown"] {
        tagway.get(url).reply().await;
    }
    let scrape = async || tagway.admin(Method::GET, "/metrics").reply().await.body;
    for sample in [
        r#"tagway_requests_total{service="shop",pool="blue",code="200"} 2"#,
        r#"tagway_requests_total{service="",pool="",code="404"} 1"#,
        "tagway_problems 1",
    ] {
        eventually(sample, async || {
            scrape().await.lines().any(|line| line == sample)
        })
        .await;
    }
    let starts = ["#", "tagway_", "process_"];
    let named_well = |line: &str| starts.iter().any(|start| line.starts_with(start));
    assert!(scrape().await.lines().all(named_well));
}

#[tokio::test]
async fn reads_describe_the_routes_services_and_problems() {
    let (tagway, backend) = shop().await;
    let status = tagway.read("/v1/status").await;
    assert_eq!(
        [&status["services"], &status["routes"], &status["problems"]],
        [1, 1, 1]
    );

    let route = &tagway.read("/v1/routes").await[0];
    assert_eq!(
        [&route["host"], &route["path"]],
        ["shop.example.com", "/api"]
    );
    let share = json!({"service": "shop", "name": "blue", "percent": 100.0, "serving": 1});
    assert_eq!(route["pools"], json!([share]));

    let service = tagway.read("/v1/services/Shop").await;
    let instance = &service["pools"][0]["instances"][0];
    assert_eq!(instance["address"], backend.address().to_string());
    assert_eq!(tagway.read("/v1/services").await, json!([service]));
}

#[tokio::test]
async fn commands_print_tables_for_people_and_json_for_scripts() {
    let (tagway, _backend) = shop().await;
    for (command, path, shown) in [
        (&["routes"][..], "/v1/routes", "shop.example.com/api"),
        (&["pools"], "/v1/services", "100%"),
        (&["pools", "shop"], "/v1/services/shop", "shop-1"),
        (&["problems"], "/v1/problems", "did you mean `weight`"),
    ] {
        let table = tagway.command(command).await.success();
        assert!(table.contains(shown), "{table}");
        let json = tagway
            .command(&[command, &["--json"]].concat())
            .await
            .success();
        assert_eq!(
            serde_json::from_str::<Value>(&json).unwrap(),
            tagway.read(path).await
        );
    }
    let status = tagway.command(&["status"]).await.success();
    assert!(status.contains(&tagway.address().to_string()), "{status}");
}

#[tokio::test]
async fn a_command_that_finds_no_proxy_says_what_to_do() {
    let port = Port::reserve();
    let address = port.address().to_string();
    let outcome = run_tagway(&["status", "--ready", "--admin", &address]).await;
    outcome.assert_failure(&[&address, "TAGWAY_ADMIN"]);
}

#[tokio::test]
async fn errors_are_problem_json() {
    let tagway = Tagway::run().start().await;
    let oversized = tagway
        .admin(Method::PUT, "/v1/registry/a/b")
        .body(" ".repeat(65 << 10));
    for (request, status) in [
        (tagway.admin(Method::GET, "/v1/nothing"), 404),
        (tagway.admin(Method::GET, "/v1/services/absent"), 404),
        (tagway.admin(Method::POST, "/v1/status"), 405),
        (oversized, 413),
    ] {
        let reply = request.reply().await;
        assert_eq!(reply.status, status);
        assert_eq!(
            reply.header("content-type"),
            Some("application/problem+json")
        );
        assert_eq!(reply.json()["status"], status);
    }
}

#[tokio::test]
async fn a_token_guards_the_api_but_not_the_probes_and_stays_out_of_the_log() {
    const TOKEN: &str = "correct-horse";
    let tagway = Tagway::run().env("TAGWAY_ADMIN_TOKEN", TOKEN).start().await;
    let url = |path| format!("http://{}{path}", tagway.admin_address());
    for (request, status) in [
        (client().get(url("/healthz")), 200),
        (client().get(url("/readyz")), 200),
        (client().get(url("/metrics")), 200),
        (client().get(url("/v1/status")), 401),
        (client().get(url("/v1/status")).bearer_auth("correct"), 401),
        (client().delete(url("/v1/registry/a/b")), 401),
        (client().get(url("/v1/status")).bearer_auth(TOKEN), 200),
    ] {
        let reply = request.reply().await;
        assert!(
            reply.status == status && !reply.body.contains(TOKEN),
            "{reply:?}"
        );
    }

    tagway.command(&["routes"]).await.success();
    let admin = tagway.admin_address().to_string();
    run_tagway(&["routes", "--admin", &admin])
        .await
        .assert_failure(&["TAGWAY_TOKEN"]);
    run_tagway(&["status", "--ready", "--admin", &admin])
        .await
        .success();
    assert!(!tagway.process.log().contains(TOKEN));
}

#[tokio::test]
async fn without_a_token_the_api_refuses_other_sites_and_proxied_requests() {
    let tagway = Tagway::run().start().await;
    for (name, value) in [
        ("host", "site.example"),
        ("origin", "http://site.example"),
        ("sec-fetch-site", "cross-site"),
        ("x-forwarded-for", "192.0.2.1"),
    ] {
        let request = tagway.admin(Method::GET, "/v1/status").header(name, value);
        assert_eq!(request.reply().await.status, 403, "{name}");
    }
}
