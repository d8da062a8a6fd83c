//! Instances that have left the catalog, until their last request has ended.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tagway_config::{PoolName, Problem};
use tagway_engine::upstream::{Endpoint, EndpointKey};

use super::{Service, Snapshot};

const STEP: Duration = Duration::from_millis(50);
/// With no `shutdown_delay`, an instance dies just before its deregistration reaches us.
const NOTICE_LAG: Duration = Duration::from_secs(1);
const LIST_FOR: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone)]
pub struct Draining {
    pub service: Arc<str>,
    pub pool: PoolName,
    pub endpoint: Arc<Endpoint>,
    pub since: Instant,
}

#[derive(Debug, Default)]
pub struct Drains(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    draining: Vec<Draining>,
    /// The latest instance of each service to die too soon, and when.
    too_soon: BTreeMap<Arc<str>, (Problem, Instant)>,
}

impl Drains {
    pub fn list(&self) -> Vec<Draining> {
        self.0.lock().draining.clone()
    }

    pub fn problems(&self, now: Instant) -> Vec<Problem> {
        let state = self.0.lock();
        let recent = state
            .too_soon
            .values()
            .filter(|(_, seen)| now < *seen + LIST_FOR);
        recent.map(|(problem, _)| problem.clone()).collect()
    }

    /// Starts draining the instances of `old` that have left `new`, or that Nomad is stopping.
    pub(super) fn begin(&self, old: &Service, new: Option<&Service>, now: Instant) {
        let listed: HashMap<&EndpointKey, bool> = new
            .into_iter()
            .flat_map(Service::endpoints)
            .map(|(member, endpoint)| (&endpoint.key, member.instance.stopping))
            .collect();
        let draining = &mut self.0.lock().draining;
        for (member, endpoint) in old.endpoints() {
            let leaves = listed
                .get(&endpoint.key)
                .is_none_or(|stopping| *stopping && !member.instance.stopping);
            if leaves {
                // A stopping instance may have served until now, so its time starts afresh.
                draining.retain(|drain| !Arc::ptr_eq(&drain.endpoint, endpoint));
                endpoint.retire();
                draining.push(Draining {
                    service: old.name.clone(),
                    pool: member.pool.clone(),
                    endpoint: endpoint.clone(),
                    since: now,
                });
            }
        }
    }

    /// Ends the drains that are done or overdue, and says when to look again.
    pub(super) fn advance(&self, snapshot: &Snapshot, now: Instant) -> Option<Instant> {
        let State { draining, too_soon } = &mut *self.0.lock();
        let timeout = snapshot.config.traffic.drain_timeout;
        draining.retain(|drain| {
            // Read first: a request reports a break before it stops counting as in flight.
            let in_flight = drain.endpoint.in_flight();
            if let Some(problem) = drain.died_too_soon() {
                tracing::warn!(kind = problem.kind, "{problem}");
                too_soon.retain(|_, (_, seen)| now < *seen + LIST_FOR);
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
        (!draining.is_empty()).then(|| now + STEP)
    }
}

impl Draining {
    fn died_too_soon(&self) -> Option<Problem> {
        let died = self
            .endpoint
            .take_last_break()
            .filter(|at| *at + NOTICE_LAG >= self.since)?;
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

    /// An instance that is still registered, or is again, keeps its streams.
    fn is_listed(&self, snapshot: &Snapshot) -> bool {
        let service = snapshot.services.get(&self.service);
        service.is_some_and(|service| service.endpoints().any(|(_, e)| e.key == self.endpoint.key))
    }
}
