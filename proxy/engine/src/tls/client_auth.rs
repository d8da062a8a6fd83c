//! The settings for client certificates (mutual TLS), and the acceptors that are built from them.
//!
//! The control plane passes new settings to `Tls::accept` when the config or the CA file changes.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use pingora_core::listeners::tls::Acceptor;
use rustls::crypto::ring::Ticketer;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tagway_config::{ClientAuth, TlsSettings};

use super::certificate::read_certificates;
use super::{CertResolver, provider};

/// One acceptor for each kind of route. They differ only in ALPN.
pub(super) struct Acceptors {
    pub http: Acceptor,
    /// Negotiates no ALPN protocol, since only the instance knows what it speaks.
    pub tcp: Acceptor,
}

/// Whether clients must show a certificate, and which CAs may have signed it.
#[derive(Clone, PartialEq)]
pub struct ClientAuthSettings {
    pub authorities: Option<PathBuf>,
    optional: bool,
}

impl ClientAuthSettings {
    pub fn of(settings: &TlsSettings) -> Self {
        Self {
            authorities: settings.client_ca.clone(),
            optional: settings.client_auth == Some(ClientAuth::Optional),
        }
    }

    /// Builds acceptors with new session ticket keys, so that no session from earlier settings can
    /// be resumed.
    pub(super) fn acceptor(&self, resolver: Arc<CertResolver>) -> anyhow::Result<Acceptors> {
        let verifier = match &self.authorities {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(file) => {
                let mut roots = RootCertStore::empty();
                for certificate in read_certificates(file)? {
                    roots
                        .add(certificate)
                        .with_context(|| format!("{} holds a bad certificate", file.display()))?;
                }
                let verifier =
                    WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
                if self.optional {
                    verifier.allow_unauthenticated().build()?
                } else {
                    verifier.build()?
                }
            }
        };
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(resolver);
        config.ticketer = Ticketer::new()?;
        let tcp = Acceptor::from_server_config(config.clone().into());
        config.alpn_protocols = ["h2", "http/1.1", "http/1.0"].map(Vec::from).into();
        let http = Acceptor::from_server_config(config.into());
        Ok(Acceptors { http, tcp })
    }
}
