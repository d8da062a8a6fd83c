//! Helpers for this crate's unit tests that wait on a feed.
//!
//! The fixtures of saved catalogs come from `tests/fixtures/format-1`, which a released version
//! wrote.

use std::time::Duration;

use crate::feed::{Feed, SavedCatalog};
use crate::model::{Instance, Source};
use crate::testing::in_time;

/// Waits for a problem whose message contains `text`.
pub(crate) async fn listed(feed: &Feed, text: &str) {
    in_time(async {
        while !feed.problems().iter().any(|p| p.message.contains(text)) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

/// The instances that the consumer has for `service` when the feed next counts as loaded.
pub(crate) async fn once_loaded(feed: &Feed, service: &str) -> Vec<Instance> {
    let key = (service.to_owned(), Source::Registry);
    let mut instances = None;
    loop {
        let mut changes = in_time(feed.changes()).await;
        instances = changes.instances.remove(&key).or(instances);
        if let Some(instances) = instances.take_if(|_| changes.loaded) {
            return instances;
        }
    }
}

/// A catalog as version 0.1.0 saved it. Its bookmarks need tests of their own, since one that
/// cannot be read silently becomes the default.
pub(crate) fn released_catalog(name: &str) -> SavedCatalog {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/format-1");
    let text = std::fs::read_to_string(format!("{folder}/{name}")).unwrap();
    serde_json::from_str(&text).unwrap()
}
