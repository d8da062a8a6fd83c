//! Tests `tagway replicas` and the fleet-wide `tagway drain --wait`, on Consul and on Nomad.

use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::consul_access::{CONSUL_FLEET, with_acls};
use crate::support::*;

const CONSUL_WRITE: &str = include_str!("../../deploy/acl/consul-write.hcl");
const NOMAD_WRITE: &str = include_str!("../../deploy/acl/nomad-write.hcl");
const NOMAD_FLEET: &str = include_str!("../../deploy/acl/nomad-fleet.hcl");
const ROUTE: &[&str] = &["tagway.route=/"];

/// The end of the replica's name.
fn port(tagway: &Tagway) -> String {
    format!(":{}", tagway.admin_address().port())
}

async fn list(asked: &Tagway) -> Vec<Value> {
    serde_json::from_value(asked.read("/v1/replicas").await).unwrap()
}

/// The entry of `replica` in the list that `asked` gives, or null.
async fn entry(asked: &Tagway, replica: &Tagway) -> Value {
    let is_it = |it: &Value| it["name"].as_str().unwrap().ends_with(&port(replica));
    let found = list(asked).await.into_iter().find(is_it);
    found.unwrap_or_default()
}

/// Waits until `asked` lists exactly `count` replicas, all ready and with the latest policy.
async fn wait_for_fleet(asked: &Tagway, count: usize) {
    let is_well = |it: &Value| {
        let mut fields = ["ready", "responding", "policy_current"].into_iter();
        fields.all(|field| it[field] == true) && it["warnings"] == json!([])
    };
    let states = async || Vec::from_iter(list(asked).await.iter().map(is_well));
    eventually_eq("the replicas to be well", states, vec![true; count]).await;
}

/// Takes three replicas through a drain, a freeze, a crash, an upgrade and a stop.
async fn run_a_fleet(launch: impl Fn() -> Launch) {
    let release = Arc::new(Semaphore::new(0));
    let held = release.clone();
    let slow = Router::new().route("/slow", get(async move || drop(held.acquire().await)));
    let (a, b) = (Backend::with_routes("a", slow), Backend::start("b"));
    // The third replica never sees the service, and must count as current all the same.
    let (first, mut second, mut third) =
        tokio::join!(launch().start(), launch().start(), launch().start());
    second.publish("shop", &a, ROUTE).await;
    first.publish("shop", &a, ROUTE).await;
    first.publish("shop", &b, ROUTE).await;
    wait_for_fleet(&first, 3).await;
    assert_eq!(entry(&first, &first).await["is_self"], true);
    let other = entry(&first, &second).await;
    assert_eq!(other["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(other["sources"], second.read("/v1/status").await["sources"]);

    // A request on another replica holds the wait up.
    let in_flight = tokio::spawn(second.get("/slow").send());
    let counted = async || second.instances("shop").await[0]["in_flight"] == 1;
    eventually("the request to be in flight", counted).await;
    let busy = format!("{} (1 in flight)", port(&second));
    eventually("the wait to name the busy replica", async || {
        let impatient = ["drain", "a", "--wait", "--timeout", "1s"];
        let outcome = first.command(&impatient).await;
        outcome.assert_failure(&["timed out"]);
        outcome.stderr.contains(&busy)
    })
    .await;
    let (waited, ()) = tokio::join!(first.command(&["drain", "a", "--wait"]), async {
        release.add_permits(1)
    });
    assert!(waited.success().contains("3 of 3 replicas confirmed"));
    assert_eq!(in_flight.await.unwrap().unwrap().status(), 200);

    // A frozen replica's word on the earlier drain does not count for the same drain made anew.
    wait_for_fleet(&first, 3).await;
    second.process.signal(Signal::SIGSTOP);
    first.command(&["undrain", "a"]).await.success();
    assert_eq!(entry(&third, &second).await["policy_current"], false);
    let outcome = first.command(&["drain", "a", "--wait", "--json"]).await;
    outcome.assert_failure(&["could not ask", &port(&second)]);
    let result: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(result["drained"], true);
    let replicas = result["replicas"].as_array().unwrap().iter();
    assert_eq!(replicas.filter(|it| it["state"] == "confirmed").count(), 2);
    let table = first.command(&["replicas"]).await.success();
    assert_eq!(table.matches("behind").count(), 1, "{table}");
    second.process.signal(Signal::SIGCONT);
    wait_for_fleet(&first, 3).await;

    second.restart().await;
    let is_listed = async || entry(&first, &second).await["ready"] == true;
    eventually("the restarted replica", is_listed).await;
    wait_for_fleet(&first, 3).await;
    let started = entry(&first, &second).await["started"].take();
    second.upgrade(&[]).await.exited().await;
    wait_for_fleet(&first, 3).await;
    assert_ne!(entry(&first, &second).await["started"], started);
    third.process.signal(Signal::SIGTERM);
    third.process.exited().await;
    wait_for_fleet(&first, 2).await;
    assert_eq!(first.problems().await, [json!(null); 0]);
}

#[tokio::test]
async fn a_fleet_on_consul_is_listed_and_waited_for() {
    let consul = Consul::start_with(with_acls()).await;
    let token = consul.token(&[CONSUL_WRITE, CONSUL_FLEET].concat()).await;
    let launch = || Tagway::run().env("CONSUL_HTTP_TOKEN", &token);
    run_a_fleet(|| launch().consul(&consul)).await;
}

async fn nomad_with_acls() -> Nomad {
    let options = NomadOptions {
        acl: true,
        ..NomadOptions::default()
    };
    Nomad::start_with(options).await
}

#[tokio::test]
async fn a_fleet_on_nomad_is_listed_and_waited_for() {
    let nomad = nomad_with_acls().await;
    let token = nomad.token(&[NOMAD_WRITE, NOMAD_FLEET].concat()).await;
    run_a_fleet(|| Tagway::run().env("NOMAD_TOKEN", &token).nomad(&nomad)).await;
}

#[tokio::test]
async fn a_crashed_replica_is_named_and_a_store_that_hangs_is_admitted() {
    let mut consul = Consul::start().await;
    let start = || Tagway::run().consul(&consul).start();
    let (first, mut second) = tokio::join!(start(), start());
    let backend = Backend::start("a");
    first.publish("shop", &backend, ROUTE).await;
    wait_for_fleet(&first, 2).await;
    second.process.kill();
    let responding = async || entry(&first, &second).await["responding"].take();
    eventually_eq("the crashed replica's `responding`", responding, false).await;
    let outcome = first.command(&["drain", "a", "--force", "--wait"]).await;
    let warning = format!("{}, which was already not responding", port(&second));
    assert!(outcome.stderr.contains(&warning), "{outcome:?}");
    outcome.success();

    consul.signal(Signal::SIGSTOP);
    let table = first.command(&["replicas"]).await.success();
    for words in ["not responding", "unknown", "did not answer in time"] {
        assert!(table.contains(words), "{table}");
    }
    consul.signal(Signal::SIGCONT);
}

#[tokio::test]
async fn each_replica_is_measured_by_the_policy_that_it_follows() {
    let (consul, nomad) = tokio::join!(Consul::start(), Nomad::start());
    nomad.create_namespace("team").await;
    let on_nomad = |namespaces| {
        let launch = Tagway::run().nomad(&nomad);
        launch.args(&["--nomad-namespaces", namespaces]).start()
    };
    let (narrow, mut wide) = tokio::join!(on_nomad("default"), on_nomad("*"));
    wait_for_fleet(&narrow, 2).await;
    wide.process.signal(Signal::SIGSTOP);
    let split = json!({"Items": {"split": "stable=1"}});
    let path = "/v1/var/tagway/shop?namespace=team";
    nomad.post(path, &split).await;
    assert_eq!(entry(&narrow, &wide).await["policy_current"], false);
    assert_eq!(entry(&narrow, &narrow).await["policy_current"], true);
    wide.process.signal(Signal::SIGCONT);
    wait_for_fleet(&narrow, 2).await;

    // Replicas with another prefix are another fleet. With none, policy is read service by service.
    let backend = Backend::start("a");
    let shop = Service::on("shop", &backend).tags(ROUTE);
    consul.register(&shop).await;
    let on_consul = |prefix| {
        let launch = Tagway::run().consul(&consul);
        launch.args(&["--kv-prefix", prefix]).start()
    };
    let (apart, first, mut second) = tokio::join!(on_consul("edge"), on_consul(""), on_consul(""));
    wait_for_fleet(&first, 2).await;
    wait_for_fleet(&apart, 1).await;
    second.process.signal(Signal::SIGSTOP);
    consul.kv_put("shop/split", "stable=1").await;
    assert_eq!(entry(&first, &second).await["policy_current"], false);
    second.process.signal(Signal::SIGCONT);
    wait_for_fleet(&first, 2).await;
}

#[tokio::test]
async fn a_token_without_the_rights_routes_and_says_which_is_missing() {
    let (consul, nomad) = tokio::join!(Consul::start_with(with_acls()), nomad_with_acls());
    let on_consul = Tagway::run().consul(&consul);
    let on_consul = on_consul.env("CONSUL_HTTP_TOKEN", &consul.token(CONSUL_WRITE).await);
    let on_nomad = async |fleet: &str| {
        let token = nomad.token(&[NOMAD_WRITE, fleet].concat()).await;
        Tagway::run().nomad(&nomad).env("NOMAD_TOKEN", &token)
    };
    let backend = Backend::start("a");
    let without_read = NOMAD_FLEET.replace(r#""read", "#, "");
    for (launch, right) in [
        (
            on_consul,
            r#"key_prefix "tagway-replicas/" { policy = "write" }"#,
        ),
        (
            on_nomad("").await,
            r#"["read", "write", "destroy"] on the Variables tagway-replicas/*"#,
        ),
        (
            on_nomad(&without_read).await,
            r#"["read"] on the Variables"#,
        ),
    ] {
        let tagway = launch.start().await;
        tagway.publish("shop", &backend, ROUTE).await;
        let problem = tagway.wait_for_problem(&["replica-list"]).await;
        let message = problem["message"].as_str().unwrap();
        assert!(message.contains(right), "{message}");
        assert_eq!(tagway.answerer("/").await, "a");
        let table = tagway.command(&["replicas"]).await.success();
        assert!(table.contains(right) && table.contains("latest"), "{table}");
        let outcome = tagway.command(&["drain", "a", "--force", "--wait"]).await;
        assert!(outcome.stderr.contains(right), "{outcome:?}");
        outcome.success();
        tagway.command(&["undrain", "a"]).await.success();
    }
}

#[tokio::test]
async fn with_local_policy_a_replica_is_alone() {
    wait_for_fleet(&Tagway::run().start().await, 1).await;
}
