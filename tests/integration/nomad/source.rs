//! Tests Nomad's own services: their health, namespaces and outages.

use std::fs;
use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};

use super::front::{Fault, Front};
use crate::support::*;

const AN_HOUR: u128 = Duration::from_secs(3600).as_nanos();

/// A job that is published at `NAME.test`.
pub(super) fn routed(name: &str) -> Job {
    Job::new(name).tags(&[&format!("tagway.route={name}.test")])
}

/// Submits `job` with its group changed by `edit`.
pub(super) async fn submit(nomad: &Nomad, job: &Job, edit: impl FnOnce(&mut Value)) {
    let mut job = job.json();
    edit(&mut job["TaskGroups"][0]);
    nomad.post("/v1/jobs", &json!({"Job": job})).await;
}

async fn signal_app(nomad: &Nomad, job: &Job, signal: &str) {
    let allocation = nomad.running(job).await.remove(0);
    let path = format!("/v1/client/allocation/{allocation}/signal");
    nomad
        .post(&path, &json!({"Task": "app", "Signal": signal}))
        .await;
}

/// The health of the service's instances, sorted, with a star on those that are held.
pub(super) async fn health(tagway: &Tagway, service: &str) -> Vec<String> {
    let shown = |instance: &Value| {
        let star = if instance["held"] == true { "*" } else { "" };
        format!("{}{star}", instance["health"].as_str().unwrap())
    };
    let mut all: Vec<_> = tagway.instances(service).await.iter().map(shown).collect();
    all.sort();
    all
}

pub(super) async fn wait_for_health(tagway: &Tagway, service: &str, expected: &[&str]) {
    let observe = async || health(tagway, service).await;
    eventually_eq(&format!("the health of {service}"), observe, expected).await;
}

async fn wait_for_source(tagway: &Tagway, up: bool) {
    let observe = async || tagway.series(r#"tagway_source_up{source="nomad"}"#).await;
    eventually_eq("Nomad's being up", observe, Some(f64::from(up))).await;
}

async fn wait_until_saved(tagway: &Tagway, text: &str) {
    let file = tagway.state_dir().join("catalog-nomad.json");
    let saved = async || fs::read_to_string(&file).is_ok_and(|saved| saved.contains(text));
    eventually(&format!("{text} to be saved"), saved).await;
}

#[tokio::test]
async fn an_instance_serves_only_once_it_listens() {
    let nomad = Nomad::start().await;
    let tagway = Tagway::run().nomad(&nomad).start().await;
    let job = routed("shop").env("APP_LISTEN_DELAY_MS", "1500");
    nomad.run(&job).await;
    wait_for_health(&tagway, "shop", &["critical"]).await;
    wait_for_health(&tagway, "shop", &["passing"]).await;
    let allocation = nomad.running(&job).await.remove(0);
    assert_eq!(
        tagway.answerer("shop.test").await,
        format!("v1-{allocation}")
    );
    let instance = tagway.instances("shop").await.remove(0);
    assert_eq!(instance["id"], nomad.get("/v1/service/shop").await[0]["ID"]);

    nomad.stop_job(&job).await;
    wait_for_health(&tagway, "shop", &[]).await;
}

#[tokio::test]
async fn a_crash_shows_with_no_check_and_other_tasks_running() {
    let nomad = Nomad::start().await;
    let job = routed("shop").without_check();
    submit(&nomad, &job, |group| {
        group["RestartPolicy"] = json!({"Attempts": 1, "Delay": AN_HOUR, "Interval": 2 * AN_HOUR});
        let app = group["Tasks"][0].clone();
        let helper = |hook, sidecar| {
            let mut task = app.clone();
            task["Name"] = json!(hook);
            task["Config"] = json!({"command": "/bin/sleep", "args": ["600"]});
            task["Lifecycle"] = json!({"Hook": hook, "Sidecar": sidecar});
            task
        };
        group["Tasks"] = json!([app, helper("prestart", true), helper("poststop", false)]);
    })
    .await;
    let tagway = Tagway::run().nomad(&nomad).start().await;
    wait_for_health(&tagway, "shop", &["passing"]).await;

    signal_app(&nomad, &job, "SIGKILL").await;
    wait_for_health(&tagway, "shop", &["critical"]).await;
    assert_eq!(nomad.running(&job).await.len(), 1);
}

#[tokio::test]
async fn a_restarted_task_serves_only_once_it_listens_again() {
    let (nomad, job) = (
        Nomad::start().await,
        routed("shop").env("APP_LISTEN_DELAY_MS", "1500"),
    );
    let tagway = Tagway::run().nomad(&nomad).start().await;
    nomad.run(&job).await;
    wait_for_health(&tagway, "shop", &["passing"]).await;
    let app = tagway.answerer("shop.test").await;

    signal_app(&nomad, &job, "SIGKILL").await;
    wait_for_health(&tagway, "shop", &["critical"]).await;
    wait_for_health(&tagway, "shop", &["passing"]).await;
    assert_eq!(tagway.answerer("shop.test").await, app);
}

#[tokio::test]
async fn each_service_follows_its_own_checks_of_either_mode() {
    let (nomad, job) = (
        Nomad::start().await,
        routed("shop").env("APP_HEALTH_STATUS", "503"),
    );
    submit(&nomad, &job, |group| {
        let mut shop = group["Services"][0].take();
        let mut cart = routed("cart").json()["TaskGroups"][0]["Services"][0].take();
        shop["Checks"][0]["OnUpdate"] = json!("ignore");
        cart["Checks"][0]["Path"] = json!("/");
        cart["Checks"][0]["Timeout"] = json!(Duration::from_secs(2).as_nanos());
        group["Services"] = json!([shop, cart]);
    })
    .await;
    let tagway = Tagway::run().nomad(&nomad).start().await;
    wait_for_health(&tagway, "cart", &["passing"]).await;
    assert_eq!(health(&tagway, "shop").await, ["critical"]);

    signal_app(&nomad, &job, "SIGSTOP").await;
    wait_for_health(&tagway, "cart", &["critical"]).await;
    signal_app(&nomad, &job, "SIGCONT").await;
    wait_for_health(&tagway, "cart", &["passing"]).await;
}

#[tokio::test]
async fn an_update_in_place_that_replaces_the_check_loses_no_request() {
    let (nomad, job) = (Nomad::start().await, routed("shop"));
    let tagway = Tagway::run().nomad(&nomad).start().await;
    nomad.deploy(&job).await;
    wait_for_health(&tagway, "shop", &["passing"]).await;
    let load = Load::mixed(tagway.get("shop.test"));
    submit(&nomad, &job, |group| {
        let service = &mut group["Services"][0];
        // The slow answer keeps the new check pending.
        service["Checks"][0]["Name"] = json!("second");
        service["Checks"][0]["Path"] = json!("/");
        service["Checks"][0]["Header"] = json!({DELAY_HEADER: ["5000"]});
    })
    .await;
    wait_for_health(&tagway, "shop", &["passing*"]).await;
    load.advance(50).await;
    load.finish().await.assert_no_failures();
}

#[tokio::test]
async fn unreadable_checks_keep_the_last_verdict() {
    let (nomad, job) = (Nomad::start().await, routed("shop"));
    let front = Front::of(&nomad).await;
    nomad.run(&job).await;
    let mut tagway = Tagway::run().args(&["--nomad", &front.url]).start().await;
    wait_for_health(&tagway, "shop", &["passing"]).await;

    front.cause(Fault::Checks(500));
    nomad.deploy(&job.count(2)).await;
    tagway.wait_for_problem(&["nomad-checks", "500"]).await;
    wait_for_health(&tagway, "shop", &["critical", "passing"]).await;

    wait_until_saved(&tagway, r#""health":"critical""#).await;
    front.cause(Fault::Checks(403));
    tagway.restart().await;
    tagway.wait_for_problem(&["nomad-checks", "read-job"]).await;
    wait_for_source(&tagway, true).await;
    wait_for_health(&tagway, "shop", &["critical", "passing"]).await;

    front.mend();
    wait_for_health(&tagway, "shop", &["passing", "passing"]).await;
    eventually("no problems", async || tagway.problems().await.is_empty()).await;
}

#[tokio::test]
async fn namespaces_are_named_or_all_even_those_made_later() {
    let nomad = Nomad::start().await;
    let watching = async |names| {
        let launch = Tagway::run().nomad(&nomad);
        launch.args(&["--nomad-namespaces", names]).start().await
    };
    let (named, all) = (watching("default,team").await, watching("*").await);
    for namespace in ["other", "team"] {
        nomad.create_namespace(namespace).await;
    }
    for namespace in ["other", "team", "default"] {
        let tag = format!("tagway.route={namespace}.test");
        nomad
            .run(&Job::new("Shop").namespace(namespace).tags(&[&tag]))
            .await;
    }
    for service in ["shop", "shop.team", "shop.other"] {
        wait_for_health(&all, service, &["passing"]).await;
    }
    for service in ["shop", "shop.team"] {
        wait_for_health(&named, service, &["passing"]).await;
    }
    assert_ne!(
        named.answerer("team.test").await,
        named.answerer("default.test").await
    );
    assert_eq!(named.answerer("other.test").await, "404");
}

#[tokio::test]
async fn a_token_that_loses_one_of_its_namespaces_holds_what_was_there() {
    let nomad = Nomad::start_with(NomadOptions {
        acl: true,
        ..NomadOptions::default()
    })
    .await;
    for namespace in ["other", "team"] {
        nomad.create_namespace(namespace).await;
    }
    let rule = |name| format!("namespace \"{name}\" {{ capabilities = [\"read-job\"] }}\n");
    let token = nomad.token(&(rule("default") + &rule("team"))).await;
    let watching = async |names| {
        let launch = Tagway::run().nomad(&nomad).env("NOMAD_TOKEN", &token);
        launch.args(&["--nomad-namespaces", names]).start().await
    };
    let (named, all) = (watching("default,team").await, watching("*").await);
    nomad.run(&routed("shop")).await;
    nomad.run(&routed("cart").namespace("team")).await;
    for tagway in [&named, &all] {
        wait_for_health(tagway, "shop", &["passing"]).await;
        wait_for_health(tagway, "cart.team", &["passing"]).await;
    }

    let name = nomad.get("/v1/acl/policies").await[0]["Name"].take();
    let path = format!("/v1/acl/policy/{}", name.as_str().unwrap());
    nomad
        .post(&path, &json!({"Name": name, "Rules": rule("default")}))
        .await;
    wait_for_health(&all, "cart.team", &["passing*"]).await;
    wait_for_health(&all, "shop", &["passing"]).await;
    named.wait_for_log("read-job in the namespace team").await;
    assert!(named.answerer("cart.test").await.starts_with("v1-"));
}

#[tokio::test]
async fn the_config_file_can_select_a_service_that_was_there_before() {
    let nomad = Nomad::start().await;
    nomad.deploy(&Job::new("shop")).await;
    let tagway = Tagway::run().nomad(&nomad).config("").start().await;
    assert!(tagway.instances("shop").await.is_empty());
    tagway.replace_config("[[route]]\nservice = \"shop\"\nmatch = \"shop.test\"\n");
    wait_for_health(&tagway, "shop", &["passing"]).await;
}

#[tokio::test]
async fn tls_is_verified_and_the_first_load_has_its_verdicts() {
    let nomad = Nomad::start_with(NomadOptions {
        tls: true,
        ..NomadOptions::default()
    })
    .await;
    nomad.deploy(&routed("shop")).await;
    let authority = nomad.ca_file().display().to_string();
    let launch = |name| {
        let launch = Tagway::run().args(&["--nomad", &nomad.url()]);
        launch
            .env("NOMAD_CACERT", &authority)
            .env("NOMAD_TLS_SERVER_NAME", name)
    };
    let trusting = launch("localhost").start().await;
    assert_eq!(health(&trusting, "shop").await, ["passing"]);

    let wary = launch("other.test").start_unready().await;
    wary.wait_for_log("certificate").await;
    assert_eq!(wary.admin(Method::GET, "/readyz").reply().await.status, 503);
    let careless = launch("other.test").env("NOMAD_SKIP_VERIFY", "true");
    assert_eq!(health(&careless.start().await, "shop").await, ["passing"]);
}

#[tokio::test]
async fn traffic_goes_on_with_nomad_hung_down_and_back_empty() {
    let mut nomad = Nomad::start().await;
    nomad.deploy(&routed("shop")).await;
    let mut tagway = Tagway::run().nomad(&nomad).start().await;
    wait_for_health(&tagway, "shop", &["passing"]).await;
    let load = Load::mixed(tagway.get("shop.test"));
    for (signal, up) in [(Signal::SIGSTOP, false), (Signal::SIGCONT, true)] {
        nomad.signal(signal);
        wait_for_source(&tagway, up).await;
    }
    wait_until_saved(&tagway, r#""health":"passing""#).await;
    nomad.stop();
    wait_for_source(&tagway, false).await;
    load.advance(50).await;
    load.finish().await.assert_no_failures();

    tagway.restart().await;
    let load = Load::mixed(tagway.get("shop.test"));
    load.advance(50).await;
    nomad.restart().await;
    wait_for_health(&tagway, "shop", &["passing*"]).await;
    load.advance(50).await;
    load.finish().await.assert_no_failures();
}

#[tokio::test]
async fn what_was_stopped_during_a_break_is_not_held() {
    let (nomad, job) = (Nomad::start().await, routed("shop"));
    nomad.run(&job).await;
    let mut tagway = Tagway::run().nomad(&nomad).start().await;
    wait_until_saved(&tagway, r#""health":"passing""#).await;
    tagway.process.kill();
    nomad.stop_job(&job).await;
    nomad.wait_for_running(&job, 0).await;

    tagway.restart().await;
    wait_for_source(&tagway, true).await;
    wait_for_health(&tagway, "shop", &[]).await;
}

#[tokio::test]
async fn many_services_take_one_stream_and_few_connections() {
    let nomad = Nomad::start().await;
    let names: Vec<_> = (0..120).map(|n| format!("shop{n}")).collect();
    submit(&nomad, &routed("shop").count(3), |group| {
        let service = |name: &String| {
            routed(name).without_check().json()["TaskGroups"][0]["Services"][0].take()
        };
        group["Services"] = names.iter().map(service).collect();
    })
    .await;
    nomad.wait_for_running(&routed("shop"), 3).await;
    let relay = Relay::to(&nomad.url()).await;
    let address = relay.address.to_string();
    let tagway = Tagway::run().args(&["--nomad", &address]).start().await;
    for name in &names {
        wait_for_health(&tagway, name, &["passing"; 3]).await;
    }
    let asked = |path: &str| relay.gets().iter().filter(|get| get.contains(path)).count();
    eventually("more polls", async || asked("/checks") > 6).await;
    // An audit lists the allocations again if a busy machine delays the stream.
    let (streams, lists) = (asked("/event/stream"), asked("/v1/allocations"));
    assert!(
        (streams..=streams + 2).contains(&lists),
        "{streams} streams, {lists} lists"
    );
    let most = relay.most_connections();
    assert!(most <= 20, "{most}");
}
