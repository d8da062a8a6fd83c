//! One service's recent traffic: a window for each pool and instance that has had any.
//!
//! Each second, [`ServiceTraffic::sample`] empties the service's meters into the windows, and tells
//! each pool's [`Judge`] which failures count against the pool.

use std::collections::{BTreeMap, BTreeSet};

use tagway_config::{PoolName, Problem};
use tagway_discovery::short_id;
use tagway_engine::telemetry::{Cause, Reading};

use super::failing::{Evidence, Judge, Subject};
use super::hang::{Silence, SlowestAnswer};
use super::window::{RecentTraffic, Second, Window};
use crate::control::Service;

/// Failures that retries hide count once they have occurred in this many seconds of a window. An
/// instance that stops just before it deregisters fails for less.
const MIN_HIDDEN_SECONDS: usize = 5;

/// The entries are boxed, since a map's node has room for eleven and most services need few.
#[derive(Default)]
pub struct ServiceTraffic {
    /// The key `None` is for the requests that reached no pool.
    pools: BTreeMap<Option<PoolName>, Box<PoolTraffic>>,
    /// By the incarnation of the instance's endpoint.
    instances: BTreeMap<u64, Box<InstanceTraffic>>,
    slowest_answer: SlowestAnswer,
}

#[derive(Default)]
struct PoolTraffic {
    window: Window,
    judge: Judge,
}

#[derive(Default)]
struct InstanceTraffic {
    window: Window,
    silence: Silence,
}

/// An instance that has had traffic lately.
struct Member<'a> {
    id: &'a str,
    pool: &'a PoolName,
    traffic: &'a InstanceTraffic,
}

impl ServiceTraffic {
    pub fn sample(&mut self, now: Second, service: &Service) {
        self.sample_instances(now, service);
        let members: Vec<_> = service
            .endpoints()
            .filter_map(|(instance, endpoint)| {
                Some(Member {
                    id: &instance.registration.id,
                    pool: &instance.pool,
                    traffic: self.instances.get(&endpoint.incarnation)?,
                })
            })
            .collect();
        let is_slow = self.slowest_answer.is_known(now);
        for (name, counters) in &service.counters {
            let reading = counters.meter.take();
            let is_member = |member: &&Member<'_>| Some(member.pool) == name.as_ref();
            let members: Vec<_> = members.iter().filter(is_member).collect();
            if reading.is_empty() && members.is_empty() && !self.pools.contains_key(name) {
                continue;
            }
            let pool = self.pools.entry(name.clone()).or_default();
            pool.window.add(now, &reading);
            let evidence = if pool.window.is_empty() && has_lasting_errors(&members) {
                hidden_evidence(now, &members)
            } else {
                evidence(now, &reading, &members, is_slow)
            };
            let subject = || subject(service, name.as_ref(), &members);
            pool.judge.add(now, &evidence, subject);
        }
        self.pools.retain(|name, pool| {
            service.counters.contains_key(name)
                && !(pool.window.is_empty() && pool.judge.is_empty())
        });
    }

    fn sample_instances(&mut self, now: Second, service: &Service) {
        let mut earlier = std::mem::take(&mut self.instances);
        for (_, endpoint) in service.endpoints() {
            let (reading, known) = (endpoint.meter.take(), earlier.remove(&endpoint.incarnation));
            if reading.is_empty() && known.is_none() {
                continue;
            }
            let mut instance = known.unwrap_or_default();
            instance.window.add(now, &reading);
            instance
                .silence
                .add(now, &reading, &mut self.slowest_answer);
            if !instance.window.is_empty() || !instance.silence.is_empty() {
                self.instances.insert(endpoint.incarnation, instance);
            }
        }
    }

    /// Whether there is nothing to remember.
    pub fn is_empty(&self, now: Second) -> bool {
        self.pools.is_empty() && self.instances.is_empty() && !self.slowest_answer.is_known(now)
    }

    pub fn problems(&self) -> impl Iterator<Item = (&Option<PoolName>, &Problem)> {
        let pools = self.pools.iter();
        pools.filter_map(|(name, pool)| Some((name, &pool.judge.notice.as_ref()?.problem)))
    }

    /// Whether a recent request to `pool` has found no instance.
    pub fn lacked_instance(&self, pool: &PoolName) -> bool {
        let pool = self.pools.get(&Some(pool.clone()));
        pool.is_some_and(|pool| pool.window.errors_of(Cause::NoHealthyInstance) > 0)
    }

    /// The service's requests, as their clients saw them.
    pub fn total(&self) -> Option<RecentTraffic> {
        RecentTraffic::of(self.pools.values().map(|pool| &pool.window))
    }

    /// One pool's requests, as their clients saw them.
    pub fn of_pool(&self, pool: &PoolName) -> Option<RecentTraffic> {
        RecentTraffic::of([&self.pools.get(&Some(pool.clone()))?.window])
    }

    /// The attempts on the endpoint with this incarnation.
    pub fn of_endpoint(&self, incarnation: u64) -> Option<RecentTraffic> {
        RecentTraffic::of([&self.instances.get(&incarnation)?.window])
    }
}

/// Whether this cause shows a failing pool by itself. Other problems tell of a shut route and of a
/// route with no instance, a drain's end is intended, and a client may give up for its own reasons.
fn is_conclusive(cause: Cause) -> bool {
    !matches!(
        cause,
        Cause::NoHealthyInstance
            | Cause::RouteShut
            | Cause::Loading
            | Cause::DrainTimeout
            | Cause::ClientGaveUp
    )
}

/// This second's requests to a pool, and those of them that count against it. `is_slow` says that
/// the service is known to answer slowly, as with long polls.
fn evidence(now: Second, reading: &Reading, members: &[&Member<'_>], is_slow: bool) -> Evidence {
    let errors = reading.errors.iter().copied();
    let mut evidence = Evidence {
        requests: reading.requests(),
        failures: errors.filter(|(cause, _)| is_conclusive(*cause)).collect(),
        ..Evidence::default()
    };
    for InstanceTraffic { window, silence } in members.iter().map(|member| member.traffic) {
        if silence.is_hang {
            *evidence.hanging.get_or_insert(0) += silence.overdue;
        }
        // Clients that give up count only where at least half of an instance's clients do.
        let most_give_up = 2 * window.errors_of(Cause::ClientGaveUp) >= window.requests();
        if silence.is_hang || (most_give_up && !is_slow) {
            let abandoned = errors_in(window, now).filter(|it| it.0 == Cause::ClientGaveUp);
            evidence.failures.extend(abandoned);
        }
    }
    evidence
}

fn errors_in(window: &Window, wanted: Second) -> impl Iterator<Item = (Cause, u64)> {
    let errors = window
        .errors()
        .filter(move |(second, ..)| *second == wanted);
    errors.map(|(_, cause, count)| (cause, count))
}

fn has_lasting_errors(members: &[&Member<'_>]) -> bool {
    let errors = members.iter().flat_map(|it| it.traffic.window.errors());
    let seconds: BTreeSet<_> = errors.map(|(second, ..)| second).collect();
    seconds.len() >= MIN_HIDDEN_SECONDS
}

/// This second's attempts in a pool where no request ends, because every one is retried elsewhere.
fn hidden_evidence(now: Second, members: &[&Member<'_>]) -> Evidence {
    let errors = members
        .iter()
        .flat_map(|it| errors_in(&it.traffic.window, now));
    let failures: Vec<_> = errors.collect();
    Evidence {
        requests: failures.iter().map(|(_, count)| count).sum(),
        failures,
        is_hidden: true,
        hanging: None,
    }
}

fn subject<'a>(
    service: &'a Service,
    pool: Option<&PoolName>,
    members: &[&Member<'a>],
) -> Subject<'a> {
    let failures = |member: &Member<'_>| {
        let InstanceTraffic { window, silence } = member.traffic;
        let waiting = if silence.is_hang { silence.overdue } else { 0 };
        waiting + window.errors().map(|(.., count)| count).sum::<u64>()
    };
    let total: u64 = members.iter().map(|member| failures(member)).sum();
    // Nine tenths, so that chance does not single out one of several instances that all fail.
    let culprit = members.iter().find(|it| 10 * failures(it) > 9 * total);
    Subject {
        service: &service.name,
        label: match pool {
            Some(pool) => format!("{}/{pool}", service.name),
            None => service.name.to_string(),
        },
        culprit: culprit
            .filter(|_| members.len() > 1)
            .map(|it| short_id(it.id)),
    }
}
