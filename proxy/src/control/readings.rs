//! A service's tags, read once for as long as they and what they refer to stay the same.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::HeaderValue;
use tagway_config::{
    Address, Context, Definitions, FabioCommands, HealthRule, InstanceTags, Receipt, RouteSpec,
    RoutingSettings, TagBudget, UsersFiles,
};
use tagway_discovery::{Instance, OwnChecks};

use super::admin_port::leads_to;

/// What shapes a service's routes from outside its own tags.
#[derive(Default)]
pub struct Library {
    pub definitions: Definitions,
    pub commands: FabioCommands,
    /// Where the admin listener is bound.
    pub admin: Option<SocketAddr>,
    /// This host's own addresses. `None` if they are not known.
    pub host_addresses: Option<Vec<IpAddr>>,
    /// The files that tags name, as far as they have been read.
    pub files: UsersFiles,
}

#[derive(Default)]
pub struct Readings {
    by_tags: HashMap<SameTags, Reading>,
    budget: TagBudget,
}

struct Reading {
    tags: Arc<InstanceTags>,
    routes: Box<[Arc<RouteSpec>]>,
    receipt: Receipt,
}

/// One port of an instance, with the routes that lead there.
pub struct Port {
    pub instance: Arc<Instance>,
    pub tags: Arc<InstanceTags>,
    pub routes: Arc<[Arc<RouteSpec>]>,
    /// One of several, and not the registered one, so it takes only its own routes.
    pub is_extra: bool,
    /// It declares routes that are served only by instances with a check, and has none.
    pub lacks_check: bool,
    pub is_admin_port: bool,
    pub unready: Option<Unready>,
}

/// Why some of an instance's routes are shut for now, although its tags may be sound.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unready {
    AwaitsFile,
    OverBudget,
}

impl Readings {
    /// Reads the tags that are new, and forgets those that no instance has any more.
    pub fn update<'a>(
        &mut self,
        instances: impl Iterator<Item = &'a Arc<Instance>>,
        settings: &RoutingSettings,
        library: &Library,
    ) {
        // The oldest draw on the budget first, so a new instance takes nothing from those that serve.
        let mut instances: Vec<_> = instances.collect();
        instances.sort_by_key(|it| (it.source, it.registered, &it.id, &it.node));
        let mut old = std::mem::take(&mut self.by_tags);
        for instance in instances {
            let entry = self.by_tags.entry(SameTags(instance.clone()));
            entry.or_insert_with_key(|key| {
                old.remove(key)
                    .filter(|reading| self.budget.renew(&reading.receipt))
                    .unwrap_or_else(|| read(instance, settings, library, &self.budget))
            });
        }
        self.budget.finish();
    }

    pub fn forget(&mut self) {
        self.by_tags.clear();
    }

    /// Where instances disagree, canaries yield, and then the tags that sort last.
    pub fn exports(&self) -> BTreeMap<String, Vec<String>> {
        let all = self.by_tags.values().map(|reading| &reading.tags);
        let mut exporting: Vec<_> = all.filter(|tags| !tags.exports.is_empty()).collect();
        exporting.sort_by_key(|tags| (!tags.pool.is_canary(), &tags.exports));
        let entries = exporting.into_iter().flat_map(|tags| tags.exports.clone());
        entries.collect()
    }

    pub fn imports(&self) -> BTreeSet<String> {
        let all = self
            .by_tags
            .values()
            .flat_map(|reading| &reading.tags.imports);
        all.cloned().collect()
    }

    /// The paths of the files that the tags name.
    pub fn files(&self) -> BTreeSet<String> {
        let all = self
            .by_tags
            .values()
            .flat_map(|reading| &reading.tags.files);
        all.cloned().collect()
    }

    /// `keep_registered` keeps the instance's own port even if its tags lead only to others.
    pub fn ports(
        &self,
        instance: &Arc<Instance>,
        library: &Library,
        keep_registered: bool,
    ) -> Vec<Port> {
        let Some(Reading {
            tags,
            routes,
            receipt,
        }) = self.by_tags.get(&SameTags(instance.clone()))
        else {
            return Vec::new();
        };
        let is_unread = |path: &String| !library.files.contains_key(path);
        let unready = if tags.files.iter().any(is_unread) {
            Some(Unready::AwaitsFile)
        } else {
            receipt.has_refusal().then_some(Unready::OverBudget)
        };
        let mut routes = routes.to_vec();
        let (service, address) = (&instance.service, &instance.address);
        library
            .commands
            .apply(service, address, &instance.tags, &mut routes);
        let needs_check = |spec: &mut Arc<RouteSpec>| {
            instance.own_checks == Some(OwnChecks::Absent)
                && spec
                    .sharing
                    .as_ref()
                    .is_some_and(|s| s.health == HealthRule::OnePassing)
        };
        let lacks_check = routes.extract_if(.., needs_check).count() > 0;

        let mut by_port = BTreeMap::<u16, Vec<_>>::new();
        if keep_registered || routes.is_empty() {
            by_port.insert(address.port(), Vec::new());
        }
        for spec in routes {
            let port = spec.forwarding.port.unwrap_or(address.port());
            by_port.entry(port).or_default().push(spec);
        }
        let several = by_port.len() > 1;
        let port = |(port, routes): (u16, Vec<Arc<RouteSpec>>)| {
            let instance = at_port(instance, port);
            let own = |spec| with_own_host(spec, &instance.address);
            Port {
                routes: routes.into_iter().map(own).collect(),
                tags: tags.clone(),
                is_extra: several && port != address.port(),
                lacks_check,
                unready,
                is_admin_port: library.admin.is_some_and(|admin| {
                    let own = library.host_addresses.as_deref();
                    instance
                        .sockets()
                        .any(|socket| leads_to(socket, admin, own))
                }),
                instance,
            }
        };
        by_port.into_iter().map(port).collect()
    }
}

fn read(
    instance: &Instance,
    settings: &RoutingSettings,
    library: &Library,
    budget: &TagBudget,
) -> Reading {
    let context = Context {
        service: &instance.service,
        datacenter: &instance.datacenter,
        settings,
        definitions: &library.definitions,
    };
    let (mut tags, receipt) =
        InstanceTags::read_within(&instance.tags, &context, budget, &library.files);
    let routes = std::mem::take(&mut tags.routes).into_iter();
    Reading {
        routes: routes.map(Arc::new).collect(),
        tags: Arc::new(tags),
        receipt,
    }
}

fn at_port(instance: &Arc<Instance>, port: u16) -> Arc<Instance> {
    let mut instance = instance.clone();
    if port != instance.address.port() {
        let moved = Arc::make_mut(&mut instance);
        moved.address = Address::new(moved.address.host(), port);
        moved.socket.iter_mut().for_each(|at| at.set_port(port));
    }
    instance
}

fn with_own_host(mut spec: Arc<RouteSpec>, address: &Address) -> Arc<RouteSpec> {
    if spec.forwarding.own_host {
        Arc::make_mut(&mut spec).forwarding.host = HeaderValue::try_from(address.to_string()).ok();
    }
    spec
}

/// The instances of a job have the same tags, so most need no reading of their own.
struct SameTags(Arc<Instance>);

impl SameTags {
    fn parts(&self) -> (&str, &str, &[String]) {
        (&self.0.service, &self.0.datacenter, &self.0.tags)
    }
}

impl PartialEq for SameTags {
    fn eq(&self, other: &Self) -> bool {
        self.parts() == other.parts()
    }
}

impl Eq for SameTags {}

impl Hash for SameTags {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.parts().hash(hasher);
    }
}
