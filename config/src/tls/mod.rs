//! The `[tls]` table, for the listeners that terminate TLS.
//!
//! The table covers certificates, TLS options, the redirect to HTTPS and HSTS. Certificates also
//! come from `cert_dir` and from ACME.

mod certificate;
pub(crate) mod options;

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

pub(crate) use certificate::remove_inline_keys;
pub use certificate::{ListedCertificate, PemSource};
pub use options::{ClientPolicy, RequiredTls, TlsOptions, TlsVersion};

use crate::file::values;
use crate::text::unknown_name_error;

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
/// The longest HSTS, in years. It stops a slip that browsers would remember for ever.
const MAX_HSTS_YEARS: u32 = 20;

/// The `[tls]` table.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TlsSettings {
    /// The folder of certificates. This is a top-level key of the file, since it is also a flag.
    #[serde(skip)]
    pub cert_dir: Option<PathBuf>,
    /// A PEM file of the CAs for client certificates. Without it, clients are not asked for one.
    pub client_ca: Option<PathBuf>,
    /// Whether a client must have a certificate. The default is `required`.
    pub client_auth: Option<ClientAuth>,
    /// Redirect plain HTTP to HTTPS.
    pub redirect: bool,
    /// The port in the redirect to HTTPS, if clients see another than the listener's.
    pub redirect_port: Option<NonZeroU16>,
    /// The `max-age` to send in `Strict-Transport-Security`.
    #[serde(deserialize_with = "hsts_age")]
    #[schemars(with = "Option<values::DurationValue>")]
    pub hsts: Option<Duration>,
    /// Whether HSTS covers subdomains too.
    pub hsts_subdomains: bool,
    /// Ask for the browsers' preload list. This needs `hsts_subdomains`, and `hsts` of a year or more.
    pub hsts_preload: bool,
    /// The oldest version of TLS to accept, whatever a route's options say.
    pub min_version: Option<TlsVersion>,
    /// Serve a self-signed certificate to clients that match no other, if there is no default.
    pub self_signed: bool,
    /// Certificates, each named by its files or given as text.
    #[serde(rename = "certificate")]
    pub certificates: Vec<ListedCertificate>,
    /// TLS options by name, for a route's `tls-options`. Those named `default` are for all other routes.
    pub options: BTreeMap<String, Arc<TlsOptions>>,
}

impl TlsSettings {
    /// Checks the table, and applies its own keys to its options. The result has default options.
    pub(crate) fn validated(self, cert_dir: Option<PathBuf>) -> Result<Self, String> {
        if self.client_auth.is_some() && self.client_ca.is_none() {
            return Err("in [tls], client_auth needs client_ca".to_owned());
        }
        if self.hsts_preload && !(self.hsts_subdomains && self.hsts >= Some(YEAR)) {
            return Err("in [tls], hsts_preload needs hsts_subdomains = true and an hsts of at least \"365d\", as the browsers' list does".to_owned());
        }
        Ok(Self {
            cert_dir,
            options: self.effective_options()?,
            ..self
        })
    }

    fn effective_options(&self) -> Result<BTreeMap<String, Arc<TlsOptions>>, String> {
        let mut all = BTreeMap::new();
        for (name, options) in &self.options {
            let name = name.trim().to_ascii_lowercase();
            if all
                .insert(name.clone(), TlsOptions::clone(options))
                .is_some()
            {
                return Err(format!("two sets of TLS options are named {name:?}"));
            }
        }
        let default = all.entry(TlsOptions::DEFAULT_NAME.to_owned()).or_default();
        if let Some(file) = &self.client_ca {
            default.client_ca = vec![PemSource::File(file.clone())];
            default.client_auth = Some(match self.client_auth {
                Some(ClientAuth::Optional) => ClientPolicy::Optional,
                _ => ClientPolicy::Required,
            });
        }
        let complete = |(name, mut options): (String, TlsOptions)| {
            options.min_version = options.min_version.max(self.min_version);
            match options.validate() {
                Ok(()) => Ok((name, Arc::new(options))),
                Err(cause) => Err(format!("in [tls.options.{}], {cause}", name.escape_debug())),
            }
        };
        all.into_iter().map(complete).collect()
    }

    /// Whether any route can have other options than the default.
    pub fn has_named_options(&self) -> bool {
        self.options.len() > 1
    }
}

/// Reads the age for HSTS, which may be longer than other durations.
fn hsts_age<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    let value = toml::Value::deserialize(from)?;
    let text = value.as_str().unwrap_or_default();
    match humantime::parse_duration(&text.trim().to_ascii_lowercase()) {
        Ok(age) if age <= YEAR * MAX_HSTS_YEARS => Ok(Some(age)),
        _ => Err(D::Error::custom(format!(
            "write a duration in quotes, like \"730d\", of less than {MAX_HSTS_YEARS} years"
        ))),
    }
}

fn pem_sources<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<PemSource>, D::Error> {
    values::List::deserialize(from).map(|list| list.0)
}

/// Whether a TLS client must present a certificate.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum ClientAuth {
    Required,
    Optional,
}

impl TryFrom<String> for ClientAuth {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "required" => Ok(Self::Required),
            "optional" => Ok(Self::Optional),
            other => Err(unknown_name_error(
                "client_auth",
                other,
                &["required", "optional"],
            )),
        }
    }
}
