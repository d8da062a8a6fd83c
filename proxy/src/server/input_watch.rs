//! Notices changes to the files and folders that a config was loaded from.
//!
//! The files are polled. They may be many, in folders that come and go or behind swapped symlinks,
//! and a poll also tells when a writer has finished.

use std::time::Duration;

use tagway_config::InputFiles;

/// A change counts once the files have looked the same at two polls in a row.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Waits until the files differ from `loaded` and have come to rest. Cancelling loses no change.
pub async fn changed(loaded: &InputFiles) {
    if loaded.is_empty() {
        return std::future::pending().await;
    }
    let mut previous = loaded.clone();
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let paths = loaded.clone();
        // A network file system may block.
        let Ok(now) = tokio::task::spawn_blocking(move || paths.now()).await else {
            continue;
        };
        if now != *loaded && now == previous {
            return;
        }
        previous = now;
    }
}
