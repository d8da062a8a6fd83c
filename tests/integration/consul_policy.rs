//! Tests traffic policy in Consul's KV store.

use serde_json::json;
use tagway_discovery::{ConsulSettings, Feed, PolicyKeys, Selector, Usage, WriteError};
use tokio::sync::watch;

use crate::consul_access::{CONSUL_FLEET, READ_CATALOG, wait_for_status, with_acls};
use crate::support::*;

const LIVE: &str = "tagway/shop/color-live-pool";

/// Blue is registered first, so it is the one that serves when there is no policy.
async fn register_colors(consul: &Consul, service: &str, colors: &[Backend; 2]) {
    let route = format!("tagway.route={service}.test");
    for color in colors {
        let id = format!("{service}-{}", color.name());
        let instance = Service::at(service, &id, color.address());
        consul
            .register(&instance.tags(&[&route, color.name()]))
            .await;
    }
}

fn colors() -> [Backend; 2] {
    ["blue", "green"].map(Backend::start)
}

/// Blue is live, but a split sends everything to green.
async fn shop_split_to_green(consul: &Consul, colors: &[Backend; 2]) {
    register_colors(consul, "shop", colors).await;
    consul.kv_put(LIVE, "blue").await;
    consul.kv_put("tagway/shop/split", "green=100").await;
}

/// The library by itself, following no service.
fn store(consul: &Consul, feed: &Feed) -> tagway_discovery::Consul {
    let settings = ConsulSettings::from_env(Some(&consul.url())).unwrap();
    let (_, selector) = watch::channel(Selector::default());
    tagway_discovery::Consul::start(settings, feed, selector, Usage::default()).unwrap()
}

#[tokio::test]
async fn keys_are_followed_in_any_letter_case_and_deleting_one_counts() {
    let (consul, colors) = (Consul::start().await, colors());
    register_colors(&consul, "shop", &colors).await;
    consul.kv_put("edge/Shop/Split", "green=100\n").await;
    let launch = Tagway::run().args(&["--kv-prefix", "edge"]);
    let tagway = launch.consul(&consul).start().await;
    assert_eq!(tagway.answerer("shop.test").await, "green");

    consul.kv_put("edge/shop/color-live-pool", "blue").await;
    consul.kv_delete("edge/Shop/Split").await;
    tagway.wait_for_answerer("shop.test", "blue").await;

    // The last key's deletion turns the listing into a 404, as a denial does.
    consul.kv_delete("edge/shop/color-live-pool").await;
    tagway.wait_for_problem(&["shop", "blue", "green"]).await;
    assert!(!tagway.process.log().contains("policy-held"));
}

#[tokio::test]
async fn policy_that_is_lost_in_a_restart_stands_until_it_is_written_again() {
    for prefix in ["tagway/", ""] {
        let (mut consul, colors) = (Consul::start().await, colors());
        let live = format!("{prefix}shop/color-live-pool");
        register_colors(&consul, "shop", &colors).await;
        consul.kv_put(&live, "green").await;
        let launch = Tagway::run().args(&["--kv-prefix", prefix]);
        let tagway = launch.consul(&consul).start().await;

        consul.stop();
        wait_for_status(&tagway, "cannot reach Consul").await;
        consul.restart().await;
        register_colors(&consul, "shop", &colors).await;
        tagway.wait_for_problem(&["policy-held", &live]).await;
        tagway.wait_for_answerer("shop.test", "green").await;

        consul.kv_put(&live, "blue").await;
        tagway.wait_for_answerer("shop.test", "blue").await;
        eventually_eq("problems", async || tagway.problems().await.len(), 0).await;
    }
}

#[tokio::test]
async fn policy_that_may_no_longer_be_read_stands() {
    let (consul, colors) = (Consul::start_with(with_acls()).await, colors());
    shop_split_to_green(&consul, &colors).await;
    let rules = format!(r#"{READ_CATALOG} key_prefix "tagway/" {{ policy = "read" }}"#);
    let rules = [&rules, CONSUL_FLEET].join("\n");
    let (reader, blind) = (consul.token(&rules).await, consul.token(READ_CATALOG).await);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &reader).unwrap();
    let launch = Tagway::run().env("CONSUL_HTTP_TOKEN_FILE", file.path().to_str().unwrap());
    let tagway = launch.consul(&consul).start().await;
    let wake_the_watch = async || {
        consul
            .kv_put("tagway/x", &fastrand::u64(..).to_string())
            .await
    };

    std::fs::write(&file, &blind).unwrap();
    eventually("the policy to be held", async || {
        wake_the_watch().await;
        json!(tagway.problems().await)
            .to_string()
            .contains("policy-held")
    })
    .await;
    assert_eq!(tagway.answerer("shop.test").await, "green");

    consul.kv_delete("tagway/shop/split").await;
    std::fs::write(&file, &reader).unwrap();
    eventually("the deletion to count", async || {
        wake_the_watch().await;
        tagway.answerer("shop.test").await == "blue" && tagway.problems().await.is_empty()
    })
    .await;
}

#[tokio::test]
async fn an_empty_prefix_reads_policy_and_no_other_value() {
    let (consul, colors) = (Consul::start().await, colors());
    let noise: String = (0..200_000).map(|_| fastrand::alphanumeric()).collect();
    for key in ["shop/settings", "other/split", "loose"] {
        consul.kv_put(key, &noise).await;
    }
    consul.kv_put("Shop/color-live-pool", "green").await;
    consul.kv_put("late/color-live-pool", "green").await;
    register_colors(&consul, "shop", &colors).await;
    let relay = Relay::to(&consul.url()).await;
    let args = ["--consul", &relay.address.to_string(), "--kv-prefix", ""];
    let tagway = Tagway::run().args(&args).start().await;
    assert_eq!(tagway.answerer("shop.test").await, "green");

    register_colors(&consul, "late", &colors).await;
    tagway.wait_for_answerer("late.test", "green").await;
    assert_eq!(colors[0].replies(), 0, "blue served before the policy came");

    consul.kv_put("shop/split", "blue=100").await;
    tagway.wait_for_answerer("shop.test", "blue").await;
    consul.kv_delete("shop/split").await;
    tagway.wait_for_answerer("shop.test", "green").await;
    consul.kv_put("Shop/color-live-pool", "blue").await;
    tagway.wait_for_answerer("shop.test", "blue").await;
    assert!(relay.bytes_received() < noise.len() / 2);
}

#[tokio::test]
async fn a_write_is_one_transaction_in_the_keys_own_letter_case() {
    let consul = Consul::start().await;
    consul.kv_put("tagway/Shop/Color-Live-Pool", "blue").await;
    consul.kv_put("tagway/Shop/split", "green=1").await;
    let store = store(&consul, &Feed::default());
    let promote = |policy: &mut PolicyKeys| {
        let last = policy.insert("color-live-pool".into(), "green".into());
        policy.insert("color-last-pool".into(), last.unwrap());
        policy.remove("split");
        Ok(())
    };
    assert_eq!(store.update_policy("SHOP", promote).await.unwrap().len(), 2);

    let keys = consul.get("/v1/kv/tagway/?recurse").await;
    assert_eq!(keys[0]["Key"], "tagway/Shop/Color-Live-Pool");
    assert_eq!(keys[1]["Key"], "tagway/Shop/color-last-pool");
    assert_eq!(keys[0]["ModifyIndex"], keys[1]["ModifyIndex"]);
    assert!(keys[2].is_null(), "{keys}");
    let last = consul.kv_get("tagway/Shop/color-last-pool").await;
    assert_eq!(last.as_deref(), Some("blue"));

    let refused = store.update_policy("shop", |_| Err("no".into())).await;
    assert!(matches!(refused, Err(WriteError::Refused(_))));
}

#[tokio::test]
async fn writers_that_race_lose_no_update() {
    let consul = Consul::start().await;
    let store = store(&consul, &Feed::default());
    let append = |policy: &mut PolicyKeys| {
        policy.entry("split".into()).or_default().push('x');
        Ok(())
    };
    let writes = (0..6).map(|_| store.update_policy("shop", append));
    futures::future::try_join_all(writes).await.unwrap();
    assert_eq!(consul.kv_get("tagway/shop/split").await.unwrap(), "xxxxxx");
}

#[tokio::test]
async fn a_write_restores_or_clears_policy_that_consul_lost() {
    let (mut consul, feed) = (Consul::start().await, Feed::default());
    shop_split_to_green(&consul, &colors()).await;
    let store = store(&consul, &feed);
    eventually("the first load", async || feed.changes().await.loaded).await;
    consul.restart().await;
    eventually_eq("problems", async || feed.problems().len(), 1).await;

    let clear = |policy: &mut PolicyKeys| policy.remove("split").map(drop).ok_or("none".into());
    store.update_policy("shop", clear).await.unwrap();
    assert_eq!(consul.kv_get(LIVE).await.as_deref(), Some("blue"));
    eventually_eq("problems", async || feed.problems().len(), 0).await;
    assert!(
        feed.changes().await.policies["shop"]
            .keys()
            .eq(["color-live-pool"])
    );
}
