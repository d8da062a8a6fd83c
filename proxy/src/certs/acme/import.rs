//! Reads the certificates in Traefik's `acme.json`, so that a switch to tagway orders none.
//!
//! The file is never written. It is read again when it changes, since Traefik may still be running.
//! No message here quotes a key.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;
use tagway_config::AcmeSettings;
use tagway_engine::tls::Certificate;

use super::host::{PemPair, dns_names};
use crate::certs::files::FileStamp;

const MAX_FILE_LEN: u64 = 64 << 20;

/// One certificate from a file.
pub struct Imported {
    pub pair: PemPair,
    pub certificate: Arc<Certificate>,
}

/// One resolver's part of a file, as it was last read.
#[derive(Default)]
struct Section {
    stamp: Option<FileStamp>,
    certificates: Vec<Imported>,
    errors: Vec<String>,
}

/// The certificates that the tables of one directory import.
#[derive(Default)]
pub struct Imports {
    /// The sections by file and resolver. With no resolver, the section is the whole file.
    sections: BTreeMap<(PathBuf, Option<String>), Section>,
    /// The newest certificate for each name, which may be a wildcard.
    by_name: BTreeMap<String, (PemPair, Arc<Certificate>)>,
}

impl Imports {
    /// Reads the files that have changed.
    pub fn refresh(&mut self, tables: &[&AcmeSettings]) {
        let source = |table: &&AcmeSettings| Some((table.import.clone()?, table.resolver.clone()));
        let sources: Vec<_> = tables.iter().filter_map(source).collect();
        let before = self.sections.len();
        self.sections.retain(|source, _| sources.contains(source));
        let mut changed = self.sections.len() != before;
        for source in sources {
            let section = self.sections.entry(source.clone()).or_default();
            changed |= section.refresh(&source.0, source.1.as_deref());
        }
        if changed {
            self.index();
        }
    }

    fn index(&mut self) {
        let sections = self.sections.values();
        let mut all: Vec<_> = sections.flat_map(|it| &it.certificates).collect();
        all.sort_by_key(|imported| imported.certificate.expires);
        self.by_name.clear();
        for Imported { pair, certificate } in all {
            for name in &certificate.hosts {
                let entry = (pair.clone(), certificate.clone());
                self.by_name.insert(name.clone(), entry);
            }
        }
    }

    /// Each name, with its newest certificate.
    pub fn names(&self) -> impl Iterator<Item = (&String, &Arc<Certificate>)> {
        self.by_name.iter().map(|(name, entry)| (name, &entry.1))
    }

    /// The certificate that lasts longest among those that cover all the hosts in `name`.
    pub fn covering(&self, name: &str) -> Option<&(PemPair, Arc<Certificate>)> {
        let wildcards = dns_names(name).filter_map(Certificate::wildcard_for);
        let names = wildcards.chain(dns_names(name).map(str::to_owned));
        let found = names
            .filter_map(|name| self.by_name.get(&name))
            .filter(|(_, certificate)| dns_names(name).all(|host| certificate.covers(host)));
        found.max_by_key(|(_, certificate)| certificate.expires)
    }

    pub fn errors(&self) -> impl Iterator<Item = &String> {
        self.sections.values().flat_map(|section| &section.errors)
    }
}

impl Section {
    /// Reads the file if it has changed, and returns whether it has. The old certificates stay
    /// while the file is missing, empty or damaged.
    fn refresh(&mut self, file: &Path, resolver: Option<&str>) -> bool {
        let stamp = FileStamp::of(file);
        if stamp == self.stamp {
            return false;
        }
        self.errors.clear();
        let entries = match stamp {
            Some(_) => read_entries(file, resolver),
            None => Ok(Vec::new()),
        };
        self.stamp = stamp;
        let file = file.display();
        let entries = entries.unwrap_or_else(|cause| {
            let error = format!("no certificate is imported from {file}: {cause:#}");
            self.errors.push(error);
            Vec::new()
        });
        if !entries.is_empty() {
            self.certificates.clear();
        }
        for entry in &entries {
            let domain = field(field(entry, "domain"), "main").as_str();
            let domain = domain.unwrap_or_default();
            match parse_entry(domain, entry) {
                Ok(imported) => self.certificates.push(imported),
                Err(cause) => self.errors.push(format!(
                    "the certificate for {domain:?} in {file} is not imported: {cause:#}"
                )),
            }
        }
        let count = self.certificates.len();
        tracing::info!(%file, resolver, count, "certificates imported");
        true
    }
}

/// Returns the entries of `Certificates` under `resolver`, or under every resolver.
fn read_entries(file: &Path, resolver: Option<&str>) -> anyhow::Result<Vec<Value>> {
    // Opening a named pipe would block forever.
    ensure!(file.is_file(), "it is not a file");
    let mut text = String::new();
    let mut limited = File::open(file)?.take(MAX_FILE_LEN + 1);
    limited.read_to_string(&mut text)?;
    ensure!(
        text.len() as u64 <= MAX_FILE_LEN,
        "it is larger than the limit of 64 MiB"
    );
    let text = text.trim_start_matches('\u{feff}').trim();
    if text.is_empty() {
        return Ok(Vec::new());
    }
    let document: Value = serde_json::from_str(text).context("it is not JSON")?;
    let resolvers = document.as_object();
    let resolvers = resolvers.filter(|_| !field(&document, "certificates").is_array());
    let resolvers = resolvers.context("it is not in the format of Traefik 2 or 3")?;
    let entries = resolvers
        .iter()
        .filter(|(name, _)| resolver.is_none_or(|wanted| name.eq_ignore_ascii_case(wanted)))
        .filter_map(|(_, section)| field(section, "certificates").as_array())
        .flatten();
    Ok(entries.cloned().collect())
}

fn parse_entry(domain: &str, entry: &Value) -> anyhow::Result<Imported> {
    let decoded = |name: &str| {
        let bytes = STANDARD.decode(field(entry, name).as_str()?.trim()).ok()?;
        String::from_utf8(bytes).ok()
    };
    let pair = PemPair {
        chain: decoded("certificate").context("its chain is not in base64")?,
        key: decoded("key").context("its key is not in base64")?,
    };
    let certificate = Certificate::from_pem(&format!("acme/{domain}"), &pair.chain, &pair.key)?;
    Ok(Imported {
        pair,
        certificate: certificate.into(),
    })
}

/// A field of an object, in any letter case. It is null if there is none.
fn field<'a>(object: &'a Value, name: &str) -> &'a Value {
    let mut fields = object.as_object().into_iter().flatten();
    let found = fields.find(|(key, _)| key.eq_ignore_ascii_case(name));
    found.map_or(&Value::Null, |(_, value)| value)
}
