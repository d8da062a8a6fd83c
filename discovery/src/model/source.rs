//! Names the places that instances come from.
//!
//! The feed keeps a status, holds and a saved catalog for each [`Source`]. Each Consul datacenter
//! is a source of its own.

use std::fmt;

use serde::{Deserialize, Serialize};

const REMOTE_PREFIX: &str = "consul:";
const MAX_DATACENTER_LEN: usize = 64;

/// A service's name in lower case, and the source that lists it.
pub(crate) type ServiceKey = (String, Source);

/// Where an instance is registered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Source {
    Registry,
    /// The datacenter of the Consul agent.
    Consul,
    Nomad,
    /// Fabio's `route add` commands. Those in Consul's KV store are saved and loaded with its catalog.
    Fabio,
    /// DNS SRV records.
    Srv,
    /// Another Consul datacenter.
    #[serde(untagged)]
    Remote(Remote),
}

impl Source {
    pub fn name(&self) -> &str {
        match self {
            Self::Registry => "registry",
            Self::Consul => "consul",
            Self::Nomad => "nomad",
            Self::Fabio => "fabio",
            Self::Srv => "srv",
            Self::Remote(remote) => remote.name(),
        }
    }

    /// Whether `name` is that of a [`Self::Remote`].
    pub(crate) fn is_remote_name(name: &str) -> bool {
        name.starts_with(REMOTE_PREFIX)
    }

    pub fn is_consul(self) -> bool {
        matches!(self, Self::Consul | Self::Remote(_))
    }

    /// The datacenter's name, if this is not the Consul agent's own.
    pub fn remote_datacenter(&self) -> Option<&str> {
        self.name().strip_prefix(REMOTE_PREFIX)
    }
}

/// A name such as `consul:dc2`, kept inline so that a [`Source`] is `Copy`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Remote {
    bytes: [u8; REMOTE_PREFIX.len() + MAX_DATACENTER_LEN],
    length: u8,
}

impl Remote {
    /// Checks the name, and puts it in lower case as Consul does.
    pub(crate) fn new(datacenter: &str) -> Result<Self, String> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        if !(1..=MAX_DATACENTER_LEN).contains(&datacenter.len()) || !datacenter.chars().all(allowed)
        {
            return Err(format!(
                "{datacenter:?} is not a datacenter's name: use up to {MAX_DATACENTER_LEN} \
                 letters, digits, - and _"
            ));
        }
        let name = format!("{REMOTE_PREFIX}{}", datacenter.to_ascii_lowercase());
        Ok(Self {
            bytes: std::array::from_fn(|at| name.as_bytes().get(at).copied().unwrap_or(0)),
            length: name.len() as u8,
        })
    }

    fn name(&self) -> &str {
        str::from_utf8(&self.bytes[..self.length.into()]).unwrap_or_default()
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl From<Remote> for String {
    fn from(remote: Remote) -> Self {
        remote.name().to_owned()
    }
}

impl TryFrom<String> for Remote {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Self::new(
            name.strip_prefix(REMOTE_PREFIX)
                .ok_or(format!("{name:?} is no source"))?,
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_source_is_stored_by_its_name() {
        let remote = Source::Remote(Remote::new("EU-2").unwrap());
        for (source, name) in [(Source::Consul, "consul"), (remote, "consul:eu-2")] {
            assert_eq!(json!(source), name);
            assert_eq!(from_value::<Source>(json!(name)).unwrap(), source);
        }
    }

    #[test]
    fn a_datacenter_name_is_safe_in_a_file_name() {
        assert!(Remote::new(&"d".repeat(64)).is_ok());
        for name in ["", "../dc", "é", &"d".repeat(65)] {
            assert!(Remote::new(name).is_err(), "{name}");
        }
    }
}
