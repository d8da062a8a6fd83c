//! TLS from clients: which certificate answers, and how files on disk replace it.

mod certificate;
mod clients;
mod folder;
mod keeper;
mod names;

use std::sync::Arc;

use arc_swap::{ArcSwap, ArcSwapOption};
use pingora_core::listeners::tls::Acceptor;
use pingora_core::protocols::Stream;
use pingora_core::protocols::l4::stream::Stream as Socket;
use rustls::crypto::CryptoProvider;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

pub use keeper::Keeper;
use names::Names;

/// What all TLS listeners share. A `Keeper` fills it.
#[derive(Default)]
pub struct Tls {
    /// `None` while it is not known which clients may connect.
    acceptor: ArcSwapOption<Acceptor>,
    resolver: Arc<Resolver>,
}

impl Tls {
    pub async fn handshake(&self, stream: Stream) -> Option<Stream> {
        let acceptor = self.acceptor.load_full()?;
        let socket = stream.into_any().downcast::<Socket>().ok()?;
        match acceptor.tls_handshake(*socket).await {
            Ok(stream) => Some(Box::new(stream)),
            Err(cause) => {
                tracing::debug!(%cause, "a TLS handshake failed");
                None
            }
        }
    }

    /// Each certificate in use: its name in the folder, and when it expires, in Unix time.
    pub fn expiries(&self) -> Vec<(String, i64)> {
        let names = self.resolver.0.load();
        (names.all.iter().map(|c| (c.name.clone(), c.expires))).collect()
    }
}

#[allow(deprecated, reason = "ring is the provider that Pingora uses")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

#[derive(Debug, Default)]
struct Resolver(ArcSwap<Names>);

impl ResolvesServerCert for Resolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        (self.0.load()).choose(hello.server_name(), hello.signature_schemes())
    }
}
