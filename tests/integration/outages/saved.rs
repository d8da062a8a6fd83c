//! Tests starting from the saved catalog.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use reqwest::Method;

use super::front::{Fault, Front};
use super::*;
use crate::consul_access::wait_for_status;
use crate::support::Signal;

fn file(tagway: &Tagway) -> PathBuf {
    tagway.state_dir().join("catalog-consul.json")
}

async fn wait_until_saved(tagway: &Tagway, text: &str) {
    let saved = async || fs::read_to_string(file(tagway)).is_ok_and(|saved| saved.contains(text));
    eventually(&format!("{text} to be saved"), saved).await;
}

#[tokio::test]
async fn the_saved_catalog_and_policy_serve_with_consul_down_and_then_empty() {
    let (mut consul, blue, green) = (Consul::start().await, app("blue").await, app("green").await);
    for color in [&blue, &green] {
        consul
            .register(&routed("shop", color).tags(&[color.name()]))
            .await;
    }
    consul.kv_put("tagway/shop/color-live-pool", "green").await;
    let mut tagway = Tagway::run().consul(&consul).start().await;
    wait_until_saved(&tagway, "shop-green").await;
    assert_eq!(
        fs::metadata(file(&tagway)).unwrap().permissions().mode() & 0o777,
        0o600
    );
    tagway.process.kill();
    consul.stop();
    let an_hour_ago = SystemTime::now() - Duration::from_secs(3600);
    File::open(file(&tagway))
        .unwrap()
        .set_modified(an_hour_ago)
        .unwrap();

    tagway.restart().await;
    let load = Load::mixed(tagway.get("shop.test"));
    load.advance(200).await;
    wait_for_status(&tagway, "saved catalog").await;
    let age = consul_status(&tagway).await["stale_seconds"]
        .as_f64()
        .unwrap();
    assert!((3600.0..4000.0).contains(&age), "{age}");

    consul.restart().await;
    wait_for_ids(&tagway, "shop", &["shop-blue*", "shop-green*"]).await;
    tagway.wait_for_problem(&["policy-held"]).await;
    load.advance(200).await;
    let tally = load.finish().await;
    tally.assert_no_failures();
    assert_eq!(tally.backends(), ["green"]);

    // Held instances and policy survive another restart of tagway.
    wait_until_saved(&tagway, r#""held":true"#).await;
    wait_until_saved(&tagway, r#""lost":[["shop""#).await;
    tagway.restart().await;
    wait_for_ids(&tagway, "shop", &["shop-blue*", "shop-green*"]).await;
    assert_eq!(
        tagway.shares("shop").await,
        serde_json::json!({"green": 100.0})
    );
}

#[tokio::test]
async fn what_left_while_tagway_was_down_is_gone() {
    let (consul, _a, mut tagway) = shop().await;
    consul.kv_put("tagway/shop/split", "stable=1").await;
    wait_until_saved(&tagway, "stable=1").await;
    tagway.process.kill();
    consul.deregister("shop-a").await;
    consul.kv_delete("tagway/shop/split").await;
    tagway.restart().await;
    wait_until_saved(&tagway, r#""services":{},"policies":{}"#).await;
    wait_for_ids(&tagway, "shop", &[]).await;
}

#[tokio::test]
async fn fresh_instances_replace_saved_ones_although_policy_cannot_be_read() {
    let ((consul, _a), b) = (
        consul_with_shop(ConsulOptions::default()).await,
        app("b").await,
    );
    let front = Front::of(&consul);
    let mut tagway = front.launch().start().await;
    wait_until_saved(&tagway, "shop-a").await;
    tagway.process.kill();
    front.set(Fault::Kv);
    consul.register(&routed("shop", &b)).await;
    tagway.restart().await;
    wait_for_ids(&tagway, "shop", &["shop-a", "shop-b"]).await;
}

#[tokio::test]
async fn a_catalog_saved_from_elsewhere_is_not_used() {
    let (mut consul, _a, first) = shop().await;
    wait_until_saved(&first, "shop-a").await;
    consul.stop();
    let elsewhere = Port::reserve();
    for launch in [
        Tagway::run()
            .consul(&consul)
            .args(&["--kv-prefix", "other/"]),
        Tagway::run().args(&["--consul", &elsewhere.address().to_string()]),
    ] {
        fs::create_dir_all(launch.state_dir()).unwrap();
        fs::copy(file(&first), launch.state_dir().join("catalog-consul.json")).unwrap();
        let tagway = launch.start_unready().await;
        wait_for_status(&tagway, "cannot reach Consul").await;
        assert_eq!(
            tagway.admin(Method::GET, "/readyz").reply().await.status,
            503
        );
        assert_eq!(tagway.answerer("shop.test").await, "503");
    }
}

#[tokio::test]
async fn a_damaged_file_is_listed_and_replaced() {
    let (mut consul, a, mut tagway) = shop().await;
    wait_until_saved(&tagway, "shop-a").await;
    tagway.process.kill();
    consul.stop();
    fs::write(file(&tagway), r#"{"format":1,"origin":{"addr"#).unwrap();
    tagway.restart_unready().await;
    tagway
        .wait_for_problem(&["state-file", "catalog-consul.json"])
        .await;

    consul.restart().await;
    consul.register(&routed("shop", &a)).await;
    wait_until_saved(&tagway, "shop-a").await;
    eventually_eq("problems", async || tagway.problems().await.len(), 0).await;

    fs::write(file(&tagway), "damaged while tagway runs").unwrap();
    wait_until_saved(&tagway, "shop-a").await;
}

#[tokio::test]
async fn an_unwritable_file_is_listed_until_it_can_be_written() {
    let (consul, _a) = consul_with_shop(ConsulOptions::default()).await;
    let launch = Tagway::run().consul(&consul);
    // A folder in the file's place blocks the write. Unlike permissions, it stops root as well.
    let obstacle = launch.state_dir().join("catalog-consul.json");
    fs::create_dir_all(&obstacle).unwrap();
    let tagway = launch.start().await;
    tagway
        .wait_for_problem(&["state-file", "cannot be written"])
        .await;
    tagway.wait_for_answerer("shop.test", "a").await;

    fs::remove_dir(obstacle).unwrap();
    wait_until_saved(&tagway, "shop-a").await;
    eventually_eq("problems", async || tagway.problems().await.len(), 0).await;
}

#[tokio::test]
async fn damage_that_leaves_the_time_and_size_alone_is_repaired() {
    let (_consul, _a, tagway) = shop().await;
    for _ in 0..2 {
        wait_until_saved(&tagway, "shop-a").await;
        let mut damaged = File::options().write(true).open(file(&tagway)).unwrap();
        let before = damaged.metadata().unwrap();
        damaged
            .write_all(&vec![b' '; before.len().try_into().unwrap()])
            .unwrap();
        damaged.set_modified(before.modified().unwrap()).unwrap();
    }
    wait_until_saved(&tagway, "shop-a").await;
}

#[tokio::test]
async fn a_file_that_is_damaged_during_an_outage_is_repaired() {
    let (mut consul, _a, mut tagway) = shop().await;
    wait_until_saved(&tagway, "shop-a").await;
    consul.stop();
    tagway.restart().await;
    fs::write(file(&tagway), "").unwrap();
    wait_until_saved(&tagway, "shop-a").await;
    tagway.restart().await;
    assert_eq!(tagway.answerer("shop.test").await, "a");
}

#[tokio::test]
async fn after_a_full_disk_an_outdated_catalog_stops_an_upgrade_and_a_clean_stop_saves_it() {
    let (mut consul, _a, mut tagway) = shop().await;
    wait_until_saved(&tagway, "shop-a").await;
    tagway.process.limit_file_size(Some(10));
    consul.kv_put("tagway/shop/split", "stable=7").await;
    tagway
        .wait_for_problem(&["state-file", "cannot be written"])
        .await;
    let service = async || tagway.read("/v1/services/shop").await.to_string();
    eventually("the split", async || {
        service().await.contains("\"stable\":7")
    })
    .await;
    consul.stop();
    let mut successor = tagway.spawn_successor(&[]);
    assert_eq!(successor.exited().await.code(), Some(1));
    assert!(successor.log().contains("out of date"));

    tagway.process.limit_file_size(None);
    tagway.process.signal(Signal::SIGTERM);
    assert!(tagway.process.exited().await.success());
    assert!(
        fs::read_to_string(file(&tagway))
            .unwrap()
            .contains("stable=7")
    );
}
