//! Tests of the ring and the queue, on a store in a temporary folder.

use serde::{Deserialize, Serialize};
use tagway_discovery::{Feed, Record};
use tempfile::TempDir;

use super::ring::{OPEN_KEY, SLOTS};
use super::*;

fn store(folder: &TempDir) -> SharedStore {
    SharedStore::local(Some(folder.path()), "audit")
}

fn entries(numbers: std::ops::Range<usize>) -> Vec<AuditEntry> {
    let entry = |number| AuditEntry {
        detail: format!("{number}"),
        ..AuditEntry::new(AuditKind::Write, "shop", "split", "ci")
    };
    numbers.map(entry).collect()
}

async fn append_all(ring: &Ring, mut entries: &[AuditEntry]) {
    while !entries.is_empty() {
        entries = &entries[ring.append(entries).await.unwrap()..];
    }
}

#[tokio::test]
async fn the_ring_keeps_the_last_thousand_entries_of_writers_that_race() {
    let folder = TempDir::new().unwrap();
    let [first, second, reader] = [(); 3].map(|()| Ring::new(store(&folder)));
    let (early, late) = (entries(0..60), entries(60..120));
    tokio::join!(append_all(&first, &early), append_all(&second, &late));
    let read = reader.read().await.unwrap().entries;
    assert_eq!(read.len(), 120);
    assert!(early.iter().chain(&late).all(|entry| read.contains(entry)));

    let many = entries(120..1201);
    append_all(&first, &many).await;
    let read = reader.read().await.unwrap();
    assert_eq!(read.entries, many[many.len() - 1001..]);
    assert_eq!(read.lost_pages, 0);
    let records = store(&folder).list("pages").await.unwrap();
    assert_eq!(records.len() as u64, SLOTS + 1);
}

#[tokio::test]
async fn an_entry_that_is_sent_twice_is_stored_once() {
    let folder = TempDir::new().unwrap();
    let (ring, written) = (Ring::new(store(&folder)), entries(0..3));
    append_all(&ring, &written[..2]).await;
    append_all(&ring, &written).await;
    assert_eq!(ring.read().await.unwrap().entries, written);
}

#[tokio::test]
async fn a_damaged_page_costs_only_its_own_entries() {
    #[derive(Serialize, Deserialize)]
    struct Junk;
    impl Record for Junk {
        const FORMAT: u32 = 1;
    }
    let folder = TempDir::new().unwrap();
    let (store, written) = (store(&folder), entries(0..90));
    append_all(&Ring::new(store.clone()), &written[..60]).await;
    let mut versions = store.list("pages").await.unwrap();
    for key in ["pages/00", "pages/02", OPEN_KEY] {
        let version = versions.remove(key);
        let version = version.unwrap_or(tagway_discovery::Version::ABSENT);
        store.put(key, &Junk, version).await.unwrap().unwrap();
    }
    let ring = Ring::new(store);
    assert!(ring.read().await.unwrap().lost_pages > 0);
    append_all(&ring, &written[60..]).await;
    let kept = [&written[25..50], &written[60..]].concat();
    assert_eq!(ring.read().await.unwrap().entries, kept);
}

#[test]
fn a_page_of_the_longest_entries_fits_in_a_nomad_variable() {
    let long = "\"é\n".repeat(1000);
    let mut entry = AuditEntry {
        detail: long.clone(),
        replica: long.clone(),
        message: long.clone(),
        old: Some(long.clone()),
        new: Some(long.clone()),
        client: Some("[ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff]:65535".into()),
        ..AuditEntry::new(AuditKind::Verdict, &long, "rollout-promote", &long)
    };
    entry.shorten();
    assert!(serde_json::to_string(&entry).unwrap().len() * PAGE_LEN < 60 << 10);
}

#[tokio::test]
async fn a_failing_store_is_reported_and_the_queue_stays_bounded() {
    let feed = Feed::default();
    let nowhere = Some(SharedStore::local(None, "audit"));
    let trail = AuditTrail::in_store(nowhere, "edge-1".into(), feed.problem_reporter());
    let trail = Arc::new(trail);
    tokio::spawn(trail.clone().run());
    for entry in entries(0..MAX_QUEUE_LEN + 5) {
        trail.add(entry);
    }
    trail.flush(Duration::from_secs(60)).await;
    let (shown, warning) = trail.entries().await;
    assert_eq!((shown.len(), &*shown[0].detail), (MAX_QUEUE_LEN, "5"));
    assert!(warning.unwrap().contains("no state folder"));
    assert!(feed.problems()[0].message.contains("being dropped"));
}
