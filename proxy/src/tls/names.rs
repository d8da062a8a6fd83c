//! The choice of a certificate by the name that a client asks for.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use rustls::SignatureScheme;
use rustls::sign::CertifiedKey;

use super::certificate::Certificate;

const DEFAULT: &str = "default";

#[derive(Debug, Default)]
pub struct Names {
    /// The default comes first.
    pub all: Vec<Arc<Certificate>>,
    /// The one that expires last comes first.
    by_host: HashMap<String, Vec<Arc<Certificate>>>,
}

impl Names {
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
        all.sort_by_cached_key(|c| (c.name != DEFAULT, c.name.clone()));
        Self { all, by_host }
    }

    /// `host` is in lower case, as rustls gives it.
    pub fn choose(
        &self,
        host: Option<&str>,
        schemes: &[SignatureScheme],
    ) -> Option<Arc<CertifiedKey>> {
        let host = host.unwrap_or_default().trim_end_matches('.');
        let wildcard = host
            .split_once('.')
            .map(|(_, parent)| format!("*.{parent}"));
        let named = [Some(host), wildcard.as_deref()].into_iter().flatten();
        (named.filter_map(|name| self.by_host.get(name)).flatten())
            .chain(self.all.first())
            .find(|certificate| certificate.key.key.choose_scheme(schemes).is_some())
            .map(|certificate| certificate.key.clone())
    }
}
