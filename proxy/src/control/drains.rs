//! Tracks each instance that has left the catalog, until its last request has ended.
//!
//! The reconciler begins drains after each swap, and polls them while there are any. A drain that
//! outlasts `drain_timeout` has its connections cut. `tagway drain` is a separate thing: it edits
//! the service's policy.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tagway_config::{PoolName, Problem};
use tagway_engine::upstream::{Endpoint, EndpointKey};

use super::{Service, Snapshot};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A connection that broke this long before the drain began still counts: with no `shutdown_delay`,
/// an instance dies just before its deregistration arrives.
const DEREGISTRATION_LAG: Duration = Duration::from_secs(1);
/// How long a `short-shutdown-delay` problem stays listed.
const PROBLEM_LIFETIME: Duration = Duration::from_secs(3600);

/// An instance that has left or is stopping, and may still have requests in flight.
#[derive(Debug, Clone)]
pub struct DrainingInstance {
    pub service: Arc<str>,
    pub pool: PoolName,
    pub endpoint: Arc<Endpoint>,
    pub since: Instant,
}

/// The drains of all services. The reconciler writes them, and the admin API reads them.
#[derive(Debug, Default)]
pub struct Drains(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    draining: Vec<DrainingInstance>,
    /// For each service, the latest instance that died with requests in flight, and when that was
    /// seen.
    too_soon: BTreeMap<Arc<str>, (Problem, Instant)>,
}

impl Drains {
    pub fn list(&self) -> Vec<DrainingInstance> {
        self.0.lock().draining.clone()
    }

    pub fn problems(&self, now: Instant) -> Vec<Problem> {
        let state = self.0.lock();
        let recent = state
            .too_soon
            .values()
            .filter(|(_, seen)| now < *seen + PROBLEM_LIFETIME);
        recent.map(|(problem, _)| problem.clone()).collect()
    }

    /// Starts draining the instances of `old` that have left `new`, or that Nomad is stopping.
    pub(super) fn begin(&self, old: &Service, new: Option<&Service>, now: Instant) {
        for (instance, endpoint) in new.into_iter().flat_map(Service::endpoints) {
            endpoint.set_drained_by_hand(instance.drained);
        }
        let is_stopping: HashMap<&EndpointKey, bool> = new
            .into_iter()
            .flat_map(Service::endpoints)
            .map(|(instance, endpoint)| (&endpoint.key, instance.registration.stopping))
            .collect();
        let draining = &mut self.0.lock().draining;
        for (instance, endpoint) in old.endpoints() {
            let leaves = is_stopping
                .get(&endpoint.key)
                .is_none_or(|stopping| *stopping && !instance.registration.stopping);
            if leaves {
                // A stopping instance may have served until now, so its time starts afresh.
                draining.retain(|drain| !Arc::ptr_eq(&drain.endpoint, endpoint));
                endpoint.retire();
                draining.push(DrainingInstance {
                    service: old.name.clone(),
                    pool: instance.pool.clone(),
                    endpoint: endpoint.clone(),
                    since: now,
                });
            }
        }
    }

    /// Ends the drains that are done or overdue. Returns when to check again, if any are left.
    pub(super) fn advance(&self, snapshot: &Snapshot, now: Instant) -> Option<Instant> {
        let State { draining, too_soon } = &mut *self.0.lock();
        let timeout = snapshot.config.traffic.drain_timeout;
        draining.retain(|drain| {
            // The count is read first, since a request reports a broken connection before it stops
            // counting as in flight.
            let in_flight = drain.endpoint.in_flight();
            if let Some(problem) = drain.died_too_soon() {
                tracing::warn!(kind = problem.kind, "{problem}");
                too_soon.retain(|_, (_, seen)| now < *seen + PROBLEM_LIFETIME);
                too_soon.insert(drain.service.clone(), (problem, now));
            }
            let overdue = now >= drain.since + timeout;
            if in_flight > 0 && overdue && !drain.is_listed(snapshot) {
                let (service, instance) = (&*drain.service, &drain.endpoint.key.id);
                tracing::warn!(
                    service,
                    instance,
                    in_flight,
                    "the drain timeout cuts requests off"
                );
                drain.endpoint.sockets.cut();
            }
            in_flight > 0 && !overdue
        });
        (!draining.is_empty()).then(|| now + POLL_INTERVAL)
    }
}

impl DrainingInstance {
    /// The problem to list if a request's connection has broken during the drain.
    fn died_too_soon(&self) -> Option<Problem> {
        let died = self
            .endpoint
            .take_last_break()
            .filter(|at| *at + DEREGISTRATION_LAG >= self.since)?;
        let message = format!(
            "it died {:.1}s after it began to drain, with requests in flight: its shutdown_delay is too short, and must outlast its longest request",
            died.saturating_duration_since(self.since).as_secs_f64()
        );
        let problem = Problem::new("short-shutdown-delay", message);
        Some(
            problem
                .in_service(&self.service)
                .on_instance(&self.endpoint.key.id),
        )
    }

    /// Whether the instance is still registered, or is again. If so, its connections are not cut.
    fn is_listed(&self, snapshot: &Snapshot) -> bool {
        let service = snapshot.services.get(&self.service);
        service.is_some_and(|service| service.endpoints().any(|(_, e)| e.key == self.endpoint.key))
    }
}
