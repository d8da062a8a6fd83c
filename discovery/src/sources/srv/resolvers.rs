//! Asks a list of DNS servers for the records of one name, and follows its CNAME records.
//!
//! Nothing is cached. hickory's own resolver is not used, because it asks no further server after
//! one that refuses, and takes a UDP answer that Consul has cut short for a whole one.

use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use tokio::time::timeout;

use crate::dns::Server;

/// How long a silent server is waited for before the next one is asked too.
const HEAD_START: Duration = Duration::from_millis(300);
/// The wait for an answer by UDP, before the query is sent again.
const UDP_TIMEOUT: Duration = Duration::from_millis(700);
const TCP_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_CNAMES: usize = 8;

/// The servers to ask, in order.
#[derive(Clone)]
pub(super) struct Resolvers(Vec<Server>);

/// The records of one type that a name has.
pub(super) struct Records {
    pub data: Vec<RData>,
    /// The least TTL of the records, and of the CNAME records that lead to them.
    pub ttl: u32,
}

/// A server's answer. It may say that there are no records.
pub(super) struct Answer {
    pub records: Records,
    /// False for NXDOMAIN.
    pub name_exists: bool,
    pub additionals: Vec<Record>,
    /// The position of the server that gave it.
    pub server: usize,
}

impl Resolvers {
    pub fn new(mut servers: Vec<Server>) -> Self {
        for server in &mut servers {
            server.udp_timeout = UDP_TIMEOUT;
            server.tcp_timeout = TCP_TIMEOUT;
        }
        Self(servers)
    }

    /// The same servers, beginning with the one at `position`.
    pub fn starting_at(&self, position: usize) -> Self {
        let mut servers = self.0.clone();
        servers.rotate_left(position);
        Self(servers)
    }

    pub async fn lookup(&self, name: &Name, kind: RecordType) -> anyhow::Result<Answer> {
        let (mut asked, mut ttl) = (name.clone(), u32::MAX);
        for _ in 0..MAX_CNAMES {
            let (server, reply) = self.first_reply(&asked, kind).await?;
            let (end, records) = find(&reply.answers, &asked, kind)?;
            ttl = ttl.min(records.ttl);
            let name_exists = reply.metadata.response_code != ResponseCode::NXDomain;
            // An authoritative server follows a CNAME record only within its own zone.
            if records.data.is_empty() && name_exists && end != asked {
                asked = end;
                continue;
            }
            return Ok(Answer {
                records: Records { ttl, ..records },
                name_exists,
                additionals: reply.additionals,
                server,
            });
        }
        Err(endless_chain(name))
    }

    /// Returns the first usable reply, and its server's position. A server is asked once the one
    /// before it has failed, or has had its head start.
    async fn first_reply(&self, name: &Name, kind: RecordType) -> anyhow::Result<(usize, Message)> {
        let mut asked = FuturesUnordered::new();
        let mut failures = vec![String::new(); self.0.len()];
        let mut position = 0;
        loop {
            if let Some(server) = self.0.get(position) {
                asked.push(async move { (position, ask(server, name, kind).await) });
                position += 1;
            }
            match timeout(HEAD_START, asked.next()).await {
                Ok(Some((server, Ok(reply)))) => return Ok((server, reply)),
                Ok(Some((server, Err(cause)))) => failures[server] = format!("{cause:#}"),
                Ok(None) => bail!("{}", failures.join("; ")),
                Err(_silence) => {}
            }
        }
    }
}

async fn ask(server: &Server, name: &Name, kind: RecordType) -> anyhow::Result<Message> {
    let reply = server.lookup_whole(name, kind).await?;
    ensure!(
        !reply.metadata.truncation,
        "the answer of {server} is over DNS's limit of 64 KiB"
    );
    let is_referral = reply.answers.is_empty()
        && !reply.metadata.authoritative
        && !reply.metadata.recursion_available
        && reply.metadata.response_code == ResponseCode::NoError
        && !has_soa(&reply.authorities);
    ensure!(
        !is_referral,
        "{server} neither has the zone of {name} nor looks it up"
    );
    Ok(reply)
}

fn has_soa(section: &[Record]) -> bool {
    section.iter().any(|it| it.record_type() == RecordType::SOA)
}

/// Follows the CNAME records of `start` within one section of a reply. Returns the name at which
/// they end, and its records of the type `kind`.
pub(super) fn find(
    section: &[Record],
    start: &Name,
    kind: RecordType,
) -> anyhow::Result<(Name, Records)> {
    let (mut name, mut ttl) = (start, u32::MAX);
    for _ in 0..=MAX_CNAMES {
        let (mut data, mut alias) = (Vec::new(), None);
        for record in section {
            match &record.data {
                RData::CNAME(target) if record.name == *name => alias = Some(&target.0),
                found if record.record_type() == kind && record.name == *name => {
                    data.push(found.clone());
                }
                _ => continue,
            }
            ttl = ttl.min(record.ttl);
        }
        match alias {
            Some(alias) if data.is_empty() => name = alias,
            _ => return Ok((name.clone(), Records { data, ttl })),
        }
    }
    Err(endless_chain(start))
}

fn endless_chain(name: &Name) -> anyhow::Error {
    anyhow!("the CNAME records of {name} form a loop, or a chain of more than {MAX_CNAMES}")
}
