//! Tests `deploy/nomad/tagway-production.nomad.hcl` unchanged, by updating it under load.

use std::fs;

use reqwest::{Certificate, Client, RequestBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::shipped::{ADMIN_TOKEN, cli, run_app, run_job};
use crate::support::*;

const NODES: [&str; 2] = ["agent", "second"];

/// The job's ports and certificate.
struct Edge {
    http: Port,
    https: Port,
    cert_dir: TempDir,
    /// Makes a new connection for each request.
    client: Client,
}

impl Edge {
    fn new() -> Self {
        // This installs the provider of cryptography.
        client();
        let cert_dir = tempfile::tempdir().unwrap();
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let pem = issued.cert.pem() + &issued.signing_key.serialize_pem();
        fs::write(cert_dir.path().join("default.pem"), pem).unwrap();
        let client = Client::builder()
            .no_proxy()
            .http1_only()
            .pool_max_idle_per_host(0)
            .retry(reqwest::retry::never())
            .tls_certs_only([Certificate::from_der(issued.cert.der()).unwrap()]);
        Self {
            http: Port::reserve(),
            https: Port::reserve(),
            cert_dir,
            client: client.build().unwrap(),
        }
    }

    /// Runs the job with more `variables`, and waits for its deployment to succeed.
    async fn deploy(&self, nomad: &Nomad, nodes: &[&str], variables: &[&str]) {
        let mut all = vec![
            format!("nodes={}", json!(nodes)),
            format!("binary={}", env!("CARGO_BIN_EXE_tagway")),
            format!("cert_dir={}", self.cert_dir.path().display()),
            format!("http_port={}", self.http.number()),
            format!("https_port={}", self.https.number()),
        ];
        all.extend(variables.iter().map(|&variable| variable.to_owned()));
        run_job(nomad, "nomad/tagway-production.nomad.hcl", &all).await;
        let version = nomad.get("/v1/job/tagway").await["Version"].take();
        eventually("the deployment to succeed", async || {
            let latest = nomad.poll("/v1/job/tagway/deployment").await;
            latest["JobVersion"] == version && latest["Status"] == "successful"
        })
        .await;
    }

    fn requests(&self) -> [RequestBuilder; 2] {
        [("http", &self.http), ("https", &self.https)].map(|(scheme, port)| {
            let request = self.client.get(format!("{scheme}://{}/", port.address()));
            request.header("host", "shop.example.com")
        })
    }
}

/// The nodes on which this version of the job runs, in alphabetical order.
async fn nodes_of(nomad: &Nomad, version: u64) -> Vec<String> {
    let mut allocations = nomad.allocations(&Job::new("tagway")).await;
    allocations.retain(|it| it["JobVersion"] == version && it["ClientStatus"] == "running");
    let name = |allocation: &Value| allocation["NodeName"].as_str().unwrap().to_owned();
    let mut nodes: Vec<_> = allocations.iter().map(name).collect();
    nodes.sort();
    nodes
}

#[tokio::test]
async fn an_update_replaces_the_replica_on_each_node_and_fails_no_new_connection() {
    let (consul, nomad) = tokio::join!(Consul::start(), Nomad::start());
    let _second = Nomad::start_with(NomadOptions {
        server: Some(nomad.rpc_port()),
        hcl: "name = \"second\"".into(),
        ..NomadOptions::default()
    })
    .await;
    let app = App::start("app", &[]).await;
    let instance = app.instance_of("shop").tags(&["tagway.route=/"]);
    consul.register(&instance).await;
    let (edge, agent) = (Edge::new(), format!("consul=127.0.0.1:{}", consul.port()));
    let deploy = async |delay| edge.deploy(&nomad, &NODES, &[&agent, delay]).await;
    deploy("shutdown_delay=1s").await;
    let old = nomad.running(&Job::new("tagway")).await;

    let kinds = [Kind::Plain, Kind::Post, Kind::SlowPost];
    let loads = edge.requests().map(|request| Load::of(request, &kinds));
    let mut chat = Chat::open(edge.http.address()).await;
    deploy("shutdown_delay=500ms").await;
    assert_eq!(nodes_of(&nomad, 1).await, NODES);
    chat.assert_echo().await;
    chat.goes_away().await;
    Chat::open(edge.http.address()).await.assert_echo().await;
    nomad.wait_for_running(&Job::new("tagway"), 2).await;
    for load in loads {
        load.advance(50).await;
        let tally = load.finish().await;
        tally.assert_no_failures();
        println!("{} connections", tally.total());
    }

    // The old replicas have taken only their own registrations with them.
    let listed = client().get(consul.url() + "/v1/health/service/tagway?passing");
    assert_eq!(listed.reply().await.json().as_array().unwrap().len(), 2);
    let access_log = cli(&nomad, &["alloc", "logs", "-tail", "-n=5", &old[0]]).await;
    assert!(access_log.contains(r#""service":"shop""#), "{access_log}");
}

#[tokio::test]
async fn the_job_needs_no_consul_and_lists_its_admin_port() {
    let nomad = Nomad::start().await;
    let item = format!("admin_token={ADMIN_TOKEN}");
    cli(&nomad, &["var", "put", "nomad/jobs/tagway", &item]).await;
    run_app(&nomad, "v1").await;
    let edge = Edge::new();
    edge.deploy(&nomad, &NODES[..1], &["consul="]).await;
    for request in edge.requests() {
        let answerer = async || request.try_clone().unwrap().reply().await.answerer();
        eventually_eq("the shop", answerer, "v1").await;
    }

    let port = nomad.get("/v1/service/tagway-admin").await[0]["Port"].take();
    let problems = || client().get(format!("http://127.0.0.1:{port}/v1/problems"));
    assert_eq!(problems().reply().await.status, 401);
    let reply = problems().bearer_auth(ADMIN_TOKEN).reply().await;
    assert_eq!(reply.success().json(), json!([]));
}
