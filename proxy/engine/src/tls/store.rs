//! Holds the certificates of every source, and picks one by SNI.
//!
//! A *supplied* certificate is one that an operator put in a file or in Vault's KV store. An
//! *issued* one is one that tagway obtained for a host, by ACME or from Vault's PKI engine.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use rustls::server::ClientHello;
use rustls::sign::CertifiedKey;

use super::certificate::{Certificate, now};
use super::index::CertificateIndex;
use super::{Tls, server_name};

/// Clients choose these names, so only so many are remembered.
const MAX_UNCOVERED_HOSTS: usize = 64;

/// A certificate that tagway obtained from an issuer.
#[derive(Debug, Clone)]
pub struct IssuedCert {
    pub certificate: Arc<Certificate>,
    /// False for a certificate that is left to expire, and so must raise no alert.
    pub is_renewed: bool,
}

/// Picks a certificate by SNI: from the files first, then from Vault's KV store, then from the
/// issuers, and else the default.
#[derive(Debug, Default)]
pub(super) struct CertResolver {
    files: ArcSwap<CertificateIndex>,
    vault_kv: ArcSwap<CertificateIndex>,
    /// The best certificate in `by_issuer` for each host or wildcard.
    issued: ArcSwap<HashMap<String, IssuedCert>>,
    by_issuer: Mutex<BTreeMap<String, Vec<(String, IssuedCert)>>>,
    uncovered: Mutex<VecDeque<(String, i64)>>,
}

impl CertResolver {
    /// With `is_strict`, a host that no certificate names gets none.
    pub(super) fn resolve(
        &self,
        hello: &ClientHello<'_>,
        is_strict: bool,
    ) -> Option<Arc<CertifiedKey>> {
        let host = server_name(hello);
        let (files, vault_kv) = (self.files.load(), self.vault_kv.load());
        let issued = self.issued.load();
        let schemes = hello.signature_schemes();
        let usable = |c: &&Arc<Certificate>| c.key.key.choose_scheme(schemes).is_some();
        let wildcard = Certificate::wildcard_for(host).and_then(|name| issued.get(&name));
        // A wildcard that is renewed takes over from a host's certificate that is left to expire.
        let mut ordered = [issued.get(host), wildcard];
        ordered.sort_by_key(|it| !it.is_some_and(|it| it.is_renewed));
        let ordered = ordered.into_iter().flatten();
        let supplied = files.matching(host).chain(vault_kv.matching(host));
        let named = supplied.chain(ordered.map(|o| &o.certificate));
        let now = now();
        // `min_by_key` keeps the first of equals, so a certificate outside its validity period is
        // only a last resort.
        let mut chosen = named.filter(usable).min_by_key(|c| !c.is_valid_at(now));
        if chosen.is_none() && !is_strict {
            let marked = files.marked_default().into_iter();
            let marked = marked.chain(vault_kv.marked_default());
            chosen = marked.chain(&files.all).chain(&vault_kv.all).find(usable);
        }
        if chosen.is_none() {
            self.note_uncovered(host, now);
        }
        chosen.map(|certificate| certificate.key.clone())
    }

    fn note_uncovered(&self, host: &str, now: i64) {
        let mut uncovered = self.uncovered.lock();
        uncovered.retain(|(name, _)| name != host);
        uncovered.push_front((host.to_owned(), now));
        uncovered.truncate(MAX_UNCOVERED_HOSTS);
    }
}

impl Tls {
    /// Each certificate in use: its name, and when it expires, in Unix time.
    pub fn expiries(&self) -> Vec<(String, i64)> {
        let (files, vault_kv) = (self.resolver.files.load(), self.resolver.vault_kv.load());
        let issued = self.resolver.issued.load();
        let renewed = issued.values().filter(|it| it.is_renewed);
        let supplied = files.all.iter().chain(&vault_kv.all);
        let all = supplied.chain(renewed.map(|it| &it.certificate));
        let mut expiries = Vec::from_iter(all.map(|c| (c.name.clone(), c.expires)));
        // An issued certificate is held once for each of its hosts.
        expiries.sort();
        expiries.dedup_by(|later, first| later.0 == first.0);
        expiries
    }

    pub fn has_certificates(&self) -> bool {
        !self.resolver.files.load().all.is_empty()
            || self.has_vault_kv()
            || !self.resolver.issued.load().is_empty()
    }

    pub fn has_vault_kv(&self) -> bool {
        !self.resolver.vault_kv.load().all.is_empty()
    }

    /// The last hosts whose handshakes failed for lack of a certificate, each with the time.
    pub fn uncovered_hosts(&self) -> Vec<(String, i64)> {
        Vec::from(self.resolver.uncovered.lock().clone())
    }

    /// Whether a valid certificate from a file or from Vault's KV store covers `host`.
    pub fn has_supplied_for(&self, host: &str) -> bool {
        let (files, vault_kv) = (self.resolver.files.load(), self.resolver.vault_kv.load());
        let mut supplied = files.matching(host).chain(vault_kv.matching(host));
        supplied.any(|certificate| certificate.is_valid_at(now()))
    }

    /// Replaces the certificates from files.
    pub fn set_files(&self, certificates: Vec<Arc<Certificate>>) {
        let index = CertificateIndex::new(certificates, Certificate::DEFAULT_NAME);
        self.resolver.files.store(Arc::new(index));
    }

    /// Replaces the certificates from Vault's KV store. The one named `default_name` is preferred
    /// for clients that match no certificate.
    pub fn set_vault_kv(&self, certificates: Vec<Arc<Certificate>>, default_name: &str) {
        let index = CertificateIndex::new(certificates, default_name);
        self.resolver.vault_kv.store(Arc::new(index));
    }

    /// Replaces the certificates from one issuer, such as an ACME directory. Each comes with its
    /// host or wildcard.
    pub fn set_issued(&self, issuer: &str, certificates: Vec<(String, IssuedCert)>) {
        let mut by_issuer = self.resolver.by_issuer.lock();
        by_issuer.insert(issuer.to_owned(), certificates);
        let mut all: Vec<_> = by_issuer.values().flatten().cloned().collect();
        // Of several certificates for one host, the map keeps the last.
        all.sort_by_key(|(_, it)| (it.is_renewed, it.certificate.expires));
        let by_host: HashMap<_, _> = all.into_iter().collect();
        self.resolver.issued.store(Arc::new(by_host));
    }
}
