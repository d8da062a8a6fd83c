//! TLS from clients, with the choice of a certificate, and TLS to instances.

mod certificate;
mod clients;
mod names;
mod upstream;

use std::collections::HashMap;
use std::sync::Arc;

use arc_swap::{ArcSwap, ArcSwapOption};
use pingora_core::protocols::l4::stream::Stream as Socket;
use pingora_core::protocols::tls::TlsStream;
use rustls::crypto::CryptoProvider;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

pub use certificate::{Certificate, now};
use clients::Acceptors;
pub use clients::Clients;
use names::Names;
pub use pingora_core::tls::install_default_crypto_provider;
pub use upstream::UpstreamTls;

/// What all TLS listeners share. The control plane fills it.
#[derive(Default)]
pub struct Tls {
    /// `None` while it is not known which clients may connect.
    acceptor: ArcSwapOption<Acceptors>,
    resolver: Arc<Resolver>,
}

impl Tls {
    pub(crate) async fn handshake(
        &self,
        socket: Socket,
        for_http: bool,
    ) -> Option<Box<TlsStream<Socket>>> {
        let Acceptors { http, tcp } = &*self.acceptor.load_full()?;
        let acceptor = if for_http { http } else { tcp };
        match acceptor.tls_handshake(socket).await {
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
        let all = files
            .all
            .iter()
            .chain(renewed.map(|ordered| &ordered.certificate));
        all.map(|c| (c.name.clone(), c.expires)).collect()
    }

    pub fn has_certificates(&self) -> bool {
        !self.resolver.files.load().all.is_empty() || !self.resolver.ordered.load().is_empty()
    }

    pub fn has_file_for(&self, host: &str) -> bool {
        self.resolver.files.load().matching(host).next().is_some()
    }

    /// Replaces the certificates from files.
    pub fn set_files(&self, certificates: Vec<Arc<Certificate>>) {
        self.resolver.files.store(Names::new(certificates).into());
    }

    /// Lets clients connect on these terms. After an error the old terms still hold.
    pub fn accept(&self, clients: &Clients) -> anyhow::Result<()> {
        let acceptors = clients.acceptor(self.resolver.clone())?;
        self.acceptor.store(Some(acceptors.into()));
        Ok(())
    }

    pub fn refuse_all_clients(&self) {
        self.acceptor.store(None);
    }

    /// Replaces the certificates from ACME, by host.
    pub fn set_ordered(&self, ordered: impl IntoIterator<Item = (String, Ordered)>) {
        self.resolver
            .ordered
            .store(Arc::new(ordered.into_iter().collect()));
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
        let named = files
            .matching(host)
            .chain(ordered.get(host).map(|o| &o.certificate));
        let now = now();
        // Of equals the first is taken, so one that is out of date serves only as a last resort.
        named
            .filter(usable)
            .min_by_key(|c| !(c.begins..=c.expires).contains(&now))
            .or_else(|| files.all.iter().find(usable))
            .map(|certificate| certificate.key.clone())
    }
}
