//! Mutual TLS in Consul Connect's mesh: tagway's leaf, and the check of an instance's SPIFFE name.
//!
//! All members of the mesh share its roots, so a trusted chain alone would let any of them answer
//! on a reused port. Each connection therefore gets a verifier for the one name that it expects.
//! Sessions are never resumed, since a resumed handshake checks no name and no intention.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use percent_encoding::percent_decode_str;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::SingleCertAndKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use tokio::sync::watch;
use x509_parser::extensions::GeneralName;

use super::{Certificate, provider};

/// How long a connection waits for the first leaf, while tagway starts.
const FIRST_LEAF_TIMEOUT: Duration = Duration::from_secs(2);

/// tagway's membership of the mesh. The control plane sets the credentials.
#[derive(Default)]
pub struct Mesh {
    membership: watch::Sender<Membership>,
    /// Rises with each change, so that connections made with older credentials are not reused.
    generation: AtomicU64,
}

#[derive(Default)]
enum Membership {
    #[default]
    NoLeaf,
    AwaitsFirstLeaf,
    Member(Arc<MeshCredentials>),
}

impl Mesh {
    /// Has connections wait briefly for the next call of [`Self::set`].
    pub fn expect_leaf(&self) {
        self.membership.send_replace(Membership::AwaitsFirstLeaf);
    }

    /// With `None`, no instance in the mesh can be reached.
    pub fn set(&self, credentials: Option<MeshCredentials>) {
        let member = credentials.map(|it| Membership::Member(Arc::new(it)));
        self.membership.send_replace(member.unwrap_or_default());
        self.generation.fetch_add(1, Ordering::Release);
    }

    /// The name and the expiry of the leaf in use.
    pub fn expiry(&self) -> Option<(String, i64)> {
        let leaf = &self.credentials()?.leaf;
        Some((leaf.name.clone(), leaf.expires))
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    pub(crate) fn credentials(&self) -> Option<Arc<MeshCredentials>> {
        match &*self.membership.borrow() {
            Membership::Member(credentials) => Some(credentials.clone()),
            _ => None,
        }
    }

    /// Whether there is a leaf. At a start, this waits briefly for the first.
    pub(crate) async fn has_leaf(&self) -> bool {
        let mut membership = self.membership.subscribe();
        let is_known = |it: &Membership| !matches!(it, Membership::AwaitsFirstLeaf);
        let known = async { membership.wait_for(is_known).await.is_ok() };
        tokio::time::timeout(FIRST_LEAF_TIMEOUT, known).await.ok();
        self.credentials().is_some()
    }
}

/// tagway's leaf, with the authorities that it trusts.
#[derive(Clone)]
pub struct MeshCredentials {
    leaf: Arc<Certificate>,
    own_name: SpiffeName,
    authorities: Arc<Authorities>,
    /// All of a connection's config but its verifier and its ALPN.
    template: ClientConfig,
}

#[derive(Debug)]
struct Authorities {
    roots: RootCertStore,
    /// For instances that do not send their whole chain.
    intermediates: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl MeshCredentials {
    /// `roots` and `intermediates` are in PEM.
    pub fn new(leaf: Arc<Certificate>, roots: &str, intermediates: &str) -> anyhow::Result<Self> {
        let own_name = SpiffeName::of(leaf.key.end_entity_cert()?);
        let own_name = own_name.context("the leaf has no SPIFFE name of a service")?;
        let mut authorities = Authorities {
            roots: RootCertStore::empty(),
            intermediates: certificates(intermediates).collect(),
            algorithms: provider().signature_verification_algorithms,
        };
        authorities
            .roots
            .add_parsable_certificates(certificates(roots));
        ensure!(!authorities.roots.is_empty(), "no root is a certificate");
        let mut template = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(authorities.roots.clone())
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(leaf.key.clone())));
        template.resumption = Resumption::disabled();
        Ok(Self {
            leaf,
            own_name,
            authorities: Arc::new(authorities),
            template,
        })
    }

    /// The config for one connection to `service`, and the name to send as SNI if it has a valid one.
    /// An empty `datacenter` stands for tagway's own.
    pub(crate) fn client_config(
        &self,
        service: &str,
        datacenter: &str,
        is_http2: bool,
    ) -> (Arc<ClientConfig>, Option<ServerName<'static>>) {
        let mut expected = self.own_name.clone();
        expected.service = service.to_owned();
        if !datacenter.is_empty() {
            expected.datacenter = datacenter.to_ascii_lowercase();
        }
        let server_name = ServerName::try_from(expected.server_name()).ok();
        let verifier = SpiffeVerifier {
            expected,
            authorities: self.authorities.clone(),
        };
        let mut config = self.template.clone();
        config
            .dangerous()
            .set_certificate_verifier(Arc::new(verifier));
        // A sidecar may agree to h2 although it only relays bytes to an HTTP/1 server.
        if is_http2 {
            config.alpn_protocols = vec![b"h2".to_vec()];
        }
        (Arc::new(config), server_name)
    }
}

fn certificates(pem: &str) -> impl Iterator<Item = CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).filter_map(Result::ok)
}

/// A service's identity: `spiffe://DOMAIN[/ap/PARTITION]/ns/NAMESPACE/dc/DATACENTER/svc/SERVICE`.
/// Only the service keeps its letter case.
#[derive(Debug, Clone, PartialEq, Eq)]
struct SpiffeName {
    trust_domain: String,
    partition: String,
    namespace: String,
    datacenter: String,
    service: String,
}

impl SpiffeName {
    const DEFAULT_PARTITION: &str = "default";

    /// The name in a certificate, which must have exactly one URI.
    fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
        let names = &parsed.subject_alternative_name().ok()??.value.general_names;
        let mut uris = names.iter().filter_map(|name| match name {
            GeneralName::URI(uri) => Some(*uri),
            _ => None,
        });
        let only = uris.next().filter(|_| uris.next().is_none())?;
        Self::parse(only)
    }

    fn parse(uri: &str) -> Option<Self> {
        let parts: Vec<_> = uri.strip_prefix("spiffe://")?.split('/').collect();
        let (trust_domain, partition, path) = match &parts[..] {
            [domain, "ap", partition, path @ ..] => (*domain, *partition, path),
            [domain, path @ ..] => (*domain, Self::DEFAULT_PARTITION, path),
            [] => return None,
        };
        let ["ns", namespace, "dc", datacenter, "svc", service] = path else {
            return None;
        };
        Some(Self {
            trust_domain: trust_domain.to_ascii_lowercase(),
            partition: partition.to_ascii_lowercase(),
            namespace: namespace.to_ascii_lowercase(),
            datacenter: datacenter.to_ascii_lowercase(),
            service: percent_decode_str(service).decode_utf8().ok()?.into_owned(),
        })
    }

    /// The SNI that Consul's own proxies send to this service.
    fn server_name(&self) -> String {
        let Self {
            trust_domain,
            partition,
            namespace,
            datacenter,
            service,
        } = self;
        if partition == Self::DEFAULT_PARTITION {
            format!("{service}.{namespace}.{datacenter}.internal.{trust_domain}")
        } else {
            format!("{service}.{namespace}.{partition}.{datacenter}.internal-v1.{trust_domain}")
        }
    }
}

/// Accepts a certificate that the mesh has issued for one name. Any other member of the mesh fails
/// with [`CertificateError::NotValidForName`].
#[derive(Debug)]
struct SpiffeVerifier {
    expected: SpiffeName,
    authorities: Arc<Authorities>,
}

impl ServerCertVerifier for SpiffeVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        sent: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let authorities = &*self.authorities;
        let intermediates = sent.iter().chain(&authorities.intermediates);
        let intermediates: Vec<_> = intermediates
            .map(|it| CertificateDer::from(it.as_ref()))
            .collect();
        verify_server_cert_signed_by_trust_anchor(
            &ParsedCertificate::try_from(leaf)?,
            &authorities.roots,
            &intermediates,
            now,
            authorities.algorithms.all,
        )?;
        let found = SpiffeName::of(leaf);
        if found.as_ref() != Some(&self.expected) {
            tracing::debug!(expected = ?self.expected, ?found, "an instance has another SPIFFE name");
            return Err(CertificateError::NotValidForName.into());
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.authorities.algorithms;
        verify_tls12_signature(message, certificate, signature, algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.authorities.algorithms;
        verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.authorities.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_of_a_name_counts() {
        let shop = SpiffeName::parse("spiffe://id.consul/ns/default/dc/dc1/svc/shop").unwrap();
        assert_eq!(shop.server_name(), "shop.default.dc1.internal.id.consul");
        let is_shop =
            |path: &str| SpiffeName::parse(&format!("spiffe://{path}")) == Some(shop.clone());
        assert!(is_shop("ID.consul/ap/default/ns/default/dc/DC1/svc/shop"));
        for other in [
            "other.consul/ns/default/dc/dc1/svc/shop",
            "id.consul/ap/team/ns/default/dc/dc1/svc/shop",
            "id.consul/ns/team/dc/dc1/svc/shop",
            "id.consul/ns/default/dc/dc2/svc/shop",
            "id.consul/ns/default/dc/dc1/svc/shop2",
            "id.consul/ns/default/dc/dc1/svc/Shop",
            "id.consul/ns/default/dc/dc1/svc/shop/more",
            "id.consul/agent/client/dc/dc1/id/shop",
            "",
        ] {
            assert!(!is_shop(other), "{other}");
        }
    }
}
