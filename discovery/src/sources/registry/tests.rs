//! Tests of the registry's checks, TTLs, limits and saved file.
//!
//! Each test reads the result from a feed, as the consumer would.

use std::fs;

use futures::FutureExt;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::*;
use crate::feed::testing::once_loaded;
use crate::model::{Health, Instance};

fn registration(written: Value) -> Registration {
    serde_json::from_value(written).unwrap()
}

fn plain() -> Registration {
    registration(json!({"address": "127.0.0.1:80"}))
}

/// A listener, and a registration whose check of it runs only once in a test's time.
async fn checked() -> (TcpListener, Registration) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let checks = json!([{"tcp": true, "interval": "1h", "timeout": "1m"}]);
    (
        listener,
        registration(json!({"address": address, "checks": checks})),
    )
}

fn start(state_dir: Option<&Path>) -> (Feed, Registry) {
    let feed = Feed::default();
    let registry = Registry::start(&feed, state_dir, Vec::new());
    (feed, registry)
}

async fn shop(feed: &Feed) -> Vec<Instance> {
    once_loaded(feed, "shop").await
}

#[tokio::test]
async fn a_check_starts_critical_and_keeps_its_state_while_it_probes_the_same_thing() {
    let (feed, registry) = start(None);
    let (_listener, mut registration) = checked().await;
    // Polling once applies the change, and gives the probe no turn to run.
    let health_after = |registration: &Registration| {
        registry
            .put("shop", "a", registration.clone())
            .now_or_never();
        shop(&feed).now_or_never().unwrap()[0].health
    };
    assert_eq!(health_after(&registration), Health::Critical);
    assert_eq!(shop(&feed).await[0].health, Health::Passing);

    registration.weight = 2;
    assert_eq!(health_after(&registration), Health::Passing);
    // With a new weight as well, since an instance that looks the same is not passed on.
    registration.checks[0].interval *= 2;
    registration.weight = 3;
    assert_eq!(health_after(&registration), Health::Passing);
    let (_other, moved) = checked().await;
    registration.address = moved.address;
    assert_eq!(health_after(&registration), Health::Critical);
    registration.checks.clear();
    assert_eq!(health_after(&registration), Health::Passing);
}

#[tokio::test]
async fn a_restart_keeps_the_order_and_loads_only_after_the_first_probes() {
    let folder = tempfile::tempdir().unwrap();
    let (_listener, registration) = checked().await;
    let (_, registry) = start(Some(folder.path()));
    for id in ["b", "gone", "a"] {
        assert_eq!(
            registry
                .register("Shop", id, registration.clone())
                .await
                .unwrap(),
            super::Put::Created
        );
    }
    assert!(registry.delete("SHOP", "gone").await.unwrap());
    drop(registry);

    let (feed, registry) = start(Some(folder.path()));
    assert!(shop(&feed).await.iter().all(|i| i.health.serves()));
    registry.put("shop", "0", plain()).await.unwrap();
    let mut instances = shop(&feed).await;
    instances.sort_by_key(|instance| instance.registered);
    let ids: Vec<_> = instances.iter().map(|instance| &instance.id).collect();
    assert_eq!(ids, ["b", "a", "0"]);
}

#[tokio::test]
async fn a_renewal_neither_writes_nor_publishes_and_a_lapse_removes() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("registry.json");
    let (feed, registry) = start(Some(folder.path()));
    let with_ttl = |ttl| registration(json!({"address": "127.0.0.1:80", "ttl": ttl}));
    registry.put("shop", "a", with_ttl("1h")).await.unwrap();
    assert_eq!(shop(&feed).await.len(), 1);

    fs::remove_file(&file).unwrap();
    assert_eq!(
        registry
            .register("shop", "a", with_ttl("1h"))
            .await
            .unwrap(),
        super::Put::Renewed
    );
    assert!(!file.exists() && feed.changes().now_or_never().is_none());

    registry.put("shop", "a", with_ttl("50ms")).await.unwrap();
    while !shop(&feed).await.is_empty() {}
    assert!(!registry.delete("shop", "a").await.unwrap());
}

#[tokio::test]
async fn fixed_instances_belong_to_the_config_file_and_are_not_saved() {
    let folder = tempfile::tempdir().unwrap();
    let (feed, registry) = start(Some(folder.path()));
    registry.put("shop", "a", plain()).await.unwrap();
    registry.set_fixed(vec![("Shop".into(), "a".into(), plain())]);
    let put = registry.put("shop", "a", plain()).await;
    assert!(matches!(put, Err(RegistryError::Fixed(_))));
    let delete = registry.delete("shop", "a").await;
    assert!(matches!(delete, Err(RegistryError::Fixed(_))));

    registry.put("shop", "b", plain()).await.unwrap();
    let (restarted, _registry) = start(Some(folder.path()));
    registry.set_fixed(Vec::new());
    let instances = shop(&feed).await;
    assert_eq!(instances.len(), 1);
    assert_eq!(shop(&restarted).await, instances);
}

#[tokio::test]
async fn an_unreadable_file_is_listed_and_left_until_it_is_removed() {
    for text in ["{\"format\": 1, \"insta", "{\"format\": 2}"] {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("registry.json");
        fs::write(&file, text).unwrap();
        let (feed, registry) = start(Some(folder.path()));
        registry.put("shop", "a", plain()).await.unwrap();
        assert_eq!(shop(&feed).await.len(), 1);
        assert_eq!(feed.problems()[0].kind, "state-file");
        assert_eq!(fs::read_to_string(&file).unwrap(), text);

        fs::remove_file(&file).unwrap();
        registry.put("shop", "a", plain()).await.unwrap();
        assert!(file.exists() && feed.problems().is_empty());
    }
}

#[tokio::test]
async fn a_full_registry_refuses_only_new_instances() {
    let (_, registry) = start(None);
    registry.put("shop", "a", plain()).await.unwrap();
    let fixed = (1..MAX_INSTANCES).map(|n| ("filler".into(), n.to_string(), plain()));
    registry.set_fixed(fixed.collect());
    let refused = registry.put("shop", "b", plain()).await;
    assert!(matches!(refused, Err(RegistryError::Full(_))));
    assert_eq!(
        registry.register("shop", "a", plain()).await.unwrap(),
        super::Put::Renewed
    );
}

async fn ids(feed: &Feed) -> Vec<String> {
    let instances = shop(feed).await;
    instances.iter().map(|it| it.id.to_string()).collect()
}

#[tokio::test]
async fn changes_made_while_the_file_is_damaged_outlive_a_restart_and_its_mending() {
    for mend_while_running in [true, false] {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("registry.json");
        let (feed, registry) = start(Some(folder.path()));
        for id in ["edited", "gone", "kept"] {
            registry.put("shop", id, plain()).await.unwrap();
        }
        feed.stop_saving();
        let mended = fs::read_to_string(&file)
            .unwrap()
            .replace("edited", "by-hand");
        fs::write(&file, "").unwrap();

        let (feed, registry) = start(Some(folder.path()));
        assert_eq!(ids(&feed).await, ["edited", "gone", "kept"]);
        registry.delete("shop", "gone").await.unwrap();
        registry.put("shop", "new", plain()).await.unwrap();
        assert!(registry.is_saved());
        feed.stop_saving();

        let (mut feed, mut registry) = start(Some(folder.path()));
        assert_eq!(ids(&feed).await, ["edited", "kept", "new"]);
        registry.flush().await;
        assert_eq!(fs::read_to_string(&file).unwrap(), "");
        if !mend_while_running {
            feed.stop_saving();
        }
        fs::write(&file, mended).unwrap();
        if !mend_while_running {
            (feed, registry) = start(Some(folder.path()));
        }
        registry.flush().await;
        assert_eq!(ids(&feed).await, ["by-hand", "kept", "new"]);
        assert_eq!(feed.problems(), []);
    }
}

#[tokio::test]
async fn a_frozen_registry_takes_no_change_and_lets_no_ttl_lapse() {
    let (feed, registry) = start(None);
    let with_ttl = registration(json!({"address": "127.0.0.1:80", "ttl": "50ms"}));
    registry.put("shop", "a", with_ttl).now_or_never();
    registry.freeze();
    assert!(registry.put("shop", "b", plain()).await.is_err());
    assert!(registry.delete("shop", "a").await.is_err());
    tokio::time::sleep(Duration::from_millis(100)).await;
    assert_eq!(ids(&feed).await, ["a"]);

    registry.unfreeze();
    assert_eq!(ids(&feed).await, [""; 0]);
}
