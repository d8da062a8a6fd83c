//! Parses a service's tags, and caches the result for as long as the tags and what they refer to
//! stay the same.
//!
//! The instances of a job have the same tags, so most need no parsing of their own.
//! [`TagCache::ports`] then turns each registration into one [`InstancePort`] for each port that
//! its routes lead to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::HeaderValue;
use tagway_config::{
    Address, Config, Context, Definitions, FabioCommands, FileRoutes, InstanceTags, Receipt,
    RouteSpec, RoutingSettings, TagBudget, UsersFiles,
};
use tagway_discovery::{Instance, Source};

use super::admin_port::leads_to;
use super::compat;
use super::mesh::{Reach, RoutesByReach, UndeclaredRoutes, mark_implied_routes};

/// The inputs that shape a service's routes from outside its own tags. All services share them.
#[derive(Default)]
pub struct SharedDefinitions {
    /// The Traefik definitions that all services' tags export.
    pub definitions: Definitions,
    pub commands: FabioCommands,
    /// Where the admin listener is bound.
    pub admin: Option<SocketAddr>,
    /// This host's own addresses. `None` if they are not known.
    pub host_addresses: Option<Vec<IpAddr>>,
    /// The files that tags name, as far as they have been read.
    pub files: UsersFiles,
}

/// The parsed tags of one service.
#[derive(Default)]
pub struct TagCache {
    by_tags: HashMap<TagKey, ParsedTags>,
    /// Limits what the tags of all the service's instances may cost together.
    budget: TagBudget,
    /// What Traefik's files declare with no instance. Only the service with no name has this.
    pub file_routes: Option<FileRoutes>,
}

/// The result of parsing one list of tags.
struct ParsedTags {
    tags: Arc<InstanceTags>,
    routes: Box<[Arc<RouteSpec>]>,
    /// The part of the budget that these tags use.
    receipt: Receipt,
}

/// A port of an instance, with the routes that lead there.
pub struct InstancePort {
    pub registration: Arc<Instance>,
    pub tags: Arc<InstanceTags>,
    pub routes: Arc<[Arc<RouteSpec>]>,
    /// The instance has several ports and this is not the registered one, so it takes only its own
    /// routes.
    pub is_extra: bool,
    /// The port is in Consul Connect's mesh, so it takes the routes with `connect=true` and no other.
    pub is_mesh: bool,
    /// The instance has lost routes, because Fabio's rule wants a check and it has none.
    pub lacks_check: bool,
    pub is_admin_port: bool,
    pub not_ready: Option<NotReady>,
}

/// Why some of an instance's routes are shut for now, although its tags may be sound.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NotReady {
    AwaitsFile,
    OverBudget,
}

impl TagCache {
    /// Parses the tags that are new, and drops those that no instance has any more.
    pub fn update<'a>(
        &mut self,
        registrations: impl Iterator<Item = &'a Arc<Instance>>,
        settings: &RoutingSettings,
        shared: &SharedDefinitions,
    ) {
        // The oldest instances use the budget first, so a new one takes nothing from those that
        // serve.
        let mut registrations: Vec<_> = registrations.collect();
        registrations.sort_by_key(|it| (it.source, it.registered, &it.id, &it.node));
        let mut old = std::mem::take(&mut self.by_tags);
        for registration in registrations {
            let entry = self.by_tags.entry(TagKey(registration.clone()));
            entry.or_insert_with_key(|key| {
                old.remove(key)
                    .filter(|parsed| self.budget.renew(&parsed.receipt))
                    .unwrap_or_else(|| parse(registration, settings, shared, &self.budget))
            });
        }
        self.budget.finish();
    }

    pub fn clear(&mut self) {
        self.by_tags.clear();
        self.file_routes = None;
    }

    fn all_tags(&self) -> impl Iterator<Item = &InstanceTags> {
        let of_files = self.file_routes.iter().map(|read| &read.references);
        self.by_tags.values().map(|it| &*it.tags).chain(of_files)
    }

    /// The Traefik definitions that the tags offer to other services.
    pub fn exports(&self) -> BTreeMap<String, Vec<String>> {
        compat::exported_definitions(self.all_tags())
    }

    /// The names of the Traefik definitions that the tags refer to.
    pub fn imports(&self) -> BTreeSet<String> {
        compat::imported_definitions(self.all_tags())
    }

    /// The paths of the files that the tags name.
    pub fn files(&self) -> BTreeSet<String> {
        self.all_tags()
            .flat_map(|tags| &tags.files)
            .cloned()
            .collect()
    }

    /// How the routes in all the instances' tags reach them.
    pub fn reach(&self, config: &Config) -> Reach {
        let mut all = Vec::new();
        for (key, parsed) in &self.by_tags {
            let mut routes = parsed.routes.to_vec();
            mark_implied_routes(&mut routes, &key.0, &parsed.tags, config);
            all.extend(routes);
        }
        Reach::of(all.iter().map(AsRef::as_ref))
    }

    /// Groups a registration's routes by the port that they lead to. A port is kept even if the tags
    /// lead only to others, as long as `undeclared` routes may lead there.
    pub fn ports(
        &self,
        registration: &Arc<Instance>,
        shared: &SharedDefinitions,
        undeclared: UndeclaredRoutes,
        config: &Config,
    ) -> Vec<InstancePort> {
        let Some(parsed) = self.by_tags.get(&TagKey(registration.clone())) else {
            return Vec::new();
        };
        let not_ready = parsed.not_ready(&shared.files);
        let mut routes = parsed.routes.to_vec();
        compat::apply_route_commands(&shared.commands, registration, &mut routes);
        let lacks_check = compat::remove_routes_that_need_a_check(registration, &mut routes);
        mark_implied_routes(&mut routes, registration, &parsed.tags, config);
        let routes = RoutesByReach::split(routes, registration, &parsed.tags, undeclared);

        let registered = &registration.address;
        let mut by_address = BTreeMap::<Address, Vec<_>>::new();
        if routes.keeps_registered_port {
            by_address.insert(registered.clone(), Vec::new());
        }
        for spec in routes.direct {
            let port = spec.forwarding.port.unwrap_or(registered.port());
            let address = spec.forwarding.address.clone();
            let address = address.unwrap_or_else(|| Address::new(registered.host(), port));
            by_address.entry(address).or_default().push(spec);
        }

        let has_several = by_address.len() > 1;
        let port_at = |registration: Arc<Instance>, routes: Vec<Arc<RouteSpec>>| {
            let with_host = |spec| with_own_host(spec, &registration.address);
            InstancePort {
                routes: routes.into_iter().map(with_host).collect(),
                tags: parsed.tags.clone(),
                is_extra: false,
                is_mesh: false,
                lacks_check,
                not_ready,
                is_admin_port: shared.is_admin_listener(&registration),
                registration,
            }
        };
        let mut ports = Vec::with_capacity(by_address.len());
        for (address, routes) in by_address {
            let is_registered = address == *registered;
            let registration = if is_registered {
                registration.clone()
            } else {
                Arc::new(registration.moved_to(address))
            };
            ports.push(InstancePort {
                is_extra: has_several && !is_registered,
                ..port_at(registration, routes)
            });
        }
        if let Some(mesh_routes) = routes.mesh {
            ports.push(InstancePort {
                is_mesh: true,
                ..port_at(Arc::new(registration.in_mesh()), mesh_routes)
            });
        }
        ports
    }
}

impl ParsedTags {
    fn not_ready(&self, files: &UsersFiles) -> Option<NotReady> {
        if self.tags.files.iter().any(|path| !files.contains_key(path)) {
            return Some(NotReady::AwaitsFile);
        }
        self.receipt.has_refusal().then_some(NotReady::OverBudget)
    }
}

impl SharedDefinitions {
    fn is_admin_listener(&self, registration: &Instance) -> bool {
        let Some(admin) = self.admin else {
            return false;
        };
        let host = self.host_addresses.as_deref();
        registration
            .sockets()
            .any(|socket| leads_to(socket, admin, host))
    }
}
fn parse(
    registration: &Instance,
    settings: &RoutingSettings,
    shared: &SharedDefinitions,
    budget: &TagBudget,
) -> ParsedTags {
    let context = Context {
        service: &registration.service,
        datacenter: &registration.datacenter,
        settings,
        definitions: &shared.definitions,
    };
    let (written, files) = (&registration.tags, &shared.files);
    let of_server = (registration.source == Source::Registry)
        .then(|| InstanceTags::read_file_server(written, &context, budget, files));
    let (mut tags, receipt) = of_server
        .flatten()
        .unwrap_or_else(|| InstanceTags::read_within(written, &context, budget, files));
    let routes = std::mem::take(&mut tags.routes).into_iter();
    ParsedTags {
        routes: routes.map(Arc::new).collect(),
        tags: Arc::new(tags),
        receipt,
    }
}

/// Sets the upstream `Host` header to the instance's address, if the route asks for that.
fn with_own_host(mut spec: Arc<RouteSpec>, address: &Address) -> Arc<RouteSpec> {
    if spec.forwarding.own_host {
        Arc::make_mut(&mut spec).forwarding.host = HeaderValue::try_from(address.to_string()).ok();
    }
    spec
}

/// The cache's key. Two registrations are equal if they have the same service, datacenter and tags.
struct TagKey(Arc<Instance>);

impl TagKey {
    fn parts(&self) -> (&str, &str, &[String]) {
        (&self.0.service, &self.0.datacenter, &self.0.tags)
    }
}

impl PartialEq for TagKey {
    fn eq(&self, other: &Self) -> bool {
        self.parts() == other.parts()
    }
}

impl Eq for TagKey {}

impl Hash for TagKey {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.parts().hash(hasher);
    }
}
