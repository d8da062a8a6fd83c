//! Config values that name a PEM file of certificates or a private key.
//!
//! The file is read and checked while the config is parsed, so that a bad file is a config error.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use serde::Deserialize;

const MAX_FILE_LEN: u64 = 4 << 20;
const PEM_START: &str = "-----BEGIN";

/// One or more well-formed certificates, in DER.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "PathBuf")]
pub struct CertificateFile(Vec<Vec<u8>>);

impl CertificateFile {
    /// The certificates in DER, in the order of the file.
    pub fn der(&self) -> &[Vec<u8>] {
        &self.0
    }

    /// Checks that `key` belongs to the first certificate.
    pub(crate) fn check_key(&self, key: &KeyFile) -> Result<(), String> {
        let chain = self.0.iter().cloned().map(CertificateDer::from).collect();
        let key = PrivateKeyDer::try_from(key.0.clone())?;
        #[allow(deprecated, reason = "ring is the provider that Pingora uses")]
        let provider = rustls::crypto::ring::default_provider();
        CertifiedKey::from_der(chain, key, &provider)
            .map(drop)
            .map_err(|cause| cause.to_string())
    }
}

impl TryFrom<PathBuf> for CertificateFile {
    type Error = String;

    fn try_from(path: PathBuf) -> Result<Self, String> {
        Self::from_pem(&read(&path)?, &path)
    }
}

impl CertificateFile {
    /// Reads a value of Traefik's, which is a file's path or the file's content.
    pub(crate) fn from_path_or_pem(value: &str) -> Result<Self, String> {
        if value.contains(PEM_START) {
            return Self::from_pem(value.as_bytes(), Path::new("the value"));
        }
        PathBuf::from(value).try_into()
    }

    pub(crate) fn joined(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    fn from_pem(pem: &[u8], path: &Path) -> Result<Self, String> {
        let is_sound = |der: &CertificateDer| {
            RootCertStore::empty().add(der.clone()).is_ok()
                && x509_parser::parse_x509_certificate(der).is_ok()
        };
        let certificates = CertificateDer::pem_slice_iter(pem)
            .map(|der| der.ok().filter(is_sound).map(|der| der.to_vec()))
            .collect::<Option<Vec<_>>>()
            .ok_or_else(|| format!("{} holds a damaged certificate", path.display()))?;
        if certificates.is_empty() {
            return Err(format!("{} holds no PEM certificate", path.display()));
        }
        Ok(Self(certificates))
    }
}

/// A private key, in DER.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "PathBuf")]
pub struct KeyFile(Vec<u8>);

impl KeyFile {
    pub fn der(&self) -> &[u8] {
        &self.0
    }
}

impl TryFrom<PathBuf> for KeyFile {
    type Error = String;

    fn try_from(path: PathBuf) -> Result<Self, String> {
        Self::from_pem(&read(&path)?, &path)
    }
}

impl KeyFile {
    /// Reads a value of Traefik's, which is a file's path or the file's content.
    pub(crate) fn from_path_or_pem(value: &str) -> Result<Self, String> {
        if value.contains(PEM_START) {
            return Self::from_pem(value.as_bytes(), Path::new("the value"));
        }
        PathBuf::from(value).try_into()
    }

    fn from_pem(pem: &[u8], path: &Path) -> Result<Self, String> {
        // The parser's own message may quote a line of the key.
        PrivateKeyDer::from_pem_slice(pem)
            .map(|key| Self(key.secret_der().to_vec()))
            .map_err(|_| format!("{} holds no unencrypted PEM private key", path.display()))
    }
}

impl fmt::Debug for KeyFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("KeyFile(..)")
    }
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>, String> {
    let name = path.display();
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes))
        .map_err(|cause| format!("cannot read {name}: {cause}"))?;
    if bytes.len() as u64 > MAX_FILE_LEN {
        return Err(format!("{name} is larger than the limit of 4 MiB"));
    }
    Ok(bytes)
}
