//! Waiting on conditions. The deadline only ends a test that has failed; it measures nothing.

use std::fmt::Debug;
use std::time::Duration;

use tokio::time::{sleep, timeout};

const DEADLINE: Duration = Duration::from_secs(45);
const PAUSE: Duration = Duration::from_millis(10);

/// `what` finishes the sentence "waiting for ...".
pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(DEADLINE, future)
        .await
        .unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually_some(what, async || holds().await.then_some(())).await;
}

pub async fn eventually_some<T>(what: &str, attempt: impl AsyncFnMut() -> Option<T>) -> T {
    in_time(what, poll(attempt)).await
}

/// Shows the last value seen if it fails.
pub async fn eventually_eq<T, E>(what: &str, mut observe: impl AsyncFnMut() -> T, expected: E)
where
    T: PartialEq<E> + Debug,
    E: Debug,
{
    let mut last = None;
    let matched = poll(async || (*last.insert(observe().await) == expected).then_some(()));
    if timeout(DEADLINE, matched).await.is_err() {
        panic!("gave up waiting for {what} to be {expected:?}: last saw {last:?}");
    }
}

async fn poll<T>(mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    loop {
        if let Some(value) = attempt().await {
            return value;
        }
        sleep(PAUSE).await;
    }
}
