//! The API's documents. The command line reads them back.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tagway_config::{Action, Policy, PoolName, Role, mask};
use tagway_discovery::{Health, Source, SourceStatus};
use tagway_engine::routing::Route;
use utoipa::ToSchema;

use crate::control::{Draining, Member, Service};
use crate::rollout::{RolloutView, Rollouts};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct StatusView {
    pub version: String,
    pub ready: bool,
    pub uptime_seconds: u64,
    pub generation: u64,
    pub listeners: Vec<ListenerView>,
    pub sources: Vec<SourceView>,
    pub services: usize,
    pub routes: usize,
    pub problems: usize,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ListenerView {
    pub name: String,
    #[schema(value_type = String)]
    pub address: SocketAddr,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct SourceView {
    pub name: String,
    pub loaded: bool,
    pub healthy: bool,
    /// For how long the source has been out of reach.
    pub stale_seconds: f64,
    pub error: Option<String>,
}

impl From<SourceStatus> for SourceView {
    fn from(status: SourceStatus) -> Self {
        let (error, age) = status.failure.unzip();
        Self {
            name: status.source.name().into(),
            loaded: status.loaded,
            healthy: error.is_none(),
            stale_seconds: age.unwrap_or_default().as_secs_f64(),
            error,
        }
    }
}

#[derive(PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RouteView {
    pub route: String,
    pub host: String,
    pub path: String,
    pub listeners: Vec<String>,
    /// `forward`, `shut`, `respond CODE` or `redirect CODE URL`.
    pub action: String,
    /// The tag or table that declared the route.
    pub origin: String,
    pub pools: Vec<ShareView>,
}

#[derive(PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ShareView {
    pub service: String,
    pub name: String,
    pub percent: f64,
    pub serving: usize,
}

impl RouteView {
    /// In order of precedence. A route that is the same on several listeners is shown once.
    pub fn list(mut routes: Vec<&Arc<Route>>) -> Vec<Self> {
        routes.sort_by(|a, b| a.key.precedence().cmp(&b.key.precedence()));
        let mut views: Vec<_> = routes
            .into_iter()
            .map(|route| Self::from(&**route))
            .collect();
        views.dedup_by(|next, kept| {
            let same = (&next.route, &next.host, &next.origin, &next.pools)
                == (&kept.route, &kept.host, &kept.origin, &kept.pools)
                // Routes that differ only in a masked value look alike.
                && !kept.listeners.contains(&next.listeners[0]);
            if same {
                kept.listeners.append(&mut next.listeners);
            }
            same
        });
        views
    }
}

impl From<&Route> for RouteView {
    fn from(route: &Route) -> Self {
        let (matcher, spec) = (&route.key.matcher, &route.targets[0].spec);
        let any_serves = route
            .targets
            .iter()
            .any(|t| t.weight > 0.0 && t.can_serve());
        let weights = route.targets.iter().map(|t| {
            if any_serves && !t.can_serve() {
                0.0
            } else {
                t.weight
            }
        });
        let total: f64 = weights.clone().sum();
        let pools = route
            .targets
            .iter()
            .zip(weights)
            .flat_map(|(target, weight)| {
                target.shares.iter().map(move |share| ShareView {
                    service: target.service.to_string(),
                    name: share.pool.name.to_string(),
                    percent: percent(if total > 0.0 {
                        share.fraction * weight / total
                    } else {
                        0.0
                    }),
                    serving: share.pool.backends().len(),
                })
            });
        Self {
            route: matcher.to_string(),
            host: matcher.host.to_string(),
            path: format!("/{}", matcher.path.trim_start_matches('/')),
            listeners: vec![route.key.listener.to_string()],
            action: match &spec.action {
                Action::Forward => "forward".into(),
                Action::Shut => "shut".into(),
                Action::Respond(status) => format!("respond {}", status.as_u16()),
                Action::Redirect(status, url) => {
                    format!("redirect {} {}", status.as_u16(), mask(url))
                }
            },
            origin: spec.origin.clone(),
            pools: pools.filter(|_| spec.action == Action::Forward).collect(),
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ServiceView {
    pub name: String,
    pub policy: PolicyView,
    pub pools: Vec<PoolView>,
    pub draining: Vec<DrainView>,
    /// The latest, if it has had one.
    pub rollout: Option<RolloutView>,
}

/// An instance that has left, and still has requests.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct DrainView {
    pub id: String,
    pub pool: String,
    #[schema(value_type = String)]
    pub address: SocketAddr,
    pub in_flight: usize,
    pub seconds: f64,
}

#[derive(PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PolicyView {
    #[serde(flatten)]
    pub colors: ColorsView,
    pub split: Option<BTreeMap<String, f64>>,
    /// The instances that are taken out by hand.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drained: Vec<String>,
}

#[derive(PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ColorsView {
    pub live: Option<String>,
    pub last: Option<String>,
    pub stage: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct PoolView {
    pub name: String,
    /// Of the traffic on routes that have no `pool=`.
    pub percent: f64,
    pub serving: usize,
    pub instances: Vec<InstanceView>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct InstanceView {
    pub id: String,
    /// `registry`, `consul`, `nomad`, `fabio`, or another Consul datacenter.
    #[schema(value_type = String)]
    pub source: Source,
    pub node: String,
    pub datacenter: String,
    pub address: String,
    #[schema(value_type = String, pattern = "^(passing|warning|critical|maintenance)$")]
    pub health: Health,
    pub weight: u32,
    pub serving: bool,
    pub ejected: bool,
    /// Gone from a catalog that cannot be trusted just now.
    pub held: bool,
    /// Nomad means to stop it.
    pub stopping: bool,
    /// Taken out by hand.
    #[serde(default)]
    pub drained: bool,
    pub in_flight: usize,
}

impl From<&Draining> for DrainView {
    fn from(drain: &Draining) -> Self {
        Self {
            id: drain.endpoint.key.id.clone(),
            pool: drain.pool.to_string(),
            address: drain.endpoint.key.address,
            in_flight: drain.endpoint.in_flight(),
            seconds: drain.since.elapsed().as_secs_f64(),
        }
    }
}

impl ServiceView {
    /// `drains` may be those of every service.
    pub fn new(service: &Service, drains: &[Draining], rollouts: &Rollouts) -> Self {
        let draining = drains.iter().filter(|drain| drain.service == service.name);
        let of_members = service.members.iter().map(|member| &member.pool);
        let names: BTreeSet<&PoolName> = of_members.chain(service.shares.keys()).collect();
        let pool = |name: &PoolName| {
            let members = service.members.iter().filter(|member| member.pool == *name);
            PoolView {
                name: name.to_string(),
                percent: percent(service.shares.get(name).copied().unwrap_or(0.0)),
                serving: members.clone().filter(|member| member.serves()).count(),
                instances: members.map(InstanceView::from).collect(),
            }
        };
        Self {
            name: service.name.to_string(),
            policy: PolicyView::from(&*service.policy),
            pools: names.into_iter().map(pool).collect(),
            draining: draining.map(DrainView::from).collect(),
            rollout: rollouts.view(service),
        }
    }
}

impl From<&Policy> for PolicyView {
    fn from(policy: &Policy) -> Self {
        let [live, last, stage] =
            Role::ALL.map(|role| policy.colors.get(&role).map(PoolName::to_string));
        let named = |(pool, weight): (&PoolName, &f64)| (pool.to_string(), *weight);
        Self {
            colors: ColorsView { live, last, stage },
            drained: policy.drained.entries().map(String::from).collect(),
            split: policy
                .split
                .as_ref()
                .map(|split| split.weights().iter().map(named).collect()),
        }
    }
}

impl From<&Member> for InstanceView {
    fn from(member: &Member) -> Self {
        let instance = &member.instance;
        Self {
            id: instance.id.clone(),
            source: instance.source,
            node: instance.node.clone(),
            datacenter: instance.datacenter.clone(),
            address: instance.address.to_string(),
            health: instance.health,
            weight: member.weight,
            serving: member.serves(),
            ejected: member
                .endpoint
                .as_ref()
                .is_some_and(|e| e.ejection.is_ejected()),
            held: instance.held,
            stopping: instance.stopping,
            drained: member.drained,
            in_flight: member
                .endpoint
                .as_ref()
                .map_or(0, |endpoint| endpoint.in_flight()),
        }
    }
}

fn percent(fraction: f64) -> f64 {
    (fraction * 10_000.0).round() / 100.0
}
