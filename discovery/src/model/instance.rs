//! One registered instance of a service, in the same form for every source.
//!
//! Sources build an [`Instance`], and the feed fills in its sockets, hold, placement and job.
//! Saved catalogs store it through serde, so its field names are a stored format.

use std::net::{IpAddr, SocketAddr};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tagway_config::Address;

use super::failing_check::FailingCheck;
use super::mesh::MeshPort;
use super::source::Source;
use super::srv::SrvRecord;

/// An instance's health. The variants run from best to worst, so the health of several checks is
/// their maximum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Passing,
    Warning,
    Critical,
    Maintenance,
}

impl Health {
    /// Whether an instance in this health gets traffic.
    pub fn serves(self) -> bool {
        self <= Self::Warning
    }
}

/// The state of an instance's own checks. Its node's checks are ignored, unless the node is dead.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OwnChecks {
    Absent,
    NonePasses,
    OnePasses,
}

/// Whether an instance runs in a Nomad canary allocation.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Placement {
    /// The instance is not a canary, or Nomad does not run it.
    #[default]
    Regular,
    Canary,
    /// Nomad runs the instance, but its allocation has not been reported yet.
    Unclassified,
}

/// The Nomad job that an instance runs in, and the version of it that its allocation has.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobVersion {
    /// The job's id.
    pub name: String,
    /// An update in place raises this while the instance runs on.
    pub version: u64,
}

/// A single registration of a service.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Instance {
    pub source: Source,
    /// The service's name in the letter case it was registered with.
    pub service: String,
    pub id: String,
    pub node: String,
    /// The node's name, where `node` is only its id, as in Nomad.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_name: Option<String>,
    pub datacenter: String,
    pub address: Address,
    /// Where to connect. `None` while a host name has never resolved. See also [`Self::sockets`].
    pub socket: Option<SocketAddr>,
    /// The host name's addresses other than that of `socket`.
    #[serde(skip)]
    pub(crate) other_ips: Vec<IpAddr>,
    /// The addresses of the hosts that the tags send requests to. Each host's first identifies it.
    #[serde(skip)]
    pub(crate) tagged_ips: Vec<(String, IpAddr)>,
    pub tags: Vec<String>,
    /// The source's weight for the instance in its present health.
    pub weight: u32,
    pub health: Health,
    /// The worst of the checks that do not pass.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failing_check: Option<FailingCheck>,
    /// `None` if the source does not tell checks apart.
    #[serde(default)]
    pub own_checks: Option<OwnChecks>,
    /// The best and the worst of its own checks. `None` if it has none, its node is dead, or the
    /// source does not tell checks apart.
    #[serde(default, skip_serializing_if = "is_default")]
    pub own_health: Option<(Health, Health)>,
    /// An operator wrote the instance, in the config or in a route command. So if it goes, it was
    /// removed on purpose.
    #[serde(skip)]
    pub fixed: bool,
    /// Rises with the order of registration within one source, and is the same on every replica.
    pub registered: u64,
    /// The source has stopped listing the instance as healthy, but may be wrong, so the instance
    /// still serves.
    #[serde(default)]
    pub held: bool,
    #[serde(default)]
    pub placement: Placement,
    /// Nomad has been told to stop the instance, which may run and stay registered for a while yet.
    #[serde(default)]
    pub stopping: bool,
    /// `None` unless Nomad runs the instance, and has reported its version.
    #[serde(default, skip_serializing_if = "is_default")]
    pub job: Option<JobVersion>,
    /// `None` unless the instance is native to Consul Connect, or its sidecar is known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mesh: Option<Box<MeshPort>>,
    /// `None` unless the instance comes from an SRV record. Its source then resolves its host name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub srv: Option<Box<SrvRecord>>,
    /// The instance is critical only because of checks that have yet to run for the first time.
    #[serde(skip)]
    pub(crate) unchecked: bool,
    /// The instance has no check, according to a source that gives no `own_checks`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) lacks_checks: bool,
    /// A digest of the ids of its checks. Zero if the source does not give them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) check_ids: u64,
    /// Set while the instance is held for a new check, so that a restart of tagway does not renew
    /// the grace.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) check_grace_ends: Option<SystemTime>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Instance {
    /// A copy of the instance at another port, or at the address of a `server.url` tag.
    pub fn moved_to(&self, address: Address) -> Self {
        let mut moved = self.clone();
        if address.host() == self.address.host() {
            moved
                .socket
                .iter_mut()
                .for_each(|at| at.set_port(address.port()));
        } else {
            let of_host = self.tagged_ips.iter().filter(|it| it.0 == address.host());
            let mut ips = of_host.map(|(_, ip)| *ip);
            let resolved = ips.next().map(|ip| SocketAddr::new(ip, address.port()));
            moved.socket = address.literal().or(resolved);
            moved.other_ips = ips.collect();
        }
        moved.address = address;
        moved
    }

    /// A copy of the instance at its port in the mesh, and no healthier than its sidecar. Without
    /// such a port, the copy has no socket.
    pub fn in_mesh(&self) -> Self {
        let Some(port) = &self.mesh else {
            return Self {
                socket: None,
                other_ips: Vec::new(),
                ..self.clone()
            };
        };
        let mut moved = self.moved_to(port.address.clone());
        if port.health > self.health {
            moved.health = port.health;
            moved.failing_check.clone_from(&port.failing_check);
        }
        // A rule that counts only the instance's own checks must not overlook a failing sidecar.
        if !port.health.serves() {
            moved.own_health = Some((port.health, port.health));
        }
        moved
    }

    /// Every address at which the instance may listen, with `socket` first.
    pub fn sockets(&self) -> impl Iterator<Item = SocketAddr> {
        let port = self.address.port();
        let others = self
            .other_ips
            .iter()
            .map(move |ip| SocketAddr::new(*ip, port));
        self.socket.into_iter().chain(others)
    }

    /// Whether the instance serves and has a check of its own. A node's checks, such as
    /// `serfHealth`, say nothing of the instance's process.
    pub(crate) fn passes_own_check(&self) -> bool {
        self.health.serves() && !self.lacks_checks && self.own_checks != Some(OwnChecks::Absent)
    }

    /// The id of its allocation, if Nomad registered it.
    pub fn allocation(&self) -> Option<&str> {
        allocation_in(&self.id)
    }

    /// A passing instance of weight 1, with no tags.
    pub fn new(source: Source, service: &str, id: &str, address: Address) -> Self {
        Self {
            source,
            service: service.to_owned(),
            id: id.to_owned(),
            node: String::new(),
            node_name: None,
            datacenter: String::new(),
            socket: address.literal(),
            other_ips: Vec::new(),
            tagged_ips: Vec::new(),
            address,
            tags: Vec::new(),
            weight: 1,
            health: Health::Passing,
            failing_check: None,
            own_checks: None,
            own_health: None,
            fixed: false,
            registered: 0,
            held: false,
            placement: Placement::Regular,
            stopping: false,
            job: None,
            mesh: None,
            srv: None,
            unchecked: false,
            lacks_checks: false,
            check_ids: 0,
            check_grace_ends: None,
        }
    }
}

/// An instance's id for people. For an instance that Nomad runs, this is the start of its
/// allocation's id, as the `nomad` command shows it. Any other id is left whole.
pub fn short_id(instance_id: &str) -> &str {
    const SHORT_LEN: usize = 8;
    let short = allocation_in(instance_id).and_then(|id| id.get(..SHORT_LEN));
    short.unwrap_or(instance_id)
}

/// The allocation's id within a service id. Nomad's service ids are `_nomad-task-<allocation>-...`,
/// whichever provider holds them.
pub(crate) fn allocation_in(service_id: &str) -> Option<&str> {
    const UUID_LEN: usize = 36;
    service_id.strip_prefix("_nomad-task-")?.get(..UUID_LEN)
}
