//! Remembers for a while that tagway has been behind Consul.
//!
//! Cursors, watches and leases record each sign of lag, and the follower lists `source-lagging`
//! from it. The notice outlasts the last sign, so that the problem does not flap.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// How long the notice stays after the last sign of lag.
const NOTICE_DURATION: Duration = Duration::from_secs(10);

/// The cause of the latest lag, which expires after [`NOTICE_DURATION`].
#[derive(Debug, Default)]
pub(super) struct LagNotice(Mutex<Option<LagEpisode>>);

#[derive(Debug)]
struct LagEpisode {
    /// The first cause. Later ones do not replace it, since each new message is logged.
    cause: String,
    last_seen: Instant,
}

impl LagNotice {
    pub fn record(&self, cause: String) {
        let cause = self.cause().unwrap_or(cause);
        let last_seen = Instant::now();
        *self.0.lock() = Some(LagEpisode { cause, last_seen });
    }

    pub fn cause(&self) -> Option<String> {
        let episode = self.0.lock();
        let current = episode
            .as_ref()
            .filter(|it| it.last_seen.elapsed() < NOTICE_DURATION);
        current.map(|episode| episode.cause.clone())
    }
}
