//! The model holds all that the sources have reported, and builds each snapshot from it.
//!
//! `apply` and the setters only store their input and mark services dirty. `rebuild` then compiles
//! the dirty services and resolves the routes that they claim, so its cost follows the size of the
//! change and not of the catalog. The model does no I/O and reads no clock: its caller (the
//! reconciler, `tagway migrate` or a test) hands it files, addresses and the time.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{Config, FabioCommands, Problem, UsersFile};
use tagway_discovery::{Changes, Instance, Usage};
use tagway_engine::routing::RouteKey;

use super::Snapshot;
use super::clash::resolve_clash;
use super::dependents::Dependents;
use super::service::ServiceState;
use super::tag_cache::SharedDefinitions;

/// How long startup waits for the files that tags name, so that their routes do not begin shut.
const FILE_WAIT_TIMEOUT: Duration = Duration::from_secs(2);

/// The control plane's inputs, and the indexes that tell which services a change affects.
pub struct Model {
    /// The working copy. `rebuild` edits it in place, and returns a clone that shares its maps.
    snapshot: Snapshot,
    pub(super) services: HashMap<Arc<str>, ServiceState>,
    /// The services that the next `rebuild` must compile.
    dirty: BTreeSet<Arc<str>>,
    /// For each route, the services that claim it.
    claimants: HashMap<RouteKey, BTreeSet<Arc<str>>>,
    /// When each service must be compiled again even if nothing changes, earliest first.
    deadlines: BTreeSet<(Instant, Arc<str>)>,
    shared: SharedDefinitions,
    /// For each Traefik definition, the services whose tags refer to it.
    definition_users: Dependents,
    /// For each file's path, the services whose tags name it.
    file_users: Dependents,
    /// Every source has reported at least once.
    sources_loaded: bool,
    /// When startup stops waiting for files. Set only while they are all that it waits for.
    file_deadline: Option<Instant>,
    /// Tells the sources which services get requests.
    usage: Usage,
}

/// The result of [`Model::rebuild`].
pub struct Rebuilt {
    pub snapshot: Snapshot,
    /// The services that were compiled again, or have gone.
    pub services: BTreeSet<Arc<str>>,
    /// The problems that the previous snapshot did not have, for the log.
    pub new_problems: Vec<Problem>,
}

impl Model {
    pub fn new(config: Arc<Config>, usage: Usage) -> Self {
        let mut model = Self {
            snapshot: Snapshot::empty(config.clone()),
            services: HashMap::new(),
            dirty: BTreeSet::new(),
            claimants: HashMap::new(),
            deadlines: BTreeSet::new(),
            shared: SharedDefinitions::default(),
            definition_users: Dependents::default(),
            file_users: Dependents::default(),
            sources_loaded: false,
            file_deadline: None,
            usage,
        };
        model.configure(config);
        model
    }

    /// Stores what the sources have reported. Each list replaces the one before it whole.
    pub fn apply(&mut self, changes: Changes) {
        for ((service, source), instances) in changes.instances {
            let mut registrations: Vec<_> = instances.into_iter().map(Arc::new).collect();
            // `collect` reuses the buffer of the source list, which is far larger than needed.
            registrations.shrink_to_fit();
            let state = self.edit_service(&service);
            state.registrations.insert(source, registrations);
        }
        for (service, keys) in changes.policies {
            self.edit_service(&service).policy_keys = keys;
        }
        if let Some(versions) = changes.policy_versions {
            self.snapshot.policy_versions = versions;
        }
        self.sources_loaded |= changes.loaded;
    }

    /// Returns the service's state, which is created if it is new, and marks the service dirty.
    fn edit_service(&mut self, service: &str) -> &mut ServiceState {
        let name = Arc::<str>::from(service);
        self.dirty.insert(name.clone());
        let new = |name: &Arc<str>| ServiceState::new(name.clone(), self.usage.marker(name));
        self.services.entry(name).or_insert_with_key(new)
    }

    /// Builds the next snapshot from all that has changed since the last call.
    pub fn rebuild(&mut self, now: Instant) -> Rebuilt {
        self.mark_due_services(now);
        self.parse_dirty_tags();
        self.update_loaded(now);

        let services = std::mem::take(&mut self.dirty);
        let mut affected_routes = BTreeSet::new();
        let mut new_problems = Vec::new();
        for name in &services {
            self.compile_service(name, now, &mut affected_routes);
            new_problems.extend(self.update_snapshot_service(name));
        }
        for key in &affected_routes {
            new_problems.extend(self.update_snapshot_route(key));
        }

        self.snapshot.generation += 1;
        Rebuilt {
            snapshot: self.snapshot.clone(),
            services,
            new_problems,
        }
    }

    fn mark_due_services(&mut self, now: Instant) {
        for (deadline, service) in &self.deadlines {
            if *deadline > now {
                break;
            }
            self.dirty.insert(service.clone());
        }
    }

    /// Parses the dirty services' tags. If that changes a Traefik definition, the services that
    /// refer to it are parsed again, and become dirty too.
    fn parse_dirty_tags(&mut self) {
        let config = &self.snapshot.config;
        let mut changed_definitions = BTreeSet::new();
        for name in &self.dirty {
            if let Some(state) = self.services.get_mut(name) {
                state.parse_tags(config, &self.shared);
                let exports = state.tag_cache.exports();
                changed_definitions.extend(self.shared.definitions.set(name, exports));
                self.definition_users.set(name, state.tag_cache.imports());
                self.file_users.set(name, state.tag_cache.files());
            }
        }
        for name in self.definition_users.of(&changed_definitions) {
            if let Some(state) = self.services.get_mut(&name) {
                state.tag_cache.clear();
                state.parse_tags(config, &self.shared);
                self.definition_users.set(&name, state.tag_cache.imports());
                self.file_users.set(&name, state.tag_cache.files());
                self.dirty.insert(name);
            }
        }
        let files = &mut self.shared.files;
        files.retain(|path, _| self.file_users.contains(path));
    }

    /// Marks the snapshot as loaded once every source has reported, and the files that tags name
    /// have been read or have timed out.
    fn update_loaded(&mut self, now: Instant) {
        if self.snapshot.loaded || !self.sources_loaded {
            return;
        }
        let deadline = self.file_deadline.unwrap_or(now + FILE_WAIT_TIMEOUT);
        let mut paths = self.file_users.keys();
        if now >= deadline || paths.all(|path| self.shared.files.contains_key(path)) {
            self.snapshot.loaded = true;
            self.file_deadline = None;
        } else {
            self.file_deadline = Some(deadline);
        }
    }

    /// Compiles one service, and adds the routes that it claims or did claim to `affected_routes`.
    fn compile_service(
        &mut self,
        name: &Arc<str>,
        now: Instant,
        affected_routes: &mut BTreeSet<RouteKey>,
    ) {
        let Some(state) = self.services.get_mut(name) else {
            return;
        };

        // Take the old deadline and claims out of the indexes.
        if let Some(deadline) = state.next_deadline() {
            self.deadlines.remove(&(deadline, name.clone()));
        }
        for key in state.claims.keys() {
            self.claimants.entry(key.clone()).or_default().remove(name);
            affected_routes.insert(key.clone());
        }

        state.compile(&self.snapshot.config, &self.shared, now);

        // The tags' filters are built while the old table is in use, so their state carries over.
        let instances = state.compiled.instances.iter();
        let routes = instances.flat_map(|instance| instance.routes.iter());
        let filters = &self.snapshot.settings.filters;
        filters.start(routes.flat_map(|route| &route.filters));

        // Put the new deadline and claims in.
        if let Some(deadline) = state.next_deadline() {
            self.deadlines.insert((deadline, name.clone()));
        }
        for key in state.claims.keys() {
            let claimants = self.claimants.entry(key.clone()).or_default();
            claimants.insert(name.clone());
            affected_routes.insert(key.clone());
        }
    }

    /// Puts a compiled service in the snapshot, or removes it if it has gone. Returns the problems
    /// that the service did not have before.
    fn update_snapshot_service(&mut self, name: &Arc<str>) -> Vec<Problem> {
        let Some(state) = self.services.get(name) else {
            return Vec::new();
        };
        let old = self.snapshot.services.remove(name);
        self.snapshot.with_rollout.remove(name);
        self.snapshot.absent_with_drains.remove(name);
        if !state.is_present() {
            if state.compiled.policy.drained.entries().next().is_some() {
                let absent = state.compiled.clone();
                self.snapshot
                    .absent_with_drains
                    .insert(name.clone(), absent);
            }
            // The policy is kept for when the service's instances come back.
            if state.policy_keys.is_empty() {
                self.services.remove(name);
            }
            return Vec::new();
        }

        let service = &state.compiled;
        self.snapshot.services.insert(name.clone(), service.clone());
        if state.concerns_rollouts() {
            self.snapshot.with_rollout.insert(name.clone());
        }
        let known: BTreeSet<_> = old.iter().flat_map(|old| &old.problems).collect();
        let new_problems = service.problems.iter().filter(|it| !known.contains(it));
        new_problems.cloned().collect()
    }

    /// Resolves the claims on one route, and writes the result to the route table. Returns the
    /// route's clash if that is a new problem.
    fn update_snapshot_route(&mut self, key: &RouteKey) -> Option<Problem> {
        let claimants = self.claimants.get(key).into_iter().flatten();
        let claims = claimants.filter_map(|name| self.services.get(name)?.claims.get(key));
        let rules = &self.snapshot.config.routing.clashes;
        let rule = rules.get(&key.matcher.without_conditions());
        let old_clash = self.snapshot.clashes.remove(key);

        let Some(resolution) = resolve_clash(key, claims.collect(), rule) else {
            self.claimants.remove(key);
            self.snapshot.table.set(key, None);
            return None;
        };
        self.snapshot.table.set(key, Some(resolution.route));
        let clash = resolution.clash?;
        self.snapshot.clashes.insert(key.clone(), clash.clone());
        (old_clash.as_ref() != Some(&clash)).then_some(clash)
    }

    /// When `rebuild` must run even if nothing changes.
    pub fn next_deadline(&self) -> Option<Instant> {
        let of_services = self.deadlines.first().map(|(deadline, _)| *deadline);
        of_services.into_iter().chain(self.file_deadline).min()
    }
}

/// The inputs that do not come from the catalog.
impl Model {
    /// Takes a new config. The meaning of tags depends on it, so every service is parsed again.
    pub fn configure(&mut self, config: Arc<Config>) {
        self.dirty.extend(self.services.keys().cloned());
        for state in self.services.values_mut() {
            state.tag_cache.clear();
            state.forget_file_routes();
        }
        if config.routing.traefik.has_files() {
            self.edit_service("");
        }
        // A service that the config file routes to exists even if it has no instance.
        for service in config.routing.routes.keys() {
            self.edit_service(service);
        }
        self.snapshot.settings = Arc::new(self.snapshot.settings.reconfigured(config.clone()));
        self.snapshot.config = config;
    }

    /// Has the service compiled again, because a probe or a rollout has changed its live state.
    pub fn mark_dirty(&mut self, service: Arc<str>) {
        self.dirty.insert(service);
    }

    pub fn set_fabio_commands(&mut self, commands: FabioCommands) {
        if self.shared.commands != commands {
            self.shared.commands = commands;
            self.dirty.extend(self.services.keys().cloned());
        }
    }

    /// The paths of the files that tags name. The caller reads each, and hands it to `set_file`.
    pub fn files(&self) -> Vec<String> {
        self.file_users.keys().cloned().collect()
    }

    pub fn set_file(&mut self, path: String, content: Result<Arc<UsersFile>, String>) {
        for name in self.file_users.of(&[path.clone()].into()) {
            self.edit_service(&name).tag_cache.clear();
        }
        self.shared.files.insert(path, content);
    }

    /// Records the admin listener's address, so that an instance at that address gets no traffic.
    pub fn set_admin(&mut self, admin: SocketAddr) {
        self.shared.admin = Some(admin);
        for (name, state) in &self.services {
            let mut instances = state.compiled.instances.iter();
            if instances.any(|it| it.registration.address.port() == admin.port()) {
                self.dirty.insert(name.clone());
            }
        }
    }

    /// Whether the next `rebuild` may need this host's addresses. That is so only if the admin
    /// listener is bound to all of them, and a dirty service may use its port.
    pub fn needs_host_addresses(&self) -> bool {
        let Some(admin) = self.shared.admin else {
            return false;
        };
        if !admin.ip().to_canonical().is_unspecified() {
            return false;
        }
        // A tag can send a route to another port than the registered one.
        let port = admin.port().to_string();
        let may_use_port = |registration: &Arc<Instance>| {
            registration.address.port() == admin.port()
                || registration.tags.iter().any(|tag| tag.contains(&port))
        };
        let mut dirty = self.dirty.iter().filter_map(|name| self.services.get(name));
        dirty.any(|state| state.registrations.values().flatten().any(may_use_port))
    }

    pub fn set_host_addresses(&mut self, addresses: Option<Vec<IpAddr>>) {
        self.shared.host_addresses = addresses;
    }
}
