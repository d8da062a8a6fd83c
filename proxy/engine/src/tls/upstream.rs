//! TLS to instances: the CAs that tagway trusts, and the client certificate that it presents.
//!
//! `upstream/connector.rs` asks for a rustls config for each new TLS connection.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tagway_config::{CertificateFile, KeyFile, Protocol, ServersTransport, UpstreamSettings};

use super::{Mesh, provider};

/// The `[upstream]` certificates, in the form that rustls takes.
pub struct UpstreamTls {
    /// Distinguishes connections made with these certificates from those made before a reload.
    pub(crate) id: u64,
    /// The certificates for Consul Connect. They come from Consul, so a reload keeps them.
    pub mesh: Arc<Mesh>,
    ca: Option<CertificateFile>,
    identity: Option<(CertificateFile, KeyFile)>,
    /// Indexed by whether the config verifies, then by its position in [`ALPN`]. Each is built on
    /// first use, since that may read the system's roots.
    configs: [[OnceLock<Option<Arc<ClientConfig>>>; ALPN.len()]; 2],
    /// The settings of the servers transports in use, by their digests.
    of_transports: Mutex<HashMap<u64, Arc<Self>>>,
}

/// The protocol to offer for HTTP/1, for HTTP/2 and on a TCP route.
const ALPN: [Option<&str>; 3] = [Some("http/1.1"), Some("h2"), None];

impl UpstreamTls {
    pub fn new(settings: &UpstreamSettings) -> Self {
        Self {
            id: fastrand::u64(..),
            mesh: Arc::default(),
            ca: settings.ca.clone(),
            identity: settings
                .client_cert
                .clone()
                .zip(settings.client_key.clone()),
            configs: Default::default(),
            of_transports: Mutex::default(),
        }
    }

    pub(crate) fn reconfigured(&self, settings: &UpstreamSettings) -> Self {
        Self {
            mesh: self.mesh.clone(),
            ..Self::new(settings)
        }
    }

    /// These settings, with the certificates of `transport` where it has any.
    pub(crate) fn with_transport(&self, transport: &ServersTransport) -> Arc<Self> {
        let identity = transport.client_certificate.as_ref();
        let new = || Self {
            id: self.id,
            mesh: self.mesh.clone(),
            ca: transport.ca.as_ref().or(self.ca.as_ref()).cloned(),
            identity: identity.or(self.identity.as_ref()).cloned(),
            configs: Default::default(),
            of_transports: Mutex::default(),
        };
        let mut known = self.of_transports.lock();
        let entry = known.entry(transport.tls_digest);
        entry.or_insert_with(|| Arc::new(new())).clone()
    }

    pub fn is_made_from(&self, settings: &UpstreamSettings) -> bool {
        let other = Self::new(settings);
        self.ca == other.ca && self.identity == other.identity
    }

    /// Returns `None` if the certificates cannot be used, and logs the cause.
    pub(crate) fn client_config(
        &self,
        verifies: bool,
        protocol: Protocol,
    ) -> Option<Arc<ClientConfig>> {
        let alpn = match protocol {
            Protocol::Tcp => 2,
            _ => usize::from(protocol.is_http2()),
        };
        let build = || {
            let built = self.build(verifies, ALPN[alpn]);
            let built = built
                .inspect_err(|cause| tracing::error!(%cause, "cannot set up TLS to instances"));
            built.ok().map(Arc::new)
        };
        self.configs[usize::from(verifies)][alpn]
            .get_or_init(build)
            .clone()
    }

    fn build(&self, verifies: bool, alpn: Option<&str>) -> anyhow::Result<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        let builder = if verifies {
            builder.with_root_certificates(self.roots())
        } else {
            let verifier = AcceptAnyCertificate(provider().signature_verification_algorithms);
            builder
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(verifier))
        };
        let mut config = match &self.identity {
            Some((chain, key)) => {
                let key =
                    PrivateKeyDer::try_from(key.der().to_vec()).map_err(anyhow::Error::msg)?;
                builder.with_client_auth_cert(certificates(chain), key)?
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = alpn.into_iter().map(Vec::from).collect();
        Ok(config)
    }

    fn roots(&self) -> RootCertStore {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca {
            Some(ca) => certificates(ca),
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            tracing::warn!("no CA is trusted, so no instance's certificate is: set upstream.ca");
        }
        roots
    }
}

fn certificates(file: &CertificateFile) -> Vec<CertificateDer<'static>> {
    file.der()
        .iter()
        .cloned()
        .map(CertificateDer::from)
        .collect()
}

/// The verifier for `tls-verify=false`. The instance must still hold the key of the certificate
/// that it presents.
#[derive(Debug)]
struct AcceptAnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AcceptAnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
