//! Tests the jobs in `deploy/nomad` unchanged, with the commands that the manual gives.

use std::path::Path;

use reqwest::{Client, Method, RequestBuilder};
use serde_json::{Value, json};

use crate::support::*;

pub(super) const ADMIN_TOKEN: &str = "s3cret#with$signs";
const HOST: &str = "shop.example.com";

/// Runs `nomad` in the `deploy` folder, and returns what it printed.
pub(super) async fn cli(nomad: &Nomad, args: &[&str]) -> String {
    let mut command = nomad.command();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy");
    command.current_dir(folder).args(args);
    Outcome::of(command).await.success()
}

pub(super) async fn run_job(nomad: &Nomad, file: &str, variables: &[String]) {
    let mut args = vec!["job", "run", "-detach"];
    args.extend(variables.iter().flat_map(|variable| ["-var", variable]));
    args.push(file);
    cli(nomad, &args).await;
}

/// Returns the id of the deployment.
pub(super) async fn run_app(nomad: &Nomad, release: &str) -> String {
    let (program, args) = App::command_line();
    let variables = [
        format!("release={release}"),
        format!("command={program}"),
        format!("args={}", json!(args)),
    ];
    let latest = async || nomad.get("/v1/job/shop/deployment").await["ID"].take();
    let before = latest().await;
    run_job(nomad, "nomad/app.nomad.hcl", &variables).await;
    eventually_some("a deployment", async || {
        let id = latest().await;
        (id != before).then(|| id.as_str().unwrap().to_owned())
    })
    .await
}

async fn grant_to_job(nomad: &Nomad, name: &str, file: &str) {
    let apply = "acl policy apply -namespace default -job tagway";
    let args: Vec<_> = apply.split(' ').chain([name, file]).collect();
    cli(nomad, &args).await;
}

/// The tagway job, as its clients and operators see it.
struct Edge {
    http: Port,
    admin: Port,
    client: Client,
}

impl Edge {
    async fn start(nomad: &Nomad) -> Self {
        let edge = Self {
            http: Port::reserve(),
            admin: Port::reserve(),
            client: client(),
        };
        edge.run(nomad, "1s").await;
        edge
    }

    /// Returns once a new allocation answers.
    async fn run(&self, nomad: &Nomad, shutdown_delay: &str) {
        let job = Job::new("tagway");
        let before = nomad.running(&job).await;
        let variables = [
            format!("binary={}", env!("CARGO_BIN_EXE_tagway")),
            format!("http_port={}", self.http.number()),
            format!("admin_port={}", self.admin.number()),
            format!("shutdown_delay={shutdown_delay}"),
        ];
        run_job(nomad, "nomad/tagway.nomad.hcl", &variables).await;
        eventually("a new tagway to answer", async || {
            let running = nomad.running(&job).await;
            running.iter().any(|id| !before.contains(id))
                && Reply::to(self.admin(Method::GET, "/healthz")).await.is_ok()
        })
        .await;
    }

    fn shop(&self) -> RequestBuilder {
        let request = self.client.get(format!("http://{}/", self.http.address()));
        request.header("host", HOST)
    }

    async fn wait_for_shop(&self, answerer: &str) {
        let observe = async || self.shop().reply().await.answerer();
        eventually_eq(HOST, observe, answerer).await;
    }

    fn admin(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("http://{}{path}", self.admin.address());
        self.client.request(method, url).bearer_auth(ADMIN_TOKEN)
    }

    async fn read(&self, path: &str) -> Value {
        self.admin(Method::GET, path).reply().await.success().json()
    }

    async fn wait_for_denial(&self) {
        let shown = async || self.read("/v1/status").await.to_string().contains("403");
        eventually("a denial in the status", shown).await;
    }
}

async fn nomad_with_acls() -> Nomad {
    let nomad = Nomad::start_with(NomadOptions {
        acl: true,
        ..NomadOptions::default()
    })
    .await;
    let item = format!("admin_token={ADMIN_TOKEN}");
    cli(&nomad, &["var", "put", "nomad/jobs/tagway", &item]).await;
    nomad
}

#[tokio::test]
async fn the_sample_app_is_deployed_by_canary_behind_the_job_with_no_lost_request() {
    let nomad = Nomad::start().await;
    let first = run_app(&nomad, "v1").await;
    let edge = Edge::start(&nomad).await;
    nomad.wait_for_deployment(&first, "successful").await;
    edge.wait_for_shop("v1").await;

    let load = Load::mixed(edge.shop());
    let second = run_app(&nomad, "v2").await;
    load.reaches("v2").await;
    let sample = Load::sample(edge.shop(), 500).await;
    sample.assert_share("v2", 10.0);

    nomad.wait_for_canaries(&second).await;
    cli(&nomad, &["job", "promote", "-detach", "shop"]).await;
    nomad.wait_for_deployment(&second, "successful").await;
    nomad.wait_for_running(&Job::new("shop"), 2).await;
    load.finish().await.assert_no_failures();
    assert_eq!(Load::sample(edge.shop(), 50).await.backends(), ["v2"]);
    assert_eq!(edge.read("/v1/problems").await, json!([]));

    let tagway = &nomad.running(&Job::new("tagway")).await[0];
    let checks = format!("/v1/client/allocation/{tagway}/checks");
    let passing = async || nomad.get(&checks).await.to_string().contains("success");
    eventually("the check of /readyz to pass", passing).await;
}

#[tokio::test]
async fn the_job_gets_its_rights_from_its_workload_identity() {
    let nomad = nomad_with_acls().await;
    run_app(&nomad, "v1").await;
    let edge = Edge::start(&nomad).await;
    edge.wait_for_denial().await;
    let anonymous = client().get(format!("http://{}/v1/status", edge.admin.address()));
    assert_eq!(anonymous.reply().await.status, 401);

    grant_to_job(&nomad, "tagway-fleet", "acl/nomad-fleet.hcl").await;
    grant_to_job(&nomad, "tagway", "acl/nomad-write.hcl").await;
    edge.wait_for_shop("v1").await;
    let first = nomad.get("/v1/job/shop/deployment").await["ID"].take();
    nomad
        .wait_for_deployment(first.as_str().unwrap(), "successful")
        .await;
    run_app(&nomad, "v2").await;
    edge.wait_for_shop("v2").await;

    let split = |method| edge.admin(method, "/v1/services/shop/split");
    let request = split(Method::PUT).json(&json!({"canary": 1}));
    request.reply().await.success();
    let problems = async || edge.read("/v1/problems").await;
    eventually_eq("the problems", problems, json!([])).await;
    assert_eq!(Load::sample(edge.shop(), 50).await.backends(), ["v2"]);
    let stored = cli(&nomad, &["var", "get", "-item=split", "tagway/shop"]).await;
    assert_eq!(stored.trim(), "canary=1");
    split(Method::DELETE).reply().await.success();
    assert_eq!(nomad.get("/v1/vars?prefix=tagway/").await, json!([]));
}

#[tokio::test]
async fn an_update_of_the_job_finishes_requests_and_keeps_the_saved_catalog() {
    let nomad = nomad_with_acls().await;
    grant_to_job(&nomad, "tagway", "acl/nomad-read.hcl").await;
    run_app(&nomad, "v1").await;
    let edge = Edge::start(&nomad).await;
    edge.wait_for_shop("v1").await;

    // With no rights left, the next allocation can only know the app from the state folder.
    cli(&nomad, &["acl", "policy", "delete", "tagway"]).await;
    // The request takes longer than both delays and Nomad's default kill_timeout together.
    let slow = edge.shop().header(DELAY_HEADER, "9000");
    let (reply, ()) = tokio::join!(slow.reply(), edge.run(&nomad, "2s"));
    assert_eq!(reply.answerer(), "v1");
    edge.wait_for_denial().await;
    edge.wait_for_shop("v1").await;
}

#[tokio::test]
async fn the_sample_app_passes_the_job_check() {
    let nomad = Nomad::start().await;
    let job = cli(&nomad, &["job", "run", "-output", "nomad/app.nomad.hcl"]).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, job).unwrap();
    let outcome = run_tagway(&["check", "--job", file.path().to_str().unwrap()]).await;
    let report = outcome.success();
    assert_eq!(report, "job: ok (services routed by tagway: 1)\n");
    cli(&nomad, &["fmt", "-check", "-recursive"]).await;
}
