//! Turns an answer with SRV records into targets, and finds each target's addresses.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use anyhow::ensure;
use hickory_proto::rr::{Name, RData, Record, RecordType};
use tagway_config::Address;

use super::resolvers::{Records, Resolvers, find};

const MAX_RECORDS: usize = 1000;
/// The TTL of something that no record limits.
pub(super) const NO_TTL: u32 = u32::MAX;

/// One SRV record, with the addresses of its host.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Target {
    pub address: Address,
    pub priority: u16,
    pub weight: u16,
    /// The first address identifies the instance. Empty if the host has never resolved.
    pub ips: Vec<IpAddr>,
    /// Why the last lookup of the host failed.
    pub failure: Option<String>,
}

/// The targets of one answer, in the order of their addresses.
#[derive(Default)]
pub(super) struct Targets {
    pub usable: Vec<Target>,
    /// The `HOST:PORT` of the records that have port 0, or no host name.
    pub unusable: BTreeSet<String>,
}

/// The result of looking up one host's A and AAAA records.
pub(super) struct HostAddresses {
    pub ips: Vec<IpAddr>,
    pub ttl: u32,
    /// Why some or all of its addresses are unknown.
    pub failure: Option<String>,
}

/// The additional section of an SRV answer, by the records' names.
pub(super) struct Additionals(HashMap<Name, Vec<Record>>);

impl Additionals {
    pub fn new(records: Vec<Record>) -> Self {
        let mut by_name = HashMap::<Name, Vec<Record>>::new();
        for record in records {
            by_name.entry(record.name.clone()).or_default().push(record);
        }
        Self(by_name)
    }

    fn of(&self, name: &Name) -> &[Record] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }
}

impl Targets {
    /// Reads SRV records. Of several for one host and port, the most preferred counts.
    pub fn read(records: &[RData]) -> anyhow::Result<Self> {
        ensure!(
            records.len() <= MAX_RECORDS,
            "it has {} records, and the limit is {MAX_RECORDS}",
            records.len()
        );
        let mut targets = Self::default();
        for record in records {
            // The target "." says that the service is not offered.
            let srv = match record {
                RData::SRV(srv) if !srv.target.is_root() => srv,
                _ => continue,
            };
            let host = srv.target.to_ascii();
            let written = format!("{}:{}", host.trim_end_matches('.'), srv.port);
            let Ok(address) = written.parse::<Address>() else {
                targets.unusable.insert(written);
                continue;
            };
            targets.usable.push(Target {
                address,
                priority: srv.priority,
                weight: srv.weight,
                ips: Vec::new(),
                failure: None,
            });
        }
        let usable = &mut targets.usable;
        usable.sort_by_cached_key(|it| (it.address.clone(), it.priority, Reverse(it.weight)));
        usable.dedup_by(|a, b| a.address == b.address);
        Ok(targets)
    }
}

impl Target {
    pub fn sockets(&self) -> Vec<SocketAddr> {
        let at_port = |ip: &IpAddr| SocketAddr::new(*ip, self.address.port());
        self.ips.iter().map(at_port).collect()
    }

    /// Takes in a lookup of the host. If that found nothing, the last addresses stay.
    pub fn update(&mut self, found: &HostAddresses) {
        self.failure.clone_from(&found.failure);
        let mut ips = found.ips.clone();
        if found.failure.is_some() {
            // The lookup of one family may have worked.
            let is_renewed =
                |old: &IpAddr| found.ips.iter().any(|it| it.is_ipv4() == old.is_ipv4());
            ips.extend(self.ips.iter().copied().filter(|old| !is_renewed(old)));
        }
        // The first address stays first, so that the instance keeps its connections when a server
        // rotates its records. Otherwise IPv4 comes first, as for any host name.
        let first = self.ips.first().copied();
        ips.sort_by_key(|ip| (Some(*ip) != first, *ip));
        ips.dedup();
        self.ips = ips;
    }
}

impl HostAddresses {
    pub fn failed(cause: String) -> Self {
        Self {
            ips: Vec::new(),
            ttl: NO_TTL,
            failure: Some(cause),
        }
    }

    /// Finds the addresses of `host` in the additional section of the SRV answer, or else looks
    /// them up.
    pub async fn of(host: &str, additionals: &Additionals, resolvers: &Resolvers) -> Self {
        if let Ok(ip) = host.parse::<IpAddr>() {
            return Self {
                ips: vec![ip],
                ttl: NO_TTL,
                failure: None,
            };
        }
        let name = match Name::from_ascii(format!("{host}.")) {
            Ok(name) => name,
            Err(cause) => return Self::failed(cause.to_string()),
        };
        let section = additionals.of(&name);
        let kinds = [RecordType::A, RecordType::AAAA];
        let given = Self::from_records(kinds.map(|kind| Ok(find(section, &name, kind)?.1)));
        if !given.ips.is_empty() {
            return given;
        }
        let (v4, v6) = tokio::join!(
            resolvers.lookup(&name, RecordType::A),
            resolvers.lookup(&name, RecordType::AAAA)
        );
        Self::from_records([v4, v6].map(|answer| Ok(answer?.records)))
    }

    fn from_records(families: [anyhow::Result<Records>; 2]) -> Self {
        let (mut ips, mut ttl, mut failure) = (Vec::new(), NO_TTL, None);
        for family in families {
            match family {
                Ok(records) => {
                    ips.extend(records.data.iter().filter_map(RData::ip_addr));
                    ttl = ttl.min(records.ttl);
                }
                Err(cause) => failure = failure.or(Some(format!("{cause:#}"))),
            }
        }
        if ips.is_empty() && failure.is_none() {
            failure = Some("it has no A or AAAA record".to_owned());
        }
        Self { ips, ttl, failure }
    }
}
