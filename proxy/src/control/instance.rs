//! Joins a registration with its parsed tags and its live state, and decides whether it may get
//! traffic.
//!
//! Each compile of a service builds its instances anew with [`ServiceInstance::build_all`]. An
//! instance that was there before keeps its endpoint, and with that its connections and its
//! ejection state.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{
    Action, Check, Config, Drained, FilterRef, HealthCheck, InstanceTags, Locality, Note, PoolName,
    Problem, Protocol, RouteSpec, StartupSettings,
};
use tagway_discovery::{FailingCheck, Health, Instance, Placement, Source};
use tagway_engine::upstream::{Endpoint, EndpointKey, WeightedEndpoint};

use super::compat;
use super::mesh::{MeshObstacle, set_sidecar_deadlines};
use super::tag_cache::{InstancePort, NotReady};

/// An instance of a service. A registration whose routes lead to several ports has one of these for
/// each port.
#[derive(Debug, Clone)]
pub struct ServiceInstance {
    /// The instance as its source reported it.
    pub registration: Arc<Instance>,
    pub tags: Arc<InstanceTags>,
    pub routes: Arc<[Arc<RouteSpec>]>,
    pub pool: PoolName,
    pub weight: u32,
    /// The live state that the engine keeps. `None` while the host name is unresolved.
    pub endpoint: Option<Arc<Endpoint>>,
    pub availability: Availability,
    /// Why the instance has that availability, in words for `tagway explain`.
    pub reason: &'static str,
    /// An operator has taken the instance out with `tagway drain`.
    pub drained: bool,
    /// When the instance last came into service, for slow start.
    serving_since: Instant,
    first_seen: Instant,
    /// Set when Nomad promotes a canary. Until this time, its tags may still be its `canary_tags`.
    pub(super) awaits_tags_until: Option<Instant>,
    /// The instance's rank in the failover order; 0 is the nearest.
    distance: usize,
    pub(super) mesh_obstacle: Option<MeshObstacle>,
    /// When the lack of a sidecar becomes a problem.
    pub(super) sidecar_due_at: Option<Instant>,
    /// This field and the next three are copied from the [`InstancePort`], which explains them.
    pub(super) is_extra_port: bool,
    pub(super) is_mesh: bool,
    lacks_check: bool,
    not_ready: Option<NotReady>,
    /// The address is this replica's admin listener, which must never be published.
    pub is_admin_port: bool,
}

/// An instance that is unclassified for this long is a problem. Nomad says within moments whether
/// an allocation is a canary, unless something is wrong.
const UNCLASSIFIED_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a promoted canary's new tags are waited for. This is shorter than a request's wait for
/// an instance, so no request fails on a route that the new version drops.
const RETAG_GRACE_PERIOD: Duration = Duration::from_millis(1500);

const LACKS_CHECK: &str =
    "it has no check in Consul, so as in Fabio its tags route nothing; add one";

/// Whether an instance may get traffic, best first. A route uses a later level only for traffic
/// that would otherwise have nowhere to go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Availability {
    Serving,
    /// The instance can probably serve for now: it is being stopped, or is not yet probed or
    /// classified.
    Reserve,
    /// The instance fails its checks, and `fail_open` is set.
    FailOpen,
    Out,
}

/// The order of registration. It depends on the catalog alone, so every replica agrees on it.
pub type RegistrationOrder = (Source, u64);

impl ServiceInstance {
    /// Builds a service's instances, in order of registration. An instance that is among
    /// `previous` keeps its endpoint.
    pub(super) fn build_all(
        ports: impl Iterator<Item = InstancePort>,
        previous: &[Self],
        drained: &Drained,
        config: &Config,
        now: Instant,
    ) -> Vec<Self> {
        let by_key: HashMap<_, _> = previous
            .iter()
            .filter_map(|instance| Some((&instance.endpoint.as_ref()?.key, instance)))
            .collect();
        let mut instances: Vec<_> = ports
            .map(|port| Self::new(port, &by_key, drained, config, now))
            .collect();
        set_sidecar_deadlines(&mut instances, previous, now);
        instances.shrink_to_fit();
        instances.sort_by(|a, b| {
            let by_age = a.registration_order().cmp(&b.registration_order());
            by_age.then_with(|| a.registration.id.cmp(&b.registration.id))
        });
        set_aside_unclassified(&mut instances);
        set_aside_not_ready(&mut instances);
        instances
    }

    fn new(
        port: InstancePort,
        previous: &HashMap<&EndpointKey, &Self>,
        drained: &Drained,
        config: &Config,
        now: Instant,
    ) -> Self {
        let InstancePort {
            registration,
            tags,
            routes,
            ..
        } = port;
        let key = endpoint_key(&registration, port.is_mesh);
        let before = key.as_ref().and_then(|key| previous.get(key).copied());
        let endpoint = match before {
            Some(before) => before.endpoint.clone(),
            None => key.map(|key| Arc::new(Endpoint::new(key))),
        };
        // Requests on the old table share the endpoint, and must not reach the admin listener.
        if let Some(endpoint) = &endpoint
            && !port.is_admin_port
        {
            endpoint
                .addresses
                .set(&Vec::from_iter(registration.sockets()));
        }
        let is_canary = tags.pool.is_canary() || registration.placement == Placement::Canary;
        let default_weight = if compat::ignores_source_weight(&routes) {
            1
        } else {
            registration.weight
        };
        let mut instance = Self {
            pool: tags.pool.with_canary(is_canary),
            weight: tags.weight.unwrap_or(default_weight),
            endpoint,
            mesh_obstacle: MeshObstacle::of(&registration, config).filter(|_| port.is_mesh),
            sidecar_due_at: None,
            is_extra_port: port.is_extra,
            is_mesh: port.is_mesh,
            lacks_check: port.lacks_check,
            not_ready: port.not_ready,
            is_admin_port: port.is_admin_port,
            availability: Availability::Out,
            reason: "",
            drained: drained.contains(&registration.id, &registration.node),
            serving_since: now,
            first_seen: before.map_or(now, |before| before.first_seen),
            awaits_tags_until: None,
            distance: distance(&registration, &config.startup),
            registration,
            tags,
            routes,
        };
        (instance.availability, instance.reason) = instance.classify(config);
        instance.carry_over(before, now);
        instance
    }

    /// A copy of the instance as it would be if `drained` were its service's drained list.
    pub(super) fn with_drained(&self, drained: &Drained, config: &Config) -> Self {
        let mut copy = self.clone();
        copy.drained = drained.contains(&self.registration.id, &self.registration.node);
        if copy.drained != self.drained {
            (copy.availability, copy.reason) = copy.classify(config);
        }
        copy
    }

    /// Sets the state that depends on what the instance was at the last compile.
    fn carry_over(&mut self, before: Option<&Self>, now: Instant) {
        if let Some(before) = before {
            self.awaits_tags_until = self.retag_deadline(before, now);
            if before.is_usable() {
                self.serving_since = before.serving_since;
                return;
            }
        }
        // The checks have seen the instance recover, so its earlier failures do not count.
        if let Some(endpoint) = &self.endpoint
            && self.serves()
        {
            endpoint.ejection.clear();
        }
    }

    /// Whether Nomad has yet to say if this is a canary. Until then, it must not count as stable.
    pub(super) fn is_unclassified(&self) -> bool {
        self.registration.placement == Placement::Unclassified && !self.is_canary()
    }

    /// Until when a promoted canary's new tags are waited for. `None` once they have come.
    fn retag_deadline(&self, before: &Self, now: Instant) -> Option<Instant> {
        let was_promoted = before.is_canary() && !self.is_canary();
        let deadline = if was_promoted {
            now + RETAG_GRACE_PERIOD
        } else {
            before.awaits_tags_until?
        };
        (now < deadline && self.registration.tags == before.registration.tags).then_some(deadline)
    }

    /// When being unclassified becomes a problem.
    pub(super) fn overdue_at(&self) -> Option<Instant> {
        let resolved = self.endpoint.is_some();
        (self.is_unclassified() && resolved).then(|| self.first_seen + UNCLASSIFIED_TIMEOUT)
    }
    pub(super) fn registration_order(&self) -> RegistrationOrder {
        (self.registration.source, self.registration.registered)
    }

    pub fn is_canary(&self) -> bool {
        self.pool.is_canary()
    }

    /// Whether this is the kind of port that `route` leads to: in the mesh, or outside it.
    pub(super) fn can_carry(&self, route: &RouteSpec) -> bool {
        route.action != Action::Forward || route.forwarding.connect == self.is_mesh
    }

    /// The check that tagway runs on this port.
    pub fn check(&self) -> Option<&Check> {
        let of_traefik = self.traefik_check().map(|it| &it.check);
        of_traefik.or(self.tagged_check())
    }

    /// The instance's `tagway.check`, which is not meant for its extra ports.
    fn tagged_check(&self) -> Option<&Check> {
        self.tags.check.as_ref().filter(|_| !self.is_extra_port)
    }

    /// The check of the Traefik service on this port, unless `tagway.check` asks for another.
    pub(super) fn traefik_check(&self) -> Option<&Arc<HealthCheck>> {
        let mut routes = self.routes.iter().chain(&self.tags.service_route);
        let found = routes.find_map(|route| route.health_check.as_ref());
        found.filter(|found| self.tagged_check().is_none_or(|it| *it == found.check))
    }

    /// The check that the instance fails, with its latest output: its source's, or else its
    /// `tagway.check`. A mere warning from the source comes last.
    pub fn failing_check(&self) -> Option<FailingCheck> {
        let of_source = self.registration.failing_check.as_ref();
        let of_source = of_source.map(FailingCheck::latest);
        if self.registration.health.serves() {
            self.failing_probe().or(of_source)
        } else {
            of_source.or_else(|| self.failing_probe())
        }
    }

    fn failing_probe(&self) -> Option<FailingCheck> {
        let endpoint = self.endpoint.as_ref()?;
        let fails = self.check().is_some() && *endpoint.passes_check.lock() == Some(false);
        fails.then(|| FailingCheck::new("tagway.check", &endpoint.check_failure.lock()))
    }

    /// Decides the instance's availability, and gives the reason. The first rule that fits counts.
    fn classify(&self, config: &Config) -> (Availability, &'static str) {
        use Availability::{FailOpen, Out, Reserve, Serving};
        if let Some(obstacle) = self.mesh_obstacle {
            return (Out, obstacle.reason());
        }
        let Some(endpoint) = &self.endpoint else {
            return (Out, "its host name has not resolved");
        };
        if self.is_admin_port {
            return (Out, "its address is tagway's own admin listener");
        }
        if self.drained {
            return (Out, "it is drained by hand");
        }
        if self.weight == 0 && !self.has_zero_warning_weight() {
            return (Out, "its weight is 0");
        }

        let fail_open = config.upstream.fail_open;
        let failing = if fail_open { FailOpen } else { Out };
        let health =
            compat::effective_health(&self.registration, &self.routes, &config.routing.fabio);
        match health {
            Health::Maintenance => return (Out, "it is in maintenance"),
            Health::Critical => return (failing, "it fails its checks"),
            Health::Warning | Health::Passing => {}
        }
        let passes_probe = match self.check() {
            Some(_) => *endpoint.passes_check.lock(),
            None => Some(true),
        };
        if passes_probe == Some(false) {
            return (failing, "it fails tagway's own check");
        }

        if self.registration.stopping {
            (Reserve, "Nomad is stopping it")
        } else if self.is_unclassified() {
            (Reserve, "Nomad has yet to say whether it is a canary")
        } else if passes_probe.is_none() {
            (Reserve, "tagway has yet to check it")
        } else if self.weight == 0 {
            (Reserve, "it has a warning, and its weight for that is 0")
        } else if self.registration.held {
            (Serving, "it is held while its source cannot be trusted")
        } else if health == Health::Warning {
            (Serving, "it has a warning, but no critical check")
        } else {
            (Serving, "it is healthy")
        }
    }
    /// Consul's `Weights.Warning = 0` means "prefer any other", where a tag's weight of 0 means "never".
    fn has_zero_warning_weight(&self) -> bool {
        self.weight == 0
            && self.tags.weight.is_none()
            && self.registration.health == Health::Warning
    }

    pub fn serves(&self) -> bool {
        self.availability == Availability::Serving
    }

    /// Whether the instance serves, or is in reserve.
    pub fn is_usable(&self) -> bool {
        self.availability <= Availability::Reserve
    }

    /// The instance's entry in a pool of the route `spec`. `None` if it has no endpoint, or if the
    /// route's tag gives it a weight of 0.
    pub(super) fn weighted_endpoint(&self, spec: &Arc<RouteSpec>) -> Option<WeightedEndpoint> {
        let own_weight = if self.has_zero_warning_weight() {
            1
        } else {
            self.weight
        };
        let mut spec = spec.clone();
        if let Some(protocol) = self.tags.protocol
            && spec.forwarding.protocol == Protocol::Http
        {
            Arc::make_mut(&mut spec).forwarding.protocol = protocol;
        }
        Some(WeightedEndpoint {
            weight: compat::weight_on_route(own_weight, &spec)?,
            endpoint: self.endpoint.clone()?,
            serving_since: self.serving_since,
            distance: self.distance,
            spec,
        })
    }

    pub(super) fn problems(&self, now: Instant) -> impl Iterator<Item = Problem> {
        let mut problems = Vec::new();
        for error in &self.tags.errors {
            problems.push(Problem::new("bad-tag", error.to_string()));
        }
        if self.is_admin_port {
            let message = "its address is tagway's admin listener, so it gets no traffic; register the service's own port";
            problems.push(Problem::new("admin-port", message));
        }
        for Note { tag, text, .. } in self.tags.notes.iter().filter(|note| note.unsupported) {
            problems.push(Problem::new(
                "unsupported-tag",
                format!("tag {tag:?}: {text}"),
            ));
        }
        if let Some(obstacle) = self.mesh_obstacle
            && self.sidecar_due_at.is_none_or(|due| due <= now)
        {
            problems.push(Problem::new(obstacle.problem_kind(), obstacle.reason()));
        }
        if self.lacks_check {
            problems.push(Problem::new("no-check", LACKS_CHECK));
        }
        if self.overdue_at().is_some_and(|overdue| overdue <= now) {
            let message = "Nomad has not said whether its allocation is a canary, so it serves only if no other instance can; check that tagway reaches Nomad and reads this job's namespace";
            problems.push(Problem::new("unclassified", message));
        }
        problems
            .into_iter()
            .map(|problem| problem.on_instance(&self.registration.id))
    }

    /// The first reason why some route in the instance's tags is not published, if there is one.
    pub fn first_refusal(&self) -> Option<String> {
        let error = self.tags.errors.first().map(ToString::to_string);
        error.or_else(|| self.lacks_check.then(|| LACKS_CHECK.to_owned()))
    }
}

/// Takes unclassified instances out while their source has a usable classified one. This goes by
/// source, since another Consul datacenter may belong to a Nomad that tagway never hears from.
fn set_aside_unclassified(instances: &mut [ServiceInstance]) {
    let supplied: HashSet<Source> = instances
        .iter()
        .filter(|instance| !instance.is_unclassified() && instance.is_usable())
        .map(|instance| instance.registration.source)
        .collect();
    for instance in instances {
        if instance.is_unclassified() && supplied.contains(&instance.registration.source) {
            instance.availability = Availability::Out;
        }
    }
}

/// Takes out the instances whose guards cannot be built yet, and drops their routes, as long as
/// other instances serve. Otherwise a new version's shut route would be shut for the whole service.
fn set_aside_not_ready(instances: &mut [ServiceInstance]) {
    let is_ready =
        |instance: &ServiceInstance| instance.not_ready.is_none() && instance.is_usable();
    if instances.iter().all(|it| it.not_ready.is_none()) || !instances.iter().any(is_ready) {
        return;
    }
    let guarded_origins: HashSet<String> = instances
        .iter()
        .filter(|instance| is_ready(instance))
        .flat_map(|instance| instance.routes.iter())
        .filter(|route| route.filters.iter().any(FilterRef::is_guard))
        .map(|route| route.origin.clone())
        .collect();
    for instance in instances {
        let mut shut = instance
            .routes
            .iter()
            .filter(|route| route.action == Action::Shut)
            .peekable();
        if shut.peek().is_none() {
            continue;
        }
        instance.reason = match instance.not_ready {
            Some(NotReady::AwaitsFile) => "a file that its tags name has yet to be read",
            // An instance may stay over budget, so a guard that the serving version lacks must
            // still shut its route.
            Some(NotReady::OverBudget) if shut.all(|it| guarded_origins.contains(&it.origin)) => {
                "its tags do not fit in the service's budget beside those of older instances"
            }
            _ => continue,
        };
        instance.availability = Availability::Out;
        instance.routes = Arc::default();
    }
}

/// `None` while the instance's host name is unresolved, or it lacks its port in the mesh.
fn endpoint_key(registration: &Instance, is_mesh: bool) -> Option<EndpointKey> {
    let mesh_port = registration.mesh.as_ref().filter(|_| is_mesh);
    Some(EndpointKey {
        mesh_service: mesh_port.map(|port| port.service.clone()),
        source: registration.source.name().to_owned(),
        datacenter: registration.datacenter.clone(),
        node: registration.node.clone(),
        host: registration.address.host().to_owned(),
        id: registration.id.clone(),
        address: registration.socket?,
    })
}

/// The rank of the instance's datacenter in the failover order, or that of its SRV priority.
fn distance(registration: &Instance, settings: &StartupSettings) -> usize {
    if let Some(record) = &registration.srv {
        return record.tier;
    }
    if registration.source == Source::Consul && settings.datacenter.is_none() {
        return 0;
    }
    let of_nomad = settings
        .nomad_datacenter
        .as_ref()
        .filter(|_| registration.source == Source::Nomad);
    let locality = Locality {
        local: settings
            .datacenter
            .as_ref()
            .or(of_nomad)
            .map(String::as_str),
        failover: &settings.failover,
    };
    locality.distance(&registration.datacenter)
}
