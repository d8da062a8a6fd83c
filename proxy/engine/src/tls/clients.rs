//! Who may connect, and on what terms.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use pingora_core::listeners::tls::Acceptor;
use rustls::crypto::ring::Ticketer;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tagway_config::{ClientAuth, TlsSettings};

use super::certificate::read_certificates;
use super::{Resolver, provider};

pub(super) struct Acceptors {
    pub http: Acceptor,
    /// It agrees to no protocol, since only the instance knows what it speaks.
    pub tcp: Acceptor,
}

#[derive(Clone, PartialEq)]
pub struct Clients {
    pub authorities: Option<PathBuf>,
    optional: bool,
}

impl Clients {
    pub fn of(settings: &TlsSettings) -> Self {
        Self {
            authorities: settings.client_ca.clone(),
            optional: settings.client_auth == Some(ClientAuth::Optional),
        }
    }

    /// It has ticket keys of its own, so no session from under other terms can be resumed.
    pub(super) fn acceptor(&self, resolver: Arc<Resolver>) -> anyhow::Result<Acceptors> {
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
                match self.optional {
                    true => verifier.allow_unauthenticated().build()?,
                    false => verifier.build()?,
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
