//! Tests starting on a state folder that the release left behind.

use std::fs::{self, File};
use std::net::SocketAddr;

use serde_json::{Value, json};
use tagway_config::{Colors, Policy, Rollout};
use tagway_discovery::{Instance, PolicyKeys, SharedStore};

use super::acme::{self, AbsentAuthority};
use super::{assert_includes, fixture, fixtures_in, parse};
use super::{wait_for_service, wait_for_shop_and_cart};
use crate::support::{Backend, Launch, Port};

/// The addresses in the fixtures that a proxy connects to.
const CHECKED_INSTANCE: &str = "127.0.0.1:19007";
const CONSUL: &str = "127.0.0.1:19500";
const NOMAD: &str = "127.0.0.1:19646";

const CATALOGS: [&str; 5] = [
    "consul/state/catalog-consul.json",
    "consul/state/catalog-consul-dc2.json",
    "consul/after-data-loss/catalog-consul.json",
    "nomad/state/catalog-nomad.json",
    "nomad/after-data-loss/catalog-nomad.json",
];

/// A proxy on a copy of a store's state folder, with the address `recorded` changed to `own`.
fn restore(store: &str, authority: &AbsentAuthority, recorded: &str, own: SocketAddr) -> Launch {
    let launch = authority.launch();
    for (name, text) in fixtures_in(&format!("{store}/state")) {
        let path = launch.state_dir().join(authority.relocate(&name));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.replace(recorded, &own.to_string())).unwrap();
    }
    launch
}

fn shared_record(store: &str, key: &str) -> Value {
    let file = parse(&fixture(&format!("{store}/state/shared/{key}.json")));
    parse(file["record"].as_str().unwrap())
}

#[tokio::test]
async fn registrations_policy_and_acme_records_are_read_and_written_back() {
    let (authority, api) = (AbsentAuthority::new(), Backend::start("api-1"));
    let launch = restore("local", &authority, CHECKED_INSTANCE, api.address());
    let tagway = launch.start().await;

    wait_for_shop_and_cart(&tagway, "").await;
    tagway.wait_for_answerer("api.test/", "api-1").await;
    assert_eq!(tagway.instances("api").await[0]["weight"], 3);
    acme::wait_for_certificate(&tagway, &shared_record("local", &acme::host_key())).await;
    acme::wait_for_challenge(&tagway, &shared_record("local", &acme::challenge_key())).await;
    assert_eq!(tagway.problems().await, [] as [Value; 0]);

    // tagway rewrites each file, and the files show what the admin API does not, such as checks and
    // TTL.
    let written = |name| fs::read_to_string(tagway.state_dir().join(name)).unwrap();
    let registrations = parse(&written("registry.json"));
    tagway.publish("extra", &api, &[]).await;
    tagway.deregister("extra", "api-1").await;
    assert_includes(&parse(&written("registry.json")), &registrations);
    for blue in ["blue=1", "blue=87.5"] {
        let split = ["split", "shop", blue, "green=12.5"];
        tagway.command(&split).await.success();
    }
    assert_eq!(written("policy.toml"), fixture("local/state/policy.toml"));
}

#[tokio::test]
async fn consuls_saved_catalogs_serve_while_it_is_down() {
    let (authority, consul) = (AbsentAuthority::new(), Port::reserve());
    let launch = restore("consul", &authority, CONSUL, consul.address());
    let launch = launch.args(&["--consul", &format!("http://{}", consul.address())]);
    let launch = launch.args(&["--failover", "dc2", "--tags", "fabio"]);
    let tagway = launch.start().await;

    wait_for_shop_and_cart(&tagway, "@agent").await;
    let pool_of = |instances: Value| json!({"pools": [{"instances": instances}]});
    let search = json!([
        {"id": "search-passing", "health": "passing", "weight": 5, "serving": true},
        {"id": "search-warning", "health": "warning", "weight": 2, "serving": true},
        {"id": "search-critical", "health": "critical", "serving": false},
        {"id": "search-maintenance", "health": "maintenance", "address": "localhost:19007"},
    ]);
    wait_for_service(&tagway, "search", pool_of(search)).await;
    let remote = json!([{"id": "mail-1", "source": "consul:dc2", "datacenter": "dc2"}]);
    wait_for_service(&tagway, "mail", pool_of(remote)).await;
    let added = json!([{"source": "fabio", "address": "127.0.0.1:19007"}]);
    wait_for_service(&tagway, "legacy", pool_of(added)).await;
    acme::wait_for_certificate(&tagway, &shared_record("consul", &acme::host_key())).await;
}

#[tokio::test]
async fn nomads_saved_catalog_serves_while_it_is_down() {
    let (authority, nomad) = (AbsentAuthority::new(), Port::reserve());
    let launch = restore("nomad", &authority, NOMAD, nomad.address());
    let launch = launch.args(&["--nomad", &format!("http://{}", nomad.address())]);
    let tagway = launch.start().await;

    wait_for_shop_and_cart(&tagway, "").await;
    let at = |address| json!([{"source": "nomad", "address": address, "serving": true}]);
    let web = json!({
        "pools": [
            {"name": "stable", "percent": 80.0, "instances": at("127.0.0.1:19163")},
            {"name": "canary", "percent": 20.0, "instances": at("127.0.0.1:19133")},
        ],
        "rollout": {"phase": "running", "deployment": "60f4c429-7a37-9d68-d7b4-1db13e1d351a"},
    });
    wait_for_service(&tagway, "web", web).await;
    acme::wait_for_certificate(&tagway, &shared_record("nomad", &acme::host_key())).await;
}

/// A renamed field that has a default would be read without an error, and lost.
#[test]
fn saved_instances_and_rollouts_keep_every_field() {
    let (mut instances, mut rollouts) = (0, 0);
    for catalog in CATALOGS.map(|name| parse(&fixture(name))) {
        for saved in catalog["services"].as_object().unwrap().values() {
            let read: Vec<Instance> = serde_json::from_value(saved.clone()).unwrap();
            assert_includes(&json!(read), saved);
            instances += read.len();
        }
        for saved in catalog["policies"].as_object().unwrap().values() {
            let keys: PolicyKeys = serde_json::from_value(saved.clone()).unwrap();
            let (policy, errors) = Policy::read(&keys, &Policy::default(), &Colors::default());
            assert_eq!(errors, [""; 0]);
            let written = policy.rollout.unwrap().to_string();
            assert_includes(&parse(&written), &parse(&keys[Rollout::KEY]));
            rollouts += 1;
        }
    }
    assert_eq!((instances, rollouts), (23, 10));
}

/// During an upgrade, the old process may be in the middle of an order.
#[tokio::test]
async fn a_lock_file_that_the_release_holds_keeps_others_out() {
    let (authority, unused) = (AbsentAuthority::new(), Port::reserve());
    let state = restore("local", &authority, CHECKED_INSTANCE, unused.address());
    let key = authority.relocate("acme/b1790404371d7f90/lock");
    let store = SharedStore::local(Some(&state.state_dir()), "tagway-secrets");
    let file = File::open(state.state_dir().join("shared/tagway-secrets").join(&key)).unwrap();

    file.lock().unwrap();
    assert!(store.try_lock(&key).await.unwrap().is_none());
    file.unlock().unwrap();
    assert!(store.try_lock(&key).await.unwrap().is_some());
}
