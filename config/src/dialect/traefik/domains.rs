//! Compiles a Traefik router's `tls.domains`, of which each entry orders one certificate.
//!
//! Anyone who can publish a router can write these, so `[acme]`'s `domains` and two limits bound
//! them.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::labels::{Fields, list, text};
use super::reader::{Router, SectionReader};
use crate::acme::{covers, parse_certificate_name};

/// Let's Encrypt puts no more names in one certificate.
const MAX_NAMES: usize = 100;
const MAX_CERTIFICATES: usize = 20;

impl SectionReader<'_> {
    /// Returns the names of each certificate to order, and notes what is left out.
    pub fn tls_domains(&mut self, router: &Router) -> Arc<[Vec<String>]> {
        let resolver = text(router.fields, "tls.certresolver").to_ascii_lowercase();
        let entries = entries(router.fields);
        if entries.len() > MAX_CERTIFICATES {
            let text = format!("only the first {MAX_CERTIFICATES} of tls.domains are ordered");
            self.parsed.note_unsupported(&router.tag, text);
        }
        let mut certificates = Vec::new();
        for index in entries.into_iter().take(MAX_CERTIFICATES) {
            let entry = format!("tls.domains[{index}]");
            let mut written = list(router.fields, &format!("{entry}.main"));
            written.extend(list(router.fields, &format!("{entry}.sans")));
            if written.len() > MAX_NAMES {
                let text = format!("{entry} is not ordered: it has more than {MAX_NAMES} names");
                self.parsed.note_unsupported(&router.tag, text);
                continue;
            }
            let mut names = Vec::new();
            for name in written {
                match self.orderable_name(name, &resolver) {
                    Ok(name) => names.push(name),
                    Err(cause) => {
                        let text = format!("tls.domains orders nothing for {name:?}: {cause}");
                        // With no CA at all, the certificates are meant to come from files.
                        if self.known.acme.is_none() && !name.contains('*') {
                            self.parsed.note_difference(&router.tag, text);
                        } else {
                            self.parsed.note_unsupported(&router.tag, text);
                        }
                    }
                }
            }
            if !names.is_empty() {
                certificates.push(without_redundant_names(&names));
            }
        }
        certificates.into()
    }

    fn orderable_name(&self, written: &str, resolver: &str) -> Result<String, &'static str> {
        let name = parse_certificate_name(written).ok_or("it is no host name or wildcard")?;
        // A tag that is checked without its config may name anything.
        if self.known.listeners.is_none() {
            return Ok(name);
        }
        let acme = self.known.acme.as_ref();
        let settings = acme.map(|acme| acme.resolvers.get(resolver).unwrap_or(acme));
        if name.starts_with('*') && settings.is_none_or(|it| it.dns.is_none()) {
            return Err("a wildcard needs [acme.dns], or a resolver with dnsChallenge");
        }
        let settings = settings.ok_or("the config file has no [acme]")?;
        if settings.allows(&name) || settings.wildcards.contains(&name) {
            Ok(name)
        } else {
            Err("it is not within the domains of [acme]")
        }
    }
}

/// The indexes of the router's `tls.domains[N]`.
fn entries(fields: &Fields) -> BTreeSet<usize> {
    let index = |key: &String| {
        let (index, _) = key.strip_prefix("tls.domains[")?.split_once(']')?;
        index.parse().ok()
    };
    fields.keys().filter_map(index).collect()
}

/// Drops repeats, and the hosts under one of the wildcards, for which Let's Encrypt refuses an
/// order. All names but the first are sorted, so that writing them in another order costs no new
/// certificate.
fn without_redundant_names(names: &[String]) -> Vec<String> {
    let mut kept = Vec::new();
    for name in names {
        let is_redundant = names.iter().any(|it| it != name && covers(it, name));
        if !is_redundant && !kept.contains(name) {
            kept.push(name.clone());
        }
    }
    if let Some(alternatives) = kept.get_mut(1..) {
        alternatives.sort();
    }
    kept
}
