//! Indexes the certificates of one source by host name, for the lookup by SNI.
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
    /// Whether the first of `all` is the default by its name, and not for lack of another.
    has_marked_default: bool,
}

impl CertificateIndex {
    pub fn new(mut all: Vec<Arc<Certificate>>, default_name: &str) -> Self {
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
        all.sort_by_cached_key(|c| (c.name != default_name, c.name.clone()));
        let has_marked_default = all.first().is_some_and(|c| c.name == default_name);
        Self {
            all,
            by_host,
            has_marked_default,
        }
    }

    /// The certificate whose name makes it the default.
    pub fn marked_default(&self) -> Option<&Arc<Certificate>> {
        self.all.first().filter(|_| self.has_marked_default)
    }

    /// The certificates that name `host`, and then those with a wildcard for it.
    pub fn matching(&self, host: &str) -> impl Iterator<Item = &Arc<Certificate>> + use<'_> {
        let wildcard = Certificate::wildcard_for(host).and_then(|name| self.by_host.get(&name));
        self.by_host.get(host).into_iter().chain(wildcard).flatten()
    }
}
