//! The settings of the `client_cert` filter, which tells the instance about the client's
//! certificate.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::text::unknown_name_error;

/// The values of `info`.
pub(crate) const INFO_FIELDS: [&str; 19] = [
    "subject.domain_component",
    "subject.country",
    "subject.province",
    "subject.locality",
    "subject.organization",
    "subject.organizational_unit",
    "subject.serial_number",
    "subject.common_name",
    "issuer.domain_component",
    "issuer.country",
    "issuer.province",
    "issuer.locality",
    "issuer.organization",
    "issuer.serial_number",
    "issuer.common_name",
    "serial_number",
    "not_before",
    "not_after",
    "sans",
];

/// Passes the client's certificate, or facts from it, to the instance.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ClientCertFilter {
    /// Send the chain in `X-Forwarded-Tls-Client-Cert`.
    pub pem: bool,
    /// The fields to send in `X-Forwarded-Tls-Client-Cert-Info`, such as `subject.common_name`.
    pub info: Vec<String>,
}

impl ClientCertFilter {
    /// Whether `info` lists this field.
    pub fn sends(&self, field: &str) -> bool {
        let mut listed = self.info.iter();
        listed.any(|it| it.trim().eq_ignore_ascii_case(field))
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        if !self.pem && self.info.is_empty() {
            return Err("a client_cert filter needs pem = true, or fields in `info`".into());
        }
        for field in &self.info {
            if !INFO_FIELDS.contains(&field.trim().to_ascii_lowercase().as_str()) {
                return Err(unknown_name_error("field", field, &INFO_FIELDS));
            }
        }
        Ok(())
    }
}
