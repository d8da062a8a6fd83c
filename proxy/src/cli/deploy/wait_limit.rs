//! What ends a wait before its verdict: a signal, `--timeout`, or a server that stays away.

use std::time::{Duration, Instant};

use humantime::format_duration;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::warn;

/// Long enough for a restart of tagway, or for Nomad to elect a leader.
const OUTAGE_LIMIT: Duration = Duration::from_secs(120);

/// Cuts a wait short. While it exists, SIGINT and SIGTERM do not end the process.
pub struct WaitLimit {
    started: Instant,
    timeout: Option<Duration>,
    interrupt: Signal,
    terminate: Signal,
}

impl WaitLimit {
    pub fn new(timeout: Option<Duration>) -> std::io::Result<Self> {
        Ok(Self {
            started: Instant::now(),
            timeout,
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    /// Runs `wait` to its end, or returns why it was cut short.
    pub async fn run<T>(&mut self, wait: impl Future<Output = T>) -> Result<T, WaitAborted> {
        let timeout = self.timeout.unwrap_or(Duration::MAX);
        let left = timeout.saturating_sub(self.started.elapsed());
        tokio::select! {
            outcome = tokio::time::timeout(left, wait) => outcome.map_err(|_| WaitAborted::Timeout(timeout)),
            _ = self.interrupt.recv() => Err(WaitAborted::Signal),
            _ = self.terminate.recv() => Err(WaitAborted::Signal),
        }
    }
}

/// Why a wait was cut short.
#[derive(Debug, thiserror::Error)]
pub enum WaitAborted {
    #[error("the wait was interrupted")]
    Signal,
    #[error("the wait timed out after {}", format_duration(*.0))]
    Timeout(Duration),
}

/// A run of failed reads.
#[derive(Default)]
pub struct Outage {
    since: Option<Instant>,
}

impl Outage {
    /// Turns a failed read into `None`, until reads have failed for too long.
    pub fn tolerate<T>(&mut self, read: anyhow::Result<T>) -> anyhow::Result<Option<T>> {
        let error = match read {
            Ok(value) => {
                self.since = None;
                return Ok(Some(value));
            }
            Err(error) => error,
        };
        let limit = format_duration(OUTAGE_LIMIT);
        match self.since {
            None => {
                warn(&format!("{error:#}; trying again for up to {limit}"));
                self.since = Some(Instant::now());
            }
            Some(since) if since.elapsed() > OUTAGE_LIMIT => {
                return Err(error.context(format!("nothing could be read for {limit}")));
            }
            Some(_) => {}
        }
        Ok(None)
    }
}
