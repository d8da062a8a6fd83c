//! An instance, with its tags read and its live state attached.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{
    Config, InstanceTags, Locality, PoolName, Problem, RouteSpec, RoutingSettings, StartupSettings,
};
use tagway_discovery::{Health, Instance, Placement, Source};

use crate::upstream::{Backend, Endpoint, EndpointKey};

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
    /// When it last came into service, for slow start.
    serving_since: Instant,
    first_seen: Instant,
    /// Nomad has promoted it, and until then its tags may still be its `canary_tags`.
    pub(super) awaits_tags_until: Option<Instant>,
    distance: usize,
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
    pub(super) fn read_all<'a>(
        instances: impl Iterator<Item = &'a Arc<Instance>>,
        previous: &[Self],
        config: &Config,
        now: Instant,
    ) -> Vec<Self> {
        let previous: HashMap<_, _> = (previous.iter())
            .filter_map(|member| Some((&member.endpoint.as_ref()?.key, member)))
            .collect();
        // The instances of a job have the same tags, so most are read only once.
        let mut read = HashMap::new();
        let member = |instance: &'a Arc<Instance>| {
            let entry = read.entry((&instance.service, &instance.tags));
            let (tags, routes) = entry
                .or_insert_with(|| read_tags(instance, &config.routing))
                .clone();
            let key = EndpointKey::of(instance);
            let before = key.as_ref().and_then(|key| previous.get(key));
            let known = before.and_then(|before| before.endpoint.clone());
            let mut member = Self {
                instance: instance.clone(),
                pool: tags
                    .pool
                    .with_canary(tags.pool.is_canary() || instance.placement == Placement::Canary),
                weight: tags.weight.unwrap_or(instance.weight),
                endpoint: known.or_else(|| Some(Arc::new(Endpoint::new(key?)))),
                tags,
                routes,
                standing: Standing::Out,
                serving_since: now,
                first_seen: before.map_or(now, |before| before.first_seen),
                awaits_tags_until: None,
                distance: distance(instance, &config.startup),
            };
            member.awaits_tags_until = before.and_then(|before| member.awaits_tags(before, now));
            member.standing = member.judge(config.upstream.fail_open);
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
        let mut members: Vec<_> = instances.map(member).collect();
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
        members
    }

    /// It may yet turn out to be a canary, so it must not count as stable.
    pub(super) fn is_unclassified(&self) -> bool {
        self.instance.placement == Placement::Unclassified && !self.is_canary()
    }

    fn awaits_tags(&self, before: &Self, now: Instant) -> Option<Instant> {
        let promoted = before.is_canary() && !self.is_canary();
        let until = (promoted.then(|| now + RETAGGING)).or(before.awaits_tags_until);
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

    fn judge(&self, fail_open: bool) -> Standing {
        let Some(endpoint) = self.endpoint.as_ref().filter(|_| self.weight > 0) else {
            return Standing::Out;
        };
        let passes_check = self
            .tags
            .check
            .as_ref()
            .map_or(Some(true), |_| *endpoint.passes_check.lock());
        match (self.instance.health, passes_check) {
            (Health::Maintenance, _) => Standing::Out,
            (Health::Critical, _) | (_, Some(false)) if fail_open => Standing::FailOpen,
            (Health::Critical, _) | (_, Some(false)) => Standing::Out,
            _ if self.instance.stopping || self.is_unclassified() => Standing::Reserve,
            (_, None) => Standing::Reserve,
            (_, Some(true)) => Standing::Serving,
        }
    }

    pub fn serves(&self) -> bool {
        self.standing == Standing::Serving
    }

    pub(super) fn backend(&self, spec: &Arc<RouteSpec>) -> Option<Backend> {
        Some(Backend {
            endpoint: self.endpoint.clone()?,
            weight: self.weight,
            serving_since: self.serving_since,
            distance: self.distance,
            spec: spec.clone(),
        })
    }

    pub(super) fn problems(&self, now: Instant) -> impl Iterator<Item = Problem> {
        let bad_tags =
            (self.tags.errors.iter()).map(|error| Problem::new("bad-tag", error.to_string()));
        let overdue = self.overdue_at().filter(|overdue| *overdue <= now).map(|_| {
            let message = "Nomad has not said whether its allocation is a canary, so it serves only if no other instance can; check that tagway reaches Nomad and reads this job's namespace";
            Problem::new("unclassified", message)
        });
        bad_tags
            .chain(overdue)
            .map(|problem| problem.on_instance(&self.instance.id))
    }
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

fn read_tags(
    instance: &Instance,
    settings: &RoutingSettings,
) -> (Arc<InstanceTags>, Arc<[Arc<RouteSpec>]>) {
    let mut tags = InstanceTags::parse(&instance.tags, &settings.known);
    if settings.color_routes {
        tags.add_color_routes(&instance.service);
    }
    let routes = std::mem::take(&mut tags.routes)
        .into_iter()
        .map(Arc::new)
        .collect();
    (Arc::new(tags), routes)
}
