//! TLS termination for clients, and TLS to instances.
//!
//! The control plane loads certificates from files, Vault and ACME into [`Tls`], whose `store.rs`
//! picks one by SNI for each handshake, over TCP or QUIC (`quic.rs`). `upstream.rs` has the settings for
//! connections to instances.

mod acceptor;
mod certificate;
mod challenge;
mod index;
mod mesh;
mod quic;
mod session;
mod store;
mod upstream;

use std::io;
use std::sync::Arc;

use arc_swap::ArcSwap;
use futures::future::BoxFuture;
use pingora_core::protocols::l4::stream::Stream as Socket;
use rustls::crypto::CryptoProvider;
use rustls::server::ClientHello;
use tagway_config::TlsOptions;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;

use acceptor::Acceptor;
pub use certificate::{Certificate, now};
pub use challenge::ChallengeCert;
pub(crate) use challenge::is_challenge;
pub use mesh::{Mesh, MeshCredentials};
pub use pingora_core::tls::install_default_crypto_provider;
pub(crate) use quic::{QuicSession, QuicTls};
pub(crate) use session::Session;
use store::CertResolver;
pub use store::IssuedCert;
pub use upstream::UpstreamTls;

/// The application protocols that a handshake offers, unless its options list their own.
pub(crate) enum Alpn {
    Http,
    /// For a TCP route, where only the instance knows the protocol.
    None,
}

/// How a client's handshake ended.
pub(crate) enum Handshake {
    Done(Box<TlsStream<Socket>>, Session),
    /// The client was a CA. Its challenge is answered, and the connection is closed.
    Challenge,
    Failed,
}

/// The certificates and TLS options that all TLS listeners share. The control plane sets them.
#[derive(Default)]
pub struct Tls {
    /// The acceptors, by the name of their options. A handshake with any other options fails.
    acceptors: ArcSwap<imbl::HashMap<String, Arc<Acceptor>>>,
    resolver: Arc<CertResolver>,
}

impl Tls {
    /// Does the server's side of a handshake. `options_for` names the options for the host that the
    /// client asks for, and `challenge_for` looks up its TLS-ALPN-01 challenge.
    pub(crate) async fn handshake<'a>(
        &self,
        socket: Socket,
        alpn: Alpn,
        options_for: impl FnOnce(&str) -> String,
        challenge_for: impl FnOnce(String) -> BoxFuture<'a, Option<ChallengeCert>>,
    ) -> Handshake {
        let handshake = async {
            let start = LazyConfigAcceptor::new(Default::default(), socket).await?;
            if is_challenge(&start.client_hello()) {
                let host = server_name(&start.client_hello()).to_owned();
                if let Some(certificate) = challenge_for(host).await {
                    Box::pin(certificate.finish(start)).await?;
                    return Ok(Handshake::Challenge);
                }
            }
            let name = options_for(server_name(&start.client_hello()));
            let acceptor = self.acceptors.load().get(&name).cloned();
            let acceptor = acceptor.ok_or_else(|| io::Error::other("its options are unusable"))?;
            let config = match alpn {
                Alpn::Http => acceptor.http.clone(),
                Alpn::None => acceptor.tcp.clone(),
            };
            let stream = Box::new(start.into_stream(config).await?);
            let session = Session::over_tcp(stream.get_ref().1, &acceptor);
            io::Result::Ok(Handshake::Done(stream, session))
        };
        handshake
            .await
            .inspect_err(|cause| tracing::debug!(%cause, "a TLS handshake failed"))
            .unwrap_or(Handshake::Failed)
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
}

/// The host that the client asks for, which rustls gives in lower case. It is empty for none.
pub(crate) fn server_name<'a>(hello: &'a ClientHello<'_>) -> &'a str {
    let name = hello.server_name().unwrap_or_default();
    name.trim_end_matches('.')
}

#[allow(deprecated, reason = "ring is the provider that Pingora uses")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
