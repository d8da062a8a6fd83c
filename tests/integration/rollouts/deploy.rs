//! Tests that `tagway deploy`, `rollout wait` and `--watch` give the verdict of the right deploy.

use std::fs;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::nomad::POLICIES;
use super::{plan, route, trickle, wait_for};
use crate::support::*;

const PIPELINE_POLICY: &str =
    r#"namespace "default" { capabilities = ["submit-job", "read-job"] }"#;

/// A job with every kind of variable, which needs no deployment to be judged.
const BATCH_JOB: &str = r#"
variable "word" { default = "default" }
variable "from_env" {}
variable "from_file" {}
variable "exit" { default = 0 }
variable "datacenters" { type = list(string) }

job "batch" {
  type        = "batch"
  datacenters = var.datacenters
  meta {
    words = "${var.word} ${var.from_env} ${var.from_file}"
    note  = file("note.txt")
  }
  group "once" {
    restart { attempts = 0 }
    reschedule { attempts = 0 }
    task "exit" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", "exit ${var.exit}"]
      }
    }
  }
}
"#;

/// Runs commands as a CI job would, in a folder of its own.
struct Pipeline<'a> {
    nomad: &'a Nomad,
    admin: String,
    token: Option<String>,
    folder: TempDir,
}

impl<'a> Pipeline<'a> {
    fn new(nomad: &'a Nomad, admin: impl ToString) -> Self {
        Self {
            nomad,
            admin: admin.to_string(),
            token: None,
            folder: tempfile::tempdir().unwrap(),
        }
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), text).unwrap();
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tagway"));
        command.env_clear().current_dir(self.folder.path());
        command.env("NOMAD_ADDR", self.nomad.url());
        command.envs(self.token.iter().map(|token| ("NOMAD_TOKEN", token)));
        command
            .env("TAGWAY_ADMIN", &self.admin)
            .args(line.split(' '));
        command
    }

    fn deploy_command(&self, job: &Value, flags: &str) -> Command {
        let name = format!("{}.json", fastrand::u64(..));
        self.write(&name, &job.to_string());
        self.command(format!("deploy {name} {flags}").trim())
    }

    async fn deploy(&self, job: &Job) -> Outcome {
        Outcome::of(self.deploy_command(&json!({"Job": job.json()}), "")).await
    }

    fn begin_deploy(&self, job: &Job) -> Process {
        Process::spawn(self.deploy_command(&job.json(), ""))
    }

    /// Does what `nomad job run -detach` does.
    async fn run_detached(&self, job: &Job) {
        self.nomad
            .post("/v1/jobs", &json!({"Job": job.json()}))
            .await;
    }
}

async fn wait_for_output(process: &Process, text: &str) {
    let missing = async || Some(process.log()).filter(|log| !log.contains(text));
    eventually_eq(&format!("output without {text:?}"), missing, None).await;
}

#[track_caller]
fn assert_success(outcome: Outcome, parts: &[&str]) {
    let shown = outcome.success();
    assert!(parts.iter().all(|part| shown.contains(part)), "{shown}");
}

fn judged(name: &str, steps: &str) -> Job {
    let job = Job::new(name).tags(&[&route(name), &plan(&format!("{steps} latency-floor=10s"))]);
    job.canaries(1).update("AutoRevert", json!(true))
}

fn broken(job: &Job, version: &str) -> Job {
    job.clone().version(version).env("APP_FAIL_PERCENT", "100")
}

#[tokio::test]
async fn each_deploy_gets_its_own_verdict() {
    let nomad = Nomad::start_with(NomadOptions {
        acl: true,
        ..NomadOptions::default()
    })
    .await;
    let launch = Tagway::run().env("NOMAD_TOKEN", &nomad.token(POLICIES).await);
    let tagway = launch.nomad(&nomad).start().await;
    let mut pipeline = Pipeline::new(&nomad, tagway.admin_address());
    let refused = pipeline.deploy(&Job::new("shop")).await;
    refused.assert_failure(&["was not run", "needs submit-job"]);
    pipeline.token = Some(nomad.token(PIPELINE_POLICY).await);
    let job = judged("shop", "50");

    let typo = job
        .clone()
        .tags(&["tagway.route=shop.test", "tagway.weight=x"]);
    pipeline
        .deploy(&typo)
        .await
        .assert_failure(&["was not run", "weight"]);
    assert_eq!(nomad.get("/v1/jobs").await, json!([]));

    pipeline.run_detached(&job).await;
    let first = tagway.command(&["rollout", "wait", "shop"]).await;
    assert_success(first, &["serving shop: 1 instance(s) of version 0"]);

    let _load = trickle(&tagway, "shop");
    let good = job.clone().version("v2");
    let parts = ["(canary)", "shop: promoted", "1 instance(s) of version 1"];
    assert_success(pipeline.deploy(&good).await, &parts);
    assert!(tagway.answerer("shop.test").await.starts_with("v2"));
    assert_success(pipeline.deploy(&good).await, &["unchanged", "version 1"]);
    let promoted = nomad.get(&job.path("/deployment")).await["ID"].take();

    // The latest rollout is still the promoted one when these two begin.
    pipeline.run_detached(&broken(&job, "v3")).await;
    let (watched, waited) = tokio::join!(
        tagway.command(&["rollout", "status", "shop", "--watch"]),
        tagway.command(&["rollout", "wait", "Shop"])
    );
    watched.assert_failure(&["shop: failed"]);
    waited.assert_failure(&["version 2", "the rollout of shop failed", "rolling back"]);

    let latest = async || {
        let latest = nomad.poll(&job.path("/deployment")).await;
        json!([latest["JobVersion"], latest["Status"]])
    };
    eventually_eq("the revert", latest, json!([3, "successful"])).await;
    let late = tagway.command(&["rollout", "wait", "shop"]).await;
    late.assert_failure(&["version 2", "failed"]);
    let by_id = [
        "rollout",
        "wait",
        "shop",
        "--deployment",
        &promoted.as_str().unwrap()[..7],
    ];
    assert_success(tagway.command(&by_id).await, &["version 1"]);
    let unknown = tagway.command(&["rollout", "wait", "shop", "--deployment", "nope"]);
    unknown.await.assert_failure(&["0 deployments"]);

    let bad = Outcome::of(pipeline.deploy_command(&broken(&job, "v4").json(), "--json")).await;
    let report: Value = serde_json::from_str(&bad.stdout).unwrap();
    assert_eq!(bad.code, Some(1));
    assert_eq!(
        json!([report["verdict"], report["version"]]),
        json!(["failed", 4])
    );
    assert_eq!(report["serving"][0]["pool"], "stable");
    assert_eq!(report["rollouts"][0]["deployment"], report["deployment"]);
}

#[tokio::test]
async fn a_wait_says_what_it_waits_for_and_outlasts_outages() {
    let mut nomad = Nomad::start().await;
    let mut tagway = Tagway::run().nomad(&nomad).start().await;
    let pipeline = Pipeline::new(&nomad, tagway.admin_address());
    let job = Job::new("shop").tags(&[&route("shop")]).canaries(1);
    pipeline.deploy(&job).await.success();

    let mut older = pipeline.begin_deploy(&job.clone().version("v2"));
    wait_for_output(&older, "nomad deployment promote").await;
    let timed = tagway
        .command(&["rollout", "wait", "shop", "--timeout", "3s"])
        .await;
    timed.assert_failure(&["timed out", "goes on"]);

    let newest = job.clone().version("v3");
    let mut newer = pipeline.begin_deploy(&newest);
    assert_eq!(older.exited().await.code(), Some(1));
    wait_for_output(&older, "superseded: the newer version 2").await;
    wait_for_output(&newer, "nomad deployment promote").await;
    newer.signal(Signal::SIGINT);
    assert_eq!(newer.exited().await.code(), Some(1));
    wait_for_output(&newer, "tagway rollout wait shop --deployment").await;

    let mut again = pipeline.begin_deploy(&newest);
    wait_for_output(&again, "unchanged").await;
    let mut waiter = Process::spawn(pipeline.command("rollout wait shop"));
    wait_for_output(&waiter, "nomad deployment promote").await;
    tagway.process.signal(Signal::SIGSTOP);
    wait_for_output(&again, "evidence cannot be shown").await;
    tagway.process.signal(Signal::SIGCONT);
    drop(pipeline);
    nomad.signal(Signal::SIGSTOP);
    wait_for_output(&again, "trying again").await;
    wait_for_output(&waiter, "trying again").await;
    nomad.signal(Signal::SIGCONT);
    let id = nomad.get(&job.path("/deployment")).await["ID"].take();
    nomad.promote(id.as_str().unwrap()).await;
    for process in [&mut again, &mut waiter] {
        assert!(process.exited().await.success(), "{}", process.log());
    }
}

#[tokio::test]
async fn a_deploy_waits_for_all_its_services_in_consul() {
    let consul = Consul::start().await;
    let nomad = Nomad::start_on(&consul).await;
    let tagway = Tagway::run().consul(&consul).nomad(&nomad).start().await;
    let pipeline = Pipeline::new(&nomad, tagway.admin_address());
    let job = |version| {
        let [shop, cart] = [judged("shop", "50"), judged("cart", "50 confirm=true")]
            .map(|job| job.provider(Provider::Consul).version(version));
        shop.beside(&cart)
    };
    assert_success(
        pipeline.deploy(&job("v1")).await,
        &["serving cart: 1", "serving shop: 1"],
    );

    let _loads = ["shop", "cart"].map(|service| trickle(&tagway, service));
    let mut deploy = pipeline.begin_deploy(&job("v2"));
    wait_for_output(&deploy, "waits for `tagway rollout promote cart`").await;
    tagway
        .command(&["rollout", "promote", "cart"])
        .await
        .success();
    assert!(deploy.exited().await.success(), "{}", deploy.log());
    wait_for(&tagway, "shop", json!({"phase": "promoted"})).await;

    // A proxy that reads only Consul cannot tell of the deployment, so the caller asks Nomad.
    let blind = Tagway::run().consul(&consul).start().await;
    blind.wait_for_instances("shop", 1).await;
    blind
        .command(&["rollout", "wait", "shop"])
        .await
        .assert_failure(&["NOMAD_ADDR"]);
    let pipeline = Pipeline::new(&nomad, blind.admin_address());
    let waited = Outcome::of(pipeline.command("rollout wait shop")).await;
    assert_success(waited, &["shop version 1", "succeeded"]);
    deploy_hcl_with_variables(&pipeline).await;
}

#[tokio::test]
async fn nomad_alone_gives_the_verdict_of_any_kind_of_job() {
    let nomad = Nomad::start().await;
    let no_proxy = Port::reserve();
    let pipeline = Pipeline::new(&nomad, no_proxy.address());
    deploy_hcl_with_variables(&pipeline).await;

    let mut system = Job::new("agent").json();
    system["Type"] = json!("system");
    system["TaskGroups"][0]["Update"] = json!({"MaxParallel": 0});
    let outcome = Outcome::of(pipeline.deploy_command(&system, "")).await;
    assert!(outcome.stderr.contains("no answer from"), "{outcome:?}");
    assert_success(outcome, &["now running: 1 allocation(s) of version 0"]);

    let short_lived = |name| Job::new(name).auto_revert_after(Duration::from_secs(6));
    let mut huge = short_lived("huge").json();
    huge["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = json!(1 << 20);
    let unplaced = Outcome::of(pipeline.deploy_command(&huge, "")).await;
    unplaced.assert_failure(&["failed", "memory is exhausted"]);

    let mut crashing = short_lived("crash").json();
    crashing["TaskGroups"][0]["Tasks"][0]["Config"] = json!({"command": "/bin/false"});
    let crashed = Outcome::of(pipeline.deploy_command(&crashing, "")).await;
    crashed.assert_failure(&["version 0", "failed", "Exit Code: 1"]);
    let retried = Outcome::of(pipeline.deploy_command(&crashing, "")).await;
    retried.assert_failure(&["unchanged", "version 0", "failed"]);
}

async fn deploy_hcl_with_variables(pipeline: &Pipeline<'_>) {
    pipeline.write("batch.hcl", &format!("\u{feff}{BATCH_JOB}"));
    pipeline.write("note.txt", "\"${a}\" $${b}\n");
    pipeline.write(
        "prod.vars",
        "word = \"file\"\r\nfrom_file = \"f\" # why\r\n",
    );
    let deploy = async |flags: &str| {
        let line =
            format!("deploy batch.hcl --var-file prod.vars --var datacenters=[\"*\"] {flags}");
        let mut command = pipeline.command(&line);
        command.envs([("NOMAD_VAR_from_env", "e"), ("NOMAD_VAR_from_file", "e")]);
        Outcome::of(command).await
    };
    deploy("--var wrod=x")
        .await
        .assert_failure(&["no variable \"wrod\""]);
    assert_success(
        deploy("--var word=a=\"b").await,
        &["1 of 1 allocations are complete"],
    );
    let meta = pipeline.nomad.get("/v1/job/batch").await["Meta"].take();
    assert_eq!(
        meta,
        json!({"words": "a=\"b e f", "note": "\"${a}\" $${b}\n"})
    );
    let submission = pipeline
        .nomad
        .get("/v1/job/batch/submission?version=0")
        .await;
    assert_eq!(submission["Source"], BATCH_JOB);
    deploy("--var exit=3")
        .await
        .assert_failure(&["version 1 failed", "Exit Code: 3"]);
}

#[tokio::test]
async fn without_nomad_a_wait_is_for_the_new_canary() {
    let tagway = Tagway::run().start().await;
    let tags = [route("shop"), plan("50")];
    let [stable, canary] = ["stable", "canary"].map(Backend::start);
    // No rollout begins while the canary has nothing to be compared with.
    tagway
        .publish("shop", &canary, &[&tags[0], &tags[1], "canary"])
        .await;
    let timed = tagway
        .command(&["rollout", "wait", "shop", "--timeout", "3s"])
        .await;
    timed.assert_failure(&["waits for its rollout", "timed out"]);
    tagway.publish("shop", &stable, &[&tags[0], &tags[1]]).await;
    let _load = trickle(&tagway, "shop");
    assert_success(
        tagway.command(&["rollout", "wait", "shop"]).await,
        &["shop: passed"],
    );
}
