//! Metrics and logs: counters, latency histograms, rollout statistics, the access log and the event
//! log.
//!
//! Requests record into these types, and the control plane reads them.

mod access;
mod asset_fallback;
mod cause;
mod cohort;
mod counters;
mod histogram;
mod log;
mod meter;
mod spool;
pub mod traces;

pub use access::{AccessLog, FailedAttempt, RequestRecord};
pub use asset_fallback::{AssetFallback, AssetOutcome};
pub use cause::{Cause, CauseCounts};
pub use cohort::{CohortCounts, CohortStats, Observation};
pub use counters::{Count, Counters};
pub use histogram::{Durations, Histogram};
pub use log::Log;
pub use meter::{Meter, Reading};

/// A duration in milliseconds, truncated to the microsecond so that it prints short.
pub fn milliseconds(duration: std::time::Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}
