//! Builds the rustls configs for one set of TLS options.
//!
//! The control plane passes new options to `Tls::accept` when the config or a CA file changes.

use std::sync::Arc;

use anyhow::{Context, ensure};
use quinn::crypto::rustls::QuicServerConfig;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::ring::Ticketer;
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::{TLS12, TLS13};
use rustls::{
    DigitallySignedStruct, DistinguishedName, RootCertStore, ServerConfig, SignatureScheme,
};
use tagway_config::{ClientPolicy, TlsOptions, TlsVersion};

use super::certificate::read_certificates;
use super::{CertResolver, provider};

const HTTP_PROTOCOLS: [&str; 3] = ["h2", "http/1.1", "http/1.0"];

/// A set of options, with one config for each kind of route. The configs differ only in ALPN.
pub(super) struct Acceptor {
    pub name: String,
    pub options: Arc<TlsOptions>,
    pub http: Arc<ServerConfig>,
    /// Offers no protocol unless the options list some, since only the instance knows what it
    /// speaks.
    pub tcp: Arc<ServerConfig>,
    /// `None` if the options rule out HTTP/3.
    pub quic: Option<Arc<dyn quinn::crypto::ServerConfig>>,
}

impl Acceptor {
    /// Each acceptor has its own session cache and ticket keys, so that no session can be resumed
    /// under other options than it began with.
    pub fn new(
        name: &str,
        options: &Arc<TlsOptions>,
        certificates: Arc<CertResolver>,
    ) -> anyhow::Result<Self> {
        ensure!(!options.shut, "they are shut");
        let versions = [(TlsVersion::V1_3, &TLS13), (TlsVersion::V1_2, &TLS12)];
        let versions: Vec<_> = versions
            .into_iter()
            .filter_map(|(version, protocol)| options.allows_version(version).then_some(protocol))
            .collect();
        let resolver = Resolver {
            certificates,
            is_strict: options.sni_strict,
        };
        let mut tcp = ServerConfig::builder_with_provider(restricted_provider(options).into())
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(verifier(options)?)
            .with_cert_resolver(Arc::new(resolver));
        tcp.ticketer = Ticketer::new()?;
        let listed = options.alpn.iter().flatten();
        tcp.alpn_protocols = listed.map(|name| name.as_bytes().to_vec()).collect();
        let mut http = tcp.clone();
        if options.alpn.is_none() {
            http.alpn_protocols = HTTP_PROTOCOLS.map(Vec::from).into();
        }
        Ok(Self {
            name: name.to_owned(),
            options: options.clone(),
            quic: quic_config(options, &http)?,
            http: http.into(),
            tcp: tcp.into(),
        })
    }
}

/// QUIC needs TLS 1.3. Options whose `alpn` keeps clients off HTTP/2 keep them off HTTP/3 too.
fn quic_config(
    options: &TlsOptions,
    http: &ServerConfig,
) -> anyhow::Result<Option<Arc<dyn quinn::crypto::ServerConfig>>> {
    let is_multiplexed = |protocol: &Vec<u8>| protocol == b"h2" || protocol == b"h3";
    let offers_multiplexing = http.alpn_protocols.iter().any(is_multiplexed);
    if !options.allows_version(TlsVersion::V1_3) || !offers_multiplexing {
        return Ok(None);
    }
    let mut quic = http.clone();
    quic.alpn_protocols = vec![b"h3".to_vec()];
    Ok(Some(Arc::new(QuicServerConfig::try_from(quic)?)))
}

/// The provider, with only the cipher suites and curves that the options allow.
fn restricted_provider(options: &TlsOptions) -> CryptoProvider {
    let allows = |listed: &[String], name: Option<&str>| {
        let name = name.unwrap_or_default();
        listed.is_empty() || listed.iter().any(|it| it.trim().eq_ignore_ascii_case(name))
    };
    let mut provider = CryptoProvider::clone(&provider());
    provider.cipher_suites.retain(|suite| {
        suite.tls13().is_some() || allows(&options.cipher_suites, suite.suite().as_str())
    });
    provider
        .kx_groups
        .retain(|group| allows(&options.curves, group.name().as_str()));
    provider
}

fn verifier(options: &TlsOptions) -> anyhow::Result<Arc<dyn ClientCertVerifier>> {
    let policy = options.client_policy();
    if policy == ClientPolicy::None {
        return Ok(WebPkiClientVerifier::no_client_auth());
    }
    let mut roots = RootCertStore::empty();
    for source in &options.client_ca {
        for certificate in read_certificates(source)? {
            roots
                .add(certificate)
                .with_context(|| format!("{source} holds a bad certificate"))?;
        }
    }
    if !policy.verifies() {
        return Ok(Arc::new(AnyCertificate {
            is_required: policy.requires(),
            hints: roots.subjects(),
            algorithms: provider().signature_verification_algorithms,
        }));
    }
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
    if policy.requires() {
        Ok(verifier.build()?)
    } else {
        Ok(verifier.allow_unauthenticated().build()?)
    }
}

/// Picks from the shared certificates. A strict resolver has no default.
#[derive(Debug)]
struct Resolver {
    certificates: Arc<CertResolver>,
    is_strict: bool,
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.certificates.resolve(&hello, self.is_strict)
    }
}

/// Accepts a client's certificate whoever signed it. The client must still hold its key.
#[derive(Debug)]
struct AnyCertificate {
    is_required: bool,
    /// The CAs that are named to the client, to help it choose a certificate.
    hints: Vec<DistinguishedName>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCertVerifier for AnyCertificate {
    fn client_auth_mandatory(&self) -> bool {
        self.is_required
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
