//! The TLS settings for the API of Consul, Nomad or Vault.
//!
//! The certificates that the `*_CACERT`, `*_CAPATH` and `*_CLIENT_*` variables name are read once,
//! when the address is parsed.

use std::path::Path;

use reqwest::{Certificate, Identity};

use super::environment::{Environment, SettingError, invalid_setting};

/// The roots, client certificate and server name for connections to one API.
#[derive(Clone, Default)]
pub(super) struct TlsSettings {
    pub skip_verify: bool,
    /// When empty, the system's roots are trusted.
    pub roots: Vec<Certificate>,
    pub identity: Option<Identity>,
    pub server_name: Option<String>,
}

impl TlsSettings {
    /// `prefix` is `CONSUL`, `NOMAD` or `VAULT`.
    pub fn from_variables(
        prefix: &str,
        skip_verify: bool,
        variables: &Environment,
    ) -> Result<Self, SettingError> {
        let certificate = format!("{prefix}_CLIENT_CERT");
        let key = format!("{prefix}_CLIENT_KEY");
        let identity = match (variables.file(&certificate)?, variables.file(&key)?) {
            (None, None) => None,
            (Some(public), Some(private)) => Some(
                Identity::from_pem(&[public, private].join(&b'\n')).or_else(|_| {
                    invalid_setting(format!("{certificate} and {key} must be PEM files"))
                })?,
            ),
            _ => return invalid_setting(format!("set both {certificate} and {key}, or neither")),
        };
        let mut roots = Vec::new();
        for name in [format!("{prefix}_CACERT"), format!("{prefix}_CAPATH")] {
            let Some(path) = variables.text(&name) else {
                continue;
            };
            match certificates_in(Path::new(&path)) {
                Ok(found) if !found.is_empty() => roots.extend(found),
                Ok(_) => {
                    return invalid_setting(format!("{name}: {path} holds no PEM certificate"));
                }
                Err(error) => {
                    return invalid_setting(format!("{name}: cannot read {path}: {error}"));
                }
            }
        }
        Ok(Self {
            skip_verify,
            roots,
            identity,
            server_name: variables.text(&format!("{prefix}_TLS_SERVER_NAME")),
        })
    }
}

/// The certificates in a file, or in the files of a folder.
fn certificates_in(path: &Path) -> std::io::Result<Vec<Certificate>> {
    if !path.is_dir() {
        return Ok(Certificate::from_pem_bundle(&std::fs::read(path)?).unwrap_or_default());
    }
    let mut found = Vec::new();
    for entry in path.read_dir()? {
        let file = entry?.path();
        if file.is_file() {
            found.extend(certificates_in(&file)?);
        }
    }
    Ok(found)
}
