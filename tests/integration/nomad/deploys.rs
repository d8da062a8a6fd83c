//! Tests deploys under load, with default settings and apps that die at once on a signal.

use std::time::Duration;

use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::support::{Consul, Job, Load, Nomad, PostLog, Provider, Tagway, Tally};
use crate::support::{eventually, eventually_eq, eventually_some};

/// The shutdown delay is several times the slowest request, since a busy machine slows requests
/// down.
const DELAY: Duration = Duration::from_secs(3);
/// More jobs under load than this starve two cores, until requests outlast any short delay.
const JOBS_AT_ONCE: usize = 2;

/// Runs each scenario as two tests, one for each provider.
macro_rules! with_both_providers {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            use super::{Cluster, Provider};

            #[tokio::test]
            async fn nomad_provider() {
                super::$scenario(&Cluster::start(Provider::Nomad).await).await;
            }

            #[tokio::test]
            async fn consul_provider() {
                super::$scenario(&Cluster::start(Provider::Consul).await).await;
            }
        }
    )*};
}

with_both_providers!(canary_deploys_lose_nothing, stops_with_notice_lose_nothing);

async fn canary_deploys_lose_nothing(cluster: &Cluster) {
    tokio::join!(
        promote_a_canary(cluster, "unmarked", &[]),
        promote_a_canary(cluster, "marked", &["canary"]),
    );
    revert_a_bad_canary(cluster).await;
}

/// Tries each placement of the service and `shutdown_delay` with which Nomad gives notice before it
/// signals the task.
async fn stops_with_notice_lose_nothing(cluster: &Cluster) {
    let on_group = |name| cluster.job(name);
    let on_task = |name| cluster.job(name).service_on_task();
    let placements = [
        on_group("group-delay-group").group_delay(DELAY),
        on_group("group-delay-task").task_delay(DELAY),
        on_group("group-delay-both")
            .group_delay(DELAY)
            .task_delay(DELAY),
        on_task("task-delay-task").task_delay(DELAY),
        on_task("task-delay-both")
            .group_delay(DELAY)
            .task_delay(DELAY),
        // The signal comes before the service leaves. Only the allocation gives notice.
        on_task("task-delay-group").group_delay(DELAY),
    ];
    stream::iter(placements)
        .for_each_concurrent(JOBS_AT_ONCE, |job| roll(cluster, job))
        .await;
    tokio::join!(
        restart_an_allocation(cluster),
        stop_the_only_instance(cluster),
    );
}

async fn roll(cluster: &Cluster, job: Job) {
    let load = cluster.serve(&job).await;
    let next = job.clone().version("v2");
    cluster.nomad.deploy(&next).await;
    cluster.wait_until_served_by(&job, "v2", &load).await;
    cluster.assert_nothing_lost(&job, load).await;
}

async fn promote_a_canary(cluster: &Cluster, name: &str, canary_tags: &[&str]) {
    let job = cluster.job(name).group_delay(DELAY);
    let job = job.canaries(1).canary_tags(canary_tags);
    let load = cluster.serve(&job).await;

    let deployment = cluster.nomad.run(&job.clone().version("v2")).await;
    cluster.nomad.wait_for_canaries(&deployment).await;
    let canary = eventually_some("a canary that could serve", async || {
        let canary = cluster.pool(&job, "canary").await.pop()?;
        (canary["health"] == "passing").then_some(canary)
    })
    .await;
    assert_eq!(cluster.pool(&job, "stable").await.len(), 2);
    load.advance(200).await;
    let before = cluster.assert_nothing_lost(&job, load).await;
    assert_eq!(before.count("v2"), 0, "{name}: before the promotion");

    let load = cluster.load(&job);
    load.reaches("v1").await;
    cluster.nomad.promote(&deployment).await;
    cluster
        .nomad
        .wait_for_deployment(&deployment, "successful")
        .await;
    cluster.wait_until_served_by(&job, "v2", &load).await;
    let stable = cluster.pool(&job, "stable").await;
    assert!(stable.iter().any(|instance| instance["id"] == canary["id"]));
    assert_eq!(cluster.pool(&job, "canary").await, [] as [Value; 0]);
    cluster.assert_nothing_lost(&job, load).await;
}

/// The canary has a share, so only its failing check keeps requests from it.
async fn revert_a_bad_canary(cluster: &Cluster) {
    let job = cluster.job("reverted").group_delay(DELAY).canaries(1);
    let job = job.canary_tags(&["canary", "tagway.canary=50"]);
    let load = cluster.serve(&job).await;

    let bad = job
        .clone()
        .version("v2")
        .env("APP_HEALTH_STATUS", "500")
        .env("APP_FAIL_PERCENT", "100")
        .auto_revert_after(Duration::from_secs(8));
    let deployment = cluster.nomad.run(&bad).await;
    let canaries = async || cluster.pool(&job, "canary").await.len();
    eventually_eq("the number of canaries", canaries, 1).await;
    cluster
        .nomad
        .wait_for_deployment(&deployment, "failed")
        .await;

    let latest = async || {
        let mut latest = cluster.nomad.poll(&job.path("/deployment")).await;
        json!([latest["JobVersion"].take(), latest["Status"].take()])
    };
    eventually_eq("the revert", latest, json!([2, "successful"])).await;
    cluster.wait_until_served_by(&job, "v1", &load).await;
    eventually_eq("the number of canaries", canaries, 0).await;
    cluster.assert_nothing_lost(&job, load).await;
}

/// The instance leaves, and returns with the same id and port.
async fn restart_an_allocation(cluster: &Cluster) {
    let job = cluster.job("restarted").group_delay(DELAY);
    let load = cluster.serve(&job).await;

    let id = cluster.nomad.running(&job).await.remove(0);
    let restart = format!("/v1/client/allocation/{id}/restart");
    cluster.nomad.post(&restart, &json!({})).await;
    eventually("the task to run again", async || {
        let allocation = cluster.nomad.poll(&format!("/v1/allocation/{id}")).await;
        let task = &allocation["TaskStates"]["app"];
        task["Restarts"] == 1 && task["State"] == "running"
    })
    .await;
    cluster.wait_until_served_by(&job, "v1", &load).await;
    cluster.assert_nothing_lost(&job, load).await;
}

/// With nothing to take over, draining early would only turn requests away.
async fn stop_the_only_instance(cluster: &Cluster) {
    let job = cluster.job("alone").count(1).service_on_task();
    let job = job.group_delay(Duration::from_secs(300));
    let load = cluster.serve(&job).await;

    cluster.nomad.stop_job(&job).await;
    eventually("the instance to be stopping", async || {
        let instances = cluster.tagway.instances(&job.name).await;
        instances
            .iter()
            .any(|instance| instance["stopping"] == true)
    })
    .await;
    load.advance(200).await;
    cluster.assert_nothing_lost(&job, load).await;
}

/// A cluster that the scenarios of one test share. Each scenario has its own job and host.
struct Cluster {
    tagway: Tagway,
    nomad: Nomad,
    provider: Provider,
    posts: PostLog,
    _consul: Option<Consul>,
}

impl Cluster {
    async fn start(provider: Provider) -> Self {
        let (launch, nomad, consul) = match provider {
            Provider::Nomad => (Tagway::run(), Nomad::start().await, None),
            Provider::Consul => {
                let consul = Consul::start().await;
                let nomad = Nomad::start_on(&consul).await;
                (Tagway::run().consul(&consul), nomad, Some(consul))
            }
        };
        Self {
            tagway: launch.nomad(&nomad).start().await,
            nomad,
            provider,
            posts: PostLog::create(),
            _consul: consul,
        }
    }

    /// Two instances, which Nomad registers well before they listen.
    fn job(&self, name: &str) -> Job {
        let (post_log, path) = self.posts.variable();
        Job::new(name)
            .provider(self.provider)
            .count(2)
            .tags(&[&format!("tagway.route={name}.test/")])
            .env(post_log, path)
            .env("APP_LISTEN_DELAY_MS", "500")
    }

    fn load(&self, job: &Job) -> Load {
        Load::mixed(self.tagway.get(&format!("{}.test/", job.name)))
    }

    /// Deploys the job, and returns a load that has reached each instance.
    async fn serve(&self, job: &Job) -> Load {
        self.nomad.deploy(job).await;
        let host = format!("{}.test/", job.name);
        for id in self.nomad.running(job).await {
            self.tagway
                .wait_for_answerer(&host, &format!("v1-{id}"))
                .await;
        }
        let load = self.load(job);
        load.advance(50).await;
        load
    }

    /// Waits until just two allocations run, and each has answered as `version`.
    async fn wait_until_served_by(&self, job: &Job, version: &str, load: &Load) {
        self.nomad.wait_for_running(job, 2).await;
        for id in self.nomad.running(job).await {
            load.reaches(&format!("{version}-{id}")).await;
        }
    }

    async fn pool(&self, job: &Job, name: &str) -> Vec<Value> {
        let path = format!("/v1/services/{}", job.name);
        let service = self.tagway.read(&path).await;
        let pools = service["pools"].as_array().unwrap().iter();
        pools
            .filter(|pool| pool["name"] == name)
            .flat_map(|pool| pool["instances"].as_array().unwrap().clone())
            .collect()
    }

    async fn assert_nothing_lost(&self, job: &Job, load: Load) -> Tally {
        let tally = load.finish().await;
        let (name, total, posts) = (&job.name, tally.total(), tally.posts.len());
        println!(
            "{:?} {name}: {total} requests, {posts} POSTs",
            self.provider
        );
        tally.assert_no_failures();
        self.posts.assert_delivered_once(&tally);
        tally
    }
}
