//! An instance, with its tags read and its live state attached.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use tagway_config::{Config, InstanceTags, PoolName, Problem, RouteSpec, RoutingSettings};
use tagway_discovery::{Health, Instance, Source};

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
}

/// A route uses the next standing only for traffic that would otherwise have nowhere to go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Serving,
    /// Probably able to serve, but not known to be.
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
                pool: tags.pool.clone(),
                weight: tags.weight.unwrap_or(instance.weight),
                endpoint: known.or_else(|| Some(Arc::new(Endpoint::new(key?)))),
                tags,
                routes,
                standing: Standing::Out,
                serving_since: now,
            };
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
        members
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
            spec: spec.clone(),
        })
    }

    pub(super) fn problems(&self) -> impl Iterator<Item = Problem> {
        let problem = |error| Problem::new("bad-tag", error).on_instance(&self.instance.id);
        self.tags
            .errors
            .iter()
            .map(ToString::to_string)
            .map(problem)
    }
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
