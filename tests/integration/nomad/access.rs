//! Tests the ACL policies in `deploy/acl`: each is enough, and each right in them is needed.

use reqwest::Method;
use serde_json::json;

use crate::consul_access::{CONSUL_FLEET, wait_for_status, with_acls};
use crate::support::*;

const NOMAD_READ: &str = include_str!("../../../deploy/acl/nomad-read.hcl");
const NOMAD_WRITE: &str = include_str!("../../../deploy/acl/nomad-write.hcl");
const NOMAD_FLEET: &str = include_str!("../../../deploy/acl/nomad-fleet.hcl");
const NOMAD_ROLLOUTS: &str = include_str!("../../../deploy/acl/nomad-rollouts.hcl");
const NOMAD_SECRETS: &str = include_str!("../../../deploy/acl/nomad-secrets.hcl");
const CONSUL_READ: &str = include_str!("../../../deploy/acl/consul-read.hcl");
const CONSUL_WRITE: &str = include_str!("../../../deploy/acl/consul-write.hcl");
const CONSUL_REGISTER: &str = include_str!("../../../deploy/acl/consul-register.hcl");

const ROUTE: &str = "tagway.route=shop.test";

#[track_caller]
fn edited(policy: &str, from: &str, to: &str) -> String {
    assert!(policy.contains(from), "{from} is not in {policy}");
    policy.replace(from, to)
}

async fn nomad_with_acls() -> Nomad {
    Nomad::start_with(NomadOptions {
        acl: true,
        ..NomadOptions::default()
    })
    .await
}

async fn on_nomad(nomad: &Nomad, policy: &str) -> Launch {
    let launch = Tagway::run().env("NOMAD_TOKEN", &nomad.token(policy).await);
    launch.args(&["--nomad", &nomad.url()])
}

async fn on_consul(consul: &Consul, policy: &str) -> Launch {
    let launch = Tagway::run().env("CONSUL_HTTP_TOKEN", &consul.token(policy).await);
    launch.consul(consul)
}

async fn wait_for_release(tagway: &Tagway, release: &str) {
    let answers = async || tagway.answerer("shop.test").await.starts_with(release);
    eventually(&format!("{release} to answer"), answers).await;
}

async fn put_split(nomad: &Nomad, namespace: &str, split: &str) {
    let path = format!("/v1/var/tagway/shop?namespace={namespace}");
    nomad.post(&path, &json!({"Items": {"split": split}})).await;
}

#[tokio::test]
async fn nomad_read_gives_routes_checks_canaries_and_policy_in_any_namespace() {
    let nomad = nomad_with_acls().await;
    nomad.create_namespace("team").await;
    let launch = on_nomad(&nomad, &[NOMAD_READ, NOMAD_FLEET].concat()).await;
    let tagway = launch.args(&["--nomad-namespaces", "*"]).start().await;

    // The job starts after tagway, so tagway needs the event stream. The instance serves only once
    // tagway sees its check pass.
    let job = Job::new("shop").namespace("team").tags(&[ROUTE]);
    let job = job.canaries(1);
    nomad.deploy(&job).await;
    wait_for_release(&tagway, "v1").await;
    let deployment = nomad.run(&job.version("v2")).await;
    nomad.wait_for_canaries(&deployment).await;
    tagway.wait_for_instances("shop.team", 2).await;
    assert_eq!(tagway.shares("shop.team").await, json!({"stable": 100.0}));

    put_split(&nomad, "team", "canary=1").await;
    wait_for_release(&tagway, "v2").await;
    assert_eq!(tagway.problems().await, [json!(null); 0]);
    let refused = tagway.command(&["split", "shop.team", "stable=1"]).await;
    refused.assert_failure(&["403"]);
}

#[tokio::test]
async fn nomad_write_sets_and_clears_policy() {
    let nomad = nomad_with_acls().await;
    nomad.deploy(&Job::new("shop").tags(&[ROUTE])).await;
    let (set, clear) = (["split", "shop", "stable=1"], ["split", "shop", "--clear"]);

    let policy = edited(NOMAD_WRITE, r#", "destroy""#, "");
    let tagway = on_nomad(&nomad, &policy).await.start().await;
    wait_for_release(&tagway, "v1").await;
    tagway.command(&set).await.success();
    tagway.command(&clear).await.assert_failure(&["403"]);

    let tagway = on_nomad(&nomad, NOMAD_WRITE).await.start().await;
    wait_for_release(&tagway, "v1").await;
    tagway.command(&clear).await.success();
    assert_eq!(nomad.get("/v1/vars").await, json!([]));
    tagway.command(&set).await.success();
    let stored = nomad.get("/v1/var/tagway/shop").await;
    assert_eq!(stored["Items"], json!({"split": "stable=1"}));
}

#[tokio::test]
async fn a_missing_nomad_right_is_diagnosed() {
    let nomad = nomad_with_acls().await;
    nomad.deploy(&Job::new("shop").tags(&[ROUTE])).await;
    put_split(&nomad, "default", "stable=1").await;

    let policy = edited(NOMAD_READ, "read-job", "list-jobs");
    let tagway = on_nomad(&nomad, &policy).await.start_unready().await;
    wait_for_status(&tagway, "needs read-job").await;

    // Nomad leaves what a token may not read out of a listing, with no error.
    let policy = edited(NOMAD_READ, "tagway/*", "other/*");
    for namespaces in ["default", "*"] {
        let launch = on_nomad(&nomad, &policy).await;
        let tagway = launch
            .args(&["--nomad-namespaces", namespaces])
            .start()
            .await;
        tagway
            .wait_for_problem(&["policy-denied", "tagway/*"])
            .await;
    }

    let policy = edited(NOMAD_READ, r#"["read"]"#, r#"["list"]"#);
    let tagway = on_nomad(&nomad, &policy).await.start().await;
    tagway.wait_for_problem(&["policy-held", "shop"]).await;
}

#[tokio::test]
async fn nomad_read_may_be_narrowed_to_the_namespaces_that_are_watched() {
    let nomad = nomad_with_acls().await;
    nomad.create_namespace("team").await;
    let rules = [NOMAD_READ, NOMAD_FLEET].concat();
    let block = |name| edited(&rules, r#""*""#, &format!("{name:?}"));
    let policy = block("default") + &block("team");
    let mut proxies = Vec::new();
    for namespaces in ["team", "default,team", "*"] {
        let launch = on_nomad(&nomad, &policy).await;
        let launch = launch.args(&["--nomad-namespaces", namespaces]);
        proxies.push(launch.start().await);
    }
    let job = Job::new("shop").namespace("team").tags(&[ROUTE]);
    nomad.deploy(&job).await;
    for tagway in proxies {
        wait_for_release(&tagway, "v1").await;
        assert_eq!(tagway.problems().await, [json!(null); 0]);
    }
}

#[tokio::test]
async fn all_the_nomad_policies_together_cannot_run_or_stop_a_job() {
    let (nomad, job) = (nomad_with_acls().await, Job::new("shop"));
    nomad.deploy(&job).await;
    let allocation = nomad.running(&job).await.remove(0);
    let policies = [NOMAD_WRITE, NOMAD_FLEET, NOMAD_ROLLOUTS, NOMAD_SECRETS].concat();
    let token = nomad.token(&policies).await;
    let spec = json!({"Job": job.version("v2").json()});
    let scale = json!({"Count": 0, "Target": {"Group": "web"}});
    let stop_allocation = format!("/v1/allocation/{allocation}/stop");
    let items = json!({"Items": {"a": "b"}});
    for (method, path, body) in [
        (Method::POST, "/v1/jobs", spec),
        (Method::DELETE, "/v1/job/shop", json!({})),
        (Method::POST, "/v1/job/shop/scale", scale),
        (Method::POST, &stop_allocation, json!({})),
        (Method::PUT, "/v1/var/nomad/jobs/shop", items),
    ] {
        let request = client().request(method, nomad.url() + path);
        let request = request.header("x-nomad-token", &token).json(&body);
        assert_eq!(request.reply().await.status, 403, "{path}");
    }
}

#[tokio::test]
async fn a_rollout_names_the_right_that_it_lacks() {
    let nomad = nomad_with_acls().await;
    let job = Job::new("shop").tags(&[ROUTE, "tagway.rollout=50"]);
    let job = job.canaries(1);
    nomad.deploy(&job).await;
    let rollouts = edited(NOMAD_ROLLOUTS, r#", "fail-deployment""#, "");
    let launch = on_nomad(&nomad, &[NOMAD_WRITE, &rollouts].concat()).await;
    // With the wildcard, the lock is in the default namespace.
    let tagway = launch.env("NOMAD_NAMESPACE", "*").start().await;
    nomad.run(&job.version("v2")).await;
    wait_for_release(&tagway, "v2").await;
    let lock = nomad.get("/v1/var/tagway-rollouts/leader").await;
    assert_eq!(lock["Namespace"], "default");
    let aborted = tagway.command(&["rollout", "abort", "shop"]).await;
    aborted.success();
    tagway.wait_for_problem(&["needs fail-deployment"]).await;
}

async fn consul_with_colors() -> (Consul, [Backend; 2]) {
    let consul = Consul::start_with(with_acls()).await;
    let backends = ["blue", "green"].map(Backend::start);
    for backend in &backends {
        let service = Service::on("shop", backend).tags(&[ROUTE, backend.name()]);
        consul.register(&service.check("passing")).await;
    }
    consul.kv_put("tagway/shop/color-live-pool", "green").await;
    (consul, backends)
}

#[tokio::test]
async fn consul_read_gives_routes_checks_and_policy() {
    let (consul, _backends) = consul_with_colors().await;
    let launch = on_consul(&consul, &[CONSUL_READ, CONSUL_FLEET].concat()).await;
    let tagway = launch.start().await;
    assert_eq!(tagway.answerer("shop.test").await, "green");
    assert_eq!(tagway.problems().await, [json!(null); 0]);
    let refused = tagway.command(&["colors", "shop", "--live", "blue"]).await;
    refused.assert_failure(&["denied"]);

    consul.kv_put("tagway/shop/color-live-pool", "blue").await;
    tagway.wait_for_answerer("shop.test", "blue").await;
    consul.set_check("blue", "critical").await;
    tagway.wait_for_answerer("shop.test", "503").await;
}

#[tokio::test]
async fn consul_write_sets_and_clears_policy_and_consul_register_registers() {
    let (consul, _backends) = consul_with_colors().await;
    let launch = on_consul(
        &consul,
        &[CONSUL_WRITE, CONSUL_FLEET, CONSUL_REGISTER].concat(),
    )
    .await;
    let mut tagway = launch.args(&["--register-as", "tagway"]).start().await;
    tagway.command(&["split", "shop", "blue=1"]).await.success();
    assert_eq!(tagway.answerer("shop.test").await, "blue");
    let cleared = tagway.command(&["split", "shop", "--clear"]).await;
    cleared.success();
    assert_eq!(consul.kv_get("tagway/shop/split").await, None);

    let passing = async || consul.get("/v1/health/service/tagway?passing").await != json!([]);
    eventually("tagway to register", passing).await;
    assert_eq!(tagway.problems().await, [json!(null); 0]);
    tagway.process.signal(Signal::SIGTERM);
    tagway.process.exited().await;
    eventually("tagway to deregister", async || !passing().await).await;
}

#[tokio::test]
async fn a_missing_consul_right_is_diagnosed() {
    let (consul, _backends) = consul_with_colors().await;
    for (rule, problem) in [
        (r#"service_prefix """#, "service:read"),
        (r#"node_prefix """#, "node:read"),
        (r#"key_prefix "tagway/""#, "policy-denied"),
    ] {
        let (kind, _) = rule.split_once(' ').unwrap();
        let policy = edited(CONSUL_READ, rule, &format!(r#"{kind} "other""#));
        let tagway = on_consul(&consul, &policy).await.start_unready().await;
        tagway.wait_for_problem(&[problem]).await;
    }
    let launch = on_consul(&consul, CONSUL_WRITE).await;
    let tagway = launch.args(&["--register-as", "tagway"]).start().await;
    tagway.wait_for_problem(&["self-registration", "403"]).await;
}
