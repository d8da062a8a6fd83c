//! The choices that a seed makes before anything runs: the servers, the services and the kinds of fault.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

use super::models::{consul, nomad};

/// Switched by colors and splits.
pub const SHOP: usize = 0;
/// Deployed with canaries.
pub const API: usize = 1;
/// Deployed one instance at a time.
pub const WEB: usize = 2;
/// The services after these have no policy, and seldom a request.
pub const BUSY_SERVICES: usize = 3;

/// Short enough for a rollout to end within a seed. Latency is real time, so it is not judged.
pub const ROLLOUT_PLAN: &str = "30,60 interval=1s min-requests=4 latency-floor=1m";
pub const HOLD_GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Platform {
    Consul,
    Nomad,
    /// Nomad runs the instances and registers them with Consul, which also has the policy.
    Both,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Restart,
    Crash,
    CrashLoop,
    /// A replica misses a change of policy, and stays away for longer than tombstones last.
    Absence,
    Outage,
    Blackhole,
    NoLeader,
    Slow,
    HungWatch,
    FailingWatch,
    LaggingView,
    Denial,
    RefusedWrite,
    LostAnswer,
    Restore,
    Rebuild,
    /// The next three last for the whole seed. With this one, tombstones last for under 30 s.
    FallingIndex,
    /// Too many services for each to have a watch.
    Crowding,
    /// Nomad's token is good for some namespaces only.
    ConfinedToken,
}

impl Fault {
    pub const EPISODES: [Self; 16] = [
        Self::Restart,
        Self::Crash,
        Self::CrashLoop,
        Self::Absence,
        Self::Outage,
        Self::Blackhole,
        Self::NoLeader,
        Self::Slow,
        Self::HungWatch,
        Self::FailingWatch,
        Self::LaggingView,
        Self::Denial,
        Self::RefusedWrite,
        Self::LostAnswer,
        Self::Restore,
        Self::Rebuild,
    ];
    const CONDITIONS: [Self; 3] = [Self::FallingIndex, Self::Crowding, Self::ConfinedToken];

    pub fn named(name: &str) -> Self {
        let mut all = Self::EPISODES.into_iter().chain(Self::CONDITIONS);
        let found = all.find(|fault| format!("{fault:?}").eq_ignore_ascii_case(name.trim()));
        found.unwrap_or_else(|| panic!("there is no fault {name:?}"))
    }

    fn applies_to(self, platform: Platform) -> bool {
        match self {
            Self::NoLeader
            | Self::LaggingView
            | Self::Restore
            | Self::FallingIndex
            | Self::Crowding => platform != Platform::Nomad,
            Self::ConfinedToken => platform != Platform::Consul,
            _ => true,
        }
    }
}

pub struct Service {
    pub name: String,
    pub namespace: &'static str,
    /// The name by which tagway knows it.
    pub key: String,
    pub host: String,
}

pub struct Setup {
    pub seed: u64,
    pub platform: Platform,
    pub replicas: usize,
    /// Few kinds in each seed, so that those meet each other often, and a failure names its suspects.
    pub faults: Vec<Fault>,
    pub services: Vec<Service>,
    pub consul: consul::Settings,
    pub kv_prefix: &'static str,
    pub nomad_namespaces: &'static [&'static str],
    /// Whether canaries begin a rollout by their tags, with no command.
    pub tags_rollouts: bool,
}

impl Setup {
    pub fn new(seed: u64, left_out: &[Fault]) -> Self {
        let mut rng = Rng::with_seed(seed);
        let platform = [Platform::Consul, Platform::Nomad, Platform::Both][(seed % 3) as usize];
        let mut faults = Vec::from(Fault::EPISODES);
        faults.retain(|fault| fault.applies_to(platform));
        rng.shuffle(&mut faults);
        faults.truncate(rng.usize(1..=5));
        faults.extend(Fault::CONDITIONS.into_iter().filter(|_| rng.u8(..4) == 0));
        faults.retain(|fault| fault.applies_to(platform) && !left_out.contains(fault));
        faults.sort();

        let mut nomad_namespaces = [&["default"][..], &["*"], &["default", "team"]][rng.usize(..3)];
        if faults.contains(&Fault::ConfinedToken) && nomad_namespaces == ["default"] {
            nomad_namespaces = &["default", "team"];
        }
        let uses_team = platform == Platform::Nomad && nomad_namespaces != ["default"];
        let mut services = vec![
            Service::new("shop", "default"),
            Service::new("api", "default"),
            Service::new("web", if uses_team { "team" } else { "default" }),
        ];
        let quiet_services = rng.usize(5..=9);
        if faults.contains(&Fault::Crowding) {
            let quiet = |number| Service::new(&format!("quiet{number}"), "default");
            services.extend((0..quiet_services).map(quiet));
        }

        let mut consul = consul::Settings {
            streams: rng.u8(..4) > 0,
            reads_stale_by_default: rng.u8(..4) == 0,
            ..consul::Settings::default()
        };
        let short_ttl = Duration::from_secs(rng.u64(20..26));
        if faults.contains(&Fault::FallingIndex) {
            consul.tombstone_ttl = short_ttl;
        }
        let shares_the_store = rng.u8(..6) == 0 && platform != Platform::Nomad;
        Self {
            seed,
            platform,
            replicas: rng.usize(2..=3),
            faults,
            services,
            consul,
            kv_prefix: if shares_the_store { "" } else { "tagway/" },
            nomad_namespaces,
            tags_rollouts: rng.bool(),
        }
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    pub fn nomad_rights(&self) -> nomad::Rights {
        let is_confined = self.has(Fault::ConfinedToken);
        nomad::Rights {
            namespaces: is_confined.then(|| vec!["default", "team"]),
            ..nomad::Rights::ALL
        }
    }

    /// Each replica's config file, but for its `state_dir`.
    pub fn config(&self) -> String {
        let mut config = format!(
            "kv_prefix = {:?}\nhold_grace = \"{}s\"\n",
            self.kv_prefix,
            HOLD_GRACE.as_secs()
        );
        if self.platform != Platform::Nomad {
            config += "consul = true\n";
        }
        if self.platform != Platform::Consul {
            config += &format!(
                "nomad = true\nnomad_namespaces = {:?}\n",
                self.nomad_namespaces
            );
        }
        if self.has(Fault::Crowding) {
            config += "consul_connections = 16\n";
        }
        config
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?}, {} replicas, {:?}",
            self.platform, self.replicas, self.faults
        )?;
        if self.kv_prefix.is_empty() {
            write!(f, ", no KV prefix")?;
        }
        Ok(())
    }
}

impl Service {
    fn new(name: &str, namespace: &'static str) -> Self {
        Self {
            name: name.to_owned(),
            namespace,
            key: match namespace {
                "default" => name.to_owned(),
                _ => format!("{name}.{namespace}"),
            },
            host: format!("{name}.test"),
        }
    }
}
