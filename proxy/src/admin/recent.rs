//! The JSON documents for a service's, a pool's or an instance's recent traffic, and for an
//! ejection. `views.rs` puts them in their places.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tagway_engine::telemetry::milliseconds;
use tagway_engine::upstream::EjectionRecord;
use utoipa::ToSchema;

use crate::monitor::RecentTraffic;

/// The requests that ended in about the last ten seconds. A TCP connection counts when it is made.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct RecentTrafficView {
    /// The length of the period, which is shorter if the traffic has just begun.
    pub seconds: f64,
    pub requests: u64,
    /// Requests per second.
    pub rate: f64,
    pub errors: u64,
    /// The errors by their cause, such as `connection refused` or `status 500`.
    pub errors_by_cause: BTreeMap<String, u64>,
    /// The median time until a response's head or a failure.
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
}

impl From<RecentTraffic> for RecentTrafficView {
    fn from(traffic: RecentTraffic) -> Self {
        let errors = traffic.errors.values().sum();
        // A request that ends during a reading may have its error counted a second early.
        let requests = traffic.latency.count().max(errors);
        let by_cause = traffic.errors.iter();
        Self {
            seconds: traffic.seconds as f64,
            requests,
            rate: requests as f64 / traffic.seconds as f64,
            errors,
            errors_by_cause: by_cause
                .map(|(cause, count)| (cause.to_string(), *count))
                .collect(),
            p50_ms: traffic.latency.quantile(0.5).map(milliseconds),
            p99_ms: traffic.latency.quantile(0.99).map(milliseconds),
        }
    }
}

/// Why and when an instance was ejected.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct EjectionView {
    pub cause: String,
    /// In RFC 3339 format.
    pub time: String,
}

impl From<EjectionRecord> for EjectionView {
    fn from(ejection: EjectionRecord) -> Self {
        Self {
            cause: ejection.cause.to_string(),
            time: humantime::format_rfc3339_millis(ejection.time).to_string(),
        }
    }
}
