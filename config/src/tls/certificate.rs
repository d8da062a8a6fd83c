//! The `[[tls.certificate]]` tables, and values that are either a PEM file or PEM text.
//!
//! No file is read here. The proxy follows the files, so that a bad one costs no other.

use std::fmt;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::{Table, Value};

/// No file name with neither a dot nor a folder is this long, and no key in base64 is shorter.
const MIN_BARE_KEY_LEN: usize = 64;

/// A certificate that the config names.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ListedCertificate {
    /// The chain: a PEM file, or the PEM text itself.
    #[schemars(with = "String")]
    pub cert: PemSource,
    /// The private key, in the same forms. The default is to look for it in `cert`.
    #[schemars(with = "Option<String>")]
    pub key: Option<PemSource>,
    /// Serve the certificate to the clients that match no other, and to no other client.
    #[serde(default)]
    pub default: bool,
}

/// Replaces each private key in a config's `[[tls.certificate]]` tables with the name of a file, so
/// that the config can be shown. Returns a comment for each.
pub(crate) fn remove_inline_keys(config: &mut Table) -> Vec<String> {
    let tls = config.get_mut("tls");
    let listed = tls.and_then(|tls| tls.get_mut("certificate")?.as_array_mut());
    let mut comments = Vec::new();
    for (index, table) in listed.into_iter().flatten().enumerate() {
        for field in ["cert", "key"] {
            let Some(Value::String(text)) = table.get_mut(field) else {
                continue;
            };
            let is_inline = matches!(PemSource::from(text.clone()), PemSource::Inline(_));
            if is_inline && (field == "key" || text.contains("PRIVATE KEY")) {
                *text = format!("/etc/tagway/inline-{}-{field}.pem", index + 1);
                comments.push(format!(
                    "An inline `{field}` is left out, since it holds a private key. Save it as {text}."
                ));
            }
        }
    }
    comments
}

/// Where PEM text comes from. The text may be a private key, so it is never formatted.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(from = "String")]
pub enum PemSource {
    File(PathBuf),
    Inline(String),
}

impl From<String> for PemSource {
    fn from(text: String) -> Self {
        let text = text.trim();
        // A mangled key must not pass for a path, since messages quote paths.
        let is_bare_base64 =
            text.len() >= MIN_BARE_KEY_LEN && !text.contains('.') && !text.starts_with('/');
        if is_bare_base64 || text.contains("-----") || text.contains('\n') {
            Self::Inline(text.lines().flat_map(|line| [line.trim(), "\n"]).collect())
        } else {
            Self::File(text.into())
        }
    }
}

impl fmt::Display for PemSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "{}", path.display()),
            Self::Inline(_) => f.write_str("the inline text"),
        }
    }
}

impl fmt::Debug for PemSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
