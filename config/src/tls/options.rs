//! The `[tls.options.NAME]` tables: what a handshake offers, and what it asks of the client.
//!
//! A route names its options with `tls-options=`. All other routes have those named `default`.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::PemSource;
use crate::text::{canonical_name, unknown_name_error};

/// The cipher suites that TLS 1.2 can use. Those of TLS 1.3 are always on.
pub(crate) const CIPHER_SUITES: [&str; 6] = [
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256",
];
const CURVES: [&str; 3] = ["X25519", "secp256r1", "secp384r1"];

/// One set of TLS options.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TlsOptions {
    /// The oldest version of TLS to accept.
    pub min_version: Option<TlsVersion>,
    /// The newest version of TLS to accept.
    pub max_version: Option<TlsVersion>,
    /// Refuse a client that asks for no host, or for one that no certificate names.
    pub sni_strict: bool,
    /// The application protocols to offer, best first.
    pub alpn: Option<Vec<String>>,
    /// The only cipher suites for TLS 1.2, by their IANA names.
    pub cipher_suites: Vec<String>,
    /// The only groups for the key exchange: X25519, secp256r1 or secp384r1.
    pub curves: Vec<String>,
    /// The CAs for client certificates: PEM files, or the PEM text itself.
    #[serde(deserialize_with = "super::pem_sources")]
    #[schemars(with = "crate::file::values::List<String>")]
    pub client_ca: Vec<PemSource>,
    /// What a client must show. The default is `required` with `client_ca`, and else `none`.
    pub(super) client_auth: Option<ClientPolicy>,
    /// Refuse every client, and shut the routes that name these options.
    pub shut: bool,
}

impl TlsOptions {
    /// The name of the options for routes that name none.
    pub const DEFAULT_NAME: &str = "default";

    pub fn client_policy(&self) -> ClientPolicy {
        match self.client_auth {
            Some(policy) => policy,
            None if self.client_ca.is_empty() => ClientPolicy::None,
            None => ClientPolicy::Required,
        }
    }

    pub fn allows_version(&self, version: TlsVersion) -> bool {
        self.min_version.is_none_or(|min| version >= min)
            && self.max_version.is_none_or(|max| version <= max)
    }

    /// Checks the constraints that the types do not express.
    pub(crate) fn validate(&self) -> Result<(), String> {
        if !(self.allows_version(TlsVersion::V1_2) || self.allows_version(TlsVersion::V1_3)) {
            return Err("min_version is above max_version".into());
        }
        if self.client_policy().verifies() && self.client_ca.is_empty() {
            return Err("client_auth needs client_ca".into());
        }
        let mut protocols = self.alpn.iter().flatten();
        if !protocols.all(|protocol| (1..=255).contains(&protocol.len())) {
            return Err("each name in alpn must have 1 to 255 bytes".into());
        }
        check_names("cipher suite", &self.cipher_suites, &CIPHER_SUITES)?;
        check_names("curve", &self.curves, &CURVES)
    }
}

fn check_names(what: &str, names: &[String], known: &[&str]) -> Result<(), String> {
    let is_known = |name: &str| known.iter().any(|it| it.eq_ignore_ascii_case(name.trim()));
    match names.iter().find(|name| !is_known(name)) {
        Some(name) => Err(unknown_name_error(what, name, known)),
        None => Ok(()),
    }
}

/// The options that a route's connections must have.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RequiredTls {
    pub name: String,
    pub options: Arc<TlsOptions>,
}

impl RequiredTls {
    /// Whether the options turn clients away for who they are.
    pub(crate) fn is_guard(&self) -> bool {
        let policy = self.options.client_policy();
        policy.requires() || policy.verifies()
    }
}

/// A version of TLS.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "toml::Value")]
#[non_exhaustive]
pub enum TlsVersion {
    V1_2,
    V1_3,
}

impl TryFrom<toml::Value> for TlsVersion {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let text = match value {
            toml::Value::String(text) => text.to_ascii_lowercase(),
            other => other.to_string(),
        };
        match text
            .trim()
            .trim_start_matches("tls")
            .trim_start_matches([' ', 'v'])
        {
            "1.2" => Ok(Self::V1_2),
            "1.3" => Ok(Self::V1_3),
            _ => Err("the version of TLS must be \"1.2\" or \"1.3\""),
        }
    }
}

/// Whether a client is asked for a certificate, and how the certificate is checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum ClientPolicy {
    /// The client is not asked.
    None,
    /// The client may show any certificate, or none.
    Request,
    /// The client must show a certificate, whoever signed it.
    RequireAny,
    /// The client may show no certificate, but one that it shows must be from the CAs.
    Optional,
    /// The client must show a certificate from the CAs.
    Required,
}

impl ClientPolicy {
    /// Whether a certificate is checked against the CAs.
    pub fn verifies(self) -> bool {
        matches!(self, Self::Optional | Self::Required)
    }

    /// Whether a client with no certificate is refused.
    pub fn requires(self) -> bool {
        matches!(self, Self::RequireAny | Self::Required)
    }
}

impl TryFrom<String> for ClientPolicy {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match canonical_name(&text).as_str() {
            "none" => Ok(Self::None),
            "request" => Ok(Self::Request),
            "require-any" => Ok(Self::RequireAny),
            "optional" => Ok(Self::Optional),
            "required" => Ok(Self::Required),
            other => Err(unknown_name_error(
                "client_auth",
                other,
                &["none", "request", "require_any", "optional", "required"],
            )),
        }
    }
}
