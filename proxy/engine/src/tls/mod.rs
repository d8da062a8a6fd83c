//! TLS termination for clients, and TLS to instances.
//!
//! The control plane loads certificates from files and from ACME into [`Tls`], which picks one by
//! SNI for each handshake. `upstream.rs` has the settings for connections to instances.

mod certificate;
mod client_auth;
mod index;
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
use client_auth::Acceptors;
pub use client_auth::ClientAuthSettings;
use index::CertificateIndex;
pub use pingora_core::tls::install_default_crypto_provider;
pub use upstream::UpstreamTls;

/// The application protocols that a handshake offers.
pub(crate) enum Alpn {
    Http,
    /// For a TCP route, where only the instance knows the protocol.
    None,
}

/// The certificates and client settings that all TLS listeners share. The control plane sets them.
#[derive(Default)]
pub struct Tls {
    /// `None` while the client settings are not loaded. Every handshake then fails.
    acceptor: ArcSwapOption<Acceptors>,
    resolver: Arc<CertResolver>,
}

impl Tls {
    /// Does the server's side of a handshake. Returns `None` if it fails.
    pub(crate) async fn handshake(
        &self,
        socket: Socket,
        alpn: Alpn,
    ) -> Option<Box<TlsStream<Socket>>> {
        let Acceptors { http, tcp } = &*self.acceptor.load_full()?;
        let acceptor = match alpn {
            Alpn::Http => http,
            Alpn::None => tcp,
        };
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
        let (files, acme) = (self.resolver.files.load(), self.resolver.acme.load());
        let renewed = acme.values().filter(|acme| acme.is_renewed);
        let all = files
            .all
            .iter()
            .chain(renewed.map(|acme| &acme.certificate));
        all.map(|c| (c.name.clone(), c.expires)).collect()
    }

    pub fn has_certificates(&self) -> bool {
        !self.resolver.files.load().all.is_empty() || !self.resolver.acme.load().is_empty()
    }

    pub fn has_file_for(&self, host: &str) -> bool {
        self.resolver.files.load().matching(host).next().is_some()
    }

    /// Replaces the certificates from files.
    pub fn set_files(&self, certificates: Vec<Arc<Certificate>>) {
        self.resolver
            .files
            .store(CertificateIndex::new(certificates).into());
    }

    /// Applies new settings for client certificates. After an error the old settings still apply.
    pub fn accept(&self, clients: &ClientAuthSettings) -> anyhow::Result<()> {
        let acceptors = clients.acceptor(self.resolver.clone())?;
        self.acceptor.store(Some(acceptors.into()));
        Ok(())
    }

    pub fn refuse_all_clients(&self) {
        self.acceptor.store(None);
    }

    /// Replaces the certificates from ACME, by host.
    pub fn set_acme_certs(&self, acme: impl IntoIterator<Item = (String, AcmeCert)>) {
        self.resolver
            .acme
            .store(Arc::new(acme.into_iter().collect()));
    }
}

#[allow(deprecated, reason = "ring is the provider that Pingora uses")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// Picks a certificate by SNI: from the files first, then from ACME, and else the default.
#[derive(Debug, Default)]
struct CertResolver {
    files: ArcSwap<CertificateIndex>,
    acme: ArcSwap<HashMap<String, AcmeCert>>,
}

/// A certificate that was obtained by ACME.
#[derive(Debug)]
pub struct AcmeCert {
    pub certificate: Arc<Certificate>,
    /// False for a certificate that is left to expire, and so must raise no alert.
    pub is_renewed: bool,
}

impl ResolvesServerCert for CertResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        // rustls gives the name in lower case.
        let host = hello
            .server_name()
            .unwrap_or_default()
            .trim_end_matches('.');
        let (files, acme) = (self.files.load(), self.acme.load());
        let schemes = hello.signature_schemes();
        let usable = |c: &&Arc<Certificate>| c.key.key.choose_scheme(schemes).is_some();
        let named = files
            .matching(host)
            .chain(acme.get(host).map(|o| &o.certificate));
        let now = now();
        // `min_by_key` keeps the first of equals, so a certificate outside its validity period is
        // only a last resort.
        named
            .filter(usable)
            .min_by_key(|c| !(c.begins..=c.expires).contains(&now))
            .or_else(|| files.all.iter().find(usable))
            .map(|certificate| certificate.key.clone())
    }
}
