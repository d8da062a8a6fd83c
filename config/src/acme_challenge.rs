//! The ways to prove to an ACME CA that tagway controls a host, and the choice among them.

use std::fmt;

use serde::Deserialize;

use crate::Listener;
use crate::text::{canonical_name, unknown_name_error};

/// A type of ACME challenge.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum AcmeChallenge {
    /// The CA sends a request to port 80.
    Http01,
    /// The CA makes a TLS handshake on port 443.
    TlsAlpn01,
    /// The CA looks up a TXT record.
    Dns01,
}

impl AcmeChallenge {
    const ALL: [Self; 3] = [Self::Http01, Self::TlsAlpn01, Self::Dns01];

    /// Returns the challenge for `name`. A wildcard can be proved only by DNS-01. An exact host gets
    /// the `configured` challenge, or else the first that can work of HTTP-01, DNS-01 and TLS-ALPN-01.
    pub fn choose(
        name: &str,
        configured: Option<Self>,
        listeners: &[Listener],
        has_dns: bool,
    ) -> Self {
        if name.starts_with("*.") {
            Self::Dns01
        } else if let Some(configured) = configured {
            configured
        } else if listeners.iter().any(|it| it.serves_http() && !it.tls) {
            Self::Http01
        } else if has_dns {
            Self::Dns01
        } else {
            Self::TlsAlpn01
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Http01 => "http-01",
            Self::TlsAlpn01 => "tls-alpn-01",
            Self::Dns01 => "dns-01",
        }
    }
}

impl TryFrom<String> for AcmeChallenge {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let name = canonical_name(&text);
        let found = Self::ALL.into_iter().find(|it| it.name() == name);
        found.ok_or_else(|| unknown_name_error("challenge", &text, &Self::ALL.map(Self::name)))
    }
}

impl fmt::Display for AcmeChallenge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::AcmeChallenge::{self, Dns01, Http01, TlsAlpn01};
    use crate::Listener;

    #[test]
    fn the_default_is_the_first_challenge_that_can_work() {
        for (name, configured, tls, has_dns, expected) in [
            ("a.test", None, false, true, Http01),
            ("a.test", None, true, true, Dns01),
            ("a.test", None, true, false, TlsAlpn01),
            ("a.test", Some(TlsAlpn01), false, true, TlsAlpn01),
            ("*.a.test", Some(Http01), false, true, Dns01),
        ] {
            let listener = Listener {
                tls,
                ..":80".parse().unwrap()
            };
            let chosen = AcmeChallenge::choose(name, configured, &[listener], has_dns);
            assert_eq!(chosen, expected, "{name} {tls} {has_dns}");
        }
    }
}
