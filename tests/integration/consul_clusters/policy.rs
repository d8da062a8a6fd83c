//! Tests that policy stays as it was last written, whatever Consul's indexes, namespaces and ACLs
//! do.

use serde_json::{Value, json};

use super::interceptor::{Call, Interceptor};
use super::*;
use crate::consul_access::{CONSUL_FLEET, READ_CATALOG};

const LIVE: &str = "tagway/shop/color-live-pool";
const SPLIT: &str = "tagway/shop/split";

/// About 15 minutes after a deletion, Consul clears away its tombstone. The index of a folder is
/// then that of its newest key again.
fn without_tombstones(consul: &Consul, sees_servers: bool) -> Interceptor {
    let url = consul.url();
    Interceptor::start(move |mut call: Call| {
        let url = url.clone();
        async move {
            if !sees_servers && call.path == "/v1/catalog/service/consul" {
                call.path += "-hidden";
            }
            let answer = call.send(&url).await;
            let keys = answer.json().as_array().cloned().unwrap_or_default();
            let newest = keys
                .iter()
                .filter_map(|key| key["ModifyIndex"].as_u64())
                .max();
            match newest.filter(|_| call.query.contains_key("recurse")) {
                Some(newest) => answer.with_header("x-consul-index", &newest.to_string()),
                None => answer,
            }
        }
    })
}

#[tokio::test]
async fn what_was_deleted_while_a_replica_was_away_stays_deleted() {
    for sees_servers in [true, false] {
        let consul = Consul::start().await;
        let [blue, _green] = register_colors(&consul).await;
        consul.kv_put(LIVE, "blue").await;
        consul.kv_put("fabio/config", "# none").await;
        consul.kv_put(SPLIT, "green=100").await;
        let command = format!("route add old old.test/ http://{}/", blue.address());
        consul.kv_put("fabio/config/old", &command).await;
        let interceptor = without_tombstones(&consul, sees_servers);
        let launch = interceptor.launch().args(&["--tags", "fabio"]);
        let mut tagway = launch.start().await;
        tagway.wait_for_answerer("old.test", "blue").await;
        let file = tagway.state_dir().join("catalog-consul.json");
        eventually("the split to be saved", async || {
            let saved = std::fs::read_to_string(&file).unwrap_or_default();
            saved.contains("green=100") && saved.contains("old.test")
        })
        .await;

        tagway.process.kill();
        consul.kv_delete(SPLIT).await;
        consul.kv_delete("fabio/config/old").await;
        tagway.restart().await;
        tagway.wait_for_answerer("shop.test", "blue").await;
        tagway.wait_for_answerer("old.test", "404").await;
        wait_for_no_problems(&tagway).await;
        let written = tagway.command(&["colors", "shop", "--stage", "green"]);
        written.await.success();
        assert_eq!(consul.kv_get(SPLIT).await, None);
    }
}

#[tokio::test]
async fn a_lost_key_that_one_replica_clears_is_cleared_for_all() {
    let mut consul = Consul::start().await;
    let _colors = register_colors(&consul).await;
    consul.kv_put(LIVE, "blue").await;
    consul.kv_put(SPLIT, "green=100").await;
    let first = Tagway::run().consul(&consul).start().await;
    let second = Tagway::run().consul(&consul).start().await;
    consul.restart().await;
    let _colors = register_colors(&consul).await;
    for replica in [&first, &second] {
        replica.wait_for_problem(&["policy-held", SPLIT]).await;
    }

    first.command(&["split", "shop", "--clear"]).await.success();
    second.wait_for_answerer("shop.test", "blue").await;
    wait_for_no_problems(&second).await;
    let written = second.command(&["colors", "shop", "--stage", "green"]);
    written.await.success();
    assert_eq!(second.shares("shop").await, json!({"blue": 100.0}));
}

#[tokio::test]
async fn a_lost_key_that_is_written_back_and_cleared_is_cleared_for_a_replica_that_was_away() {
    let mut consul = Consul::start().await;
    let _colors = register_colors(&consul).await;
    consul.kv_put(LIVE, "blue").await;
    consul.kv_put(SPLIT, "green=100").await;
    let present = Tagway::run().consul(&consul).start().await;
    let mut away = Tagway::run().consul(&consul).start().await;
    consul.restart().await;
    let _colors = register_colors(&consul).await;
    present.wait_for_problem(&["policy-held", SPLIT]).await;
    let file = away.state_dir().join("catalog-consul.json");
    eventually("the loss to be saved", async || {
        let saved = std::fs::read_to_string(&file).unwrap_or_default();
        saved.contains(r#"["shop","split"]"#)
    })
    .await;

    away.process.kill();
    let written_back = present.command(&["colors", "shop", "--stage", "green"]);
    written_back.await.success();
    wait_for_no_problems(&present).await;
    let cleared = present.command(&["split", "shop", "--clear"]);
    cleared.await.success();
    away.restart().await;
    away.wait_for_answerer("shop.test", "blue").await;
    wait_for_no_problems(&away).await;
}

/// Consul Enterprise takes the namespace and the partition from the URL, except in a transaction,
/// where each operation has its own. Two real agents stand for the team's scope and the default one.
#[tokio::test]
async fn policy_is_written_in_the_namespace_and_partition_that_it_is_read_from() {
    let (team, default) = (Consul::start().await, Consul::start().await);
    let _colors = register_colors(&team).await;
    let urls = (team.url(), default.url());
    let interceptor = Interceptor::start(move |mut call: Call| {
        let (team, default) = urls.clone();
        async move {
            let mut take = |name: &str| call.query.remove(name).map(Value::from);
            let mut scope = (take("ns"), take("partition"));
            if call.path == "/v1/txn" {
                let mut operations: Vec<Value> = serde_json::from_slice(&call.body).unwrap();
                for operation in &mut operations {
                    let fields = operation["KV"].as_object_mut().unwrap();
                    scope = (fields.remove("Namespace"), fields.remove("Partition"));
                }
                call.body = json!(operations).to_string().into();
            }
            let is_team = scope == (Some(json!("team")), Some(json!("east")));
            call.send(if is_team { &team } else { &default }).await
        }
    });
    let launch = interceptor.launch().env("CONSUL_NAMESPACE", "team");
    let tagway = launch.env("CONSUL_PARTITION", "east").start().await;
    for color in ["green", "blue"] {
        let args = ["colors", "shop.team", "--live", color];
        tagway.command(&args).await.success();
        assert_eq!(tagway.answerer("shop.test").await, color);
    }
    assert_eq!(
        default.kv_get("tagway/shop.team/color-live-pool").await,
        None
    );
}

#[tokio::test]
async fn the_live_color_serves_where_listing_keys_is_a_right_of_its_own() {
    let options = ConsulOptions {
        acl: true,
        hcl: "acl { enable_key_list_policy = true }".to_owned(),
        ..ConsulOptions::default()
    };
    let consul = Consul::start_with(options).await;
    let _colors = register_colors(&consul).await;
    let only_read = format!(r#"{READ_CATALOG} key_prefix "" {{ policy = "read" }}"#);
    for (rules, prefix) in [
        (
            include_str!("../../../deploy/acl/consul-read.hcl"),
            "tagway/",
        ),
        (
            include_str!("../../../deploy/acl/consul-write.hcl"),
            "tagway/",
        ),
        (&only_read, "tagway/"),
        (&only_read, ""),
    ] {
        let live = format!("{prefix}shop/color-live-pool");
        consul.kv_put(&live, "green").await;
        let launch = Tagway::run().args(&["--tags", "fabio", "--kv-prefix", prefix]);
        let token = consul.token(&[rules, CONSUL_FLEET].join("\n")).await;
        let launch = launch.env("CONSUL_HTTP_TOKEN", &token);
        let tagway = launch.consul(&consul).start().await;
        assert_eq!(tagway.answerer("shop.test").await, "green");
        if rules == only_read {
            tagway.wait_for_problem(&["policy-denied", "list"]).await;
        } else {
            assert_eq!(tagway.problems().await, [(); 0].map(|()| Value::Null));
        }
        consul.kv_put(&live, "blue").await;
        tagway.wait_for_answerer("shop.test", "blue").await;
    }
}
