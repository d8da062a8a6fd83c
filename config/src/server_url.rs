//! The URL of a server, as `[[service]]`, Traefik's `server.url` and Traefik's files give it.
//!
//! No message quotes the URL, which may hold a password.

use std::str::FromStr;

use http::{HeaderValue, Uri};

use crate::{Address, Protocol};

/// A server's protocol, address and base path.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ServerUrl {
    pub protocol: Protocol,
    pub address: Address,
    /// The host and the port as they were written, for the `Host` header.
    pub authority: HeaderValue,
    /// The path, with no trailing slash.
    pub path: String,
}

impl FromStr for ServerUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || "write the URL as http://HOST:PORT, or with https:// or h2c://".to_owned();
        let url: Uri = text.trim().parse().map_err(|_| invalid())?;
        let scheme = url.scheme_str().unwrap_or_default().to_ascii_lowercase();
        let (protocol, default_port) = match scheme.as_str() {
            "http" => (Protocol::Http, 80),
            "https" => (Protocol::Https, 443),
            "h2c" => (Protocol::H2c, 80),
            _ => return Err(invalid()),
        };
        let authority = url.authority().ok_or_else(invalid)?;
        if authority.as_str().contains('@') {
            return Err("the URL cannot hold a user or a password".into());
        }
        let address = if authority.as_str() == authority.host() {
            format!("{authority}:{default_port}")
        } else {
            authority.to_string()
        };
        Ok(Self {
            protocol,
            address: address.parse().map_err(|_| invalid())?,
            authority: HeaderValue::from_str(authority.as_str()).map_err(|_| invalid())?,
            path: url.path().trim_end_matches('/').to_owned(),
        })
    }
}

impl Address {
    /// The address in `tag`, if that is Traefik's `server.url` under any prefix.
    pub fn in_server_url_tag(tag: &str) -> Option<Self> {
        const END: &str = ".loadbalancer.server.url";
        let (key, value) = tag.split_once('=')?;
        let key = key.trim_end();
        let end = key.get(key.len().checked_sub(END.len())?..)?;
        if !end.eq_ignore_ascii_case(END) {
            return None;
        }
        Some(value.parse::<ServerUrl>().ok()?.address)
    }
}
