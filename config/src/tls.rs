//! The `[tls]` table.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use crate::file::values;
use crate::words::unknown;

#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TlsSettings {
    /// Written outside the table, since it is a flag too.
    #[serde(skip)]
    pub cert_dir: Option<PathBuf>,
    /// The authorities whose certificates identify clients. Without it, none is asked for.
    pub client_ca: Option<PathBuf>,
    /// Required, if left out.
    pub client_auth: Option<ClientAuth>,
    /// Redirect plain HTTP to HTTPS.
    pub redirect: bool,
    /// The TLS port as clients see it, where that is not the listener's.
    pub redirect_port: Option<NonZeroU16>,
    /// The age to send in `Strict-Transport-Security`.
    #[serde(deserialize_with = "some_duration")]
    #[schemars(with = "Option<values::Span>")]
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
            other => Err(unknown("client_auth", other, &["required", "optional"])),
        }
    }
}
