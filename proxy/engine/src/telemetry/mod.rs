//! Metrics and logs.

mod access;
mod cohort;
mod counters;
mod histogram;
mod log;
mod spool;

pub use access::{AccessLog, RequestRecord};
pub use cohort::{CohortCounts, CohortStats, Observation};
pub use counters::{Count, Counters};
pub use histogram::{Durations, Histogram};
pub use log::Log;

/// To the microsecond, so that it prints short.
pub fn milliseconds(duration: std::time::Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}
