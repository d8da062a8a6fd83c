//! Remembers for a while that tagway has been behind Consul, so that the problem does not flap.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// How long the notice stays after the last sign of lag.
const LINGER: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct LagNotice(Mutex<Option<Episode>>);

#[derive(Debug)]
struct Episode {
    /// The first cause. Later ones do not replace it, since each new message is logged.
    cause: String,
    last_seen: Instant,
}

impl LagNotice {
    pub fn note(&self, cause: String) {
        let cause = self.cause().unwrap_or(cause);
        let last_seen = Instant::now();
        *self.0.lock() = Some(Episode { cause, last_seen });
    }

    pub fn cause(&self) -> Option<String> {
        let episode = self.0.lock();
        let current = episode
            .as_ref()
            .filter(|it| it.last_seen.elapsed() < LINGER);
        current.map(|episode| episode.cause.clone())
    }
}
