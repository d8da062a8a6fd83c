//! The protocol that tagway speaks to an instance, as the route option `proto=` sets it.
//!
//! This is independent of the protocol that the client uses, except that `tcp` makes a TCP route.

use std::str::FromStr;

use crate::text::unknown_name_error;

/// The protocol that an instance speaks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Http,
    Https,
    /// HTTP/2 without TLS.
    H2c,
    /// gRPC without TLS.
    Grpc,
    /// gRPC over TLS.
    Grpcs,
    /// Any bytes, relayed without parsing.
    Tcp,
}

impl Protocol {
    pub fn is_tls(self) -> bool {
        matches!(self, Self::Https | Self::Grpcs)
    }

    pub fn is_http2(self) -> bool {
        self == Self::H2c || self.is_grpc()
    }

    pub fn is_grpc(self) -> bool {
        matches!(self, Self::Grpc | Self::Grpcs)
    }
}

impl FromStr for Protocol {
    type Err = String;

    fn from_str(value: &str) -> Result<Self, String> {
        let known = ["http", "https", "h2c", "grpc", "grpcs", "tcp", "udp"];
        match value.to_ascii_lowercase().as_str() {
            "http" => Ok(Self::Http),
            "https" => Ok(Self::Https),
            "h2c" => Ok(Self::H2c),
            "grpc" => Ok(Self::Grpc),
            "grpcs" => Ok(Self::Grpcs),
            "tcp" => Ok(Self::Tcp),
            "udp" => Err("write proto=udp in a tagway.route tag".into()),
            _ => Err(unknown_name_error("proto", value, &known)),
        }
    }
}
