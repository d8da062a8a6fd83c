//! Tests rollouts that end by promoting or failing a Nomad deployment.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{leader, plan, rollout, route, trickle, wait_for, wait_for_shares};
use crate::support::*;

pub(super) const POLICIES: &str = concat!(
    include_str!("../../../deploy/acl/nomad-write.hcl"),
    include_str!("../../../deploy/acl/nomad-rollouts.hcl"),
    include_str!("../../../deploy/acl/nomad-fleet.hcl"),
);
const MOST_HURT: usize = 30;

#[tokio::test]
async fn a_bad_canary_is_reverted_and_the_next_is_promoted() {
    bad_then_good(Provider::Nomad, 1).await;
}

#[tokio::test]
async fn another_replica_carries_on_under_nomads_lock() {
    bad_then_good(Provider::Nomad, 2).await;
}

#[tokio::test]
async fn another_replica_carries_on_under_consuls_lock() {
    bad_then_good(Provider::Consul, 2).await;
}

async fn bad_then_good(provider: Provider, replicas: usize) {
    let mut cluster = Cluster::start(provider, replicas).await;
    let job = analysed("shop", "20,35,50").provider(provider).count(2);
    let job = job.group_delay(Duration::from_secs(3));
    cluster.nomad.deploy(&job).await;
    for replica in &cluster.replicas {
        let answers = async || replica.answerer("shop.test").await.starts_with("v1");
        eventually("v1 to answer", answers).await;
    }

    let hurt = revert_a_bad_version(&cluster, &job).await;
    println!("{provider:?}, {replicas} replicas: {hurt} requests hurt");
    assert!((1..=MOST_HURT).contains(&hurt), "{hurt} requests hurt");

    let deployment = cluster.nomad.run(&job.clone().version("v3")).await;
    if replicas > 1 {
        kill_the_leader_in_the_second_step(&mut cluster.replicas, &deployment).await;
    }
    let (tagway, killed) = (&cluster.replicas[0], Instant::now());
    let kinds = [Kind::Plain, Kind::Slow, Kind::SlowPost];
    let load = Load::of(tagway.get("shop.test/"), &kinds);
    if replicas > 1 {
        leader(&cluster.replicas).await;
        println!("{provider:?}: a new leader in {:.1?}", killed.elapsed());
    }
    let promoted = json!({"deployment": deployment, "phase": "promoted", "step": 3});
    wait_for(tagway, "shop", promoted).await;
    cluster
        .nomad
        .wait_for_deployment(&deployment, "successful")
        .await;
    cluster.nomad.wait_for_running(&job, 2).await;
    for id in cluster.nomad.running(&job).await {
        load.reaches(&format!("v3-{id}")).await;
    }
    load.finish().await.assert_no_failures();
    assert_eq!(cluster.orders(&deployment), ["promote"]);
    cluster.assert_at_rest("shop").await;
}

/// Returns how many requests failed.
async fn revert_a_bad_version(cluster: &Cluster, job: &Job) -> usize {
    let loads: Vec<_> = cluster
        .replicas
        .iter()
        .map(|it| trickle(it, "shop"))
        .collect();
    let bad = job.clone().version("v2").env("APP_FAIL_PERCENT", "30");
    let deployment = cluster.nomad.run(&bad).await;
    for replica in &cluster.replicas {
        let failed = json!({"deployment": deployment, "phase": "failed", "percent": 0.0});
        wait_for(replica, "shop", failed).await;
    }
    cluster
        .nomad
        .wait_for_deployment(&deployment, "failed")
        .await;
    let latest = async || {
        let latest = cluster.nomad.poll(&job.path("/deployment")).await;
        json!([latest["JobVersion"], latest["Status"]])
    };
    eventually_eq("the revert", latest, json!([2, "successful"])).await;
    cluster.nomad.wait_for_running(job, 2).await;
    assert_eq!(cluster.orders(&deployment), ["fail"]);
    cluster.assert_at_rest("shop").await;
    let mut hurt = 0;
    for load in loads {
        hurt += load.finish().await.failures.len();
    }
    hurt
}

/// The traffic stops as the second step begins, so that step cannot pass before the kill.
async fn kill_the_leader_in_the_second_step(replicas: &mut Vec<Tagway>, deployment: &str) {
    let at = |step: usize| json!({"deployment": deployment, "phase": "running", "step": step});
    wait_for(&replicas[0], "shop", at(1)).await;
    eventually("the second step", async || {
        let tally = Load::sample(replicas[0].get("shop.test/"), 16).await;
        tally.assert_no_failures();
        rollout(&replicas[0], "shop").await["step"] == 2
    })
    .await;
    let position = leader(replicas).await;
    replicas.remove(position).process.kill();
    wait_for(&replicas[0], "shop", at(2)).await;
}

#[tokio::test]
async fn a_deployment_waits_for_all_its_services_and_nomad_may_overrule() {
    let cluster = Cluster::start(Provider::Nomad, 1).await;
    let (nomad, tagway) = (&cluster.nomad, &cluster.replicas[0]);
    let job = |version| {
        let cart = analysed("cart", "50 confirm=true").version(version);
        analysed("shop", "50").version(version).beside(&cart)
    };
    let both_reach = async |wanted: Value| {
        for service in ["shop", "cart"] {
            wait_for(tagway, service, wanted.clone()).await;
        }
    };
    let phase = |id: &str, phase| json!({"deployment": id, "phase": phase});
    nomad.deploy(&job("v1")).await;

    let id = nomad.run(&job("v2")).await;
    both_reach(phase(&id, "running")).await;
    nomad.wait_for_canaries(&id).await;
    for (service, awaited) in [("shop", "waits for cart"), ("cart", "rollout promote")] {
        let load = trickle(tagway, service);
        let passed = json!({"phase": "passed", "reason": awaited});
        wait_for(tagway, service, passed).await;
        load.finish().await.assert_no_failures();
    }
    assert_eq!(rollout(tagway, "shop").await["phase"], "passed");
    assert_eq!(cluster.orders(&id), [""; 0]);
    tagway
        .command(&["rollout", "promote", "cart"])
        .await
        .success();
    both_reach(phase(&id, "promoted")).await;
    nomad.wait_for_deployment(&id, "successful").await;
    assert_eq!(cluster.orders(&id), ["promote"]);

    for (version, verb, outcome) in [("v3", "promote", "promoted"), ("v4", "fail", "failed")] {
        let id = nomad.run(&job(version)).await;
        both_reach(phase(&id, "running")).await;
        nomad.wait_for_canaries(&id).await;
        let order = json!({"DeploymentID": id, "All": true});
        nomad
            .post(&format!("/v1/deployment/{verb}/{id}"), &order)
            .await;
        both_reach(json!({"deployment": id, "phase": outcome, "reason": "in Nomad"})).await;
        for service in ["shop", "cart"] {
            tagway.wait_for_instances(service, 1).await;
            cluster.assert_at_rest(service).await;
            let answerer = tagway.answerer(&format!("{service}.test")).await;
            assert!(answerer.starts_with("v3"), "{answerer}");
        }
        assert_eq!(cluster.orders(&id), [verb]);
        // Only a version whose deployment has succeeded can be reverted to.
        let status = if verb == "fail" {
            outcome
        } else {
            "successful"
        };
        nomad.wait_for_deployment(&id, status).await;
    }
}

fn analysed(name: &str, steps: &str) -> Job {
    let job = Job::new(name).tags(&[&route(name), &plan(steps)]);
    job.canaries(1).update("AutoRevert", json!(true))
}

/// With Nomad's provider, the replicas have just the rights of the shipped policies.
struct Cluster {
    replicas: Vec<Tagway>,
    nomad: Nomad,
    consul: Option<Consul>,
}

impl Cluster {
    async fn start(provider: Provider, count: usize) -> Self {
        let consul = match provider {
            Provider::Nomad => None,
            Provider::Consul => Some(Consul::start().await),
        };
        let nomad = Nomad::start_with(NomadOptions {
            consul: consul.as_ref().map(|it| format!("127.0.0.1:{}", it.port())),
            acl: consul.is_none(),
            hcl: r#"log_level = "DEBUG""#.into(),
            ..NomadOptions::default()
        })
        .await;
        let mut replicas = Vec::new();
        for _ in 0..count {
            let launch = match &consul {
                Some(consul) => Tagway::run().consul(consul),
                None => Tagway::run().env("NOMAD_TOKEN", &nomad.token(POLICIES).await),
            };
            replicas.push(launch.nomad(&nomad).start().await);
        }
        Self {
            replicas,
            nomad,
            consul,
        }
    }

    /// Returns the actions requested on a deployment, according to Nomad's own log of requests.
    fn orders(&self, deployment: &str) -> Vec<String> {
        let verb = |line: &str| {
            let (_, request) = line.split_once("request complete")?;
            let (verb, rest) = request.split_once("/v1/deployment/")?.1.split_once('/')?;
            rest.starts_with(deployment).then(|| verb.to_owned())
        };
        self.nomad.log().lines().filter_map(verb).collect()
    }

    /// No share, split or problem is left.
    async fn assert_at_rest(&self, service: &str) {
        for replica in &self.replicas {
            wait_for_shares(replica, service, json!({"stable": 100.0})).await;
            let problems = async || replica.problems().await;
            eventually_eq("the problems", problems, [Value::Null; 0]).await;
        }
        let split = match &self.consul {
            Some(consul) => json!(consul.kv_get(&format!("tagway/{service}/split")).await),
            None => {
                let path = format!("/v1/var/tagway/{service}");
                self.nomad.get(&path).await["Items"]["split"].take()
            }
        };
        assert_eq!(split, Value::Null);
    }
}
