//! Tests the shipped dashboard and alert rules, against a real Prometheus.

use std::fs;
use std::path::Path;
use std::process::Command;

use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{ON_TCP, TCP_ROUTE, talk_by_tcp};
use crate::support::{
    Backend, Consul, Outcome, Port, Process, Reply, Request, Service, Tagway, client, eventually,
    eventually_some, tool,
};

const DASHBOARD: &str = include_str!("../../../deploy/grafana/tagway.json");
const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/prometheus/alerts.yml");

struct Prometheus {
    _process: Process,
    port: Port,
    _folder: TempDir,
}

impl Prometheus {
    async fn scraping(tagway: &Tagway) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), Port::reserve());
        let config = json!({
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [RULES],
            "scrape_configs": [{"job_name": "tagway", "static_configs": [{"targets": [tagway.admin_address()]}]}],
        });
        fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
        let mut command = Command::new(tool("prometheus"));
        command.current_dir(&folder);
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg(format!("--web.listen-address={}", port.address()));
        let process = Process::spawn(command);
        let ready = format!("http://{}/-/ready", port.address());
        let is_ready = async || {
            Reply::to(client().get(&ready))
                .await
                .is_ok_and(|r| r.status == 200)
        };
        eventually("Prometheus to start", is_ready).await;
        Self {
            _process: process,
            port,
            _folder: folder,
        }
    }

    async fn read(&self, path: &str, query: &[(&str, &str)]) -> Value {
        let url = format!("http://{}/api/v1/{path}", self.port.address());
        client()
            .get(url)
            .query(query)
            .reply()
            .await
            .success()
            .json()["data"]
            .take()
    }

    /// Panics if the query does not parse.
    async fn has_numbers(&self, query: &str) -> bool {
        let found = self.read("query", &[("query", query)]).await;
        list(&found["result"])
            .iter()
            .any(|series| series["value"][1] != "NaN")
    }

    async fn assert_metrics_exist(&self, query: &str) {
        let words = query.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let is_metric = |word: &&str| word.starts_with("tagway_");
        let names: Vec<_> = words.filter(is_metric).collect();
        assert!(!names.is_empty(), "{query}");
        for name in names {
            assert!(self.has_numbers(name).await, "no {name} for {query}");
        }
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Returns the dashboard's queries, with the values that Grafana first gives to its variables.
fn panel_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let targets = list(&dashboard["panels"])
        .iter()
        .flat_map(|panel| list(&panel["targets"]));
    let filled = |target: &Value| {
        target["expr"]
            .as_str()
            .unwrap()
            .replace("$__rate_interval", "1m")
            .replace("$instance", ".*")
            .replace("$service", ".*")
    };
    targets.map(filled).collect()
}

async fn assert_promtool_accepts(tagway: &Tagway, folder: &Path) {
    let scrape = folder.join("scrape");
    fs::write(
        &scrape,
        tagway.admin(Method::GET, "/metrics").reply().await.body,
    )
    .unwrap();
    let mut promtool = Command::new(tool("promtool"));
    promtool
        .args(["check", "metrics"])
        .stdin(fs::File::open(scrape).unwrap());
    Outcome::of(promtool).await.success();
}

#[tokio::test]
async fn every_panel_has_data_and_every_rule_runs() {
    let folder = tempfile::tempdir().unwrap();
    let made = rcgen::generate_simple_self_signed(["shop.test".into()]).unwrap();
    let pem = made.cert.pem() + &made.signing_key.serialize_pem();
    fs::write(folder.path().join("shop.pem"), pem).unwrap();
    let tls = [
        "--listen-tls",
        "127.0.0.1:0",
        "--cert-dir",
        folder.path().to_str().unwrap(),
    ];
    let (consul, app) = (Consul::start().await, Backend::start("app"));
    let tagway = Tagway::run()
        .consul(&consul)
        .args(ON_TCP)
        .args(&tls)
        .start()
        .await;
    let prometheus = Prometheus::scraping(&tagway).await;
    let routes = ["tagway.route=/", "tagway.route=/broken respond=500"];
    tagway.publish("shop", &app, &routes).await;
    tagway.publish("db", &app, &[TCP_ROUTE]).await;
    tagway.publish("typo", &app, &["tagway.rout=/"]).await;
    tagway.publish("blog", &app, &["tagway.route=/blog"]).await;
    let maintenance = ["maintenance", "blog", "on"];
    tagway.command(&maintenance).await.success();
    assert_eq!(tagway.answerer("/blog").await, "503");
    let canary = Backend::start("canary");
    tagway.publish("shop", &canary, &["canary"]).await;
    tagway
        .command(&["rollout", "start", "shop", "50"])
        .await
        .success();
    tagway.wait_for_answerer("/", "canary").await;
    tagway.wait_for_answerer("/", "app").await;
    tagway
        .command(&["rollout", "abort", "shop"])
        .await
        .success();

    let queries = panel_queries();
    assert!(queries.len() > 20);
    for query in &queries {
        eventually(query, async || {
            tagway.get("/").reply().await.success();
            assert_eq!(tagway.answerer("/broken").await, "500");
            talk_by_tcp(&tagway).await;
            // A change in the catalog has the table rebuilt.
            let tag = fastrand::u64(..).to_string();
            tagway
                .register(&Service::on("churn", &app).tags(&[&tag]))
                .await;
            prometheus.has_numbers(query).await
        })
        .await;
        prometheus.assert_metrics_exist(query).await;
    }

    let rules = eventually_some("the rules to run, and one to see the bad tag", async || {
        let rules = prometheus.read("rules", &[]).await["groups"][0]["rules"].take();
        let raised = |rule: &Value| rule["name"] == "TagwayProblems" && rule["state"] == "pending";
        let all_ran = list(&rules).iter().all(|rule| rule["health"] == "ok");
        (all_ran && list(&rules).iter().any(raised)).then_some(rules)
    })
    .await;
    eventually("the failed rollout's alert", async || {
        let firing = r#"ALERTS{alertname="TagwayRolloutFailed", service="shop"}"#;
        prometheus.has_numbers(firing).await
    })
    .await;
    for rule in list(&rules) {
        prometheus
            .assert_metrics_exist(rule["query"].as_str().unwrap())
            .await;
    }
    assert_promtool_accepts(&tagway, folder.path()).await;
}

#[tokio::test]
async fn each_kind_of_outage_fires_its_own_alert() {
    let cases = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/alerts.yml");
    let mut promtool = Command::new(tool("promtool"));
    promtool.args(["test", "rules", cases]);
    Outcome::of(promtool).await.success();
}
