//! TLS from clients: which certificate answers, and how files on disk replace it.

mod certificate;
mod clients;
mod folder;
mod keeper;
mod listed;
mod names;

use std::collections::HashMap;
use std::sync::Arc;

use arc_swap::{ArcSwap, ArcSwapOption};
use pingora_core::protocols::Stream;
use pingora_core::protocols::l4::stream::Stream as Socket;
use rustls::crypto::CryptoProvider;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

pub use certificate::{Certificate, now};
use clients::Acceptors;
pub use keeper::Keeper;
pub use listed::Listed;
use names::Names;

/// What all TLS listeners share. A `Keeper` fills it.
#[derive(Default)]
pub struct Tls {
    /// `None` while it is not known which clients may connect.
    acceptor: ArcSwapOption<Acceptors>,
    resolver: Arc<Resolver>,
}

impl Tls {
    pub async fn handshake(&self, stream: Stream, for_http: bool) -> Option<Stream> {
        let Acceptors { http, tcp } = &*self.acceptor.load_full()?;
        let acceptor = if for_http { http } else { tcp };
        let socket = stream.into_any().downcast::<Socket>().ok()?;
        match acceptor.tls_handshake(*socket).await {
            Ok(stream) => Some(Box::new(stream)),
            Err(cause) => {
                tracing::debug!(%cause, "a TLS handshake failed");
                None
            }
        }
    }

    /// Each certificate in use: its name, and when it expires, in Unix time.
    pub fn expiries(&self) -> Vec<(String, i64)> {
        let (files, ordered) = (self.resolver.files.load(), self.resolver.ordered.load());
        let renewed = ordered.values().filter(|ordered| ordered.is_renewed);
        let all = (files.all.iter()).chain(renewed.map(|ordered| &ordered.certificate));
        all.map(|c| (c.name.clone(), c.expires)).collect()
    }

    pub fn has_certificates(&self) -> bool {
        !self.resolver.files.load().all.is_empty() || !self.resolver.ordered.load().is_empty()
    }

    pub fn has_file_for(&self, host: &str) -> bool {
        self.resolver.files.load().matching(host).next().is_some()
    }

    /// Replaces the certificates from ACME, by host.
    pub fn set_ordered(&self, ordered: impl IntoIterator<Item = (String, Ordered)>) {
        (self.resolver.ordered).store(Arc::new(ordered.into_iter().collect()));
    }
}

#[allow(deprecated, reason = "ring is the provider that Pingora uses")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

#[derive(Debug, Default)]
struct Resolver {
    files: ArcSwap<Names>,
    ordered: ArcSwap<HashMap<String, Ordered>>,
}

#[derive(Debug)]
pub struct Ordered {
    pub certificate: Arc<Certificate>,
    /// One that is left to expire must raise no alert.
    pub is_renewed: bool,
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        // rustls gives the name in lower case.
        let host = hello
            .server_name()
            .unwrap_or_default()
            .trim_end_matches('.');
        let (files, ordered) = (self.files.load(), self.ordered.load());
        let schemes = hello.signature_schemes();
        let usable = |c: &&Arc<Certificate>| c.key.key.choose_scheme(schemes).is_some();
        let named = (files.matching(host)).chain(ordered.get(host).map(|o| &o.certificate));
        let now = now();
        // Of equals the first is taken, so one that is out of date serves only as a last resort.
        (named.filter(usable))
            .min_by_key(|c| !(c.begins..=c.expires).contains(&now))
            .or_else(|| files.all.iter().find(usable))
            .map(|certificate| certificate.key.clone())
    }
}
