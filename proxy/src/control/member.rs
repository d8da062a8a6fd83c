//! An instance, with its tags read and its live state attached.

use std::collections::HashMap;
use std::sync::Arc;

use tagway_config::{InstanceTags, PoolName, Problem, RouteSpec, RoutingSettings};
use tagway_discovery::{Instance, Source};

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
}

/// The order of registration. It depends on the catalog alone, so every replica agrees on it.
pub type Seniority = (Source, u64);

impl Member {
    /// In order of registration. Instances that were among `previous` keep their endpoint.
    pub(super) fn read_all<'a>(
        instances: impl Iterator<Item = &'a Arc<Instance>>,
        previous: &[Self],
        settings: &RoutingSettings,
    ) -> Vec<Self> {
        let known = previous
            .iter()
            .filter_map(|member| member.endpoint.as_ref());
        let endpoints: HashMap<_, _> = known.map(|endpoint| (&endpoint.key, endpoint)).collect();
        let endpoint = |key: EndpointKey| match endpoints.get(&key) {
            Some(known) => Arc::clone(known),
            None => Arc::new(Endpoint::new(key)),
        };
        // The instances of a job have the same tags, so most are read only once.
        let mut read = HashMap::new();
        let member = |instance: &'a Arc<Instance>| {
            let entry = read.entry((&instance.service, &instance.tags));
            let (tags, routes) = entry
                .or_insert_with(|| read_tags(instance, settings))
                .clone();
            Self {
                instance: instance.clone(),
                pool: tags.pool.clone(),
                weight: tags.weight.unwrap_or(instance.weight),
                endpoint: EndpointKey::of(instance).map(endpoint),
                tags,
                routes,
            }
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

    pub fn serves(&self) -> bool {
        self.instance.health.serves() && self.weight > 0 && self.endpoint.is_some()
    }

    pub(super) fn backend(&self, spec: &Arc<RouteSpec>) -> Option<Backend> {
        Some(Backend {
            endpoint: self.endpoint.clone().filter(|_| self.serves())?,
            weight: self.weight,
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
