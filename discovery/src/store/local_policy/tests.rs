//! Tests of `policy.toml` under hand edits, damage and restarts.
//!
//! Each test has a temporary folder, and restarts by opening that folder with a new feed.

use std::fs;

use futures::FutureExt;

use super::*;
use crate::feed::testing::listed;
use crate::testing::in_time;

const BLUE: &str = "format = 1\r\n[services.Shop]\r\nColor-Live-Pool = 'blue'\r\n";

fn keys<const N: usize>(pairs: [(&str, &str); N]) -> PolicyKeys {
    pairs.map(|(k, v)| (k.to_owned(), v.to_owned())).into()
}

async fn set_split(policy: &LocalPolicy) -> Result<PolicyKeys, WriteError> {
    let edit = |stored: &mut PolicyKeys| {
        stored.extend(keys([("split", "blue=1")]));
        Ok(())
    };
    policy.update_policy("SHOP", edit).await
}

async fn next_keys(feed: &Feed) -> PolicyKeys {
    in_time(feed.changes()).await.policies["shop"].clone()
}

#[tokio::test]
async fn a_write_keeps_a_hand_edit_and_survives_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let policy = LocalPolicy::start(&Feed::default(), Some(folder.path()));
    fs::write(folder.path().join("policy.toml"), BLUE).unwrap();
    let both = keys([("color-live-pool", "blue"), ("split", "blue=1")]);
    assert_eq!(set_split(&policy).await.unwrap(), both);

    let feed = Feed::default();
    let _restarted = LocalPolicy::start(&feed, Some(folder.path()));
    assert_eq!(next_keys(&feed).await, both);
}

#[tokio::test]
async fn hand_edits_apply_but_a_broken_file_changes_nothing() {
    let (folder, feed) = (tempfile::tempdir().unwrap(), Feed::default());
    let path = folder.path().join("policy.toml");
    let policy = LocalPolicy::start(&feed, Some(folder.path()));
    fs::write(&path, BLUE).unwrap();
    assert_eq!(next_keys(&feed).await, keys([("color-live-pool", "blue")]));

    for (broken, cause) in [
        ("", "missing field"),
        ("format = 1\n[service.shop]", "line 2"),
        ("format = 1\n[services.shop]\nlive = 'green'", "none of"),
    ] {
        fs::write(&path, broken).unwrap();
        listed(&feed, cause).await;
        assert!(matches!(
            set_split(&policy).await,
            Err(WriteError::Store(_))
        ));
        assert_eq!(fs::read_to_string(&path).unwrap(), broken);
        assert_eq!(policy.store.lock().await.written().len(), 1);
    }

    fs::write(&path, "format = 1").unwrap();
    assert_eq!(next_keys(&feed).await, keys([]));
    assert_eq!(feed.problems(), []);
}

const GREEN: &str = "format = 1\n\n[services.shop]\ncolor-live-pool = \"green\"\n";

fn start(folder: &Path) -> (Feed, LocalPolicy) {
    let (feed, colors) = (Feed::default(), watch::channel(Colors::default()).1);
    let policy = LocalPolicy::start_with_colors(&feed, Some(folder), colors);
    (feed, policy)
}

#[tokio::test]
async fn a_file_that_is_cut_anywhere_keeps_the_live_color_at_the_next_start() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("policy.toml");
    fs::write(&path, GREEN).unwrap();
    drop(start(folder.path()));
    for len in 0..GREEN.trim_end().len() {
        fs::write(&path, &GREEN[..len]).unwrap();
        let (feed, policy) = start(folder.path());
        assert_eq!(next_keys(&feed).await, keys([("color-live-pool", "green")]));
        assert_eq!(feed.problems()[0].kind, "state-file");
        assert!(set_split(&policy).await.is_err());
        assert_eq!(fs::read_to_string(&path).unwrap(), GREEN[..len]);
    }

    fs::write(&path, "format = 1\n# cleared\n").unwrap();
    let (feed, policy) = start(folder.path());
    assert_eq!(feed.problems(), []);
    assert_eq!(
        set_split(&policy).await.unwrap(),
        keys([("split", "blue=1")])
    );
}

#[tokio::test]
async fn a_missing_file_keeps_the_policy_until_a_write_brings_it_back() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("policy.toml");
    fs::write(&path, GREEN).unwrap();
    drop(start(folder.path()));
    fs::remove_file(&path).unwrap();

    let (feed, policy) = start(folder.path());
    assert_eq!(next_keys(&feed).await, keys([("color-live-pool", "green")]));
    listed(&feed, "is missing").await;
    set_split(&policy).await.unwrap();
    assert!(fs::read_to_string(&path).unwrap().starts_with(GREEN));
    assert_eq!(feed.problems(), []);
}

#[tokio::test]
async fn a_bad_file_with_no_backup_delivers_nothing_until_it_is_mended() {
    for bad in [String::new(), GREEN.replace("green", "gren")] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("policy.toml");
        fs::write(&path, bad).unwrap();
        let (feed, _policy) = start(folder.path());
        feed.set_loaded(crate::model::Source::Registry);
        listed(&feed, "no last good policy").await;
        assert!(feed.changes().now_or_never().is_none());

        fs::write(&path, GREEN).unwrap();
        assert_eq!(next_keys(&feed).await, keys([("color-live-pool", "green")]));
    }
}

#[tokio::test]
async fn a_hand_edit_during_a_write_is_kept_and_the_write_fails() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("policy.toml");
    let (_feed, policy) = start(folder.path());
    let edit = |stored: &mut PolicyKeys| {
        fs::write(&path, GREEN).unwrap();
        stored.extend(keys([("split", "blue=1")]));
        Ok(())
    };
    let error = policy.update_policy("shop", edit).await.unwrap_err();
    assert!(error.to_string().contains("try again"), "{error}");
    assert_eq!(fs::read_to_string(&path).unwrap(), GREEN);
}
