//! The handshake of ACME's TLS-ALPN-01 challenge (RFC 8737).
//!
//! The handshake has a config of its own, so no TLS option applies to it and no other client can be
//! shown its certificate. The connection is closed as soon as the handshake ends.

use std::io;
use std::sync::Arc;

use pingora_core::protocols::l4::stream::Stream as Socket;
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::{ClientHello, NoServerSessionStorage};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::io::AsyncWriteExt;
use tokio_rustls::{LazyConfigAcceptor, StartHandshake};

const ACME_PROTOCOL: &[u8] = b"acme-tls/1";

/// Whether the client is a CA that validates a challenge. A CA offers no other protocol.
pub(crate) fn is_challenge(hello: &ClientHello<'_>) -> bool {
    hello.alpn().is_some_and(|it| it.eq([ACME_PROTOCOL]))
}

/// The self-signed certificate that answers one challenge.
#[derive(Clone)]
pub struct ChallengeCert(Arc<ServerConfig>);

impl ChallengeCert {
    /// Takes a certificate and its PKCS #8 key, both in DER.
    pub fn new(certificate: Vec<u8>, key: Vec<u8>) -> anyhow::Result<Self> {
        let provider = super::provider();
        let key = PrivatePkcs8KeyDer::from(key).into();
        let key = provider.key_provider.load_private_key(key)?;
        // `CertifiedKey::from_der` would parse the certificate, and refuse its critical extension.
        let certified = CertifiedKey::new(vec![certificate.into()], key);
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified)));
        config.alpn_protocols = vec![ACME_PROTOCOL.to_vec()];
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Self(config.into()))
    }

    /// Answers a connection whose ClientHello is still to be read.
    pub(crate) async fn answer(self, socket: Socket) -> io::Result<()> {
        let start = LazyConfigAcceptor::new(Default::default(), socket).await?;
        self.finish(start).await
    }

    /// Completes the handshake, and closes the connection.
    pub(super) async fn finish(self, start: StartHandshake<Socket>) -> io::Result<()> {
        let mut stream = start.into_stream(self.0).await?;
        // The CA has what it came for, and may have closed the connection already.
        stream.shutdown().await.ok();
        Ok(())
    }
}
