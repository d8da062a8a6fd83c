//! Works out which certificate of the inventory a host gets, and whose routes rely on each.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tagway_engine::tls::{Certificate, now};

use super::inventory::{CertSource, CertStatus};
use crate::control::Snapshot;

/// The inventory at one moment, beside the routes.
pub struct Usage {
    pub certificates: Vec<CertStatus>,
    /// The positions in `certificates` of those that name each host or wildcard.
    by_host: HashMap<String, Vec<usize>>,
    /// For each certificate, the services of the routes whose host gets it.
    services: Vec<BTreeSet<Arc<str>>>,
}

impl Usage {
    pub fn new(certificates: Vec<CertStatus>, snapshot: &Snapshot) -> Self {
        let mut by_host = HashMap::<_, Vec<_>>::new();
        for (index, status) in certificates.iter().enumerate() {
            // The mesh's certificate is shown to instances, and never to clients.
            if status.source == CertSource::Connect {
                continue;
            }
            for host in &status.hosts {
                by_host.entry(host.clone()).or_default().push(index);
            }
        }
        let mut usage = Self {
            services: vec![BTreeSet::new(); certificates.len()],
            certificates,
            by_host,
        };
        usage.add_routes(snapshot);
        usage
    }

    /// A route with no host is left out, since it would lay claim to every certificate.
    fn add_routes(&mut self, snapshot: &Snapshot) {
        let mut routed = HashMap::<String, BTreeSet<Arc<str>>>::new();
        for route in snapshot.table.routes() {
            let host = &route.key.matcher.host;
            let name = if host.is_exact() {
                host.suffix().to_owned()
            } else {
                format!("*{}", host.suffix())
            };
            let services = route
                .targets
                .iter()
                .map(|it| Arc::<str>::from(&*it.service));
            routed.entry(name).or_default().extend(services);
        }
        let hosts: BTreeSet<_> = routed.keys().chain(self.by_host.keys()).collect();
        for host in hosts {
            let by_wildcard = || routed.get(&Certificate::wildcard_for(host)?);
            if let Some(services) = routed.get(host).or_else(by_wildcard)
                && let Some(index) = self.position_for(host)
            {
                self.services[index].extend(services.iter().cloned());
            }
        }
    }

    /// The position of the certificate that clients of `host` get, or will get once it is issued.
    /// `host` is in lower case, and may be a wildcard.
    pub fn position_for(&self, host: &str) -> Option<usize> {
        let wildcard = Certificate::wildcard_for(host).and_then(|name| self.by_host.get(&name));
        let covering = self.by_host.get(host).into_iter().chain(wildcard).flatten();
        covering.copied().min_by_key(|index| {
            let status = &self.certificates[*index];
            let rank = match status.source {
                CertSource::File => 0,
                CertSource::VaultKv => 1,
                _ if status.is_renewable() => 2,
                _ => 3,
            };
            let is_by_wildcard = status.hosts.iter().all(|name| name != host);
            let is_invalid_supplied = !status.source.is_issuer()
                && (status.begins > Some(now()) || status.expires < Some(now()));
            (
                is_invalid_supplied,
                rank,
                status.serial.is_none(),
                is_by_wildcard,
                Reverse(status.expires),
            )
        })
    }

    /// The services whose routes rely on the certificate. The empty name stands for the config
    /// file's routes that have no service.
    pub fn services(&self, index: usize) -> &BTreeSet<Arc<str>> {
        &self.services[index]
    }

    /// False for a certificate that was issued for a host that has lost its route, or has got
    /// another certificate.
    pub fn is_in_use(&self, index: usize) -> bool {
        let status = &self.certificates[index];
        !status.source.is_issuer() || status.is_renewable() || !self.services[index].is_empty()
    }
}
