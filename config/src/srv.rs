//! A `[[service]]` table whose instances come from DNS SRV records, and the servers to ask.

use std::net::{IpAddr, SocketAddr};

use serde::Deserialize;

use crate::Check;
use crate::address::is_host_name;
use crate::text::split_list;

const DNS_PORT: u16 = 53;
const MAX_LABEL_LEN: usize = 63;

/// A `[[service]]` table that has `srv`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrvService {
    /// The service's name, as it is written.
    pub service: String,
    /// The start of its instances' ids.
    pub id_prefix: String,
    /// The name of the SRV records, in lower case and without a trailing dot.
    pub name: String,
    /// The servers to ask, in order. An empty list means the system's resolvers.
    pub dns_servers: Vec<SocketAddr>,
    pub tags: Vec<String>,
    /// The factor for the records' weights.
    pub weight: u32,
    pub checks: Vec<Check>,
}

/// One item of `dns_servers`, which may hold several servers between commas.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct DnsServers(Vec<SocketAddr>);

impl DnsServers {
    pub fn join(items: &[Self]) -> Vec<SocketAddr> {
        items.iter().flat_map(|item| &item.0).copied().collect()
    }
}

impl TryFrom<String> for DnsServers {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let servers: Result<_, _> = split_list(&text).map(parse_server).collect();
        servers.map(Self)
    }
}

fn parse_server(text: &str) -> Result<SocketAddr, String> {
    let server = match text.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => Some(SocketAddr::new(ip, DNS_PORT)),
        Err(_) => text.parse().ok(),
    };
    server.filter(|server| server.port() != 0).ok_or_else(|| {
        format!("{text:?} is not a DNS server: write IP or IP:PORT, as in 10.0.0.2 or [::1]:8600")
    })
}

/// Checks the name of SRV records, and returns it in lower case and without a trailing dot.
pub(crate) fn parse_name(text: &str) -> Result<String, String> {
    let text = text.trim();
    if !is_host_name(text) || text.split('.').any(|label| label.len() > MAX_LABEL_LEN) {
        return Err(format!(
            "{text:?} is not a DNS name: write srv = \"_http._tcp.example.com\", with no scheme or port"
        ));
    }
    Ok(text.trim_end_matches('.').to_ascii_lowercase())
}
