//! TLS termination for clients, and TLS to instances.
//!
//! The control plane loads certificates from files and from ACME into [`Tls`], which picks one by
//! SNI for each handshake. `upstream.rs` has the settings for connections to instances.

mod acceptor;
mod certificate;
mod index;
mod session;
mod upstream;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use pingora_core::protocols::l4::stream::Stream as Socket;
use rustls::crypto::CryptoProvider;
use rustls::server::ClientHello;
use rustls::sign::CertifiedKey;
use tagway_config::TlsOptions;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;

use acceptor::Acceptor;
pub use certificate::{Certificate, now};
use index::CertificateIndex;
pub use pingora_core::tls::install_default_crypto_provider;
pub(crate) use session::Session;
pub use upstream::UpstreamTls;

/// The application protocols that a handshake offers, unless its options list their own.
pub(crate) enum Alpn {
    Http,
    /// For a TCP route, where only the instance knows the protocol.
    None,
}

/// The certificates and TLS options that all TLS listeners share. The control plane sets them.
#[derive(Default)]
pub struct Tls {
    /// The acceptors, by the name of their options. A handshake with any other options fails.
    acceptors: ArcSwap<imbl::HashMap<String, Arc<Acceptor>>>,
    resolver: Arc<CertResolver>,
    /// The certificates from ACME, by their CA's directory.
    acme: Mutex<BTreeMap<String, Vec<(String, AcmeCert)>>>,
}

impl Tls {
    /// Does the server's side of a handshake. `options_for` names the options for the host that the
    /// client asks for. Returns `None` if the handshake fails.
    pub(crate) async fn handshake(
        &self,
        socket: Socket,
        alpn: Alpn,
        options_for: impl FnOnce(&str) -> String,
    ) -> Option<(Box<TlsStream<Socket>>, Session)> {
        let handshake = async {
            let start = LazyConfigAcceptor::new(Default::default(), socket).await?;
            let name = options_for(server_name(&start.client_hello()));
            let acceptor = self.acceptors.load().get(&name).cloned();
            let acceptor = acceptor.ok_or_else(|| io::Error::other("its options are unusable"))?;
            let config = match alpn {
                Alpn::Http => acceptor.http.clone(),
                Alpn::None => acceptor.tcp.clone(),
            };
            let stream = Box::new(start.into_stream(config).await?);
            let session = Session::new(stream.get_ref().1, &acceptor);
            io::Result::Ok((stream, session))
        };
        handshake
            .await
            .inspect_err(|cause| tracing::debug!(%cause, "a TLS handshake failed"))
            .ok()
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

    /// Applies new options under this name. After an error the old options still apply.
    pub fn accept(&self, name: &str, options: &Arc<TlsOptions>) -> anyhow::Result<()> {
        let acceptor = Arc::new(Acceptor::new(name, options, self.resolver.clone())?);
        self.acceptors
            .rcu(|all| all.update(name.to_owned(), acceptor.clone()));
        Ok(())
    }

    /// Makes every handshake with the options of this name fail.
    pub fn refuse(&self, name: &str) {
        self.acceptors.rcu(|all| all.without(name));
    }

    /// Replaces the certificates from one ACME directory. Each comes with its host or wildcard.
    pub fn set_acme_certs(&self, directory: &str, certificates: Vec<(String, AcmeCert)>) {
        let mut by_directory = self.acme.lock();
        by_directory.insert(directory.to_owned(), certificates);
        let mut all: Vec<_> = by_directory.values().flatten().cloned().collect();
        // Of several certificates for one host, the map keeps the last.
        all.sort_by_key(|(_, acme)| (acme.is_renewed, acme.certificate.expires));
        let by_host: HashMap<_, _> = all.into_iter().collect();
        self.resolver.acme.store(Arc::new(by_host));
    }
}

/// The host that the client asks for, which rustls gives in lower case. It is empty for none.
fn server_name<'a>(hello: &'a ClientHello<'_>) -> &'a str {
    let name = hello.server_name().unwrap_or_default();
    name.trim_end_matches('.')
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
#[derive(Debug, Clone)]
pub struct AcmeCert {
    pub certificate: Arc<Certificate>,
    /// False for a certificate that is left to expire, and so must raise no alert.
    pub is_renewed: bool,
}

impl CertResolver {
    /// With `is_strict`, a host that no certificate names gets none.
    fn resolve(&self, hello: &ClientHello<'_>, is_strict: bool) -> Option<Arc<CertifiedKey>> {
        let host = server_name(hello);
        let (files, acme) = (self.files.load(), self.acme.load());
        let schemes = hello.signature_schemes();
        let usable = |c: &&Arc<Certificate>| c.key.key.choose_scheme(schemes).is_some();
        let wildcard = Certificate::wildcard_for(host).and_then(|name| acme.get(&name));
        let ordered = acme.get(host).into_iter().chain(wildcard);
        let named = files.matching(host).chain(ordered.map(|o| &o.certificate));
        let now = now();
        // `min_by_key` keeps the first of equals, so a certificate outside its validity period is
        // only a last resort.
        named
            .filter(usable)
            .min_by_key(|c| !(c.begins..=c.expires).contains(&now))
            .or_else(|| files.all.iter().filter(|_| !is_strict).find(usable))
            .map(|certificate| certificate.key.clone())
    }
}
