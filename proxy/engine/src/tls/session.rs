//! What a client's handshake has established, and whether that is enough for a route.

use std::sync::Arc;

use pingora_core::tls::hash_certificate;
use rustls::pki_types::CertificateDer;
use rustls::{ProtocolVersion, ServerConnection};
use tagway_config::{TlsOptions, TlsVersion};

use super::acceptor::Acceptor;

/// The results of one handshake.
#[derive(Debug)]
pub(crate) struct Session {
    /// The host that the client asked for, in lower case. It is empty if there was none.
    pub server_name: String,
    /// The name of the options that the handshake used.
    pub options_name: String,
    options: Arc<TlsOptions>,
    version: TlsVersion,
    pub is_http2: bool,
    /// Whether a QUIC handshake can succeed under the same options.
    pub allows_http3: bool,
    /// The certificates that the client showed, its own first.
    pub client_chain: Vec<CertificateDer<'static>>,
    /// The value of `X-Forwarded-Client-Cert`, if the client's certificate was verified.
    pub client_hash: Option<String>,
}

impl Session {
    pub(super) fn over_tcp(connection: &ServerConnection, acceptor: &Acceptor) -> Self {
        let client_chain = connection.peer_certificates().unwrap_or_default().to_vec();
        Self {
            version: match connection.protocol_version() {
                Some(ProtocolVersion::TLSv1_3) => TlsVersion::V1_3,
                _ => TlsVersion::V1_2,
            },
            is_http2: connection.alpn_protocol() == Some(b"h2".as_slice()),
            ..Self::new(connection.server_name(), client_chain, acceptor)
        }
    }

    /// A session of TLS 1.3, which is the only version that QUIC has.
    pub(super) fn new(
        server_name: Option<&str>,
        client_chain: Vec<CertificateDer<'static>>,
        acceptor: &Acceptor,
    ) -> Self {
        let is_verified = acceptor.options.client_policy().verifies();
        let client_hash = client_chain.first().filter(|_| is_verified).map(|own| {
            let hash = hash_certificate(own);
            let hex: String = hash.iter().map(|byte| format!("{byte:02x}")).collect();
            format!("Hash={hex}")
        });
        let server_name = server_name.unwrap_or_default();
        Self {
            server_name: server_name.trim_end_matches('.').to_owned(),
            options_name: acceptor.name.clone(),
            options: acceptor.options.clone(),
            version: TlsVersion::V1_3,
            is_http2: false,
            allows_http3: acceptor.quic.is_some(),
            client_chain,
            client_hash,
        }
    }

    /// Whether the version and the client's certificate would have passed `wanted` too.
    pub fn meets(&self, wanted: &TlsOptions) -> bool {
        let policy = wanted.client_policy();
        let admits_client = if self.client_chain.is_empty() {
            !policy.requires()
        } else if policy.verifies() {
            self.options.client_policy().verifies() && self.options.client_ca == wanted.client_ca
        } else {
            true
        };
        let is_new_enough = wanted.min_version.is_none_or(|min| self.version >= min);
        admits_client && is_new_enough && !wanted.shut
    }
}
