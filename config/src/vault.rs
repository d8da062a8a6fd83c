//! The `[vault]` table: certificates from Vault's KV store and from its PKI engine.
//!
//! `domains` is an allow list, so that a tag cannot have a certificate issued for just any host.
//! What the table does not say about the connection comes from the `VAULT_*` variables.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::address::is_host_name;
use crate::file::values::{DurationValue, List};
use crate::text::split_list;

const DEFAULT_REFRESH: Duration = Duration::from_secs(3);
const SECOND: Duration = Duration::from_secs(1);
/// The entry of `domains` that leaves the choice of hosts to the role in Vault.
pub(crate) const ANY_DOMAIN: &str = "*";

/// The settings for certificates from Vault. No path here has a slash at either end.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "VaultTable")]
#[non_exhaustive]
pub struct VaultSettings {
    /// The KV folders whose secrets are certificates.
    pub kv: Vec<String>,
    /// The time between two reads of `kv`.
    pub refresh: Duration,
    /// The path that issues certificates, as `MOUNT/issue/ROLE`.
    pub pki: Option<String>,
    /// The lifetime to ask for. `None` takes the role's.
    pub ttl: Option<Duration>,
    /// How long before its expiry an issued certificate is renewed, if that is configured.
    pub renew_before: Option<Duration>,
    #[schemars(skip)]
    pub access: VaultAccess,
    domains: Vec<String>,
}

/// How tagway reaches Vault and identifies itself, where that differs from the `VAULT_*` variables.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct VaultAccess {
    pub address: Option<String>,
    pub namespace: Option<String>,
    pub ca: Option<String>,
    /// Whether a standby may send tagway, and so its token, to another address.
    pub follow_redirects: bool,
    /// `None` leaves it to the variables.
    pub auth: Option<VaultAuth>,
}

/// Where the token comes from.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum VaultAuth {
    TokenFile(PathBuf),
    /// The name of an environment variable.
    TokenVariable(String),
    /// A login at `auth/MOUNT/login`, with the JWT in `file`.
    Jwt {
        mount: String,
        role: String,
        file: PathBuf,
    },
}

impl VaultSettings {
    /// Whether the PKI engine is to issue for `host`, which is in lower case.
    pub fn issues_for(&self, host: &str) -> bool {
        let is_within = |domain: &String| {
            let rest = host.strip_suffix(domain.as_str());
            domain == ANY_DOMAIN || rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        let is_name = is_host_name(host) && host.parse::<IpAddr>().is_err();
        self.pki.is_some() && is_name && self.domains.iter().any(is_within)
    }
}

/// The `[vault]` table as it is written, before validation.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct VaultTable {
    /// A KV folder, such as `secret/tagway/certs`. Each secret in it has the fields `cert` and `key`.
    kv: List<String>,
    /// The time between two reads of `kv`. The default is 3s.
    refresh: Option<DurationValue>,
    /// The path that issues certificates for the hosts of routes, as `MOUNT/issue/ROLE`.
    pki: Option<String>,
    /// `pki` issues only for these domains and the hosts under them. `*` leaves that to the role.
    domains: List<String>,
    /// The lifetime to ask `pki` for. The default is the role's.
    ttl: Option<DurationValue>,
    /// How long before its expiry a certificate from `pki` is renewed.
    renew_before: Option<DurationValue>,
    /// Vault's URL, in place of `VAULT_ADDR`.
    address: Option<String>,
    /// The namespace, in place of `VAULT_NAMESPACE`.
    namespace: Option<String>,
    /// A PEM file of the CAs to trust for Vault's own certificate, in place of `VAULT_CACERT`.
    ca: Option<String>,
    /// Whether a standby may redirect tagway, with its token, to another address.
    follow_redirects: bool,
    /// A file that holds the token. It is read again when it changes.
    token_file: Option<PathBuf>,
    /// The environment variable that holds the token, in place of `VAULT_TOKEN`.
    token_variable: Option<String>,
    /// A file that holds a JWT to log in with, such as a Nomad workload identity.
    jwt_file: Option<PathBuf>,
    /// The role to log in as, with `jwt_file`.
    role: Option<String>,
    /// Where the JWT auth method is mounted. The default is `jwt`.
    auth_path: Option<String>,
}

impl TryFrom<VaultTable> for VaultSettings {
    type Error = String;

    fn try_from(table: VaultTable) -> Result<Self, String> {
        let mut kv = Vec::new();
        for text in &table.kv.0 {
            let path = parse_path("kv", text)?;
            if !kv.contains(&path) {
                kv.push(path);
            }
        }
        let pki = table.pki.as_deref().map(parse_issue_path).transpose()?;
        if kv.is_empty() && pki.is_none() {
            return Err("[vault] needs kv = \"PATH\", or pki = \"MOUNT/issue/ROLE\"".into());
        }
        let domains = table.domains.0.iter().flat_map(|item| split_list(item));
        let domains: Vec<_> = domains.map(parse_domain).collect::<Result<_, _>>()?;
        if pki.is_some() && domains.is_empty() {
            return Err("in [vault], pki needs domains, as in domains = [\"example.com\"]".into());
        }
        let address = non_blank(table.address.as_deref());
        if address.as_ref().is_some_and(|it| it.contains(['@', '?'])) {
            return Err("in [vault], address must hold no password and no query".into());
        }
        Ok(Self {
            kv,
            refresh: at_least_a_second("refresh", table.refresh)?.unwrap_or(DEFAULT_REFRESH),
            pki,
            ttl: at_least_a_second("ttl", table.ttl)?,
            renew_before: at_least_a_second("renew_before", table.renew_before)?,
            access: VaultAccess {
                address,
                namespace: non_blank(table.namespace.as_deref()),
                ca: non_blank(table.ca.as_deref()),
                follow_redirects: table.follow_redirects,
                auth: table.auth()?,
            },
            domains,
        })
    }
}

impl VaultTable {
    fn auth(&self) -> Result<Option<VaultAuth>, String> {
        let variable = non_blank(self.token_variable.as_deref());
        let mut given = Vec::from_iter(variable.map(VaultAuth::TokenVariable));
        given.extend(self.token_file.clone().map(VaultAuth::TokenFile));
        match (self.jwt_file.clone(), non_blank(self.role.as_deref())) {
            (Some(file), Some(role)) => {
                let path = parse_path("auth_path", self.auth_path.as_deref().unwrap_or("jwt"))?;
                let mount = path.strip_prefix("auth/").unwrap_or(&path).to_owned();
                given.push(VaultAuth::Jwt { mount, role, file });
            }
            (None, None) if self.auth_path.is_none() => {}
            _ => return Err("in [vault], a login needs both role and jwt_file".into()),
        }
        if given.len() > 1 {
            return Err(
                "in [vault], set only one of token_file, token_variable and jwt_file".into(),
            );
        }
        Ok(given.pop())
    }
}

fn non_blank(text: Option<&str>) -> Option<String> {
    Some(text?.trim().to_owned()).filter(|text| !text.is_empty())
}

fn at_least_a_second(key: &str, value: Option<DurationValue>) -> Result<Option<Duration>, String> {
    match value {
        Some(DurationValue(span)) if span < SECOND => {
            Err(format!("in [vault], {key} must be at least 1s"))
        }
        value => Ok(value.map(|it| it.0)),
    }
}

/// Returns the path without its spare slashes.
fn parse_path(key: &str, text: &str) -> Result<String, String> {
    let parts = Vec::from_iter(text.trim().split('/').filter(|part| !part.is_empty()));
    let is_odd = |part: &&str| matches!(*part, "." | "..") || part.contains(char::is_control);
    if parts.is_empty() || parts.iter().any(is_odd) || text.contains("://") {
        return Err(format!(
            "in [vault], {key} must be a path in Vault that begins with its mount"
        ));
    }
    Ok(parts.join("/"))
}

fn parse_issue_path(text: &str) -> Result<String, String> {
    let path = parse_path("pki", text)?;
    if !matches!(Vec::from_iter(path.split('/'))[..], [_, .., "issue", _]) {
        return Err(format!(
            "in [vault], pki must be MOUNT/issue/ROLE, such as pki/issue/web, and not {path:?}"
        ));
    }
    Ok(path)
}

fn parse_domain(text: &str) -> Result<String, String> {
    if text != ANY_DOMAIN && !is_host_name(text) {
        return Err(format!(
            "in [vault], {text:?} is not a domain: write one such as example.com, which covers its subdomains"
        ));
    }
    Ok(text.trim_end_matches('.').to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn untidy_paths_and_domains_are_read_as_clean_ones() {
        let read = |text: &str| toml::from_str::<VaultSettings>(text).unwrap();
        let clean = read("kv = 'secret/certs'\npki = 'a/pki/issue/web'\ndomains = ['a.com']");
        let untidy = "kv = [' /secret//certs/ ', 'secret/certs']\npki = '/a/pki/issue/web/'\ndomains = ' A.com. '";
        assert_eq!(read(untidy), clean);
        let hosts = ["a.com", "x.y.a.com", "nota.com", "a.com.org", "10.0.0.1"];
        let issued = hosts.map(|host| clean.issues_for(host));
        assert_eq!(issued, [true, true, false, false, false]);
        let any = read("pki = 'pki/issue/web'\ndomains = '*'");
        let issued = hosts.map(|host| any.issues_for(host));
        assert_eq!(issued, [true, true, true, true, false]);
        assert!(!read("kv = 'secret'\ndomains = 'a.com'").issues_for("a.com"));
    }

    #[test]
    fn a_bad_table_names_the_cause() {
        for (table, cause) in [
            ("", "needs kv"),
            ("kv = ' / '", "begins with its mount"),
            ("kv = 'secret/../sys'", "begins with its mount"),
            ("pki = 'pki/issue/web'", "needs domains"),
            ("pki = 'pki/sign/web'", "MOUNT/issue/ROLE"),
            ("pki = 'issue/web'", "MOUNT/issue/ROLE"),
            ("kv = 'a'\ndomains = '*.a.com'", "covers its subdomains"),
            ("kv = 'a'\nrefresh = '10ms'", "at least 1s"),
            ("kv = 'a'\nrole = 'edge'", "both role and jwt_file"),
            (
                "kv = 'a'\ntoken_file = 'f'\ntoken_variable = 'V'",
                "only one",
            ),
            ("kv = 'a'\naddress = 'https://a:b@vault'", "no password"),
        ] {
            let error = toml::from_str::<VaultSettings>(table).unwrap_err();
            assert!(error.message().contains(cause), "{table}: {error}");
        }
    }
}
