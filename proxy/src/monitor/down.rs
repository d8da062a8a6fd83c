//! Finds the routes that have no healthy instance, and words the problem `service-down`.
//!
//! [`find`] reads a snapshot, and [`DownPools`] lets time pass before it raises or clears a problem,
//! so that a deploy or a start raises none. This module reads no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tagway_config::{Action, Matcher, PoolName, Problem};
use tagway_discovery::Health;
use tagway_engine::routing::Target;
use tagway_engine::upstream::Pool;

use super::notice::Notice;
use super::window::Second;
use crate::control::{ServiceInstance, Snapshot};

/// How long a pool that has served, or that requests are failing on, may have no instance.
const GRACE_PERIOD: Second = 3;
/// How long a new pool may take to pass its checks, while no request needs it.
const STARTING_PERIOD: Second = 8;
/// As `STARTING_PERIOD`, while a check has no output and so has probably not run yet.
const FIRST_CHECK_PERIOD: Second = 15;
/// A pool must have an instance for this long before its problem clears.
const CALM_PERIOD: Second = 3;

/// A service, and one of its pools.
pub type PoolKey = (Arc<str>, PoolName);

/// What one snapshot says of the pools that have a share of some route.
#[derive(Default)]
pub struct Findings {
    /// The routes on which each pool has no healthy instance.
    down: BTreeMap<PoolKey, BTreeSet<Matcher>>,
    serving: BTreeSet<PoolKey>,
}

/// A pool that has a share of a route, and no healthy instance on it.
struct Outage {
    problem: Problem,
    /// The pool is not live, as with a preview of the next color. It matters only if it is asked.
    is_idle: bool,
    /// One of its instances has had a request, so the pool is not just starting.
    was_used: bool,
    awaits_first_check: bool,
}

/// Looks at every route of the table.
pub fn find(snapshot: &Snapshot) -> Findings {
    let mut findings = Findings::default();
    for route in snapshot.table.routes() {
        let forwards = |it: &&Arc<Target>| it.spec.action == Action::Forward && it.weight > 0.0;
        // A service in maintenance is expected to be down.
        let is_open = |it: &&Arc<Target>| it.policy.maintenance.is_none();
        let targets = || route.targets.iter().filter(forwards).filter(is_open);
        // A service with no instance leaves its requests to the route's other services.
        let any_serves = targets().any(|target| target.can_serve());
        for target in targets().filter(|target| target.can_serve() || !any_serves) {
            for pool in target.weighted().map(|share| &share.pool) {
                let key = (target.service.clone(), pool.name.clone());
                if has_healthy_instance(snapshot, &target.service, pool) {
                    findings.serving.insert(key);
                } else {
                    let routes = findings.down.entry(key).or_default();
                    routes.insert(route.key.matcher.clone());
                }
            }
        }
    }
    findings
}

fn has_healthy_instance(snapshot: &Snapshot, service: &str, pool: &Pool) -> bool {
    if pool.is_empty() || !snapshot.config.upstream.fail_open {
        return !pool.is_empty();
    }
    // With `fail_open`, a pool takes failing instances if it has no others.
    snapshot.services.get(service).is_some_and(|service| {
        let mut usable = service.endpoints().filter(|(it, _)| it.is_usable());
        usable.any(|(_, endpoint)| pool.find(endpoint.affinity_token).is_some())
    })
}

/// Returns `None` if another kind of problem tells the story.
fn outage(snapshot: &Snapshot, key: &PoolKey, routes: &BTreeSet<Matcher>) -> Option<Outage> {
    let (service, pool) = (snapshot.services.get(&key.0)?, &key.1);
    let is_configured = snapshot.config.routing.routes.contains_key(&*service.name);
    let declares = |it: &ServiceInstance| it.routes.iter().any(|it| routes.contains(&it.matcher));
    let members = service.instances.iter().filter(|it| it.pool == *pool);
    let members: Vec<_> = members.filter(|it| is_configured || declares(it)).collect();

    let has_problem = |kind: &str| service.problems.iter().any(|it| it.kind == kind);
    let is_live = service.shares.contains_key(pool);
    let has_left = service.instances.is_empty() && !is_configured;
    let is_drained_out = has_problem("drained-out") && members.iter().all(|it| it.drained);
    if has_left || (is_live && (is_drained_out || has_problem("empty-live-pool"))) {
        return None;
    }

    let first = routes.first()?;
    let routes = match routes.len() {
        1 => format!("the route {first} has"),
        count => format!("{count} routes, such as {first}, have"),
    };
    let mut message = format!(
        "{routes} no healthy instance in {}/{pool}; {}",
        service.name,
        why_out(&members)
    );
    if snapshot.config.upstream.fail_open {
        message += "; with fail_open, instances that fail their checks still get the requests";
    }
    let mut checks = members.iter().filter_map(|it| it.failing_check());
    let mut endpoints = members.iter().filter_map(|it| it.endpoint.as_ref());
    Some(Outage {
        problem: Problem::new("service-down", message).in_service(&service.name),
        is_idle: !is_live || (members.is_empty() && !is_configured),
        was_used: endpoints.any(|endpoint| endpoint.meter.is_used()),
        awaits_first_check: checks.any(|check| check.output.is_empty()),
    })
}

/// Says why one of `members` is out, and prefers one whose check has something to say.
fn why_out(members: &[&ServiceInstance]) -> String {
    let rank = |instance: &&&ServiceInstance| {
        let check = instance.failing_check();
        let has_output = check.as_ref().is_some_and(|check| !check.output.is_empty());
        (instance.is_usable(), !has_output, check.is_none())
    };
    let Some(instance) = members.iter().min_by_key(rank) else {
        return "no instance of that pool is registered for it".into();
    };
    let registration = &instance.registration;
    let id = &registration.id;
    // An instance that is drained, or that has only a warning, is not out because of its check.
    let check = instance.failing_check();
    let check = check.filter(|_| !instance.drained && !instance.is_usable());
    let mut text = match &check {
        Some(check) if registration.health == Health::Maintenance => {
            format!("{id} is in maintenance ({})", check.name)
        }
        Some(check) => format!("{id} fails the check \"{}\"", check.name),
        None if instance.is_usable() => {
            format!("the route's datacenter or weight leaves out {id}")
        }
        None => format!("{id} is out because {}", instance.reason),
    };
    if let Some(check) = &check
        && !check.output.is_empty()
    {
        text += &format!(": {}", check.output);
    }
    if members.len() > 1 {
        text += &format!(" (all {} instances are out)", members.len());
    }
    text
}

/// The pools that are down, or were a moment ago.
#[derive(Default)]
pub struct DownPools {
    findings: Findings,
    pools: BTreeMap<PoolKey, DownPool>,
}

#[derive(Default)]
struct DownPool {
    had_served: bool,
    /// The seconds in which the pool was down. A brief recovery does not reset the count.
    down_for: Second,
    last_down: Second,
    notice: Option<Notice>,
}

impl DownPools {
    pub fn set_findings(&mut self, findings: Findings) {
        for key in findings.down.keys() {
            let pool = self.pools.entry(key.clone()).or_default();
            pool.had_served |= self.findings.serving.contains(key);
        }
        self.findings = findings;
    }

    /// Lets one second pass. `is_asked` says whether recent requests found a pool empty.
    pub fn advance(
        &mut self,
        now: Second,
        snapshot: &Snapshot,
        is_asked: impl Fn(&PoolKey) -> bool,
    ) {
        for (key, routes) in &self.findings.down {
            // A check's output changes with no new snapshot, so the message is worded each time.
            let Some(outage) = outage(snapshot, key, routes) else {
                continue;
            };
            let is_asked = is_asked(key);
            if outage.is_idle && !is_asked {
                continue;
            }
            let pool = self.pools.entry(key.clone()).or_default();
            pool.down_for += 1;
            pool.last_down = now;
            let allowed = if pool.had_served || outage.was_used || is_asked {
                GRACE_PERIOD
            } else if outage.awaits_first_check {
                FIRST_CHECK_PERIOD
            } else {
                STARTING_PERIOD
            };
            if pool.down_for > allowed {
                Notice::post(&mut pool.notice, now, outage.problem);
            }
        }
        self.pools
            .retain(|_, pool| now < pool.last_down + CALM_PERIOD);
    }

    pub fn problems(&self) -> impl Iterator<Item = (&PoolKey, &Problem)> {
        let pools = self.pools.iter();
        pools.filter_map(|(key, pool)| Some((key, &pool.notice.as_ref()?.problem)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::tests::World;

    #[test]
    fn a_service_in_maintenance_is_not_down() {
        let mut world = World::new("");
        world.set("shop", &["1 route=/;down"]);
        assert_eq!(find(&world.snapshot).down.len(), 1);
        world.policy("shop", "maintenance", "on");
        assert!(find(&world.snapshot).down.is_empty());
    }
}
