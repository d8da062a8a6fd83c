//! Says whether an API is Consul's or Nomad's. The two differ only by name in their environment
//! variables, their headers and tagway's messages about them.

use std::fmt;

/// The server that a client talks to. It displays as `Consul` or `Nomad`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Product {
    Consul,
    Nomad,
}

impl Product {
    /// The first word in the names of the product's environment variables.
    pub fn variable_prefix(self) -> &'static str {
        match self {
            Self::Consul => "CONSUL",
            Self::Nomad => "NOMAD",
        }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Consul => "Consul",
            Self::Nomad => "Nomad",
        })
    }
}
