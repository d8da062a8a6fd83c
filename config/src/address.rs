//! The network address of an instance.
//!
//! Every source produces an [`Address`]. The host may be a name, which the proxy resolves later.
//! Hosts are kept in lower case, so that equal addresses compare equal.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// An IP address or a host name, with a port.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    host: String,
    port: u16,
}

impl Address {
    /// Builds an address without validating it. An IPv6 `host` may have its brackets or not.
    pub fn new(host: &str, port: u16) -> Self {
        let host = host.trim().trim_start_matches('[').trim_end_matches(']');
        Self {
            host: host.to_ascii_lowercase(),
            port,
        }
    }

    /// The IP address or host name, in lower case and without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The socket address, unless the host is a name that needs resolving.
    pub fn literal(&self) -> Option<SocketAddr> {
        let ip: IpAddr = self.host.parse().ok()?;
        Some(SocketAddr::new(ip, self.port))
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let address = match text.parse::<SocketAddr>() {
            Ok(socket) => Some(Self::new(&socket.ip().to_string(), socket.port())),
            Err(_) => text
                .rsplit_once(':')
                .filter(|(host, _)| is_host_name(host))
                .and_then(|(host, port)| Some(Self::new(host, port.parse().ok()?))),
        };
        address.filter(|address| address.port != 0).ok_or_else(|| {
            format!("{text:?} is not an address: write HOST:PORT, as in 10.0.0.5:80 or [::1]:80")
        })
    }
}

/// Whether `name` is a DNS name. Underscores and a trailing dot are allowed.
pub(crate) fn is_host_name(name: &str) -> bool {
    let is_label = |label: &str| {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        !label.is_empty() && label.bytes().all(allowed)
    };
    let name = name.strip_suffix('.').unwrap_or(name);
    name.len() <= 253 && name.split('.').all(is_label)
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_round_trip() {
        for text in ["10.0.0.5:80", "[::1]:8080", "app.internal:443"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn an_address_needs_a_host_and_a_port() {
        for text in [
            "",
            "app",
            ":80",
            "app:0",
            "app:99999",
            "::1:80",
            "http://app:80",
        ] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
