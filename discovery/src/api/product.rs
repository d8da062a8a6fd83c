//! Says whether an API is Consul's, Nomad's or Vault's. They differ only by name in their
//! environment variables, their headers and tagway's messages about them.

use std::fmt;

/// The server that a client talks to. It displays as its name, such as `Consul`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Product {
    Consul,
    Nomad,
    Vault,
}

impl Product {
    /// The first word in the names of the product's environment variables.
    pub fn variable_prefix(self) -> &'static str {
        match self {
            Self::Consul => "CONSUL",
            Self::Nomad => "NOMAD",
            Self::Vault => "VAULT",
        }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Consul => "Consul",
            Self::Nomad => "Nomad",
            Self::Vault => "Vault",
        })
    }
}
