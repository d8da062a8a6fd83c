//! Applies changes to the snapshot, at a cost in proportion to the change. It is handed the time.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{Config, FabioCommands, Problem, UsersFile};
use tagway_discovery::{Changes, Usage};
use tagway_engine::routing::RouteKey;

use super::Snapshot;
use super::clash::settle;
use super::importers::Importers;
use super::readings::Library;
use super::service::ServiceState;

/// How long a start waits for the files that tags name, so that their routes are not shut at first.
const WAIT_FOR_FILES: Duration = Duration::from_secs(2);

pub struct Model {
    snapshot: Snapshot,
    pub(super) services: HashMap<Arc<str>, ServiceState>,
    claimants: HashMap<RouteKey, BTreeSet<Arc<str>>>,
    deadlines: BTreeSet<(Instant, Arc<str>)>,
    dirty: BTreeSet<Arc<str>>,
    library: Library,
    importers: Importers,
    /// By the path of each file that tags name.
    file_users: Importers,
    sources_loaded: bool,
    /// Set while the first table waits only for files.
    files_due: Option<Instant>,
    usage: Usage,
}

pub struct Rebuilt {
    pub snapshot: Snapshot,
    /// Those that were compiled again, or have gone.
    pub services: BTreeSet<Arc<str>>,
    pub new_problems: Vec<Problem>,
}

impl Model {
    pub fn new(config: Arc<Config>, usage: Usage) -> Self {
        let mut model = Self {
            snapshot: Snapshot::empty(config.clone()),
            services: HashMap::new(),
            claimants: HashMap::new(),
            deadlines: BTreeSet::new(),
            dirty: BTreeSet::new(),
            library: Library::default(),
            importers: Importers::default(),
            file_users: Importers::default(),
            sources_loaded: false,
            files_due: None,
            usage,
        };
        model.configure(config);
        model
    }

    pub fn configure(&mut self, config: Arc<Config>) {
        self.dirty.extend(self.services.keys().cloned());
        self.services
            .values_mut()
            .for_each(|state| state.readings.forget());
        for service in config.routing.routes.keys() {
            self.touch(service);
        }
        self.snapshot.settings = Arc::new(self.snapshot.settings.reconfigured(config.clone()));
        self.snapshot.config = config;
    }

    pub fn apply(&mut self, changes: Changes) {
        for ((service, source), instances) in changes.instances {
            let mut instances: Vec<_> = instances.into_iter().map(Arc::new).collect();
            // Collecting reuses the far larger buffer of the list that it came from.
            instances.shrink_to_fit();
            self.touch(&service).instances.insert(source, instances);
        }
        for (service, keys) in changes.policies {
            self.touch(&service).policy_keys = keys;
        }
        self.sources_loaded |= changes.loaded;
    }

    pub fn set_fabio_commands(&mut self, commands: FabioCommands) {
        if self.library.commands != commands {
            self.library.commands = commands;
            self.dirty.extend(self.services.keys().cloned());
        }
    }

    pub fn set_admin(&mut self, admin: SocketAddr) {
        self.library.admin = Some(admin);
        let at_port = self.services.iter().filter(|(_, state)| {
            state
                .compiled
                .members
                .iter()
                .any(|m| m.instance.address.port() == admin.port())
        });
        self.dirty.extend(at_port.map(|(name, _)| name.clone()));
    }

    /// The paths of the files that tags name. The model reads none: hand each to `set_file`.
    pub fn files(&self) -> Vec<String> {
        self.file_users.keys().cloned().collect()
    }

    pub fn set_file(&mut self, path: String, content: Result<Arc<UsersFile>, String>) {
        for name in self.file_users.of(&[path.clone()].into()) {
            self.touch(&name).readings.forget();
        }
        self.library.files.insert(path, content);
    }

    /// Whether the next `rebuild` may have to tell if an address is this host's own.
    pub fn needs_host_addresses(&self) -> bool {
        let Some(admin) = self
            .library
            .admin
            .filter(|at| at.ip().to_canonical().is_unspecified())
        else {
            return false;
        };
        // A tag can send a route to another port than the registered one.
        let port = admin.port().to_string();
        let states = self.dirty.iter().filter_map(|name| self.services.get(name));
        let mut instances = states.flat_map(|state| state.instances.values().flatten());
        instances.any(|instance| {
            instance.address.port() == admin.port()
                || instance.tags.iter().any(|tag| tag.contains(&port))
        })
    }

    pub fn set_host_addresses(&mut self, addresses: Option<Vec<IpAddr>>) {
        self.library.host_addresses = addresses;
    }

    /// Notes that the live state of one of the service's instances has changed.
    pub fn refresh(&mut self, service: Arc<str>) {
        self.dirty.insert(service);
    }

    /// When `rebuild` should run even if nothing changes.
    pub fn next_deadline(&self) -> Option<Instant> {
        let of_services = self.deadlines.first().map(|(deadline, _)| *deadline);
        of_services.into_iter().chain(self.files_due).min()
    }

    pub fn rebuild(&mut self, now: Instant) -> Rebuilt {
        let due = self
            .deadlines
            .iter()
            .take_while(|(deadline, _)| *deadline <= now);
        self.dirty.extend(due.map(|(_, service)| service.clone()));
        self.read_tags();
        self.note_loaded(now);
        let (mut routes, mut problems) = (BTreeSet::new(), Vec::new());
        let services = std::mem::take(&mut self.dirty);
        for service in &services {
            self.compile(service.clone(), now, &mut routes, &mut problems);
        }
        problems.extend(routes.iter().filter_map(|key| self.settle(key)));
        self.snapshot.generation += 1;
        Rebuilt {
            snapshot: self.snapshot.clone(),
            services,
            new_problems: problems,
        }
    }

    /// Reads the dirty services' tags, and again those that use a definition that this changes.
    fn read_tags(&mut self) {
        let (config, library) = (&self.snapshot.config, &mut self.library);
        let mut changed = BTreeSet::new();
        for name in &self.dirty {
            if let Some(state) = self.services.get_mut(name) {
                state.read_tags(config, library);
                changed.extend(library.definitions.set(name, state.readings.exports()));
                self.importers.set(name, state.readings.imports());
                self.file_users.set(name, state.readings.files());
            }
        }
        for name in self.importers.of(&changed) {
            if let Some(state) = self.services.get_mut(&name) {
                state.readings.forget();
                state.read_tags(config, library);
                self.importers.set(&name, state.readings.imports());
                self.file_users.set(&name, state.readings.files());
                self.dirty.insert(name);
            }
        }
        library
            .files
            .retain(|path, _| self.file_users.contains(path));
    }

    /// The table is loaded once every source has reported, and the files have been read or are late.
    fn note_loaded(&mut self, now: Instant) {
        if self.snapshot.loaded || !self.sources_loaded {
            return;
        }
        let due = self.files_due.unwrap_or(now + WAIT_FOR_FILES);
        let mut paths = self.file_users.keys();
        self.snapshot.loaded =
            now >= due || paths.all(|path| self.library.files.contains_key(path));
        self.files_due = (!self.snapshot.loaded).then_some(due);
    }

    fn touch(&mut self, service: &str) -> &mut ServiceState {
        let name = Arc::<str>::from(service);
        self.dirty.insert(name.clone());
        let new = |name: &Arc<str>| ServiceState::new(name.clone(), self.usage.marker(name));
        self.services.entry(name).or_insert_with_key(new)
    }

    fn compile(
        &mut self,
        name: Arc<str>,
        now: Instant,
        routes: &mut BTreeSet<RouteKey>,
        problems: &mut Vec<Problem>,
    ) {
        let Some(state) = self.services.get_mut(&name) else {
            return;
        };
        if let Some(deadline) = state.next_deadline() {
            self.deadlines.remove(&(deadline, name.clone()));
        }
        for key in state.claims.keys() {
            self.claimants.entry(key.clone()).or_default().remove(&name);
            routes.insert(key.clone());
        }
        state.compile(&self.snapshot.config, &self.library, now);
        let declared = state.compiled.members.iter().flat_map(|m| m.routes.iter());
        let filters = &self.snapshot.settings.filters;
        filters.start(declared.flat_map(|route| &route.filters));
        for key in state.claims.keys() {
            self.claimants
                .entry(key.clone())
                .or_default()
                .insert(name.clone());
            routes.insert(key.clone());
        }
        self.deadlines.extend(
            state
                .next_deadline()
                .map(|deadline| (deadline, name.clone())),
        );

        let old = self.snapshot.services.remove(&name);
        self.snapshot.with_rollout.remove(&name);
        if state.is_present() && state.concerns_rollouts() {
            self.snapshot.with_rollout.insert(name.clone());
        }
        if state.is_present() {
            let known: BTreeSet<_> = old.iter().flat_map(|old| &old.problems).collect();
            problems.extend(
                state
                    .compiled
                    .problems
                    .iter()
                    .filter(|p| !known.contains(p))
                    .cloned(),
            );
            self.snapshot.services.insert(name, state.compiled.clone());
        } else if state.policy_keys.is_empty() {
            self.services.remove(&name);
        }
    }

    /// Returns the route's clash if it is a new one.
    fn settle(&mut self, key: &RouteKey) -> Option<Problem> {
        let claimants = self.claimants.get(key).into_iter().flatten();
        let claims = claimants.filter_map(|name| self.services.get(name)?.claims.get(key));
        let rules = &self.snapshot.config.routing.clashes;
        let rule = rules.get(&key.matcher.without_conditions());
        let (route, clash) = settle(key, claims.collect(), rule).unzip();
        if route.is_none() {
            self.claimants.remove(key);
        }
        self.snapshot.table.set(key, route);
        let old = self.snapshot.clashes.remove(key);
        let clash = clash.flatten()?;
        self.snapshot.clashes.insert(key.clone(), clash.clone());
        (old.as_ref() != Some(&clash)).then_some(clash)
    }
}
