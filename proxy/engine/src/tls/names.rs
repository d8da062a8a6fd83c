//! The choice of a certificate by the name that a client asks for.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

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

    /// The certificates that name `host`, and then those with a wildcard for it.
    pub fn matching(&self, host: &str) -> impl Iterator<Item = &Arc<Certificate>> + use<'_> {
        let parent = host.split_once('.').map(|(_, parent)| parent);
        let wildcard = parent.and_then(|parent| self.by_host.get(&format!("*.{parent}")));
        self.by_host.get(host).into_iter().chain(wildcard).flatten()
    }
}
