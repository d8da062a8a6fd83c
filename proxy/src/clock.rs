//! The control plane's two clocks: a monotonic one for deadlines, and the wall clock for times that
//! replicas share. Code that the simulation runs reads the time here, so that the simulation can
//! set both.

use std::time::{Instant, SystemTime, UNIX_EPOCH};

#[cfg(test)]
thread_local! {
    /// Stands in for the wall clock on a thread that runs a simulation.
    pub static SIMULATED_UNIX_MILLIS: std::cell::Cell<Option<u64>> = const { std::cell::Cell::new(None) };
}

/// The monotonic time by Tokio's clock, which Tokio's timers follow too.
pub fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// The wall clock, which replicas share.
pub fn unix_millis() -> u64 {
    #[cfg(test)]
    if let Some(simulated) = SIMULATED_UNIX_MILLIS.get() {
        return simulated;
    }
    let since = SystemTime::now().duration_since(UNIX_EPOCH);
    since.unwrap_or_default().as_millis() as u64
}
