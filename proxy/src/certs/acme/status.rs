//! Describes one directory's certificates for the inventory, and applies renewal requests to them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tagway_engine::tls::now;

use super::cert_store::CertStore;
use super::host::{Host, dns_names};
use super::import::Imports;
use super::plan::Wanted;
use crate::certs::{CertSource, CertStatus, Renewals};

/// A directory's certificates at one moment.
pub struct Statuses<'a> {
    pub certs: &'a CertStore,
    pub imports: &'a Imports,
    pub wanted: &'a BTreeSet<String>,
    pub validations: &'a Wanted,
    pub renewals: &'a Renewals,
    pub renew_before: Option<Duration>,
    /// Why the shared store cannot be used, which holds up every order.
    pub store_error: Option<&'a str>,
}

impl Statuses<'_> {
    pub fn list(&self) -> Vec<CertStatus> {
        let mut all = Vec::new();
        for name in self.wanted {
            let unordered = Host::named(name);
            all.push(self.of_wanted(self.certs.host(name).unwrap_or(&unordered)));
        }
        let left_to_expire = self
            .certs
            .hosts()
            .filter(|host| host.certificate.is_some() && !self.wanted.contains(&host.record.name));
        all.extend(left_to_expire.map(status_of));
        let imported = self.imported_beside(&all);
        all.extend(imported);
        all
    }

    fn of_wanted(&self, host: &Host) -> CertStatus {
        let (mut status, record, now) = (status_of(host), &host.record, now());
        let request = request_for(self.renewals, self.certs, &record.name);
        let renews = host.renews(self.renew_before).filter(|_| request.is_none());
        let due_at = renews.unwrap_or(now);
        if due_at > now {
            status.renews = Some(due_at);
            return status;
        }
        let is_hurried = host.is_hurried_by(request, now);
        let dns = self
            .validations
            .get(&record.name)
            .and_then(|it| it.dns.as_ref());
        let program_error = dns.and_then(|dns| dns.program_error());
        let failure = host.failure(now);
        let key = self.certs.keys.host(&record.name);
        let damage = self.certs.record_errors.get(&key).map(String::as_str);
        let pause = self.certs.throttle.describe_pause(now);
        let obstacle = damage.or(program_error.as_deref()).or(pause.as_deref());
        status.last_error = obstacle.or(self.store_error).or(failure).map(str::to_owned);
        let is_waiting = failure.is_some() && !is_hurried;
        let next_try = if is_waiting { record.retry_at } else { due_at };
        status.renews = Some(next_try.max(self.certs.throttle.paused_until));
        status.attempted_request = request.filter(|_| is_waiting || obstacle.is_some());
        status
    }

    /// The imported certificates, each with those of its names that have no certificate in `own`.
    fn imported_beside(&self, own: &[CertStatus]) -> Vec<CertStatus> {
        let issued = own.iter().filter(|status| status.serial.is_some());
        let served: BTreeSet<_> = issued.flat_map(|status| &status.hosts).collect();
        let mut imported = BTreeMap::new();
        for (name, certificate) in self.imports.names() {
            if served.contains(name) {
                continue;
            }
            let status = imported
                .entry((&certificate.name, &certificate.serial))
                .or_insert_with(|| CertStatus {
                    name: format!("acme/{name}"),
                    hosts: Vec::new(),
                    ..CertStatus::of(CertSource::Acme, certificate)
                });
            status.hosts.push(name.clone());
        }
        imported.into_values().collect()
    }
}

/// The time of the request to replace the host's certificate, or to get its first one now.
pub fn request_for(renewals: &Renewals, certs: &CertStore, name: &str) -> Option<i64> {
    match certs.host(name).and_then(|host| host.certificate.as_ref()) {
        Some(certificate) => renewals.requested_at(certificate),
        None => renewals.requested_at_for_missing(&format!("acme/{name}")),
    }
}

/// A certificate that was imported may have more names than those that its record is served for.
fn status_of(host: &Host) -> CertStatus {
    let name = &host.record.name;
    let hosts = dns_names(name).map(str::to_owned).collect();
    match &host.certificate {
        Some(certificate) => CertStatus {
            hosts,
            ..CertStatus::of(CertSource::Acme, certificate)
        },
        None => CertStatus::missing(CertSource::Acme, format!("acme/{name}"), hosts),
    }
}
