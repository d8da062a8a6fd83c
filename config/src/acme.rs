//! The `[acme]` table, and the prefix under which ACME's private keys are stored.
//!
//! The proxy's certificate manager reads these settings. `domains` is an allow list, so that a tag
//! cannot make tagway order a certificate for just any host. A resolver is a further CA, for the
//! routes that name it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::address::is_host_name;
use crate::file::values::{DurationValue, List};
use crate::text::split_list;
use crate::{AcmeChallenge, AcmeDns, CertificateFile, ExternalAccount, Policy};

const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";

/// The settings for ordering certificates from an ACME CA, such as Let's Encrypt.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "AcmeTable")]
#[non_exhaustive]
pub struct AcmeSettings {
    /// The CA's directory URL, which is always `https://`.
    pub directory: String,
    /// The account's contact address.
    pub email: Option<String>,
    /// The account at the CA that the ACME account is bound to.
    pub eab: Option<ExternalAccount>,
    /// The CAs to trust for the directory's own certificate. `None` trusts the system's roots.
    pub ca: Option<CertificateFile>,
    /// The challenge for exact hosts, if one is configured. See [`AcmeChallenge::choose`].
    pub challenge: Option<AcmeChallenge>,
    /// How long before its expiry a certificate is renewed, if that is configured.
    pub renew_before: Option<Duration>,
    /// Traefik's `acme.json`, whose certificates are taken over.
    pub import: Option<PathBuf>,
    /// The name in lower case, if these are the settings of an `[acme.resolver.NAME]`.
    pub resolver: Option<String>,
    /// The wildcards to order, such as `*.example.com`, in lower case.
    pub wildcards: Vec<String>,
    /// How DNS-01 challenges are answered, if they can be.
    pub dns: Option<AcmeDns>,
    pub(crate) resolvers: BTreeMap<String, AcmeSettings>,
    domains: Vec<String>,
}

impl AcmeSettings {
    /// Whether `host`, in lower case, is one of the domains or lies under one. Without domains, a
    /// resolver allows every host.
    pub fn allows(&self, host: &str) -> bool {
        if self.domains.is_empty() {
            return self.resolver.is_some();
        }
        let mut rests = self
            .domains
            .iter()
            .filter_map(|domain| host.strip_suffix(domain));
        rests.any(|rest| rest.is_empty() || rest.ends_with('.'))
    }

    /// The settings that can order certificates: these if they have domains or wildcards, and each
    /// resolver's.
    pub fn authorities(&self) -> impl Iterator<Item = &Self> {
        let own = (!self.domains.is_empty() || !self.wildcards.is_empty()).then_some(self);
        own.into_iter().chain(self.resolvers.values())
    }

    /// The settings that order the certificate for `host`, whose route may name a resolver.
    pub fn authority_for(&self, host: &str, resolver: Option<&str>) -> Option<&Self> {
        let named = resolver.and_then(|name| self.resolvers.get(name));
        Some(named.unwrap_or(self)).filter(|settings| settings.allows(host))
    }

    /// Refuses settings that need DNS-01 but cannot answer it.
    fn check_dns(&self) -> Result<(), String> {
        let table = match &self.resolver {
            Some(name) => format!("acme.resolver.{name}"),
            None => "acme".to_owned(),
        };
        let advice = format!("[{table}.dns] with exec = \"PROGRAM\" or an rfc2136 table");
        if self.dns.is_some() {
            Ok(())
        } else if !self.wildcards.is_empty() {
            Err(format!(
                "wildcards are ordered by DNS-01, which needs {advice}"
            ))
        } else if self.challenge == Some(AcmeChallenge::Dns01) {
            Err(format!("challenge = \"dns-01\" needs {advice}"))
        } else {
            Ok(())
        }
    }
}

/// The `[acme]` table as it is written, before validation.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct AcmeTable {
    /// The CA's directory URL. The default is Let's Encrypt.
    directory: Option<String>,
    /// The account's contact address.
    email: Option<String>,
    /// The external account binding, for a CA that requires one.
    eab: Option<ExternalAccount>,
    /// Certificates are ordered only for these domains and the hosts under them.
    domains: List<String>,
    /// Wildcard certificates to order, such as `*.example.com`. They need `dns`.
    wildcards: List<String>,
    /// How the TXT records of DNS-01 challenges are set and checked.
    dns: Option<AcmeDns>,
    /// Must be `true`, to agree to the CA's terms.
    accept_terms: bool,
    /// A PEM file of the CAs to trust for the directory's own certificate.
    ca: Option<CertificateFile>,
    /// The challenge for exact hosts. The default is the first that can work of http-01, dns-01 and tls-alpn-01.
    challenge: Option<AcmeChallenge>,
    /// How long before its expiry a certificate is renewed.
    renew_before: Option<DurationValue>,
    /// Traefik's `acme.json`, whose certificates are taken over. It is never written.
    import: Option<PathBuf>,
    /// Further CAs by name, each for the routes that name it in `cert-resolver`.
    resolver: BTreeMap<String, ResolverTable>,
}

/// An `[acme.resolver.NAME]` table.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct ResolverTable {
    /// The CA's directory URL. The default is Let's Encrypt.
    directory: Option<String>,
    /// The account's contact address.
    email: Option<String>,
    /// The external account binding, for a CA that requires one.
    eab: Option<ExternalAccount>,
    /// A PEM file of the CAs to trust for the directory's own certificate.
    ca: Option<CertificateFile>,
    /// The challenge for exact hosts. The default is that of `[acme]`.
    challenge: Option<AcmeChallenge>,
    /// Traefik's `acme.json`, whose certificates for the resolver of this name are taken over.
    import: Option<PathBuf>,
    /// Wildcard certificates to order from this CA.
    wildcards: List<String>,
    /// How the TXT records of DNS-01 challenges are set and checked. The default is `[acme.dns]`.
    dns: Option<AcmeDns>,
}

impl TryFrom<AcmeTable> for AcmeSettings {
    type Error = String;

    fn try_from(table: AcmeTable) -> Result<Self, String> {
        let directory = parse_directory(table.directory.as_deref())?;
        let domains = table.domains.0.iter().flat_map(|item| split_list(item));
        let domains: Vec<_> = domains.map(parse_domain).collect::<Result<_, _>>()?;
        let wildcards = parse_wildcards(&table.wildcards)?;
        if domains.is_empty() && wildcards.is_empty() && table.resolver.is_empty() {
            return Err(
                "[acme] needs domains or wildcards, as in domains = [\"example.com\"]".into(),
            );
        }
        if !table.accept_terms {
            return Err("[acme] needs accept_terms = true, to agree to the CA's terms".into());
        }
        let renew_before = table.renew_before.map(|duration| duration.0);
        if renew_before.is_some_and(|duration| duration.is_zero()) {
            return Err("in [acme], renew_before must be above 0".into());
        }
        let mut resolvers = BTreeMap::new();
        for (name, resolver) in table.resolver {
            let name = name.trim().to_ascii_lowercase();
            let own_directory = parse_directory(resolver.directory.as_deref())?;
            // Tables with one directory share an account, and so its binding.
            let shared_eab = table.eab.clone().filter(|_| own_directory == directory);
            let settings = Self {
                directory: own_directory,
                eab: resolver.eab.or(shared_eab),
                email: resolver.email.as_deref().map(parse_email).transpose()?,
                ca: resolver.ca,
                challenge: resolver.challenge.or(table.challenge),
                renew_before,
                import: resolver.import,
                resolver: Some(name.clone()),
                wildcards: parse_wildcards(&resolver.wildcards)?,
                dns: resolver.dns.or_else(|| table.dns.clone()),
                resolvers: BTreeMap::new(),
                domains: domains.clone(),
            };
            resolvers.insert(name, settings);
        }
        let settings = Self {
            directory,
            email: table.email.as_deref().map(parse_email).transpose()?,
            eab: table.eab,
            ca: table.ca,
            challenge: table.challenge,
            renew_before,
            import: table.import,
            resolver: None,
            wildcards,
            dns: table.dns,
            resolvers,
            domains,
        };
        settings.authorities().try_for_each(Self::check_dns)?;
        Ok(settings)
    }
}

fn parse_directory(text: Option<&str>) -> Result<String, String> {
    let directory = text.map_or(LETS_ENCRYPT, str::trim);
    match directory.parse::<http::Uri>() {
        Ok(url) if url.scheme_str() == Some("https") => Ok(directory.to_owned()),
        _ => Err("in [acme], directory must be an https:// URL".into()),
    }
}

pub(crate) fn parse_email(text: &str) -> Result<String, String> {
    let email = text.trim();
    match email.split_once('@') {
        Some((_, host)) if is_host_name(host) => Ok(email.to_owned()),
        _ => Err(format!("in [acme], {email:?} is not an email address")),
    }
}

fn parse_domain(text: &str) -> Result<String, String> {
    if is_host_name(text) {
        Ok(text.trim_end_matches('.').to_ascii_lowercase())
    } else {
        Err(format!(
            "in [acme], {text:?} is not a domain: write one such as example.com, which covers its subdomains"
        ))
    }
}

fn parse_wildcards(written: &List<String>) -> Result<Vec<String>, String> {
    let parse = |text: &str| {
        let name = parse_certificate_name(text).filter(|name| name.starts_with('*'));
        name.ok_or_else(|| {
            format!("in [acme], {text:?} is not a wildcard: write one such as *.example.com")
        })
    };
    let items = written.0.iter().flat_map(|item| split_list(item));
    items.map(parse).collect()
}

/// Returns a host name or a wildcard as a certificate has it.
pub(crate) fn parse_certificate_name(text: &str) -> Option<String> {
    let text = text.trim();
    let domain = text.strip_prefix("*.").unwrap_or(text);
    let is_valid = is_host_name(domain) && domain.split('.').all(|label| label.len() < 64);
    is_valid.then(|| text.trim_end_matches('.').to_ascii_lowercase())
}

/// Whether a certificate for `name` is valid for `host`. A wildcard stands for one label.
pub(crate) fn covers(name: &str, host: &str) -> bool {
    match (name.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, parent))) => domain == parent,
        _ => name == host,
    }
}

/// Validates `--secret-prefix`, and returns it with a trailing slash. The prefix must not overlap
/// the policy's, or every reader of the policy would also fetch the private keys.
pub(crate) fn secret_prefix(typed: Option<&str>, kv_prefix: &str) -> Result<String, String> {
    let folder = |text: &str| format!("{}/", text.trim().trim_matches('/'));
    let (secret, policy) = (folder(typed.unwrap_or("tagway-secrets")), folder(kv_prefix));
    // Nomad allows only these characters in the path of a Variable.
    let fits = |c: char| c.is_ascii_alphanumeric() || "-_~".contains(c);
    let mut parts = secret.split_terminator('/');
    if secret.len() > 40 || !parts.all(|part| !part.is_empty() && part.chars().all(fits)) {
        return Err(
"--secret-prefix must be 1 to 39 letters, digits, -, _ and ~, in folders separated by /"
                .into(),
        );
    }
    let overlaps = match (policy.as_str(), secret.split_once('/')) {
        // With an empty policy prefix, each top-level folder is a service, and all its keys that
        // begin like a policy key are read.
        ("/", Some((_, rest))) => Policy::ALL_KEY_STARTS
            .iter()
            .any(|start| rest.starts_with(start)),
        _ => secret.starts_with(&policy) || policy.starts_with(&secret),
    };
    if overlaps {
        Err(format!(
            "--secret-prefix {secret:?} overlaps the policy under --kv-prefix {kv_prefix:?}, whose readers would get private keys"
        ))
    } else {
        Ok(secret)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_covers_itself_and_its_subdomains() {
        let table = "accept_terms = true\ndomains = ' Example.COM. , b.org'";
        let settings: AcmeSettings = toml::from_str(table).unwrap();
        for host in ["example.com", "a.b.example.com", "b.org"] {
            assert!(settings.allows(host), "{host}");
        }
        for host in ["badexample.com", "example.com.evil.org", "com", ""] {
            assert!(!settings.allows(host), "{host}");
        }
    }

    #[test]
    fn a_bad_table_names_the_cause() {
        for (table, cause) in [
            ("accept_terms = true", "needs domains"),
            ("domains = 'a.com'", "accept_terms"),
            ("domains = '*.a.com'", "covers its subdomains"),
            ("directory = 'http://ca.test'", "https://"),
            ("wildcards = 'a.com'", "not a wildcard"),
            ("wildcards = '*.*.a.com'", "not a wildcard"),
            ("wildcards = '*a.com'", "not a wildcard"),
            ("wildcards = '*.'", "not a wildcard"),
            ("accept_terms = true\nwildcards = '*.a.com'", "[acme.dns]"),
            (
                "accept_terms = true\nresolver.le.challenge = 'dns-01'",
                "[acme.resolver.le.dns]",
            ),
        ] {
            let error = toml::from_str::<AcmeSettings>(table).unwrap_err();
            assert!(error.message().contains(cause), "{error}");
        }
    }

    #[test]
    fn secrets_stay_apart_from_policy() {
        assert_eq!(secret_prefix(None, "tagway").unwrap(), "tagway-secrets/");
        assert_eq!(secret_prefix(Some(" /a/b "), "").unwrap(), "a/b/");
        for (secret, policy) in [
            ("", "tagway/"),
            (" / ", ""),
            ("a/../tagway", "tagway/"),
            ("tagway", "tagway/"),
            ("tagway/keys", "/tagway"),
            ("keys", "keys/acme"),
            ("keys/split", ""),
        ] {
            assert!(secret_prefix(Some(secret), policy).is_err(), "{secret}");
        }
    }
}
