//! Tests event streams and blocking queries that are refused, fail or hang, and what tagway polls.

use std::time::{Duration, Instant};

use reqwest::Method;
use serde_json::{Value, json};

use super::front::{Fault, Front};
use super::source::{routed, submit, wait_for_health};
use crate::support::*;

const NOMAD_READ: &str = include_str!("../../../deploy/acl/nomad-read.hcl");
const LAGGING: &str = "source-lagging";

/// The shipped policy, narrowed as the docs advise.
fn confined_to(namespaces: &[&str]) -> String {
    let block = |name| NOMAD_READ.replace(r#""*""#, &format!("{name:?}"));
    namespaces.iter().map(block).collect()
}

async fn nomad_with(namespaces: &[&str]) -> Nomad {
    let nomad = Nomad::start_with(NomadOptions {
        acl: true,
        ..NomadOptions::default()
    })
    .await;
    for namespace in namespaces {
        nomad.create_namespace(namespace).await;
    }
    nomad
}

fn behind(front: &Front) -> Launch {
    Tagway::run().args(&["--nomad", &front.url])
}

async fn confined(front: &Front, token: &str, namespaces: &str) -> Tagway {
    let launch = behind(front).env("NOMAD_TOKEN", token);
    let launch = launch.args(&["--nomad-namespaces", namespaces]);
    launch.start().await
}

async fn wait_for_no_problems(tagway: &Tagway) {
    let problems = async || tagway.problems().await;
    eventually_eq("the problems", problems, [Value::Null; 0]).await;
}

#[tokio::test]
async fn a_confined_token_gets_events_while_no_list_shows_a_change() {
    let nomad = nomad_with(&["a", "b"]).await;
    let token = nomad.token(&confined_to(&["a", "b"])).await;
    let mut proxies = Vec::new();
    for namespaces in ["a,b", "*"] {
        let front = Front::of(&nomad).await;
        let tagway = confined(&front, &token, namespaces).await;
        let audited = async || front.has_answered("/v1/service/");
        eventually("an index to be read", audited).await;
        front.cause(Fault::ListsFreeze);
        proxies.push((tagway, front));
    }
    for namespace in ["a", "b"] {
        let name = format!("shop-{namespace}");
        let (job, service) = (routed(&name), format!("{name}.{namespace}"));
        let job = job.namespace(namespace);
        nomad.run(&job).await;
        for (tagway, _) in &proxies {
            wait_for_health(tagway, &service, &["passing"]).await;
        }
        nomad.stop_job(&job).await;
        for (tagway, _) in &proxies {
            wait_for_health(tagway, &service, &[]).await;
            assert!(!tagway.process.log().contains(LAGGING));
        }
    }
}

#[tokio::test]
async fn a_namespace_that_is_created_or_granted_later_gets_its_stream() {
    let nomad = nomad_with(&["a", "granted"]).await;
    // This block shows every namespace to the token, so the grant changes no list of them.
    let sees_all = r#"namespace "*" { capabilities = ["list-jobs"] }"#;
    let policy = |namespaces| format!("{sees_all}\n{}", confined_to(namespaces));
    let token = nomad.token(&policy(&["a", "created"])).await;
    nomad.deploy(&routed("cart").namespace("granted")).await;
    let front = Front::of(&nomad).await;
    let tagway = confined(&front, &token, "*").await;
    assert!(tagway.instances("cart.granted").await.is_empty());

    let name = nomad.get("/v1/acl/policies").await[0]["Name"].take();
    let path = format!("/v1/acl/policy/{}", name.as_str().unwrap());
    let rules = policy(&["a", "created", "granted"]);
    let granted = json!({"Name": name, "Rules": rules});
    nomad.post(&path, &granted).await;
    wait_for_health(&tagway, "cart.granted", &["passing"]).await;
    // The audit may list a service before its stream has opened.
    let wait_for_stream = async |namespace: &str| {
        let query = format!("topic=Allocation&namespace={namespace}");
        eventually("the stream", async || front.asked(&query) > 0).await;
    };
    wait_for_stream("granted").await;

    nomad.create_namespace("created").await;
    nomad.run(&routed("shop").namespace("created")).await;
    wait_for_health(&tagway, "shop.created", &["passing"]).await;
    wait_for_stream("created").await;
    assert!(!tagway.process.log().contains(LAGGING));
}

#[tokio::test]
async fn changes_that_no_stream_may_carry_are_not_taken_for_lag() {
    let nomad = nomad_with(&["a", "b"]).await;
    let token = nomad.token(&confined_to(&["a", "b"])).await;
    let front = Front::of(&nomad).await;
    let tagway = confined(&front, &token, "a,b").await;
    let own = routed("shop").namespace("a");
    for job in [&own, &routed("foreign"), &own.clone().version("v2")] {
        nomad.deploy(job).await;
    }
    let collect = nomad.request(Method::PUT, "/v1/system/gc");
    collect.reply().await.success();
    let elsewhere = json!({"Items": {"split": "stable=1"}});
    nomad.post("/v1/var/tagway/foreign", &elsewhere).await;
    let rounds = || front.asked("/v1/service/tagway-index");
    let before = rounds();
    eventually("more audits", async || rounds() > before + 8).await;
    assert!(!tagway.process.log().contains(LAGGING));
    wait_for_health(&tagway, "shop.a", &["passing"]).await;
}

#[tokio::test]
async fn a_hung_stream_is_listed_and_a_deploy_still_loses_nothing() {
    let nomad = Nomad::start().await;
    let job = routed("shop").count(2).group_delay(Duration::from_secs(4));
    nomad.deploy(&job).await;
    let front = Front::of(&nomad).await;
    let tagway = behind(&front).start().await;
    wait_for_health(&tagway, "shop", &["passing"; 2]).await;

    front.cause(Fault::StreamsHang);
    let load = Load::mixed(tagway.get("shop.test"));
    let job = job.version("v2");
    let deployment = nomad.run(&job).await;
    tagway.wait_for_problem(&[LAGGING, "missed a change"]).await;
    nomad.wait_for_deployment(&deployment, "successful").await;
    wait_for_health(&tagway, "shop", &["passing"; 2]).await;
    load.finish().await.assert_no_failures();

    // No allocation changes with this one.
    let id = nomad.get("/v1/service/shop").await[0]["ID"].take();
    let path = format!("/v1/service/shop/{}", id.as_str().unwrap());
    nomad.request(Method::DELETE, &path).reply().await.success();
    wait_for_health(&tagway, "shop", &["passing"]).await;

    front.mend();
    wait_for_no_problems(&tagway).await;
}

#[tokio::test]
async fn without_a_stream_tagway_starts_polls_and_says_so() {
    let nomad = Nomad::start().await;
    let front = Front::of(&nomad).await;
    front.cause(Fault::StreamsFail);
    let tagway = behind(&front).start().await;
    tagway.wait_for_problem(&[LAGGING, "stream", "500"]).await;
    let job = routed("shop");
    nomad.run(&job).await;
    wait_for_health(&tagway, "shop", &["passing"]).await;
    nomad.stop_job(&job).await;
    wait_for_health(&tagway, "shop", &[]).await;

    front.mend();
    wait_for_no_problems(&tagway).await;
    let listings = tagway.process.log().matches("being polled").count();
    assert_eq!(listings, 1, "the problem came and went");
}

async fn policy_arrives_despite(fault: Fault, cause: &str) {
    let nomad = Nomad::start().await;
    let front = Front::of(&nomad).await;
    let tagway = behind(&front).start().await;
    let backends = ["blue", "green"].map(Backend::start);
    for backend in &backends {
        let tags = [backend.name(), "tagway.route=/"];
        let instance = Service::at("shop", backend.name(), backend.address());
        tagway.register(&instance.tags(&tags)).await;
    }
    front.cause(fault);
    for color in ["green", "blue", "green"] {
        let items = json!({"Items": {"color-live-pool": color}});
        nomad.post("/v1/var/tagway/shop", &items).await;
        tagway.wait_for_answerer("/", color).await;
    }
    tagway.wait_for_problem(&[LAGGING, "policies", cause]).await;
    front.mend();
    wait_for_no_problems(&tagway).await;
}

#[tokio::test]
async fn a_hung_watch_of_the_variables_is_listed_and_bypassed() {
    policy_arrives_despite(Fault::WatchesHang, "missed a change").await;
}

#[tokio::test]
async fn a_failing_watch_of_the_variables_is_listed_and_bypassed() {
    policy_arrives_despite(Fault::WatchesFail, "500").await;
}

#[tokio::test]
async fn a_hung_nomad_is_listed_until_it_answers() {
    let mut nomad = Nomad::start().await;
    let tagway = Tagway::run().nomad(&nomad).start().await;
    nomad.signal(Signal::SIGSTOP);
    for subject in ["services", "policies"] {
        let words = [LAGGING, subject, "out of date"];
        tagway.wait_for_problem(&words).await;
    }
    nomad.signal(Signal::SIGCONT);
    wait_for_no_problems(&tagway).await;
}

#[tokio::test]
async fn settled_allocations_share_a_budget_of_polls() {
    let (nomad, job) = (Nomad::start().await, routed("shop").without_check());
    submit(&nomad, &job.count(15), |group| {
        group["Tasks"][0]["Config"] = json!({"command": "/bin/sleep", "args": ["600"]});
        group["Tasks"][0]["LogConfig"]["Disabled"] = json!(true);
        group["Update"] = json!({"MaxParallel": 0});
    })
    .await;
    nomad.wait_for_running(&routed("shop"), 15).await;
    let front = Front::of(&nomad).await;
    let tagway = behind(&front).start().await;
    wait_for_health(&tagway, "shop", &["passing"; 15]).await;

    let (before, began) = (front.asked("/checks"), Instant::now());
    eventually("more polls", async || front.asked("/checks") >= before + 45).await;
    // At 5 polls a second this takes about 9 s, and a slow machine only adds to that.
    assert!(began.elapsed() > Duration::from_secs(5));
}
