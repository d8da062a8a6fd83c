//! The `[consul_api]` and `[nomad_api]` tables: the token and the TLS settings for each API.
//!
//! Each key stands for one of the variables that Consul's and Nomad's own commands read, and takes
//! its place.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::Secret;

/// How tagway identifies itself to the API of Consul or Nomad, and how it verifies the server.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ApiSettings {
    /// The ACL token.
    token: Option<Secret>,
    /// `USER:PASSWORD` for HTTP basic authentication.
    http_auth: Option<Secret>,
    /// A PEM file of the CAs to trust in place of the system's roots.
    ca: Option<String>,
    /// A PEM file of the client certificate.
    client_cert: Option<String>,
    /// A PEM file of the private key of `client_cert`.
    client_key: Option<String>,
    /// `false` accepts any certificate from the server.
    tls_verify: Option<bool>,
    /// The namespace to use.
    namespace: Option<String>,
    /// The region to read. Only Nomad has regions.
    region: Option<String>,
}

impl ApiSettings {
    /// The value that takes the place of a variable such as `CONSUL_CACERT` or `NOMAD_TOKEN`. It may
    /// be a secret. An empty value unsets the variable.
    pub fn in_place_of(&self, variable: &str) -> Option<String> {
        let reveal = |secret: &Secret| secret.reveal().to_owned();
        match variable.split_once('_')?.1 {
            "TOKEN" | "HTTP_TOKEN" => self.token.as_ref().map(reveal),
            "HTTP_TOKEN_FILE" => self.token.as_ref().map(|_| String::new()),
            "HTTP_AUTH" => self.http_auth.as_ref().map(reveal),
            "CACERT" => self.ca.clone(),
            "CLIENT_CERT" => self.client_cert.clone(),
            "CLIENT_KEY" => self.client_key.clone(),
            "HTTP_SSL_VERIFY" => self.tls_verify.map(|verify| verify.to_string()),
            "SKIP_VERIFY" => self.tls_verify.map(|verify| (!verify).to_string()),
            "NAMESPACE" => self.namespace.clone(),
            "REGION" => self.region.clone(),
            _ => None,
        }
    }
}
