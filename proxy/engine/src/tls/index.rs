//! Indexes the certificates from files by host name, for the lookup by SNI.
//!
//! The certificate named `default`, or else the first by name, serves clients that match no other.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use super::certificate::Certificate;

#[derive(Debug, Default)]
pub struct CertificateIndex {
    /// Every certificate, with the default first.
    pub all: Vec<Arc<Certificate>>,
    /// For each host, the certificate that expires last comes first.
    by_host: HashMap<String, Vec<Arc<Certificate>>>,
}

impl CertificateIndex {
    pub fn new(mut all: Vec<Arc<Certificate>>) -> Self {
        all.sort_by_key(|certificate| Reverse(certificate.expires));
        let mut by_host = HashMap::<_, Vec<_>>::new();
        for certificate in &all {
            for host in &certificate.hosts {
                by_host
                    .entry(host.clone())
                    .or_default()
                    .push(certificate.clone());
            }
        }
        all.sort_by_cached_key(|c| (c.name != Certificate::DEFAULT_NAME, c.name.clone()));
        Self { all, by_host }
    }

    /// The certificates that name `host`, and then those with a wildcard for it.
    pub fn matching(&self, host: &str) -> impl Iterator<Item = &Arc<Certificate>> + use<'_> {
        let wildcard = Certificate::wildcard_for(host).and_then(|name| self.by_host.get(&name));
        self.by_host.get(host).into_iter().chain(wildcard).flatten()
    }
}
