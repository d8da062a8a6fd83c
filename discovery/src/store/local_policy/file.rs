//! Encodes and decodes the text of `policy.toml` and of its backup.
//!
//! People edit the file, so names are read in any letter case and an unknown key is an error.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::files::state_file::{StateError, StateFile};
use crate::model::{PolicyKeys, STORED_KEYS};

/// By service.
pub(super) type Policies = BTreeMap<String, PolicyKeys>;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PolicyFile {
    /// Checked by `StateFile`.
    #[serde(rename = "format", skip_serializing)]
    _format: IgnoredAny,
    #[serde(default, skip_serializing_if = "Policies::is_empty")]
    services: Policies,
}

pub(super) fn decode(file: &StateFile, text: &str) -> Result<Policies, StateError> {
    let written: PolicyFile = file.decode(text)?;
    normalise(written.services).map_err(|cause| file.error(cause))
}

pub(super) fn encode(file: &StateFile, policies: &Policies) -> Result<String, StateError> {
    file.encode(&PolicyFile {
        _format: IgnoredAny,
        services: policies.clone(),
    })
}

/// Puts names in lower case and refuses unknown keys, so that a typo is not a silent deletion.
fn normalise(written: Policies) -> Result<Policies, String> {
    let mut policies = Policies::new();
    for (service, keys) in written {
        for (key, value) in keys {
            let key = key.to_lowercase();
            if !STORED_KEYS.contains(&key.as_str()) {
                let known = STORED_KEYS.join(", ");
                return Err(format!(
                    "{service:?} has the key {key:?}, which is none of {known}"
                ));
            }
            let keys = policies.entry(service.trim().to_lowercase()).or_default();
            if keys.insert(key.clone(), value).is_some() {
                return Err(format!("{service:?} has the key {key:?} twice"));
            }
        }
    }
    Ok(policies)
}
