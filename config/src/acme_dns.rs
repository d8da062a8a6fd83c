//! The `[acme.dns]` table, which says how the TXT record of a DNS-01 challenge is set and checked.
//!
//! The keys have the names that lego, Traefik's ACME library, gives them.

use std::env;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::address::is_host_name;
use crate::file::values::{DurationValue, List};
use crate::text::{canonical_name, split_list};
use crate::{Address, Secret, pem};

/// The variable that gives the TSIG secret if the table has none.
pub(crate) const TSIG_SECRET_VARIABLE: &str = "RFC2136_TSIG_SECRET";
const DNS_PORT: u16 = 53;
const DEFAULT_TTL: u32 = 60;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_PROPAGATION_TIMEOUT: Duration = Duration::from_secs(120);
/// The longest that any wait for DNS may be, since each holds up the next order.
const MAX_WAIT: Duration = Duration::from_secs(2 * 3600);

/// The settings for DNS-01 challenges.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "DnsTable")]
#[non_exhaustive]
pub struct AcmeDns {
    #[schemars(skip)]
    pub provider: DnsProvider,
    /// The time that the provider gets to add or remove one record.
    pub timeout: Duration,
    /// The servers that must show the record. An empty list means the zone's own servers.
    pub resolvers: Vec<Address>,
    /// The wait before the first check.
    pub propagation_delay: Duration,
    /// Whether the record must be visible before the CA is asked to validate it.
    pub propagation_check: bool,
    pub propagation_timeout: Duration,
}

/// The program or server that adds and removes the records.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum DnsProvider {
    /// A program that takes lego's arguments. A name without a slash is looked up in `PATH`.
    Exec(PathBuf),
    Rfc2136(Rfc2136),
}

/// A DNS server that takes dynamic updates.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Rfc2136Table")]
#[non_exhaustive]
pub struct Rfc2136 {
    pub nameserver: Address,
    /// The zone to update, without its trailing dot. `None` asks the server for it.
    pub zone: Option<String>,
    /// The record's TTL in seconds.
    pub ttl: u32,
    /// `None` sends updates unsigned.
    #[schemars(skip)]
    pub tsig: Option<TsigKey>,
}

/// A key that signs updates (RFC 8945).
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TsigKey {
    /// The key's name, in lower case and without its trailing dot.
    pub name: String,
    /// The HMAC's name, from [`TsigKey::ALGORITHMS`].
    pub algorithm: &'static str,
    /// Valid base64.
    secret: Secret,
}

impl TsigKey {
    /// The names of the algorithms, as they are sent. The first is the default.
    pub const ALGORITHMS: [&str; 3] = ["hmac-sha256", "hmac-sha384", "hmac-sha512"];

    /// Returns the secret's bytes. The caller must not log or show them.
    pub fn reveal(&self) -> Vec<u8> {
        let decoded = STANDARD.decode(self.secret.reveal());
        decoded.unwrap_or_default()
    }
}

impl AcmeDns {
    /// Says why the program of `exec` cannot be run, if it cannot. That does not make the config
    /// invalid, since the certificates that exist must still be served.
    pub fn program_error(&self) -> Option<String> {
        let DnsProvider::Exec(program) = &self.provider else {
            return None;
        };
        let is_executable = |path: &Path| {
            let metadata = path.metadata();
            metadata.is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
        };
        let name = program.to_string_lossy();
        let cause = if !name.contains('/') {
            let folders = env::var_os("PATH").unwrap_or_default();
            if env::split_paths(&folders).any(|folder| is_executable(&folder.join(program))) {
                return None;
            }
            "is not found in PATH: write its whole path, with no arguments"
        } else if is_executable(program) {
            return None;
        } else if program.is_file() {
            "is not executable: run chmod +x on it"
        } else if program.exists() {
            "is not a file"
        } else {
            "does not exist: write its path, with no arguments"
        };
        Some(format!("in [acme.dns], the exec program {name:?} {cause}"))
    }
}

/// The `[acme.dns]` table as it is written, before validation.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct DnsTable {
    /// A program that is run as `PROGRAM present FQDN VALUE`, and later with `cleanup`.
    exec: Option<String>,
    /// A DNS server that takes dynamic updates.
    rfc2136: Option<Rfc2136>,
    /// The time that the program or the server gets to add or remove one record.
    timeout: Option<DurationValue>,
    /// The servers that must show the record, as `HOST:PORT`. The default is the zone's own servers.
    resolvers: List<String>,
    /// How long to wait before the first check.
    propagation_delay: Option<DurationValue>,
    /// `false` asks the CA to validate without checking that the record is visible.
    propagation_check: Option<bool>,
    /// How long the record may take to become visible.
    propagation_timeout: Option<DurationValue>,
}

/// The `[acme.dns.rfc2136]` table as it is written, before validation.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Rfc2136Table {
    /// The zone's primary server, as `HOST` or `HOST:PORT`.
    nameserver: Option<String>,
    /// The zone to update. By default the server is asked for it.
    zone: Option<String>,
    /// The record's TTL in seconds.
    ttl: Option<u32>,
    /// The name of the TSIG key.
    tsig_key: Option<String>,
    /// The key's secret, in base64. The default is the variable `RFC2136_TSIG_SECRET`.
    tsig_secret: Option<Secret>,
    /// A file that holds the key's secret, in base64.
    tsig_secret_file: Option<String>,
    /// hmac-sha256, which is the default, hmac-sha384 or hmac-sha512.
    tsig_algorithm: Option<String>,
}

impl TryFrom<DnsTable> for AcmeDns {
    type Error = String;

    fn try_from(table: DnsTable) -> Result<Self, String> {
        let program = table.exec.as_deref().map(str::trim);
        let provider = match (program.filter(|it| !it.is_empty()), table.rfc2136) {
            (Some(program), None) => DnsProvider::Exec(program.into()),
            (None, Some(server)) => DnsProvider::Rfc2136(server),
            (None, None) => {
                return Err("[acme.dns] needs exec = \"PROGRAM\" or an rfc2136 table".into());
            }
            (Some(_), Some(_)) => return Err("give [acme.dns] exec or rfc2136, not both".into()),
        };
        let wait = |key: &str, value: Option<DurationValue>, default: Duration| {
            let wait = value.map_or(default, |it| it.0);
            if wait > MAX_WAIT {
                Err(format!("in [acme.dns], {key} may be at most 2h"))
            } else if wait.is_zero() && !default.is_zero() {
                Err(format!("in [acme.dns], {key} must be above 0"))
            } else {
                Ok(wait)
            }
        };
        let resolvers = table.resolvers.0.iter().flat_map(|item| split_list(item));
        Ok(Self {
            provider,
            timeout: wait("timeout", table.timeout, DEFAULT_TIMEOUT)?,
            resolvers: resolvers.map(parse_server).collect::<Result<_, _>>()?,
            propagation_delay: wait("propagation_delay", table.propagation_delay, Duration::ZERO)?,
            propagation_check: table.propagation_check.unwrap_or(true),
            propagation_timeout: wait(
                "propagation_timeout",
                table.propagation_timeout,
                DEFAULT_PROPAGATION_TIMEOUT,
            )?,
        })
    }
}

impl TryFrom<Rfc2136Table> for Rfc2136 {
    type Error = String;

    fn try_from(table: Rfc2136Table) -> Result<Self, String> {
        let nameserver = table.nameserver.as_deref();
        let nameserver =
            nameserver.ok_or("rfc2136 needs a nameserver, as in \"ns1.example.com:53\"")?;
        let zone = table.zone.as_deref().map(|it| parse_name("zone", it));
        Ok(Self {
            nameserver: parse_server(nameserver)?,
            zone: zone.transpose()?,
            ttl: table.ttl.unwrap_or(DEFAULT_TTL),
            tsig: parse_tsig(table)?,
        })
    }
}

/// No message here quotes a value, since the secret may have been put under the wrong key.
fn parse_tsig(table: Rfc2136Table) -> Result<Option<TsigKey>, String> {
    let Some(name) = &table.tsig_key else {
        if table.tsig_secret.is_some() || table.tsig_secret_file.is_some() {
            return Err("in rfc2136, a secret needs tsig_key, the key's name".into());
        }
        return Ok(None);
    };
    let secret = match (table.tsig_secret, table.tsig_secret_file) {
        (Some(_), Some(_)) => {
            return Err("give rfc2136 tsig_secret or tsig_secret_file, not both".into());
        }
        (Some(secret), None) => secret,
        (None, Some(file)) => read_secret(Path::new(file.trim()))?,
        (None, None) => Secret::new(&env::var(TSIG_SECRET_VARIABLE).unwrap_or_default())
            .ok_or("in rfc2136, tsig_key needs tsig_secret or tsig_secret_file")?,
    };
    // Key generators and `base64` break a long secret into parts.
    let joined: String = secret.reveal().split_whitespace().collect();
    let secret = Secret::new(&joined).filter(|_| STANDARD.decode(&joined).is_ok());
    let written = table.tsig_algorithm.as_deref();
    let written = canonical_name(written.unwrap_or(TsigKey::ALGORITHMS[0]));
    let mut algorithms = TsigKey::ALGORITHMS.into_iter();
    let algorithm = algorithms.find(|it| *it == written.trim_end_matches('.'));
    Ok(Some(TsigKey {
        name: parse_name("tsig_key", name)?,
        algorithm: algorithm
            .ok_or("in rfc2136, tsig_algorithm must be hmac-sha256, hmac-sha384 or hmac-sha512")?,
        secret: secret.ok_or("in rfc2136, the TSIG secret is not in base64")?,
    }))
}

fn read_secret(file: &Path) -> Result<Secret, String> {
    let bytes = pem::read(file).map_err(|cause| format!("tsig_secret_file: {cause}"))?;
    let text = String::from_utf8_lossy(&bytes);
    Secret::new(text.trim_start_matches('\u{feff}'))
        .ok_or_else(|| format!("the tsig_secret_file {} is empty", file.display()))
}

fn parse_name(key: &str, text: &str) -> Result<String, String> {
    let name = text.trim();
    if is_host_name(name) {
        Ok(name.trim_end_matches('.').to_ascii_lowercase())
    } else {
        Err(format!("in rfc2136, {key} must be a DNS name"))
    }
}

/// Parses a DNS server's address, whose port may be left out.
fn parse_server(text: &str) -> Result<Address, String> {
    let text = text.trim();
    if is_host_name(text) || text.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() {
        return Ok(Address::new(text, DNS_PORT));
    }
    text.parse()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVER: &str = "[rfc2136]\nnameserver = 'ns.test'\n";

    #[test]
    fn values_are_read_as_people_type_them() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}c2Vj\r\ncmV0cw==\r\n").unwrap();
        let table = format!(
            "resolvers = ' 10.0.0.1, ::1 , NS.test:5353'\n{SERVER}zone = ' Shop.Test. '\n\
             tsig_key = 'Acme.'\ntsig_algorithm = ' HMAC-SHA512. '\ntsig_secret_file = {:?}",
            file.path()
        );
        let dns: AcmeDns = toml::from_str(&table).unwrap();
        let resolvers = Vec::from_iter(dns.resolvers.iter().map(Address::to_string));
        assert_eq!(resolvers, ["10.0.0.1:53", "[::1]:53", "ns.test:5353"]);
        assert!(!format!("{dns:?}").contains("c2Vj"));
        let DnsProvider::Rfc2136(server) = dns.provider else {
            panic!("{dns:?}");
        };
        assert_eq!(server.zone.as_deref(), Some("shop.test"));
        let key = server.tsig.unwrap();
        assert_eq!((&*key.name, key.algorithm), ("acme", "hmac-sha512"));
        assert_eq!(key.reveal(), b"secrets");
    }

    #[test]
    fn a_bad_table_names_the_cause_and_no_secret() {
        let key = format!("{SERVER}tsig_key = 'k'\n");
        for (table, cause) in [
            (String::new(), "needs exec"),
            (format!("exec = 'x'\n{SERVER}"), "not both"),
            ("exec = 'x'\ntimeout = '0s'".into(), "above 0"),
            ("exec = 'x'\npropagation_delay = '3h'".into(), "at most"),
            ("exec = 'x'\nresolvers = 'a b'".into(), "HOST:PORT"),
            ("[rfc2136]".into(), "needs a nameserver"),
            (format!("{SERVER}tsig_secret = 'c2Vj'"), "needs tsig_key"),
            (format!("{key}tsig_secret = 'c2Vj!'"), "base64"),
            (format!("{key}tsig_secret_file = '/'"), "cannot read"),
            (
                format!("{key}tsig_secret = 'c2Vj'\ntsig_algorithm = 'hmac-md5'"),
                "hmac-sha256",
            ),
        ] {
            let error = toml::from_str::<AcmeDns>(&table).unwrap_err();
            let message = error.message();
            assert!(message.contains(cause), "{message}");
            assert!(!message.contains("c2Vj"), "{message}");
        }
    }
}
