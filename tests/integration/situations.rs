//! Tests deploys and catalogs that other proxies get wrong, on a real Consul.

use std::time::Duration;

use serde_json::json;

use crate::support::{Backend, Consul, Load, Request, Service, Tagway, eventually_eq};

const SHOP: &str = "tagway.route=shop.example.com";

/// Starts a backend, and registers it with a passing check.
async fn deploy(consul: &Consul, service: &str, id: &str, tags: &[&str]) -> Backend {
    let backend = Backend::start(id);
    consul
        .register(&Service::on(service, &backend).tags(tags).check("passing"))
        .await;
    backend
}

#[tokio::test]
async fn an_absent_color_and_a_critical_one_answer_502_and_disturb_nothing_else() {
    let consul = Consul::start().await;
    let _blue = deploy(&consul, "shop", "blue", &["http", "blue"]).await;
    let _green = deploy(&consul, "shop", "green", &["http", "green"]).await;
    let _blog = deploy(&consul, "blog", "blog", &["http", "green"]).await;
    consul.set_check("green", "critical").await;
    consul.kv_put("shop/color-live-pool", "blue").await;
    consul.kv_put("shop/color-last-pool", "yellow").await;
    consul.kv_put("shop/color-stage-pool", "green").await;
    consul.kv_put("blog/color-live-pool", "green").await;
    let launch = Tagway::run().consul(&consul);
    let tagway = launch
        .args(&["--color-routes", "--kv-prefix", ""])
        .start()
        .await;

    let live = tagway.get("/shop/cart?id=7").reply().await;
    assert_eq!(live.answerer(), "blue");
    assert_eq!(live.json()["target"], "/cart?id=7");
    assert_eq!(tagway.answerer("/last-shop/").await, "502");
    assert_eq!(tagway.answerer("/stage-shop/").await, "502");
    assert_eq!(tagway.answerer("/blog/").await, "blog");
    assert_eq!(tagway.answerer("/stage-blog/").await, "502");

    consul.set_check("green", "passing").await;
    tagway.wait_for_answerer("/stage-shop/", "green").await;
    assert_eq!(tagway.answerer("/shop/").await, "blue");
}

#[tokio::test]
async fn a_canary_with_its_own_host_and_the_stable_instances_each_get_only_theirs() {
    let consul = Consul::start().await;
    let stable = ["tagway.route=ui.example.com"];
    let canary = ["canary", "tagway.route=canary-ui.example.com"];
    let _backends = [
        deploy(&consul, "ui", "stable-1", &stable).await,
        deploy(&consul, "ui", "stable-2", &stable).await,
        deploy(&consul, "ui", "canary", &canary).await,
    ];
    let tagway = Tagway::run().consul(&consul).start().await;

    for (host, backends) in [
        ("ui.example.com", &["stable-1", "stable-2"][..]),
        ("canary-ui.example.com", &["canary"]),
    ] {
        let tally = Load::sample(tagway.get(host), 200).await;
        tally.assert_no_failures();
        assert_eq!(tally.backends(), backends);
    }
    assert!(tagway.problems().await.is_empty());
}

#[tokio::test]
async fn canaries_take_their_ten_percent_whether_there_is_one_or_five() {
    let consul = Consul::start().await;
    let mut backends = vec![deploy(&consul, "shop", "stable", &[SHOP]).await];
    let tagway = Tagway::run().consul(&consul).start().await;

    for canaries in [1, 5] {
        while backends.len() <= canaries {
            let id = format!("canary-{}", backends.len());
            backends.push(deploy(&consul, "shop", &id, &["canary", "tagway.canary=10"]).await);
        }
        tagway.wait_for_instances("shop", backends.len()).await;
        let tally = Load::sample(tagway.get("shop.example.com"), 2000).await;
        tally.assert_share("canary", 10.0);
        assert_eq!(tally.backends().len(), backends.len());
    }
}

#[tokio::test]
async fn a_promotion_loses_no_request_when_the_old_instances_leave_first() {
    // Without a share, the canary may take nothing until its tags change.
    for canary_tags in [&["canary"][..], &["canary", "tagway.canary=10"]] {
        let consul = Consul::start().await;
        let _old = [
            deploy(&consul, "shop", "old-1", &[SHOP]).await,
            deploy(&consul, "shop", "old-2", &[SHOP]).await,
        ];
        let new = deploy(&consul, "shop", "new", canary_tags).await;
        let tagway = Tagway::run().consul(&consul).start().await;
        let load = Load::start(tagway.get("shop.example.com"));
        load.reaches("old").await;

        consul.deregister("old-1").await;
        consul.deregister("old-2").await;
        // The gap is the situation under test, not a wait for something.
        tokio::time::sleep(Duration::from_millis(100)).await;
        consul
            .register(&Service::on("shop", &new).tags(&[SHOP]).check("passing"))
            .await;

        let shares = async || tagway.shares("shop").await;
        eventually_eq("the shares", shares, json!({"stable": 100.0})).await;
        load.advance(100).await;
        load.finish().await.assert_no_failures();
        let after = Load::sample(tagway.get("shop.example.com"), 40).await;
        after.assert_share("new", 100.0);
    }
}

#[tokio::test]
async fn the_live_color_flips_forty_times_without_a_failed_request() {
    let consul = Consul::start().await;
    let _blue = deploy(&consul, "shop", "blue", &[SHOP, "blue"]).await;
    let _green = deploy(&consul, "shop", "green", &[SHOP, "green"]).await;
    consul.kv_put("tagway/shop/color-live-pool", "blue").await;
    let tagway = Tagway::run().consul(&consul).start().await;

    let load = Load::start(tagway.get("shop.example.com"));
    for color in ["green", "blue"].into_iter().cycle().take(40) {
        consul.kv_put("tagway/shop/color-live-pool", color).await;
        tagway.wait_for_answerer("shop.example.com", color).await;
        load.reaches(color).await;
    }
    load.finish().await.assert_no_failures();
}
