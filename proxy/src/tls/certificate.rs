//! One certificate with its key. No error here quotes a file, since any may hold a key.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::extensions::GeneralName;

const MAX_FILE_LEN: u64 = 1 << 20;

#[derive(Debug)]
pub struct Certificate {
    /// Its name in the folder.
    pub name: String,
    /// In lower case. Some may begin with `*.`.
    pub hosts: Vec<String>,
    /// In Unix time.
    pub expires: i64,
    pub key: Arc<CertifiedKey>,
}

impl Certificate {
    pub fn load(name: &str, chain_file: &Path, key_file: &Path) -> anyhow::Result<Self> {
        let chain = read_certificates(chain_file)?;
        let (chain_name, key_name) = (chain_file.display(), key_file.display());
        let key = PrivateKeyDer::from_pem_slice(&read(key_file)?)
            .map_err(|_| anyhow!("{key_name} holds no whole, unencrypted key in PEM"))?;
        let malformed = || anyhow!("the first certificate in {chain_name} is malformed");
        let (_, leaf) = x509_parser::parse_x509_certificate(&chain[0]).map_err(|_| malformed())?;
        let names = leaf.subject_alternative_name().map_err(|_| malformed())?;
        let hosts = (names.iter().flat_map(|names| &names.value.general_names))
            .filter_map(|name| match name {
                GeneralName::DNSName(host) => Some(host.to_ascii_lowercase()),
                _ => None,
            })
            .collect();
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
            expires,
            key: Arc::new(key),
        })
    }
}

/// At least one.
pub fn read_certificates(file: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(file)?).collect();
    (all.ok().filter(|all| !all.is_empty())).with_context(|| {
        format!(
            "{} is cut short, or holds no certificate in PEM",
            file.display()
        )
    })
}

fn read(file: &Path) -> anyhow::Result<Vec<u8>> {
    let (name, mut bytes) = (file.display(), Vec::new());
    // Opening a pipe would wait for ever.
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
