//! A list of IP networks, for allow lists, deny lists and trusted proxies.
//!
//! Each item is written in CIDR notation, or as a single address.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::Deserialize;

/// A list of IP networks. Clones share the list, so that a request can cheaply keep those of its
/// route.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Networks(Arc<[IpNet]>);

impl Networks {
    pub(crate) fn parse<'a>(items: impl Iterator<Item = &'a str>) -> Result<Self, String> {
        let network = |item: &str| {
            let item = item.trim();
            item.parse::<IpNet>()
                .or_else(|_| {
                    item.parse()
                        .map(|ip: IpAddr| IpNet::from(ip.to_canonical()))
                })
                .map_err(|_| format!("{item:?} is not a network: write it like 10.0.0.0/8 or ::1"))
        };
        items.map(network).collect::<Result<_, _>>().map(Self)
    }

    /// Whether `ip` is in any of the networks.
    pub fn contains(&self, ip: IpAddr) -> bool {
        // A dual-stack listener reports IPv4 clients as ::ffff:a.b.c.d.
        let ip = ip.to_canonical();
        self.0.iter().any(|network| network.contains(&ip))
    }

    /// The networks that hold an address exactly if `self` holds the first address of its IPv6
    /// subnet of `bits`.
    pub(crate) fn by_ipv6_subnet(&self, bits: u8) -> Self {
        let widen = |network: &IpNet| match network {
            IpNet::V6(_) if network.prefix_len() > bits => {
                let subnet = IpNet::new(network.addr(), bits).ok()?.trunc();
                network.contains(&subnet.addr()).then_some(subnet)
            }
            _ => Some(*network),
        };
        Self(self.0.iter().filter_map(widen).collect())
    }
}

/// Formats the list as `allow=` takes it.
impl std::fmt::Display for Networks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let all: Vec<_> = self.0.iter().map(IpNet::to_string).collect();
        f.write_str(&all.join(","))
    }
}

impl TryFrom<Vec<String>> for Networks {
    type Error = String;

    fn try_from(items: Vec<String>) -> Result<Self, String> {
        Self::parse(items.iter().map(String::as_str))
    }
}
