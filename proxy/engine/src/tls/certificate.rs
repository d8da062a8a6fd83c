//! Loads one certificate chain with its private key.
//!
//! No error message here quotes a file's contents, since any file may hold a key.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::sign::CertifiedKey;
use tagway_config::PemSource;
use x509_parser::extensions::{GeneralName, ParsedExtension};
use x509_parser::parse_x509_certificate;

const MAX_FILE_LEN: u64 = 1 << 20;

/// A certificate chain that is ready to serve.
#[derive(Debug)]
pub struct Certificate {
    /// The certificate's name in its folder, its file if the config lists it, or `acme/HOST`.
    pub name: String,
    /// The DNS names that it covers, in lower case. A name may begin with `*.`.
    pub hosts: Vec<String>,
    /// The common name of its subject, in lower case.
    pub common_name: Option<String>,
    /// The serial number, in lower-case hexadecimal.
    pub serial: String,
    /// The start of the validity period, in Unix time. `expires` is its end.
    pub begins: i64,
    pub expires: i64,
    pub key: Arc<CertifiedKey>,
}

impl Certificate {
    /// The name of the certificate for clients that match no other.
    pub const DEFAULT_NAME: &str = "default";

    pub fn load(name: &str, chain: &PemSource, key: &PemSource) -> anyhow::Result<Self> {
        let origin = [chain, key].map(PemSource::to_string);
        Self::new(name, read_certificates(chain)?, &read(key)?, origin)
    }

    /// The wildcard that covers `host`. It stands for one label.
    pub fn wildcard_for(host: &str) -> Option<String> {
        Some(format!("*.{}", host.split_once('.')?.1))
    }

    /// Whether the certificate names `host`, or has a wildcard for it.
    pub fn covers(&self, host: &str) -> bool {
        let wildcard = Self::wildcard_for(host);
        let mut names = self.hosts.iter();
        names.any(|name| name == host || Some(name) == wildcard.as_ref())
    }

    pub fn is_valid_at(&self, time: i64) -> bool {
        (self.begins..=self.expires).contains(&time)
    }

    /// False if the extended key usage rules out TLS servers, so that clients would refuse it.
    pub fn is_for_servers(&self) -> bool {
        let Some(Ok((_, leaf))) = self.key.cert.first().map(|it| parse_x509_certificate(it)) else {
            return false;
        };
        let usage = leaf.extended_key_usage().ok().flatten();
        usage.is_none_or(|usage| usage.value.server_auth || usage.value.any)
    }

    /// The name by which ACME's renewal information knows the certificate (RFC 9773, section 4.1).
    /// `None` if it has no authority key identifier.
    pub fn renewal_id(&self) -> Option<String> {
        let (_, leaf) = parse_x509_certificate(self.key.cert.first()?).ok()?;
        let mut extensions = leaf.iter_extensions();
        let authority = extensions.find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::AuthorityKeyIdentifier(it) => it.key_identifier.as_ref(),
            _ => None,
        })?;
        let parts = [authority.0, leaf.raw_serial()];
        Some(parts.map(|it| BASE64_URL_SAFE_NO_PAD.encode(it)).join("."))
    }

    pub fn from_pem(name: &str, chain: &str, key: &str) -> anyhow::Result<Self> {
        let chain = parse_certificates(chain.as_bytes()).context("the chain is not in PEM")?;
        let origin = ["the chain", "the record"].map(str::to_owned);
        Self::new(name, chain, key.as_bytes(), origin)
    }

    /// `chain` must not be empty. `chain_name` and `key_name` are used in error messages.
    fn new(
        name: &str,
        chain: Vec<CertificateDer<'static>>,
        key: &[u8],
        [chain_name, key_name]: [String; 2],
    ) -> anyhow::Result<Self> {
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| anyhow!("{key_name} holds no whole, unencrypted key in PEM"))?;
        let malformed = || anyhow!("the first certificate in {chain_name} is malformed");
        let (_, leaf) = parse_x509_certificate(&chain[0]).map_err(|_| malformed())?;
        let names = leaf.subject_alternative_name().map_err(|_| malformed())?;
        let hosts = names
            .iter()
            .flat_map(|names| &names.value.general_names)
            .filter_map(|name| match name {
                GeneralName::DNSName(host) => Some(host.to_ascii_lowercase()),
                _ => None,
            })
            .collect();
        let common_name = leaf.subject().iter_common_name().last();
        let common_name = common_name.and_then(|it| Some(it.as_str().ok()?.to_ascii_lowercase()));
        let digits = 2 * leaf.serial.to_bytes_be().len();
        let serial = format!("{:0digits$x}", leaf.serial);
        let begins = leaf.validity().not_before.timestamp();
        let expires = leaf.validity().not_after.timestamp();
        let key = CertifiedKey::from_der(chain, key, &super::provider());
        let key = key.map_err(|cause| match cause {
            rustls::Error::InconsistentKeys(_) => {
                anyhow!(
                    "the key in {key_name} does not match the first certificate in {chain_name}"
                )
            }
            cause => anyhow!("{chain_name} and its key cannot be used: {cause}"),
        })?;
        Ok(Self {
            name: name.to_owned(),
            hosts,
            common_name,
            serial,
            begins,
            expires,
            key: Arc::new(key),
        })
    }
}

/// The current Unix time, for comparing with a certificate's validity period.
pub fn now() -> i64 {
    UnixTime::now().as_secs().cast_signed()
}

/// Reads PEM text, which must hold at least one certificate.
pub fn read_certificates(source: &PemSource) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    parse_certificates(&read(source)?)
        .with_context(|| format!("{source} is cut short, or holds no certificate in PEM"))
}

fn parse_certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    all.ok().filter(|all| !all.is_empty())
}

fn read(source: &PemSource) -> anyhow::Result<Vec<u8>> {
    let file = match source {
        PemSource::File(file) => file,
        PemSource::Inline(text) => return Ok(text.as_bytes().to_vec()),
    };
    let (name, mut bytes) = (file.display(), Vec::new());
    // Opening a named pipe would block forever.
    ensure!(file.is_file(), "{name} is missing, or is not a file");
    File::open(file)
        .and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_LEN,
        "{name} is larger than the limit of 1 MiB"
    );
    Ok(bytes)
}
