//! Checks that the store keys and records of version 0.1.0 are still read.
//!
//! If the keys changed, an upgrade would order every certificate again.

use std::path::Path;

use tagway_config::{Config, Overrides};
use tagway_discovery::{Record, SharedStore};

use super::StoreKeys;
use super::host::{Host, HostRecord};

const LONG_HOST: &str = "a-name-that-is-too-long-for-its-key.eu.shop.test";

/// The keys of the directory that the fixtures were recorded with.
pub(super) fn released_keys() -> StoreKeys {
    let table = "[acme]\ndirectory = 'https://127.0.0.1:19443/dir'\n\
                 domains = ['shop.test']\naccept_terms = true";
    let mut flags = Overrides::default();
    flags.listen_tls = Some(vec!["127.0.0.1:0".parse().unwrap()]);
    let config = Config::parse("", table, &flags).unwrap();
    StoreKeys::of(&config.acme.unwrap())
}

pub(super) async fn released_record<T: Record>(key: &str) -> T {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let state = root.join("../tests/fixtures/format-1/local/state");
    // A read writes a backup beside the record, so it is given a copy.
    let copy = tempfile::tempdir().unwrap();
    let record = format!("shared/tagway-secrets/{key}.json");
    let target = copy.path().join(&record);
    std::fs::create_dir_all(target.parent().unwrap()).unwrap();
    std::fs::copy(state.join(&record), target).unwrap();
    let store = SharedStore::local(Some(copy.path()), "tagway-secrets");
    store.get(key).await.unwrap().expect(key).0
}

#[test]
fn keys_are_the_released_ones() {
    let keys = released_keys();
    for (key, name) in [
        (keys.account(), "account"),
        (keys.lock(), "lock"),
        (keys.challenge(), "challenge"),
        (
            keys.host("www.shop.test"),
            "hosts/www_shop_test-f76280fd79b1ff95",
        ),
        (
            keys.host(LONG_HOST),
            "hosts/a-name-that-is-too-long-for-its-key_eu_s-f62a710bd378bfd2",
        ),
    ] {
        assert_eq!(key, format!("acme/b1790404371d7f90/{name}"));
    }
}

#[tokio::test]
async fn the_released_record_of_a_certificate_is_read() {
    let record: HostRecord = released_record(&released_keys().host("www.shop.test")).await;
    assert_eq!((record.attempts, record.retry_at), (0, 0));
    assert_eq!(record.failure, None);
    let certificate = Host::parse(record).unwrap().certificate.unwrap();
    assert_eq!(certificate.hosts, ["www.shop.test"]);
}

#[tokio::test]
async fn the_released_record_of_a_failed_order_is_read() {
    let record: HostRecord = released_record(&released_keys().host(LONG_HOST)).await;
    assert_eq!((&*record.name, record.attempts), (LONG_HOST, 1));
    assert_eq!(
        (record.began, record.retry_at),
        (1_798_275_609, 1_798_275_729)
    );
    assert!(record.pair.is_none());
    let failure = record.failure.unwrap();
    assert!(
        failure.starts_with("the CA could not validate it"),
        "{failure}"
    );
}
