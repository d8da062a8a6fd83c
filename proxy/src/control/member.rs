//! An instance, with its tags read and its live state attached.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{
    Action, Check, Config, Drained, FilterRef, HealthRule, InstanceTags, Locality, Note, PoolName,
    Problem, RouteSpec, StartupSettings, Weight,
};
use tagway_discovery::{Health, Instance, OwnChecks, Placement, Source};
use tagway_engine::upstream::{Endpoint, EndpointKey, WeightedEndpoint};

use super::readings::{Port, Unready};

#[derive(Debug, Clone)]
pub struct Member {
    pub instance: Arc<Instance>,
    pub tags: Arc<InstanceTags>,
    pub routes: Arc<[Arc<RouteSpec>]>,
    pub pool: PoolName,
    pub weight: u32,
    /// `None` while its host name is unresolved.
    pub endpoint: Option<Arc<Endpoint>>,
    pub standing: Standing,
    /// Why it has that standing.
    pub reason: &'static str,
    /// An operator has taken it out.
    pub drained: bool,
    /// When it last came into service, for slow start.
    serving_since: Instant,
    first_seen: Instant,
    /// Nomad has promoted it, and until then its tags may still be its `canary_tags`.
    pub(super) awaits_tags_until: Option<Instant>,
    distance: usize,
    /// See [`Port`].
    pub(super) is_extra_port: bool,
    lacks_check: bool,
    unready: Option<Unready>,
    /// Its address is this replica's admin listener, which must never be published.
    pub is_admin_port: bool,
}

/// Nomad classifies an allocation within moments, unless something is wrong.
const UNCLASSIFIED_TOO_LONG: Duration = Duration::from_secs(10);
/// Shorter than a request's wait for an instance, so a route that the new version drops fails none.
const RETAGGING: Duration = Duration::from_millis(1500);

/// A route uses the next standing only for traffic that would otherwise have nowhere to go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Serving,
    /// Able to serve for now, or probably so: told to stop, or not yet probed or classified.
    Reserve,
    /// Failing its checks, with `fail_open` set.
    FailOpen,
    Out,
}

/// The order of registration. It depends on the catalog alone, so every replica agrees on it.
pub type Seniority = (Source, u64);

impl Member {
    /// In order of registration. Instances that were among `previous` keep their endpoint.
    pub(super) fn all(
        ports: impl Iterator<Item = Port>,
        previous: &[Self],
        drained: &Drained,
        config: &Config,
        now: Instant,
    ) -> Vec<Self> {
        let previous: HashMap<_, _> = previous
            .iter()
            .filter_map(|member| Some((&member.endpoint.as_ref()?.key, member)))
            .collect();
        let member = |port: Port| {
            let Port {
                instance,
                tags,
                routes,
                ..
            } = &port;
            // Other proxies ignore the weight that the source gives.
            let is_foreign = !routes.is_empty() && routes.iter().all(|r| r.sharing.is_some());
            let key = endpoint_key(instance);
            let before = key.as_ref().and_then(|key| previous.get(key));
            let known = before.and_then(|before| before.endpoint.clone());
            let mut member = Self {
                instance: instance.clone(),
                pool: tags
                    .pool
                    .with_canary(tags.pool.is_canary() || instance.placement == Placement::Canary),
                weight: tags
                    .weight
                    .unwrap_or(if is_foreign { 1 } else { instance.weight }),
                endpoint: known.or_else(|| Some(Arc::new(Endpoint::new(key?)))),
                tags: tags.clone(),
                routes: routes.clone(),
                is_extra_port: port.is_extra,
                lacks_check: port.lacks_check,
                unready: port.unready,
                is_admin_port: port.is_admin_port,
                standing: Standing::Out,
                reason: "",
                drained: drained.contains(&instance.id, &instance.node),
                serving_since: now,
                first_seen: before.map_or(now, |before| before.first_seen),
                awaits_tags_until: None,
                distance: distance(instance, &config.startup),
            };
            // Requests on the old table share the endpoint, and must not reach the admin listener.
            if let Some(endpoint) = &member.endpoint
                && !member.is_admin_port
            {
                endpoint.addresses.set(&Vec::from_iter(instance.sockets()));
            }
            member.awaits_tags_until = before.and_then(|before| member.awaits_tags(before, now));
            (member.standing, member.reason) = member.judge(config.upstream.fail_open);
            match (before, &member.endpoint) {
                (Some(before), _) if before.standing <= Standing::Reserve => {
                    member.serving_since = before.serving_since
                }
                // Its checks have seen it recover, so its failures from before no longer count.
                (_, Some(endpoint)) if member.serves() => endpoint.ejection.clear(),
                _ => {}
            }
            member
        };
        let mut members: Vec<_> = ports.map(member).collect();
        members.shrink_to_fit();
        members
            .sort_by(|a, b| (a.seniority(), &a.instance.id).cmp(&(b.seniority(), &b.instance.id)));
        // By source, since another Consul datacenter may belong to a Nomad that we never hear from.
        let classified = members
            .iter()
            .filter(|m| !m.is_unclassified() && m.standing <= Standing::Reserve);
        let supplied: HashSet<Source> = classified.map(|member| member.instance.source).collect();
        for member in members.iter_mut().filter(|member| member.is_unclassified()) {
            if supplied.contains(&member.instance.source) {
                member.standing = Standing::Out;
            }
        }
        set_aside_unready(&mut members);
        members
    }

    /// It may yet turn out to be a canary, so it must not count as stable.
    pub(super) fn is_unclassified(&self) -> bool {
        self.instance.placement == Placement::Unclassified && !self.is_canary()
    }

    fn awaits_tags(&self, before: &Self, now: Instant) -> Option<Instant> {
        let promoted = before.is_canary() && !self.is_canary();
        let until = promoted
            .then(|| now + RETAGGING)
            .or(before.awaits_tags_until);
        until.filter(|until| now < *until && self.instance.tags == before.instance.tags)
    }

    /// When being unclassified becomes a problem.
    pub(super) fn overdue_at(&self) -> Option<Instant> {
        let resolved = self.endpoint.is_some();
        (self.is_unclassified() && resolved).then(|| self.first_seen + UNCLASSIFIED_TOO_LONG)
    }

    pub(super) fn seniority(&self) -> Seniority {
        (self.instance.source, self.instance.registered)
    }

    pub fn is_canary(&self) -> bool {
        self.pool.is_canary()
    }

    /// What tagway probes it with.
    pub fn check(&self) -> Option<&Check> {
        self.tags.check.as_ref().filter(|_| !self.is_extra_port)
    }

    /// By the rule of the proxy whose tags it has, or by tagway's own if its routes disagree.
    fn health(&self) -> Health {
        let rule = |spec: &Arc<RouteSpec>| spec.sharing.as_ref().map(|sharing| sharing.health);
        let first = self.routes.first().and_then(rule);
        let agreed = first.filter(|_| self.routes.iter().all(|spec| rule(spec) == first));
        match (self.instance.health, agreed, self.instance.own_checks) {
            (Health::Maintenance, ..) => Health::Maintenance,
            (_, Some(HealthRule::OnePassing), Some(OwnChecks::OnePasses)) => Health::Passing,
            (_, Some(HealthRule::OnePassing), Some(_)) => Health::Critical,
            (Health::Warning, Some(HealthRule::AllPassing), _) => Health::Critical,
            (health, ..) => health,
        }
    }

    fn judge(&self, fail_open: bool) -> (Standing, &'static str) {
        use Standing::{FailOpen, Out, Reserve, Serving};
        let Some(endpoint) = &self.endpoint else {
            return (Out, "its host name has not resolved");
        };
        let passes_check = self
            .check()
            .map_or(Some(true), |_| *endpoint.passes_check.lock());
        let failing = if fail_open { FailOpen } else { Out };
        match (self.health(), passes_check) {
            _ if self.is_admin_port => (Out, "its address is tagway's own admin listener"),
            _ if self.drained => (Out, "it is drained by hand"),
            _ if self.weight == 0 && !self.has_zero_warning_weight() => (Out, "its weight is 0"),
            (Health::Maintenance, _) => (Out, "it is in maintenance"),
            (Health::Critical, _) => (failing, "it fails its checks"),
            (_, Some(false)) => (failing, "it fails tagway's own check"),
            _ if self.instance.stopping => (Reserve, "Nomad is stopping it"),
            _ if self.is_unclassified() => (Reserve, "Nomad has yet to say whether it is a canary"),
            (_, None) => (Reserve, "tagway has yet to check it"),
            _ if self.weight == 0 => (Reserve, "it has a warning, and its weight for that is 0"),
            _ if self.instance.held => (Serving, "it is held while its source cannot be trusted"),
            (Health::Warning, _) => (Serving, "it has a warning, but no critical check"),
            (Health::Passing, _) => (Serving, "it is healthy"),
        }
    }

    /// Consul's `Weights.Warning = 0` means "prefer any other", where a tag's weight of 0 means "never".
    fn has_zero_warning_weight(&self) -> bool {
        self.weight == 0 && self.tags.weight.is_none() && self.instance.health == Health::Warning
    }

    pub fn serves(&self) -> bool {
        self.standing == Standing::Serving
    }

    pub(super) fn backend(&self, spec: &Arc<RouteSpec>) -> Option<WeightedEndpoint> {
        let own_weight = if self.has_zero_warning_weight() {
            1
        } else {
            self.weight
        };
        let weight = match spec.sharing.as_ref().map(|sharing| sharing.weight) {
            Some(Weight::Relative(0)) => return None,
            Some(Weight::Relative(factor)) => own_weight.saturating_mul(factor),
            _ => own_weight,
        };
        Some(WeightedEndpoint {
            endpoint: self.endpoint.clone()?,
            weight,
            serving_since: self.serving_since,
            distance: self.distance,
            spec: spec.clone(),
        })
    }

    pub(super) fn problems(&self, now: Instant) -> impl Iterator<Item = Problem> {
        let bad_tags = self
            .tags
            .errors
            .iter()
            .map(|error| Problem::new("bad-tag", error.to_string()));
        let overdue = self.overdue_at().filter(|overdue| *overdue <= now).map(|_| {
            let message = "Nomad has not said whether its allocation is a canary, so it serves only if no other instance can; check that tagway reaches Nomad and reads this job's namespace";
            Problem::new("unclassified", message)
        });
        let unsupported = self.tags.notes.iter().filter(|note| note.unsupported).map(
            |Note { tag, text, .. }| {
                Problem::new("unsupported-tag", format!("tag {tag:?}: {text}"))
            },
        );
        let no_check = self.lacks_check.then(|| {
            Problem::new(
                "no-check",
                "it has no check in Consul, so as in Fabio its tags route nothing; add one",
            )
        });
        let admin_port = self.is_admin_port.then(|| {
            let message = "its address is tagway's admin listener, so it gets no traffic; register the service's own port";
            Problem::new("admin-port", message)
        });
        bad_tags
            .chain(admin_port)
            .chain(unsupported)
            .chain(no_check)
            .chain(overdue)
            .map(|problem| problem.on_instance(&self.instance.id))
    }
}

/// One instance's shut route is shut for the whole service. So while other instances serve, a new
/// version whose guards cannot be built yet gets no traffic, and declares no routes.
fn set_aside_unready(members: &mut [Member]) {
    let serves =
        |member: &&Member| member.unready.is_none() && member.standing <= Standing::Reserve;
    if members.iter().all(|member| member.unready.is_none()) || !members.iter().any(|m| serves(&m))
    {
        return;
    }
    let serving_routes = members
        .iter()
        .filter(serves)
        .flat_map(|member| member.routes.iter());
    let guarded_origins: HashSet<String> = serving_routes
        .filter(|route| route.filters.iter().any(FilterRef::is_guard))
        .map(|route| route.origin.clone())
        .collect();
    for member in members {
        let mut shut = member
            .routes
            .iter()
            .filter(|route| route.action == Action::Shut)
            .peekable();
        if shut.peek().is_none() {
            continue;
        }
        member.reason = match member.unready {
            Some(Unready::AwaitsFile) => "a file that its tags name has yet to be read",
            // This may last, so a guard that the serving version lacks still shuts its route.
            Some(Unready::OverBudget) if shut.all(|it| guarded_origins.contains(&it.origin)) => {
                "its tags do not fit in the service's budget beside those of older instances"
            }
            _ => continue,
        };
        member.standing = Standing::Out;
        member.routes = Arc::default();
    }
}

/// `None` while the instance's host name is unresolved.
fn endpoint_key(instance: &Instance) -> Option<EndpointKey> {
    Some(EndpointKey {
        source: instance.source.name().to_owned(),
        datacenter: instance.datacenter.clone(),
        node: instance.node.clone(),
        host: instance.address.host().to_owned(),
        id: instance.id.clone(),
        address: instance.socket?,
    })
}

fn distance(instance: &Instance, settings: &StartupSettings) -> usize {
    if instance.source == Source::Consul && settings.datacenter.is_none() {
        return 0;
    }
    let of_nomad = settings
        .nomad_datacenter
        .as_ref()
        .filter(|_| instance.source == Source::Nomad);
    let locality = Locality {
        local: settings
            .datacenter
            .as_ref()
            .or(of_nomad)
            .map(String::as_str),
        failover: &settings.failover,
    };
    locality.distance(&instance.datacenter)
}
