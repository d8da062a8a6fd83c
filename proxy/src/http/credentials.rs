//! The `[upstream]` certificates, in the form that Pingora takes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::utils::tls::{CertKey, WrappedX509, parse_x509};
use tagway_config::Config;

/// Parses them once for each config.
#[derive(Default)]
pub struct Credentials(ArcSwapOption<Parsed>);

struct Parsed {
    config: Arc<Config>,
    ca: Option<Arc<[WrappedX509]>>,
    client: Option<Arc<CertKey>>,
    fingerprint: u64,
}

impl Credentials {
    pub(super) fn apply(&self, config: &Arc<Config>, peer: &mut HttpPeer) {
        let known = self.0.load_full();
        let known = known.filter(|parsed| Arc::ptr_eq(&parsed.config, config));
        let parsed = known.unwrap_or_else(|| {
            let parsed = Arc::new(Parsed::of(config));
            self.0.store(Some(parsed.clone()));
            parsed
        });
        peer.options.ca = parsed.ca.clone();
        peer.client_cert_key = parsed.client.clone();
        // Pingora's pool would go on using connections that an earlier CA vouched for.
        peer.group_key ^= parsed.fingerprint;
    }
}

impl Parsed {
    fn of(config: &Arc<Config>) -> Self {
        let settings = &config.upstream;
        let wrap = |der: &Vec<u8>| WrappedX509::new(der.clone(), parse_x509);
        let pair = (settings.client_cert.as_ref()).zip(settings.client_key.as_ref());
        let mut hasher = DefaultHasher::new();
        (&settings.ca, &settings.client_cert).hash(&mut hasher);
        Self {
            config: config.clone(),
            ca: (settings.ca.as_ref()).map(|ca| ca.der().iter().map(wrap).collect()),
            client: pair
                .map(|(chain, key)| CertKey::new(chain.der().to_vec(), key.der().to_vec()).into()),
            fingerprint: hasher.finish(),
        }
    }
}
