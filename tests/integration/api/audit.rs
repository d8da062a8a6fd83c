//! Tests the audit trail, as `/v1/history` shows it: on Consul, on Nomad and in the state folder.

use std::collections::BTreeSet;

use futures::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

use super::blue_and_green;
use crate::support::{
    Consul, ConsulOptions, Launch, Nomad, NomadOptions, Relay, Request, Tagway, client, eventually,
    eventually_eq,
};

const TOKEN: &str = "[[token]]\nname = 'shop-ci'\nsecret = 'hush'\ncan = 'write'";
const CONSUL_RIGHTS: &str = include_str!("../../../deploy/acl/consul-write.hcl");
const NOMAD_RIGHTS: &str = include_str!("../../../deploy/acl/nomad-write.hcl");

fn replica() -> Launch {
    let launch = Tagway::run().config(TOKEN);
    launch.env("TAGWAY_ADMIN_TOKEN", "root")
}

/// The events of the audit trail, which are those that name an author.
async fn trail(tagway: &Tagway) -> Vec<Value> {
    let history = tagway.read("/v1/history?service=shop").await;
    let events = history["events"].as_array().unwrap().iter();
    events.filter(|it| it["by"].is_string()).cloned().collect()
}

async fn wait_for_entries(tagway: &Tagway, count: usize) -> Vec<Value> {
    eventually_eq("the entries", async || trail(tagway).await.len(), count).await;
    trail(tagway).await
}

/// Sets a split with the named token, and tries again if other writers kept winning.
async fn split(tagway: &Tagway, green: usize) {
    let url = format!("http://{}/v1/services/shop/split", tagway.admin_address());
    eventually("the split to be stored", async || {
        let request = client().put(&url).bearer_auth("hush");
        let request = request.json(&json!({"blue": 1, "green": green}));
        request.reply().await.status == 200
    })
    .await;
}

async fn has_audit_problem(tagway: &Tagway) -> bool {
    let problems = tagway.problems().await;
    problems.iter().any(|it| it["kind"] == "audit-trail")
}

/// Writes through both replicas at once, enough to close a page. Every entry's old value must be
/// another entry's new one, whichever replica is asked.
async fn assert_shared(replicas: [&Tagway; 2]) {
    const WRITES: usize = 16;
    let before = trail(replicas[0]).await.len();
    let write = async |index: usize| {
        for round in 0..WRITES {
            split(replicas[index], 100 * (index + 1) + round).await;
        }
    };
    join_all([0, 1].map(write)).await;
    for replica in replicas {
        let entries = wait_for_entries(replica, before + 2 * WRITES).await;
        let values = |field| {
            BTreeSet::from_iter(
                entries
                    .iter()
                    .map(move |it| it.get(field).unwrap().to_string()),
            )
        };
        assert_eq!(values("old").len(), entries.len());
        assert_eq!(values("old").difference(&values("new")).count(), 1);
        assert_eq!(values("replica").len(), 2);
        assert!(entries.iter().all(|it| it["by"] == "shop-ci"));
    }
}

/// A replica whose token lacks the right goes on writing policy, and shows the entry itself.
async fn assert_queued(denied: &Tagway, other: &Tagway, right: &str) {
    split(denied, 2).await;
    denied.wait_for_problem(&["audit-trail", right]).await;
    assert_eq!(trail(denied).await[0]["new"], "blue=1 green=2");
    assert!(trail(other).await.is_empty());
}

async fn wait_until_stored(recovered: &Tagway, other: &Tagway) {
    wait_for_entries(other, 1).await;
    let is_listed = async || has_audit_problem(recovered).await;
    eventually_eq("the problem", is_listed, false).await;
}

#[tokio::test]
async fn replicas_share_one_trail_on_consul_once_they_have_the_right() {
    let consul = Consul::start_with(ConsulOptions {
        acl: true,
        ..ConsulOptions::default()
    })
    .await;
    let all_rights =
        CONSUL_RIGHTS.to_owned() + include_str!("../../../deploy/acl/consul-fleet.hcl");
    let policy = |rules: &str| json!({"Name": "late", "Rules": rules});
    let late = consul
        .put("/v1/acl/policy", &policy(CONSUL_RIGHTS))
        .await
        .json();
    let token = json!({"Policies": [{"Name": "late"}]});
    let token = consul.put("/v1/acl/token", &token).await.json();
    let first = replica().consul(&consul);
    let first = first.env("CONSUL_HTTP_TOKEN", token["SecretID"].as_str().unwrap());
    let first = first.start().await;
    let relay = Relay::to(&consul.url()).await;
    let second = replica().args(&["--consul", &format!("http://{}", relay.address)]);
    let second = second.env("CONSUL_HTTP_TOKEN", &consul.token(&all_rights).await);
    let second = second.start().await;
    let _backends = (blue_and_green(&first).await, blue_and_green(&second).await);

    assert_queued(&first, &second, "tagway-audit/").await;
    let path = format!("/v1/acl/policy/{}", late["ID"].as_str().unwrap());
    consul.put(&path, &policy(&all_rights)).await;
    wait_until_stored(&first, &second).await;
    assert_shared([&first, &second]).await;

    // A closed page is read only once.
    let reads = || {
        let gets = relay.gets().into_iter();
        gets.filter(|it| it.contains("tagway-audit/pages/00"))
            .count()
    };
    let before = reads();
    assert_eq!(trail(&second).await.len(), 33);
    assert_eq!(reads(), before);

    consul.kv_put("tagway-audit/pages/open", "{ oops").await;
    let warnings = second.read("/v1/history").await["warnings"].to_string();
    assert!(warnings.contains("damaged"), "{warnings}");
    split(&first, 3).await;
    assert_eq!(
        wait_for_entries(&second, 26).await[25]["new"],
        "blue=1 green=3"
    );
}

#[tokio::test]
async fn replicas_share_one_trail_on_nomad_once_they_have_the_right() {
    let nomad = Nomad::start_with(NomadOptions {
        acl: true,
        ..NomadOptions::default()
    })
    .await;
    let grant = async |name: &str, rules: &str| {
        let policy = json!({"Name": name, "Rules": rules});
        nomad.post(&format!("/v1/acl/policy/{name}"), &policy).await;
    };
    let fleet_rights = include_str!("../../../deploy/acl/nomad-fleet.hcl");
    grant("write", NOMAD_RIGHTS).await;
    grant("fleet", fleet_rights).await;
    grant("late", NOMAD_RIGHTS).await;
    let start = async |policy: &str| {
        let token = json!({"Type": "client", "Policies": ["write", policy]});
        let token = nomad.post("/v1/acl/token", &token).await.json();
        let launch = replica().env("NOMAD_TOKEN", token["SecretID"].as_str().unwrap());
        launch.nomad(&nomad).start().await
    };
    let (first, second) = (start("late").await, start("fleet").await);
    let _backends = (blue_and_green(&first).await, blue_and_green(&second).await);

    assert_queued(&first, &second, "tagway-audit/*").await;
    grant("late", fleet_rights).await;
    wait_until_stored(&first, &second).await;
    assert_shared([&first, &second]).await;
}

#[tokio::test]
async fn each_kind_of_write_and_verdict_is_one_entry_that_outlasts_a_restart() {
    let mut tagway = Tagway::run().start().await;
    let _backends = blue_and_green(&tagway).await;
    let refused = tagway.admin(Method::POST, "/v1/services/shop/promote");
    assert_eq!(refused.reply().await.status, 409);
    for line in [
        "colors shop --live blue --stage green",
        "drain green --force",
        "undrain green",
        "rollout start shop 50 interval=1h",
        "rollout abort shop",
        "rollout start shop 50 interval=1h",
        "rollout promote shop",
        "rollout status shop --watch",
        "rollback shop",
    ] {
        let words = Vec::from_iter(line.split(' '));
        tagway.command(&words).await.success();
    }
    tagway.restart().await;
    let summary = |entry: &Value| {
        let fields = ["event", "by", "old", "new"].map(|it| entry[it].as_str().unwrap());
        fields.join(" | ")
    };
    let entries = trail(&tagway).await;
    assert_eq!(
        Vec::from_iter(entries.iter().map(summary)),
        [
            "write | local | none | live=blue stage=green",
            "write | local | in service | drained",
            "write | local | drained | in service",
            "write | local | none | running at 50%",
            "write | local | running at 50% | failed",
            "rollout | local | running at 50% | failed",
            "write | local | failed | running at 50%",
            "write | local | running at 50% | passed at 50%",
            "rollout | tagway | passed at 50% | promoted",
            "write | local | live=green last=blue stage=blue | live=blue last=green stage=green",
        ]
    );
}
