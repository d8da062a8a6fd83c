//! Decides which of a service's instances are reached through Consul Connect's mesh.
//!
//! An instance with routes through the mesh has one more port: its sidecar's, or its own if it is
//! native. That port has its own endpoint, which speaks only mutual TLS, and carries only those
//! routes. So no route can cross from the mesh to plain text.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{Action, Config, Dialect, InstanceTags, RouteSpec};
use tagway_discovery::{Instance, Placement};
use tagway_engine::routing::RouteKey;

use super::ServiceInstance;
use super::clash::RouteClaim;

/// An instance and its sidecar register and leave in separate updates, so one is alone for a moment.
const SIDECAR_TIMEOUT: Duration = Duration::from_secs(2);

/// The ways in which some routes reach their instances.
#[derive(Debug, Clone, Copy, Default)]
pub struct Reach {
    pub direct: bool,
    pub mesh: bool,
}

impl Reach {
    pub fn of<'a>(routes: impl IntoIterator<Item = &'a RouteSpec>) -> Self {
        let mut reach = Self::default();
        for route in routes {
            reach.mesh |= route.forwarding.connect;
            reach.direct |= !route.forwarding.connect && route.action == Action::Forward;
        }
        reach
    }
}

/// The routes of a service that an instance may get without declaring them.
#[derive(Debug, Clone, Copy)]
pub struct UndeclaredRoutes {
    /// The config file's, which lead to every instance.
    pub configured: Reach,
    /// Whether the config file has any route to the service.
    pub has_configured: bool,
    /// Those of the other instances, which a canary inherits.
    pub inherited: Reach,
}

/// An instance's own routes, divided between its port in the mesh and its others.
pub struct RoutesByReach {
    /// `None` if the instance needs no port in the mesh.
    pub mesh: Option<Vec<Arc<RouteSpec>>>,
    pub direct: Vec<Arc<RouteSpec>>,
    /// Whether the registered port is needed even if none of `direct` leads there.
    pub keeps_registered_port: bool,
}

impl RoutesByReach {
    pub fn split(
        routes: Vec<Arc<RouteSpec>>,
        registration: &Instance,
        tags: &InstanceTags,
        undeclared: UndeclaredRoutes,
    ) -> Self {
        let is_canary = tags.pool.is_canary() || registration.placement == Placement::Canary;
        let needs_mesh_port = has_only_sidecar(registration)
            || tags.connect == Some(true)
            || routes.iter().any(|route| route.forwarding.connect)
            || undeclared.configured.mesh
            || (is_canary && undeclared.inherited.mesh);
        if !needs_mesh_port {
            return Self {
                mesh: None,
                keeps_registered_port: undeclared.has_configured || routes.is_empty(),
                direct: routes,
            };
        }
        // A route that forwards nothing is no reason for a second port.
        let (mesh, direct): (Vec<_>, Vec<_>) = routes
            .into_iter()
            .partition(|route| route.forwarding.connect || route.action != Action::Forward);
        let inherits_direct = is_canary && undeclared.inherited.direct && direct.is_empty();
        let is_wanted = undeclared.configured.direct || inherits_direct;
        Self {
            mesh: Some(mesh),
            direct,
            keeps_registered_port: is_wanted && !has_only_sidecar(registration),
        }
    }
}

fn has_only_sidecar(registration: &Instance) -> bool {
    registration.mesh.as_ref().is_some_and(|it| it.is_only_port)
}

/// Why an instance cannot be reached through the mesh.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MeshObstacle {
    ConnectIsOff,
    NotInConsul,
    NoSidecar,
}

impl MeshObstacle {
    pub fn of(registration: &Instance, config: &Config) -> Option<Self> {
        if config.startup.connect.is_none() {
            Some(Self::ConnectIsOff)
        } else if !registration.source.is_consul() {
            Some(Self::NotInConsul)
        } else {
            registration.mesh.is_none().then_some(Self::NoSidecar)
        }
    }

    pub fn problem_kind(self) -> &'static str {
        match self {
            Self::ConnectIsOff | Self::NotInConsul => "connect-unavailable",
            Self::NoSidecar => "connect-no-sidecar",
        }
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::ConnectIsOff => {
                "its route asks for Consul Connect, and stays shut until tagway is started with --connect"
            }
            Self::NotInConsul => {
                "its route asks for Consul Connect, but it is not registered in Consul, so it gets no traffic"
            }
            Self::NoSidecar => {
                "its route asks for Consul Connect, but it has no sidecar and is not Connect-native, so it gets no traffic. If it has a sidecar, give tagway's token service:read for that too"
            }
        }
    }
}

/// Sets when the lack of a sidecar becomes a problem, for each instance that lacks one.
pub fn set_sidecar_deadlines(
    instances: &mut [ServiceInstance],
    previous: &[ServiceInstance],
    now: Instant,
) {
    let identity = |it: &Instance| (it.source, it.node.clone(), it.id.clone());
    let running: HashMap<_, _> = previous
        .iter()
        .filter_map(|it| {
            it.sidecar_due_at
                .map(|due| (identity(&it.registration), due))
        })
        .collect();
    for instance in instances {
        if instance.mesh_obstacle == Some(MeshObstacle::NoSidecar) {
            let due = running.get(&identity(&instance.registration)).copied();
            instance.sidecar_due_at = due.or(Some(now + SIDECAR_TIMEOUT));
        }
    }
}

/// Marks the routes that go through the mesh without saying so themselves: Traefik's if
/// `connect_by_default` is set, each that the instance also declares with `connect=true`, and all of
/// an instance that has no port but its sidecar's.
pub fn mark_implied_routes(
    routes: &mut [Arc<RouteSpec>],
    registration: &Instance,
    tags: &InstanceTags,
    config: &Config,
) {
    let by_default = config.routing.traefik.connect_by_default
        && registration.source.is_consul()
        && tags.connect.is_none();
    let declared = routes.iter().filter(|route| route.forwarding.connect);
    let declared: Vec<_> = declared.map(|route| route.matcher.clone()).collect();
    for route in routes.iter_mut().filter(|route| !route.forwarding.connect) {
        let is_traefik = route.dialect() == Some(Dialect::Traefik);
        if has_only_sidecar(registration)
            || (by_default && is_traefik)
            || declared.contains(&route.matcher)
        {
            Arc::make_mut(route).forwarding.connect = true;
        }
    }
}

/// Shuts the routes that only the mesh could serve, for a tagway that is no member of it. Instances
/// that still declare such a route without `connect=true` go on serving it.
pub fn shut_mesh_routes(claims: &mut BTreeMap<RouteKey, RouteClaim>) {
    for claim in claims.values_mut() {
        let spec = &claim.target.spec;
        if spec.forwarding.connect && spec.action == Action::Forward && !claim.target.can_serve() {
            let target = Arc::make_mut(&mut claim.target);
            Arc::make_mut(&mut target.spec).action = Action::Shut;
        }
    }
}
