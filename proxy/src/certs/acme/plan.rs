//! Decides which certificates each CA is to keep valid, and how their names are proved.
//!
//! A *shared* certificate is a wildcard or has several names. The config, Traefik's `tls.domains`
//! and imports ask for those. A host that one of them covers gets no certificate of its own, even
//! while that one is still being ordered, because CAs limit the certificates for a domain.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tagway_config::{AcmeChallenge, AcmeDns, AcmeSettings};
use tagway_engine::tls::{Certificate, Tls, now};

use super::directory::Directory;
use super::host::{Host, certificate_name, dns_names, is_wildcard, renewal_time};
use crate::control::Snapshot;

/// How the names of one certificate are proved.
#[derive(Clone)]
pub struct Validation {
    /// The challenge for the names that are no wildcards.
    pub challenge: AcmeChallenge,
    /// `None` unless a name is proved by DNS-01.
    pub dns: Option<Arc<AcmeDns>>,
    /// The resolver whose settings these are.
    pub resolver: Option<String>,
}

impl Validation {
    pub fn challenge_for(&self, name: &str) -> AcmeChallenge {
        if is_wildcard(name) {
            AcmeChallenge::Dns01
        } else {
            self.challenge
        }
    }

    /// The time that setting, awaiting and removing the records for the certificate may take.
    pub fn longest_dns_wait(&self, name: &str) -> Duration {
        let Some(dns) = &self.dns else {
            return Duration::ZERO;
        };
        let changes: Duration = dns_names(name).map(|_| 2 * dns.timeout).sum();
        changes + dns.propagation_delay + dns.propagation_timeout
    }
}

/// The certificates that one CA is to keep valid, by name.
pub type Wanted = BTreeMap<String, Validation>;

/// A shared certificate that covers a host.
struct Cover<'a> {
    name: String,
    settings: &'a AcmeSettings,
}

struct Plan<'a> {
    snapshot: &'a Snapshot,
    acme: &'a AcmeSettings,
    tls: &'a Tls,
    directories: &'a BTreeMap<String, Directory>,
    /// The shared certificates, under each of their DNS names.
    covers: BTreeMap<String, Vec<Cover<'a>>>,
    wanted: BTreeMap<String, Wanted>,
}

/// Returns the certificates to keep, by their directory's URL. `hosts` are those that need one,
/// each with the resolver that its route names.
pub fn wanted_certificates(
    snapshot: &Snapshot,
    tls: &Tls,
    directories: &BTreeMap<String, Directory>,
    hosts: &BTreeMap<String, Option<String>>,
) -> BTreeMap<String, Wanted> {
    let Some(acme) = &snapshot.config.acme else {
        return BTreeMap::new();
    };
    let mut plan = Plan {
        snapshot,
        acme,
        tls,
        directories,
        covers: BTreeMap::new(),
        wanted: BTreeMap::new(),
    };
    for settings in acme.authorities() {
        for wildcard in &settings.wildcards {
            plan.add_shared(wildcard, settings);
        }
    }
    plan.add_tls_domains();
    plan.add_imported_wildcards(hosts);
    for (host, resolver) in hosts {
        plan.add_host(host, resolver.as_deref());
    }
    plan.wanted
}

impl<'a> Plan<'a> {
    fn add_tls_domains(&mut self) {
        let (snapshot, acme) = (self.snapshot, self.acme);
        // Larger certificates come first, since they may make smaller ones needless. Every replica
        // must make the same choice, whatever the order of its table.
        let mut entries = BTreeSet::new();
        for route in snapshot.table.routes() {
            for spec in route.targets.iter().map(|target| &target.spec) {
                for names in spec.tls_domains.iter() {
                    entries.insert((Reverse(names.len()), names, spec.cert_resolver.as_deref()));
                }
            }
        }
        for (_, names, resolver) in entries {
            let mut authorities = acme.authorities();
            if let Some(settings) = authorities.find(|it| it.resolver.as_deref() == resolver) {
                self.add_shared(&certificate_name(names), settings);
            }
        }
    }

    /// Adds the imported wildcards that can be renewed. One that has left its file is renewed for
    /// as long as a host needs it.
    fn add_imported_wildcards(&mut self, hosts: &BTreeMap<String, Option<String>>) {
        let (acme, directories) = (self.acme, self.directories);
        for settings in acme.authorities().filter(|it| it.dns.is_some()) {
            let Some(directory) = directories.get(&settings.directory) else {
                continue;
            };
            let is_needed = |wildcard: &str| {
                let mut wildcards = hosts.keys().filter_map(|it| Certificate::wildcard_for(it));
                wildcards.any(|it| it == wildcard)
            };
            let adopted = directory.adopted_wildcards().filter(|it| is_needed(it));
            for wildcard in directory.imported_wildcards().chain(adopted) {
                if settings.allows(wildcard) {
                    self.add_shared(wildcard, settings);
                }
            }
        }
    }

    /// Adds a shared certificate, unless others cover all its names.
    fn add_shared(&mut self, name: &str, settings: &'a AcmeSettings) {
        let is_covered = |host: &str| {
            let is_ordered = |cover: &&Cover<'_>| cover.settings.directory == settings.directory;
            let vault = self
                .snapshot
                .config
                .vault
                .as_ref()
                .filter(|_| !is_wildcard(host));
            self.tls.has_supplied_for(host)
                || vault.is_some_and(|it| it.issues_for(host))
                || self.covers_of(host).iter().any(is_ordered)
        };
        if dns_names(name).all(is_covered) {
            return;
        }
        self.want(name, settings);
        for host in dns_names(name) {
            let name = name.to_owned();
            let covers = self.covers.entry(host.to_owned()).or_default();
            covers.push(Cover { name, settings });
        }
    }

    fn add_host(&mut self, host: &str, resolver: Option<&str>) {
        let acme = self.acme;
        let Some(settings) = acme.authority_for(host, resolver) else {
            // The host may rely on a wildcard or an alternative name that was imported.
            let serves = |settings: &&AcmeSettings| {
                let directory = self.directories.get(&settings.directory);
                settings.allows(host) && directory.is_some_and(|it| it.serves(host))
            };
            if let Some(settings) = acme.authorities().find(serves) {
                self.add_own(host, settings, false);
            }
            return;
        };
        self.add_own(host, settings, resolver.is_some());
    }

    /// Adds the host's own certificate, unless a shared one serves it. With `insists_on_ca`, a
    /// shared one from another CA does not count.
    fn add_own(&mut self, host: &str, settings: &AcmeSettings, insists_on_ca: bool) {
        let mut covers = self.covers_of(host);
        covers.retain(|it| !insists_on_ca || it.settings.directory == settings.directory);
        if covers.is_empty() || self.needs_last_resort(host, settings, &covers) {
            self.want(host, settings);
        }
    }

    /// Whether a covered host must get its own certificate after all: the orders of all its covers
    /// fail, and they have no valid certificate or half of the time for renewing it has passed. Under a wildcard, only a host that has had
    /// its own certificate gets another, so that one failure does not cause an order for each host.
    fn needs_last_resort(
        &self,
        host: &str,
        settings: &AcmeSettings,
        covers: &[&Cover<'_>],
    ) -> bool {
        let record = |settings: &AcmeSettings, name: &str| {
            self.directories.get(&settings.directory)?.host(name)
        };
        if !covers.iter().all(|cover| self.is_failing(cover)) {
            return false;
        }
        let own = record(settings, host).and_then(|it| it.certificate.as_ref());
        let own = own.filter(|own| own.hosts.iter().any(|it| it == host));
        let is_named = |cover: &&Cover<'_>| dns_names(&cover.name).any(|it| it == host);
        if own.is_none() && !covers.iter().all(is_named) {
            return false;
        }
        let shared = covers.iter().filter_map(|it| record(it.settings, &it.name));
        let shared = shared.filter_map(|it| it.certificate.as_ref());
        let longest = shared.max_by_key(|it| it.expires);
        longest.is_none_or(|it| {
            let due = renewal_time(it.begins, it.expires, settings.renew_before);
            now() >= due.midpoint(it.expires)
        })
    }

    /// Whether the orders for a shared certificate fail, or cannot begin.
    fn is_failing(&self, Cover { name, settings }: &Cover<'_>) -> bool {
        let Some(directory) = self.directories.get(&settings.directory) else {
            return false;
        };
        let dns = settings
            .dns
            .as_ref()
            .filter(|_| dns_names(name).any(is_wildcard));
        directory.host(name).is_some_and(Host::is_failing)
            || directory.is_damaged(name)
            || dns.is_some_and(|dns| dns.program_error().is_some())
    }

    /// The shared certificates that are valid for a host, or that have a wildcard.
    fn covers_of(&self, name: &str) -> Vec<&Cover<'a>> {
        let wildcard = Certificate::wildcard_for(name).filter(|it| it != name);
        let names = [name].into_iter().chain(wildcard.as_deref());
        let found = names.filter_map(|name| self.covers.get(name));
        found.flatten().collect()
    }

    fn want(&mut self, name: &str, settings: &AcmeSettings) {
        let has_wildcard = dns_names(name).any(is_wildcard);
        // A certificate with a wildcard needs DNS anyway, and its other names may lead elsewhere.
        let configured = settings
            .challenge
            .or(has_wildcard.then_some(AcmeChallenge::Dns01));
        let listeners = &self.snapshot.config.startup.listeners;
        let host = dns_names(name).find(|it| !is_wildcard(it)).unwrap_or(name);
        let challenge = AcmeChallenge::choose(host, configured, listeners, settings.dns.is_some());
        let uses_dns = has_wildcard || challenge == AcmeChallenge::Dns01;
        let validation = Validation {
            challenge,
            dns: settings
                .dns
                .as_ref()
                .filter(|_| uses_dns)
                .cloned()
                .map(Arc::new),
            resolver: settings.resolver.clone(),
        };
        let wanted = self.wanted.entry(settings.directory.clone()).or_default();
        wanted.insert(name.to_owned(), validation);
    }
}
