//! Finds where a challenge's record belongs: the end of its CNAME chain, its zone, and the zone's
//! authoritative servers.

use std::net::SocketAddr;

use anyhow::{Context, anyhow, bail, ensure};
use hickory_proto::op::Message;
use hickory_proto::rr::{Name, RData, RecordType};
use tagway_config::AcmeDns;
use tagway_discovery::dns::Server;

const DNS_PORT: u16 = 53;
const MAX_CNAMES: usize = 16;

/// The servers that answer lookups: the configured `resolvers`, or else the system's.
pub struct Resolvers(pub Vec<Server>);

impl Resolvers {
    pub async fn of(settings: &AcmeDns) -> anyhow::Result<Self> {
        let mut servers = Vec::new();
        for address in &settings.resolvers {
            servers.push(Server::resolve(address).await?);
        }
        if servers.is_empty() {
            let advice = "cannot read /etc/resolv.conf: set resolvers in [acme.dns]";
            servers = Server::of_system().context(advice)?;
        }
        Ok(Self(servers))
    }

    /// Returns the first answer that one of the servers gives.
    async fn lookup(&self, name: &Name, kind: RecordType) -> anyhow::Result<Message> {
        let mut failure = anyhow!("there is no resolver");
        for server in &self.0 {
            match server.lookup(name, kind).await {
                Ok(reply) => return Ok(reply),
                Err(cause) => failure = cause,
            }
        }
        Err(failure)
    }

    /// Returns the name that `start` is delegated to, or `start` itself.
    pub async fn follow_cnames(&self, start: Name) -> anyhow::Result<Name> {
        let mut name = start.clone();
        for _ in 0..=MAX_CNAMES {
            let reply = match self.lookup(&name, RecordType::CNAME).await {
                Ok(reply) => reply,
                // A server may refuse a name outside its zones, or may not have the zone yet. If
                // the name is the wrong one, the wait for the record says so.
                Err(cause) => {
                    tracing::warn!("{name} is taken to have no CNAME record: {cause:#}");
                    return Ok(name);
                }
            };
            let target = answers(&reply, &name).find_map(|data| match data {
                RData::CNAME(target) => Some(target.0.to_lowercase()),
                _ => None,
            });
            let Some(target) = target else {
                return Ok(name);
            };
            // The name becomes a program's argument, and whoever controls the zone chooses it.
            ensure!(
                is_plain(&target),
                "the CNAME record of {name} leads to {:?}, which is no host name",
                target.to_ascii()
            );
            name = target;
        }
        bail!("the CNAME records of {start} form a loop, or a chain of more than {MAX_CNAMES}")
    }

    /// Returns the servers that the NS records of `name`'s zone name.
    pub async fn authoritative_servers(&self, name: &Name) -> anyhow::Result<Vec<Server>> {
        for zone in ancestors(name) {
            let reply = self.lookup(&zone, RecordType::NS).await?;
            let mut servers = Vec::new();
            for data in answers(&reply, &zone) {
                if let RData::NS(host) = data {
                    servers.push(self.server_named(&host.0).await?);
                }
            }
            if !servers.is_empty() {
                return Ok(servers);
            }
        }
        bail!("no zone of {name} has NS records")
    }

    async fn server_named(&self, host: &Name) -> anyhow::Result<Server> {
        let (v4, v6) = tokio::join!(
            self.lookup(host, RecordType::A),
            self.lookup(host, RecordType::AAAA)
        );
        let replies = [v4?].into_iter().chain(v6.ok());
        let records = replies.flat_map(|reply| reply.answers);
        let ips = records.filter_map(|record| record.data.ip_addr());
        let addresses = ips.map(|ip| SocketAddr::new(ip, DNS_PORT));
        Ok(Server::new(host.to_ascii(), addresses.collect()))
    }
}

/// Asks `server` for the zone that holds `name`.
pub async fn zone_on(server: &Server, name: &Name) -> anyhow::Result<Name> {
    for candidate in ancestors(name) {
        let reply = server.query(&candidate, RecordType::SOA).await?;
        let mut records = reply.answers.iter().chain(&reply.authorities);
        let soa = records.find(|it| it.record_type() == RecordType::SOA && it.name.zone_of(name));
        if let Some(soa) = soa {
            return Ok(soa.name.clone());
        }
    }
    bail!("{server} shows no zone for {name}: check nameserver, or set zone")
}

/// The data of the answers that are for `name` itself.
pub fn answers<'a>(reply: &'a Message, name: &'a Name) -> impl Iterator<Item = &'a RData> {
    let records = reply.answers.iter();
    records
        .filter(move |it| it.name == *name)
        .map(|it| &it.data)
}

/// `name` and the names above it, without the root.
fn ancestors(name: &Name) -> Vec<Name> {
    let lengths = (1..=name.iter().count()).rev();
    lengths.map(|labels| name.trim_to(labels)).collect()
}

/// Whether a name has only letters, digits, `-` and `_`, and cannot be taken for an option.
fn is_plain(name: &Name) -> bool {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
    let is_label = |label: &[u8]| !label.starts_with(b"-") && label.iter().all(is_allowed);
    !name.is_root() && name.iter().all(is_label)
}
