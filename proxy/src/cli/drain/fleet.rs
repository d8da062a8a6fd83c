//! Decides, from each poll of `/v1/drains`, which replicas a drain still waits for.
//!
//! A replica has confirmed once it routes by the drained lists that the store had when the wait
//! began, or by later ones, and has nothing in flight to the instances. Nothing here does I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use crate::admin::{DrainedView, FleetDrainsView, ReplicaDrainsView};
use crate::replicas::{InFlight, REPORT_ALLOWANCE};

/// Where one replica stands. The names appear in the output of `--json`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Confirmed,
    /// The replica routes by the drain, and still has requests to an instance.
    Busy,
    /// The replica has not confirmed, and still has time to.
    Pending,
    /// The replica was responding, but has not confirmed in time or has gone silent since.
    Unconfirmed,
    /// The replica was not responding even before the wait.
    NotResponding,
}

#[derive(Serialize)]
pub struct Standing {
    pub name: String,
    pub state: State,
    pub in_flight: usize,
    /// When in the wait the replica was first seen to respond.
    #[serde(skip)]
    alive_since: Option<Duration>,
}

/// The state of a wait for all replicas. Times count from the start of the wait.
#[derive(Default)]
pub struct FleetWait {
    /// The versions of the drained lists that replicas must reach.
    wanted: Option<BTreeMap<String, u64>>,
    /// By the id of the process.
    standings: BTreeMap<String, Standing>,
    pub warnings: Vec<String>,
    /// When the list was last read in full, and whether the latest poll failed to.
    last_read: Duration,
    is_stale: bool,
    is_settling: bool,
}

impl FleetWait {
    pub fn update(&mut self, view: FleetDrainsView, instances: &[DrainedView], now: Duration) {
        self.warnings = view.warnings;
        self.is_stale = !view.fresh;
        if self.is_stale {
            return;
        }
        self.last_read = now;
        // No write marks a deregistration, so records get time to show the requests that it left.
        self.is_settling =
            instances.iter().any(|it| it.deregistered) && now.as_secs_f64() < view.report_seconds;
        let wanted = self.wanted.get_or_insert(view.versions);
        // A replica that has stopped has removed its record, and is not waited for.
        let mut before = std::mem::take(&mut self.standings);
        for replica in view.replicas {
            let known = before.remove(&replica.id);
            let alive_since = known.and_then(|known| known.alive_since);
            let alive_since = alive_since.or(replica.responding.then_some(now));
            let in_flight = requests_to(&replica, instances);
            let routes_by = |instance: &DrainedView| {
                let version = replica.versions.get(&instance.service);
                let is_recent = instance.deregistered || version >= wanted.get(&instance.service);
                version.is_some() && is_recent
            };
            let state = match alive_since {
                None => State::NotResponding,
                Some(since) if !instances.iter().all(routes_by) => {
                    if now < since + REPORT_ALLOWANCE {
                        State::Pending
                    } else {
                        State::Unconfirmed
                    }
                }
                Some(_) if in_flight == 0 => State::Confirmed,
                Some(_) if replica.responding => State::Busy,
                Some(_) => State::Unconfirmed,
            };
            let standing = Standing {
                name: replica.name,
                state,
                in_flight,
                alive_since,
            };
            self.standings.insert(replica.id, standing);
        }
    }

    /// Whether more waiting would tell nothing new.
    pub fn is_over(&self, now: Duration) -> bool {
        if self.is_stale {
            return now >= self.last_read + REPORT_ALLOWANCE;
        }
        !self.is_settling && self.awaited().is_empty()
    }

    /// Describes each replica that is still waited for.
    pub fn awaited(&self) -> Vec<String> {
        let describe = |it: &Standing| match it.state {
            State::Busy => Some(format!("{} ({} in flight)", it.name, it.in_flight)),
            State::Pending => Some(format!("{} (not confirmed yet)", it.name)),
            _ => None,
        };
        self.standings().into_iter().filter_map(describe).collect()
    }

    /// In order of name.
    pub fn standings(&self) -> Vec<&Standing> {
        let mut standings: Vec<_> = self.standings.values().collect();
        standings.sort_by_key(|it| &it.name);
        standings
    }

    pub fn names(&self, state: State) -> Vec<&str> {
        let standings = self.standings().into_iter();
        let matching = standings.filter(|it| it.state == state);
        matching.map(|it| it.name.as_str()).collect()
    }

    /// Why a wait that is over has not made sure of every replica that should be alive.
    pub fn failure(&self) -> Option<String> {
        if self.is_stale {
            return Some("could not ask the other replicas, since their list is unreadable".into());
        }
        let silent = self.names(State::Unconfirmed).join(", ");
        (!silent.is_empty()).then(|| format!("could not ask {silent}: no confirmation came"))
    }
}

fn requests_to(replica: &ReplicaDrainsView, instances: &[DrainedView]) -> usize {
    let is_awaited = |busy: &&InFlight| {
        instances.iter().any(|it| {
            // The node of a deregistered instance may be unknown.
            let is_on_node = it.node.is_empty() || it.node.eq_ignore_ascii_case(&busy.node);
            it.service == busy.service && it.id.eq_ignore_ascii_case(&busy.id) && is_on_node
        })
    };
    let awaited = replica.in_flight.iter().filter(is_awaited);
    awaited.fold(0, |sum, busy| sum.saturating_add(busy.requests))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// A replica that routes by `version` of both services' lists, with requests to `busy`.
    fn replica(name: &str, responding: bool, version: u64, busy: &[(&str, &str)]) -> Value {
        let in_flight = |(service, id): &(&str, &str)| json!({"service": service, "id": id, "node": "n1", "requests": 2});
        json!({
            "id": name, "name": name, "responding": responding, "is_self": false,
            "versions": {"shop": version, "blog": version},
            "in_flight": Vec::from_iter(busy.iter().map(in_flight)),
        })
    }

    /// Polls at `seconds`, in a wait for `a` of shop and `b` of blog. Returns whether it is over.
    fn poll(wait: &mut FleetWait, seconds: u64, latest: Option<u64>, replicas: &[Value]) -> bool {
        let instances = [("shop", "a"), ("blog", "b")].map(|(service, id)| {
            let view = json!({"service": service, "id": id, "node": "n1", "drained": true, "in_flight": 0});
            from_value(view).unwrap()
        });
        let version = latest.unwrap_or_default();
        let view = json!({
            "versions": {"shop": version, "blog": version}, "replicas": replicas,
            "fresh": latest.is_some(), "warnings": [], "report_seconds": 1.0,
        });
        let now = Duration::from_secs(seconds);
        wait.update(from_value(view).unwrap(), &instances, now);
        wait.is_over(now)
    }

    #[test]
    fn only_this_drain_or_a_later_one_confirms_and_requests_have_no_time_limit() {
        let wait = &mut FleetWait::default();
        let dead = replica("dead", false, 1, &[]);
        assert!(!poll(
            wait,
            0,
            Some(7),
            &[replica("x", true, 5, &[]), dead.clone()]
        ));
        assert_eq!(wait.awaited(), ["x (not confirmed yet)"]);
        let busy = replica("x", true, 7, &[("blog", "b"), ("shop", "other")]);
        assert!(!poll(wait, 500, Some(9), &[busy, dead.clone()]));
        assert_eq!(wait.awaited(), ["x (2 in flight)"]);
        assert!(poll(
            wait,
            501,
            Some(9),
            &[replica("x", true, 7, &[]), dead]
        ));
        assert_eq!(wait.failure(), None);
        assert_eq!(wait.names(State::NotResponding), ["dead"]);
    }

    #[test]
    fn a_replica_that_lags_or_falls_silent_fails_the_wait_and_one_that_stops_does_not() {
        let wait = &mut FleetWait::default();
        let busy = |name, responding| replica(name, responding, 7, &[("shop", "a")]);
        let lagging = replica("lagging", true, 5, &[]);
        let all = [lagging.clone(), busy("silent", true), busy("stopped", true)];
        assert!(!poll(wait, 0, Some(7), &all));
        assert!(poll(wait, 30, Some(7), &[lagging, busy("silent", false)]));
        assert!(wait.failure().unwrap().contains("ask lagging, silent:"));
    }

    #[test]
    fn an_unreadable_list_confirms_nothing() {
        let wait = &mut FleetWait::default();
        assert!(!poll(wait, 0, None, &[]));
        assert!(poll(wait, 10, None, &[]));
        assert!(wait.failure().is_some());
    }
}
