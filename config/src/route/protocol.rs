//! The values of `proto=`.

use std::str::FromStr;

use crate::words::unknown;

/// What an instance speaks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Http,
    Https,
    H2c,
    Grpc,
    Grpcs,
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
        let known = ["http", "https", "h2c", "grpc", "grpcs", "tcp"];
        match value.to_ascii_lowercase().as_str() {
            "http" => Ok(Self::Http),
            "https" => Ok(Self::Https),
            "h2c" => Ok(Self::H2c),
            "grpc" => Ok(Self::Grpc),
            "grpcs" => Ok(Self::Grpcs),
            "tcp" => Ok(Self::Tcp),
            _ => Err(unknown("proto", value, &known)),
        }
    }
}
