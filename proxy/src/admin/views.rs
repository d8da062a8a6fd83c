//! The JSON documents of the admin API, and how each is made from the snapshot.
//!
//! The command line reads them back, perhaps from a server of another version. So the fields are
//! released: none may change, and a new one needs a default.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tagway_config::{Action, Policy, PoolName, Role, mask};
use tagway_discovery::{Health, Source, SourceStatus, short_id};
use tagway_engine::routing::Route;
use utoipa::ToSchema;

pub use super::maintenance::MaintenanceView;
pub use super::recent::{EjectionView, RecentTrafficView};
use crate::control::{DrainingInstance, Service, ServiceInstance, percent};
use crate::monitor::ServiceTraffic;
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
    /// How many of the serving instances are ejected. Left out if none is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ejected: Option<usize>,
    /// Whether the service is in maintenance. Left out if it is not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub maintenance: Option<bool>,
}

impl RouteView {
    /// Lists routes in order of precedence. A route that is the same on several listeners is shown
    /// once.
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

/// Each pool's part of the route's traffic, over all the services that share the route.
fn share_views(route: &Route) -> Vec<ShareView> {
    // A service that cannot serve gets no traffic while another can.
    let any_serves = route
        .targets
        .iter()
        .any(|it| it.weight > 0.0 && it.can_serve());
    let weights = route.targets.iter().map(|it| {
        if any_serves && !it.can_serve() {
            0.0
        } else {
            it.weight
        }
    });
    let total: f64 = weights.clone().sum();
    let mut views = Vec::new();
    for (target, weight) in route.targets.iter().zip(weights) {
        for share in &target.shares {
            let fraction = if total > 0.0 {
                share.fraction * weight / total
            } else {
                0.0
            };
            let endpoints = share.pool.endpoints();
            let ejected = endpoints
                .iter()
                .filter(|it| it.endpoint.ejection.is_ejected());
            views.push(ShareView {
                service: target.service.to_string(),
                name: share.pool.name.to_string(),
                percent: percent(fraction),
                serving: endpoints.len(),
                maintenance: target.policy.maintenance.is_some().then_some(true),
                ejected: Some(ejected.count()).filter(|count| *count > 0),
            });
        }
    }
    views
}

impl From<&Route> for RouteView {
    fn from(route: &Route) -> Self {
        let (matcher, spec) = (&route.key.matcher, &route.targets[0].spec);
        let pools = if spec.action == Action::Forward {
            share_views(route)
        } else {
            Vec::new()
        };
        Self {
            route: matcher.to_string(),
            host: matcher.host.to_string(),
            path: format!("/{}", matcher.path.trim_start_matches('/')),
            listeners: vec![route.key.listener.to_string()],
            action: match &spec.action {
                Action::Forward => "forward".into(),
                Action::Shut => "shut".into(),
                Action::Respond(status) => match spec.built_in() {
                    Some(built_in) => built_in.name().into(),
                    None => format!("respond {}", status.as_u16()),
                },
                Action::Redirect(status, url) => {
                    format!("redirect {} {}", status.as_u16(), mask(url))
                }
            },
            origin: spec.origin.clone(),
            pools,
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ServiceView {
    pub name: String,
    pub policy: PolicyView,
    pub pools: Vec<PoolView>,
    pub draining: Vec<DrainView>,
    /// The service's latest rollout, if it has had one.
    pub rollout: Option<RolloutView>,
    /// The service's recent requests, as their clients saw them. Null if there were none.
    #[serde(default)]
    pub traffic: Option<RecentTrafficView>,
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
    /// Left out unless the service is in maintenance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub maintenance: Option<MaintenanceView>,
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
    /// The pool's share of the traffic on routes that have no `pool=`.
    pub percent: f64,
    pub serving: usize,
    pub instances: Vec<InstanceView>,
    /// The pool's recent requests, as their clients saw them. Null if there were none.
    #[serde(default)]
    pub traffic: Option<RecentTrafficView>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct InstanceView {
    pub id: String,
    /// The first 8 characters of the id of its Nomad allocation, or else the same as `id`.
    #[serde(default)]
    pub short_id: String,
    /// The Nomad job that runs the instance.
    #[serde(default)]
    pub job: Option<String>,
    /// The version of that job which its allocation has.
    #[serde(default)]
    pub job_version: Option<u64>,
    /// `registry`, `consul`, `nomad`, `fabio`, `srv`, or another Consul datacenter.
    #[schema(value_type = String)]
    pub source: Source,
    pub node: String,
    /// The node's name. This differs from `node` for Nomad's own services, where that is an id.
    #[serde(default)]
    pub node_name: String,
    pub datacenter: String,
    pub address: String,
    #[schema(value_type = String, pattern = "^(passing|warning|critical|maintenance)$")]
    pub health: Health,
    /// The worst of the instance's checks that do not pass.
    #[serde(default)]
    pub failing_check: Option<FailingCheckView>,
    pub weight: u32,
    /// The priority of its SRV record, if it comes from one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority: Option<u16>,
    pub serving: bool,
    pub ejected: bool,
    /// The instance has gone from a catalog that cannot be trusted just now, so it is kept.
    pub held: bool,
    /// Nomad is about to stop the instance.
    pub stopping: bool,
    /// The instance has been taken out with `tagway drain`.
    #[serde(default)]
    pub drained: bool,
    /// The instance's recent attempts, including failures that a retry hid. Null if there were none.
    #[serde(default)]
    pub traffic: Option<RecentTrafficView>,
    /// The latest ejection, which may have ended.
    #[serde(default)]
    pub last_ejection: Option<EjectionView>,
    pub in_flight: usize,
}

/// A health check that does not pass.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct FailingCheckView {
    pub name: String,
    /// The start of its latest output, on one line and with credentials masked. For maintenance,
    /// this is the reason.
    pub output: String,
}

impl From<&DrainingInstance> for DrainView {
    fn from(drain: &DrainingInstance) -> Self {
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
    /// `drains` may include those of other services.
    pub fn new(
        service: &Service,
        drains: &[DrainingInstance],
        rollouts: &Rollouts,
        traffic: &ServiceTraffic,
    ) -> Self {
        let draining = drains.iter().filter(|drain| drain.service == service.name);
        let instance_view = |instance: &ServiceInstance| {
            let endpoint = instance.endpoint.as_ref();
            let attempts = endpoint.and_then(|it| traffic.of_endpoint(it.incarnation));
            InstanceView {
                traffic: attempts.map(Into::into),
                ..InstanceView::from(instance)
            }
        };
        let pool = |name: &PoolName| {
            let instances = service
                .instances
                .iter()
                .filter(|instance| instance.pool == *name);
            PoolView {
                name: name.to_string(),
                percent: percent(service.shares.get(name).copied().unwrap_or(0.0)),
                serving: instances
                    .clone()
                    .filter(|instance| instance.serves())
                    .count(),
                instances: instances.map(instance_view).collect(),
                traffic: traffic.of_pool(name).map(Into::into),
            }
        };
        Self {
            name: service.name.to_string(),
            policy: PolicyView::from(&*service.policy),
            pools: service.pools().into_iter().map(pool).collect(),
            draining: draining.map(DrainView::from).collect(),
            rollout: rollouts.view(service),
            traffic: traffic.total().map(Into::into),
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
            maintenance: policy.maintenance.as_ref().map(Into::into),
            drained: policy.drained.entries().map(String::from).collect(),
            split: policy
                .split
                .as_ref()
                .map(|split| split.weights().iter().map(named).collect()),
        }
    }
}

impl From<&ServiceInstance> for InstanceView {
    fn from(instance: &ServiceInstance) -> Self {
        let registration = &instance.registration;
        let job = registration.job.as_ref();
        let node_name = registration.node_name.as_ref();
        Self {
            id: registration.id.clone(),
            short_id: short_id(&registration.id).to_owned(),
            job: job.map(|job| job.name.clone()),
            job_version: job.map(|job| job.version),
            source: registration.source,
            node: registration.node.clone(),
            node_name: node_name.unwrap_or(&registration.node).clone(),
            datacenter: registration.datacenter.clone(),
            address: registration.address.to_string(),
            health: registration.health,
            failing_check: instance.failing_check().map(|check| FailingCheckView {
                name: check.name,
                output: check.output,
            }),
            weight: instance.weight,
            priority: registration.srv.as_ref().map(|record| record.priority),
            serving: instance.serves(),
            ejected: instance
                .endpoint
                .as_ref()
                .is_some_and(|e| e.ejection.is_ejected()),
            held: registration.held,
            stopping: registration.stopping,
            drained: instance.drained,
            traffic: None,
            last_ejection: instance
                .endpoint
                .as_ref()
                .and_then(|endpoint| endpoint.last_ejection())
                .map(Into::into),
            in_flight: instance
                .endpoint
                .as_ref()
                .map_or(0, |endpoint| endpoint.in_flight()),
        }
    }
}
