//! Lists `service-gone` for a service that has left the catalog while requests for it still come.
//!
//! Once a second, this compares each departure's count of missed requests with its last reading.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::Problem;
use tagway_discovery::ProblemReporter;

use crate::clock;
use crate::control::{Departure, SnapshotStore};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A deploy may leave a service without an instance for a moment, and requests wait that out.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
/// After this long, a first request is more likely a stray than the service's usual traffic.
const MAX_ABSENCE: Duration = Duration::from_secs(3600);
/// The problem clears after this long without a request.
const QUIET_PERIOD: Duration = Duration::from_secs(30);

/// Runs until the task is dropped.
pub async fn report_gone_services(snapshots: Arc<SnapshotStore>, problems: ProblemReporter) {
    let key = |service: &str| format!("service-gone {service}");
    let mut demands = BTreeMap::<Arc<str>, Demand>::new();
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let mut earlier = std::mem::take(&mut demands);
        for departure in snapshots.departures.list() {
            let service = &departure.service;
            let mut demand = earlier
                .remove(service)
                .filter(|demand| demand.left_at == departure.at)
                .unwrap_or_else(|| Demand::new(departure.at));
            let is_wanted = demand.update(departure.missed_requests.get(), clock::now());
            let known = snapshots.load().services.get(service).cloned();
            let in_maintenance = known.is_some_and(|it| it.policy.maintenance.is_some());
            let is_missed = is_wanted && departure.had_traffic && !in_maintenance;
            let problem = is_missed.then(|| problem(&departure));
            problems.set(&key(service), problem);
            demands.insert(service.clone(), demand);
        }
        for service in earlier.keys() {
            problems.set(&key(service), None);
        }
    }
}

fn problem(departure: &Departure) -> Problem {
    let message = format!(
        "its last instance left the catalog at {}, and requests for it still come and fail; start it again, or send its clients elsewhere",
        departure.time_text()
    );
    Problem::new("service-gone", message).in_service(&departure.service)
}

/// Decides whether requests still come for one departed service.
struct Demand {
    left_at: Instant,
    missed_requests: u64,
    last_request: Option<Instant>,
    /// Grows to twice the longest gap between requests, so that sparse requests do not make the
    /// problem flap.
    quiet_period: Duration,
}

impl Demand {
    fn new(left_at: Instant) -> Self {
        Self {
            left_at,
            missed_requests: 0,
            last_request: None,
            quiet_period: QUIET_PERIOD,
        }
    }

    /// Takes the count of missed requests, and returns whether the service is still wanted.
    fn update(&mut self, missed_requests: u64, now: Instant) -> bool {
        if missed_requests > self.missed_requests {
            self.missed_requests = missed_requests;
            let gap = now - self.last_request.unwrap_or(self.left_at);
            if gap < MAX_ABSENCE {
                if self.last_request.is_some() {
                    self.quiet_period = self.quiet_period.max(2 * gap);
                }
                self.last_request = Some(now);
            }
        }
        let is_recent = |last| now - last < self.quiet_period;
        now - self.left_at >= GRACE_PERIOD && self.last_request.is_some_and(is_recent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which the problem is raised or cleared, for requests at these seconds.
    fn changes(requests: &[u64]) -> Vec<u64> {
        let left_at = Instant::now();
        let (mut demand, mut was_wanted) = (Demand::new(left_at), false);
        let mut has_changed = |second: &u64| {
            let missed = requests.iter().filter(|at| *at <= second).count();
            let is_wanted = demand.update(missed as u64, left_at + Duration::from_secs(*second));
            std::mem::replace(&mut was_wanted, is_wanted) != is_wanted
        };
        (0..5000).filter(|second| has_changed(second)).collect()
    }

    #[test]
    fn a_service_is_wanted_while_its_requests_come() {
        assert_eq!(changes(&[]), [0; 0]);
        assert_eq!(changes(&[0, 1, 5, 10]), [2, 40]);
        assert_eq!(changes(&[4000]), [0; 0]);
        assert_eq!(changes(&[10, 70, 130, 190, 250]), [10, 40, 70, 370]);
    }
}
