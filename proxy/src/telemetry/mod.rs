//! Metrics and logs.

mod access;
mod arm;
mod counters;
mod histogram;
mod log;
mod metrics;
mod spool;

pub use access::{AccessLog, Progress, Visit};
pub use arm::{Arm, Observation, Tally};
pub use counters::{Count, Counters};
pub use histogram::{Durations, Histogram};
pub use log::Log;
pub use metrics::Exposition;

/// To the microsecond, so that it prints short.
pub fn milliseconds(duration: std::time::Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}
