//! Tests ACME's shared store and its lock, on each of the three storage back ends.

use serde::{Deserialize, Serialize};
use tagway_discovery::{self as discovery, Feed, Record, Selector, SharedStore, Usage, Version};
use tokio::sync::watch;

use crate::support::{Consul, Nomad, in_time};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Note<const FORMAT: u32>(u32);

impl<const FORMAT: u32> Record for Note<FORMAT> {
    const FORMAT: u32 = FORMAT;
}

async fn check_records_and_lock(store: &SharedStore) {
    let put = async |number, expected| store.put("notes/a", &Note::<1>(number), expected).await;
    let first = put(1, Version::ABSENT).await.unwrap().unwrap();
    assert_eq!(put(2, Version::ABSENT).await.unwrap(), None);
    let second = put(3, first).await.unwrap().unwrap();
    assert_eq!(put(4, first).await.unwrap(), None);
    let stored = store.get("notes/a").await.unwrap();
    assert_eq!(stored, Some((Note::<1>(3), second)));
    let listed = store.list("notes").await.unwrap();
    assert_eq!(listed, [("notes/a".to_owned(), second)].into());
    let error = store.get::<Note<2>>("notes/a").await.unwrap_err();
    assert!(error.to_string().contains("has format 1"), "{error}");
    assert!(!store.delete("notes/a", first).await.unwrap());
    assert!(store.delete("notes/a", second).await.unwrap());
    assert_eq!(store.get::<Note<1>>("notes/a").await.unwrap(), None);
    assert!(store.list("notes").await.unwrap().is_empty());

    for _ in 0..2 {
        let lock = store.try_lock("lock").await.unwrap().unwrap();
        assert!(store.try_lock("lock").await.unwrap().is_none());
        lock.release().await;
    }
}

fn nothing() -> watch::Receiver<Selector> {
    watch::channel(Selector::default()).1
}

#[tokio::test]
async fn in_the_state_folder() {
    let folder = tempfile::tempdir().unwrap();
    check_records_and_lock(&SharedStore::local(Some(folder.path()), "shared")).await;
}

#[tokio::test]
async fn in_consul() {
    let consul = Consul::start().await;
    let settings = discovery::ConsulSettings::from_env(Some(&consul.url())).unwrap();
    let source = discovery::Consul::start(settings, &Feed::default(), nothing(), Usage::default());
    let store = source.unwrap().shared_store("shared");
    check_records_and_lock(&store).await;

    let lock = store.try_lock("lock").await.unwrap().unwrap();
    consul.kv_delete("shared/lock").await;
    in_time("the lock to be lost", lock.lost()).await;
}

#[tokio::test]
async fn in_nomad() {
    let mut nomad = Nomad::start().await;
    let settings = discovery::NomadSettings::from_env(Some(&nomad.url())).unwrap();
    let source = discovery::Nomad::start(settings, &Feed::default(), nothing());
    let store = source.unwrap().shared_store("shared");
    check_records_and_lock(&store).await;

    let lock = store.try_lock("lock").await.unwrap().unwrap();
    // The wait is longer than a lock is trusted without a renewal.
    let held = tokio::time::timeout(std::time::Duration::from_secs(14), lock.lost());
    assert!(held.await.is_err());
    nomad.stop();
    in_time("the lock to be lost", lock.lost()).await;
}
