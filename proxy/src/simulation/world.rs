//! All that the parts of one run share.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tagway_discovery::PolicyKeys;

use super::fleet::Fleet;
use super::history::History;
use super::invariants::{Invariant, Violation};
use super::link::Wire;
use super::models::consul::{self, Consul};
use super::models::nomad::Nomad;
use super::operator::Command;
use super::replica::Replica;
use super::setup::{Platform, Setup};

pub struct World {
    pub setup: Setup,
    pub consul: Option<Consul>,
    pub nomad: Option<Arc<Nomad>>,
    pub hosts: Vec<Host>,
    pub fleet: Mutex<Fleet>,
    pub history: Mutex<History>,
    /// The first one ends the run.
    pub violation: OnceLock<Violation>,
    pub trace: Mutex<Vec<String>>,
    /// Whether the trace has each request to a server too.
    pub traces_requests: bool,
    /// How often things happened, which shows that a run that passes did some work.
    pub counts: Mutex<BTreeMap<String, u64>>,
    now: Mutex<Duration>,
}

/// The machine of one replica, which outlives its restarts.
pub struct Host {
    pub name: String,
    pub state_dir: PathBuf,
    pub replica: Mutex<Option<Arc<Replica>>>,
    pub consul_wire: Mutex<Wire>,
    pub nomad_wire: Mutex<Wire>,
    /// The admin writes that its replica has yet to answer.
    pub commands: Mutex<Vec<Command>>,
    pub exposure: Mutex<Exposure>,
    should_run: AtomicBool,
}

/// Which faults a host has met, and when.
#[derive(Default)]
pub struct Exposure {
    pub active_faults: usize,
    pub disturbed_at: Duration,
    pub active_denials: usize,
    pub denied_at: Option<Duration>,
    /// When a server last lost its state.
    pub state_lost_at: Option<Duration>,
    refusals: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Server {
    Consul,
    Nomad,
}

impl World {
    pub fn new(setup: Setup, folder: &Path, traces_requests: bool) -> Self {
        let hosts = ["A", "B", "C"][..setup.replicas].iter().map(|name| Host {
            name: name.to_string(),
            state_dir: folder.join(name),
            replica: Mutex::default(),
            consul_wire: Mutex::default(),
            nomad_wire: Mutex::default(),
            commands: Mutex::default(),
            exposure: Mutex::default(),
            should_run: AtomicBool::new(false),
        });
        let world = Self {
            consul: (setup.platform != Platform::Nomad).then(|| Consul::new(setup.consul.clone())),
            nomad: (setup.platform != Platform::Consul).then(Arc::default),
            hosts: hosts.collect(),
            fleet: Mutex::default(),
            history: Mutex::default(),
            violation: OnceLock::new(),
            trace: Mutex::default(),
            traces_requests,
            counts: Mutex::default(),
            now: Mutex::default(),
            setup,
        };
        for host in &world.hosts {
            world.grant_all_rights(host);
        }
        world
    }

    pub fn now(&self) -> Duration {
        *self.now.lock()
    }

    pub fn advance_to(&self, now: Duration) {
        *self.now.lock() = now;
        if let Some(consul) = &self.consul {
            consul.advance_to(now);
        }
        if let Some(nomad) = &self.nomad {
            nomad.advance_to(now);
        }
        for (agent, host) in self.hosts.iter().enumerate() {
            let has_hung_watch =
                host.consul_wire.lock().has_hung_watch() || host.nomad_wire.lock().has_hung_watch();
            let refusals = self.consul.as_ref().map_or(0, |it| it.refusals(agent));
            let mut exposure = host.exposure.lock();
            let is_locked_out = std::mem::replace(&mut exposure.refusals, refusals) < refusals;
            if is_locked_out {
                self.count("lock-outs at Consul's connection limit");
            }
            if exposure.active_faults > 0 || has_hung_watch || is_locked_out {
                exposure.disturbed_at = now;
            }
            if exposure.active_denials > 0 {
                exposure.denied_at = Some(now);
            }
        }
    }

    /// The server that has the registrations and the policy.
    pub fn primary(&self) -> Server {
        match self.consul {
            Some(_) => Server::Consul,
            None => Server::Nomad,
        }
    }

    /// A host's token is its name.
    pub fn grant_all_rights(&self, host: &Host) {
        if let Some(consul) = &self.consul {
            consul.set_token(&host.name, Some(consul::Rights::ALL));
        }
        if let Some(nomad) = &self.nomad {
            nomad.set_token(&host.name, Some(self.setup.nomad_rights()));
        }
    }

    pub fn stored_policy(&self, service: usize) -> PolicyKeys {
        let service = &self.setup.services[service];
        let path = format!("{}{}", self.setup.kv_prefix, service.name);
        match (&self.consul, &self.nomad) {
            (Some(consul), _) => consul.read(|store| store.values_under(&format!("{path}/"))),
            (_, Some(nomad)) => nomad.read(|store| store.items(service.namespace, &path)),
            (None, None) => unreachable!("every platform has a server"),
        }
    }

    pub fn log(&self, step: impl Display) {
        let seconds = self.now().as_secs_f64();
        self.trace.lock().push(format!("{seconds:8.2}  {step}"));
    }

    pub fn count(&self, what: &str) {
        let mut counts = self.counts.lock();
        match counts.get_mut(what) {
            Some(count) => *count += 1,
            None => _ = counts.insert(what.to_owned(), 1),
        }
    }

    pub fn violate(&self, invariant: Invariant, detail: String) {
        self.violation.get_or_init(|| {
            self.log(format_args!("{invariant:?}: {detail}"));
            Violation { invariant, detail }
        });
    }
}

impl Host {
    pub fn replica(&self) -> Option<Arc<Replica>> {
        self.replica.lock().clone()
    }

    pub fn should_run(&self) -> bool {
        self.should_run.load(Ordering::Relaxed)
    }

    /// The replica starts or ends before the next step of the clocks.
    pub fn set_running(&self, should_run: bool) {
        self.should_run.store(should_run, Ordering::Relaxed);
    }

    pub fn wire(&self, server: Server) -> &Mutex<Wire> {
        match server {
            Server::Consul => &self.consul_wire,
            Server::Nomad => &self.nomad_wire,
        }
    }
}
