//! A timeout for this crate's unit tests, so that a test fails instead of hanging.
//! The helpers that need a feed are in `feed/testing.rs`.

use std::time::Duration;

pub(crate) async fn in_time<T>(future: impl Future<Output = T>) -> T {
    let limited = tokio::time::timeout(Duration::from_secs(20), future);
    limited.await.expect("waited too long")
}
