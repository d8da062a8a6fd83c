//! Waits until the TXT records of an order are visible in DNS.
//!
//! A failed validation is final, and a CA allows few of them. So the CA is not asked until every
//! server that it might ask has the record.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures::future::try_join_all;
use hickory_proto::op::Message;
use hickory_proto::rr::{Name, RData, RecordType};
use humantime::format_duration;
use tagway_config::AcmeDns;
use tagway_discovery::dns::Server;
use tokio::time::{Instant, sleep, timeout_at};

use super::TxtRecord;
use super::lookup::{Resolvers, answers};

const POLLING_INTERVAL: Duration = Duration::from_secs(1);

pub async fn wait(
    settings: &AcmeDns,
    resolvers: &Resolvers,
    records: &[TxtRecord],
) -> anyhow::Result<()> {
    let deadline = Instant::now() + settings.propagation_timeout;
    for record in records {
        let check = Check {
            resolvers,
            name: record.dns_name()?,
            value: &record.value,
            deadline,
        };
        let mut failure = anyhow!("a DNS server does not answer");
        let polling = async {
            while let Err(cause) = check.run(settings).await {
                failure = cause;
                sleep(POLLING_INTERVAL).await;
            }
        };
        if timeout_at(deadline, polling).await.is_err() {
            bail!(
                "the TXT record {} is not visible within the propagation_timeout of {}: {failure:#}",
                record.name,
                format_duration(settings.propagation_timeout)
            );
        }
    }
    Ok(())
}

/// The test of whether one record is visible. An error says why it is not.
struct Check<'a> {
    resolvers: &'a Resolvers,
    name: Name,
    value: &'a str,
    deadline: Instant,
}

impl Check<'_> {
    async fn run(&self, settings: &AcmeDns) -> anyhow::Result<()> {
        if settings.resolvers.is_empty() {
            return self.at_authoritative_servers().await;
        }
        let checks = Vec::from_iter(self.resolvers.0.iter().map(|it| self.at_resolver(it)));
        try_join_all(checks).await.map(drop)
    }

    async fn at_resolver(&self, resolver: &Server) -> anyhow::Result<()> {
        let reply = resolver.lookup(&self.name, RecordType::TXT).await?;
        if self.is_in(&reply) {
            return Ok(());
        }
        let failure = format!("{resolver} does not have it");
        // Even the lookup of the CNAME makes a recursive resolver remember that the name does not
        // exist, often for an hour. Then the servers behind it speak for it.
        if cache_expiry(&reply).is_some_and(|expiry| expiry > self.deadline) {
            return self.at_authoritative_servers().await.context(failure);
        }
        bail!(failure)
    }

    async fn at_authoritative_servers(&self) -> anyhow::Result<()> {
        let servers = self.resolvers.authoritative_servers(&self.name).await;
        let servers = servers.context("cannot find the zone's servers")?;
        let checks = Vec::from_iter(servers.iter().map(|it| self.at_server(it)));
        try_join_all(checks).await.map(drop)
    }

    async fn at_server(&self, server: &Server) -> anyhow::Result<()> {
        let reply = server.lookup(&self.name, RecordType::TXT).await?;
        if !self.is_in(&reply) {
            bail!("{server} does not have it");
        }
        Ok(())
    }

    fn is_in(&self, reply: &Message) -> bool {
        answers(reply, &self.name).any(|data| match data {
            RData::TXT(text) => text.txt_data.concat() == self.value.as_bytes(),
            _ => false,
        })
    }
}

/// Returns when a recursive resolver's answer leaves its cache.
fn cache_expiry(reply: &Message) -> Option<Instant> {
    if reply.metadata.authoritative || !reply.metadata.recursion_available {
        return None;
    }
    let records = reply.answers.iter().chain(&reply.authorities);
    let ttl = records.map(|record| record.ttl).min()?;
    Instant::now().checked_add(Duration::from_secs(ttl.into()))
}
