//! The `[acme.eab]` table, which binds the ACME account to one that the user has at the CA
//! (RFC 8555, section 7.3.4).

use std::fmt;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use schemars::JsonSchema;
use serde::Deserialize;
use toml::{Table, Value};

use crate::{Secret, pem};

/// The credentials of an external account binding.
#[derive(Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "EabTable")]
#[non_exhaustive]
pub struct ExternalAccount {
    /// The key's ID.
    pub kid: String,
    hmac: Vec<u8>,
}

impl ExternalAccount {
    /// Returns the decoded key. The caller must not log or show it.
    pub fn reveal_hmac(&self) -> &[u8] {
        &self.hmac
    }
}

impl fmt::Debug for ExternalAccount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ExternalAccount");
        fields.field("kid", &self.kid).finish_non_exhaustive()
    }
}

/// An external account binding, which some CAs require.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct EabTable {
    /// The key ID that the CA gave you.
    kid: String,
    /// The HMAC key that the CA gave you, in base64url or base64.
    hmac: Option<Secret>,
    /// A file that holds the HMAC key.
    #[serde(alias = "hmac-file")]
    hmac_file: Option<PathBuf>,
}

impl TryFrom<EabTable> for ExternalAccount {
    type Error = String;

    fn try_from(table: EabTable) -> Result<Self, String> {
        let kid = table.kid.trim().to_owned();
        if kid.is_empty() {
            return Err("in eab, `kid` is empty".into());
        }
        let hmac = match (table.hmac, table.hmac_file) {
            (Some(hmac), None) => {
                decode_hmac(hmac.reveal()).ok_or("in eab, `hmac` is not in base64url")?
            }
            (None, Some(path)) => {
                let text = pem::read(&path).map_err(|cause| format!("`hmac_file`: {cause}"))?;
                decode_hmac(&String::from_utf8_lossy(&text)).ok_or_else(|| {
                    format!(
                        "the `hmac_file` {} holds no key in base64url",
                        path.display()
                    )
                })?
            }
            (Some(_), Some(_)) => return Err("give eab `hmac` or `hmac_file`, not both".into()),
            (None, None) => return Err("eab needs `hmac` or `hmac_file`".into()),
        };
        Ok(Self { kid, hmac })
    }
}

/// Decodes a key in either alphabet of base64, with or without padding and line breaks.
pub(crate) fn decode_hmac(text: &str) -> Option<Vec<u8>> {
    let joined: String = text
        .trim_start_matches('\u{feff}')
        .split_whitespace()
        .collect();
    let url_safe = joined
        .trim_end_matches('=')
        .replace('+', "-")
        .replace('/', "_");
    let key = BASE64_URL_SAFE_NO_PAD.decode(url_safe).ok()?;
    (!key.is_empty()).then_some(key)
}

/// Replaces each `hmac` in a config with the path of a file, and returns a comment for each.
pub(crate) fn remove_hmacs(config: &mut Table) -> Vec<String> {
    let Some(acme) = config.get_mut("acme") else {
        return Vec::new();
    };
    let mut comments = Vec::from_iter(remove_hmac(acme, "acme"));
    let resolvers = acme.get_mut("resolver").and_then(Value::as_table_mut);
    for (name, resolver) in resolvers.into_iter().flat_map(Table::iter_mut) {
        comments.extend(remove_hmac(resolver, &format!("acme.resolver.{name}")));
    }
    comments
}

fn remove_hmac(authority: &mut Value, path: &str) -> Option<String> {
    let eab = authority.get_mut("eab")?.as_table_mut()?;
    eab.remove("hmac")?;
    let path = path.escape_debug();
    let file = format!("/etc/tagway/{path}.hmac");
    eab.insert("hmac_file".into(), file.as_str().into());
    Some(format!(
        "`{path}.eab.hmac` is left out, since it holds a secret. Save it as {file}."
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Config, Overrides};

    #[test]
    fn a_key_is_read_as_people_paste_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for text in [
            "-_-_AQ",
            "-_-_AQ==",
            "+/+/AQ==\n",
            "\u{feff} -_-_\r\nAQ\r\n",
        ] {
            std::fs::write(file.path(), text).unwrap();
            let table = format!("kid = ' k '\nhmac_file = {:?}", file.path());
            let account: ExternalAccount = toml::from_str(&table).unwrap();
            assert_eq!(account.reveal_hmac(), [0xfb, 0xff, 0xbf, 1], "{text}");
            assert_eq!(format!("{account:?}"), "ExternalAccount { kid: \"k\", .. }");
        }
    }

    #[test]
    fn a_bad_table_names_the_cause_and_not_the_key() {
        for (keys, cause) in [
            ("kid = 'k'", "needs `hmac`"),
            ("hmac = 'hunter2A'", "kid"),
            ("kid = ' '\nhmac = 'hunter2A'", "`kid` is empty"),
            ("hmac = 'hunter2!'\nkid = 'k'", "base64url"),
            ("kid = 'k'\nhmacEncoded = 'hunter2A'", "hmacEncoded"),
            ("kid = 'k'\nhmac = 'hunter2A'\nhmac_file = 'a'", "not both"),
            ("kid = 'k'\nhmac_file = '/no/such'", "read /no/such"),
        ] {
            let text =
                format!("[acme]\naccept_terms = true\ndomains = 'a.com'\n[acme.eab]\n{keys}");
            let error = Config::parse("", &text, &Overrides::default()).unwrap_err();
            let error = format!("{error:#}");
            assert!(
                error.contains(cause) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
