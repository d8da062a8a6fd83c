//! The `[tls]` table, for the listeners that terminate TLS.
//!
//! The table covers client certificates, the redirect to HTTPS and HSTS. Server certificates come
//! from `cert_dir` or from ACME.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use crate::file::values;
use crate::text::unknown_name_error;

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
    #[serde(deserialize_with = "some_duration")]
    #[schemars(with = "Option<values::DurationValue>")]
    pub hsts: Option<Duration>,
    /// Whether HSTS covers subdomains too.
    pub hsts_subdomains: bool,
}

impl TlsSettings {
    pub(crate) fn validated(self, cert_dir: Option<PathBuf>) -> Result<Self, String> {
        if self.client_auth.is_some() && self.client_ca.is_none() {
            return Err("in [tls], client_auth needs client_ca".to_owned());
        }
        Ok(Self { cert_dir, ..self })
    }
}

fn some_duration<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    values::duration(from).map(Some)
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
