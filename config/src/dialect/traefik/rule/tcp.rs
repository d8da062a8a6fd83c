//! Parses the rules of Traefik's TCP routers.
//!
//! A TCP route in tagway has a server name and a list of allowed networks. So a rule is accepted
//! only if it reduces to a set of hosts and a set of clients.

use std::collections::BTreeSet;

use super::expression::{Call, Expression};
use crate::{HostPattern, Networks};

const NAMES: &[&str] = &["HostSNI", "HostSNIRegexp", "ClientIP", "ALPN"];
const UNSUPPORTED_FORM: &str =
    "a TCP rule must have the form (HostSNI || HostSNI ...) && (ClientIP || ClientIP ...)";

#[derive(Debug, Clone, PartialEq)]
pub(in crate::dialect::traefik) struct TcpRule {
    /// The server names to match. The default pattern matches every connection.
    pub hosts: Vec<HostPattern>,
    pub clients: Option<Networks>,
}

pub(in crate::dialect::traefik) fn parse_tcp(text: &str) -> Result<TcpRule, String> {
    let expression = Expression::parse(text, NAMES)?;
    let Selection { hosts, clients } = Selection::of(&expression)?;
    let clients = clients.map(|networks| Networks::parse(networks.into_iter()));
    Ok(TcpRule {
        hosts: hosts.map_or(vec![HostPattern::default()], Vec::from_iter),
        clients: clients.transpose()?,
    })
}

/// The hosts and clients that a part of a rule matches. `None` matches all.
#[derive(Default)]
struct Selection<'a> {
    hosts: Option<BTreeSet<HostPattern>>,
    clients: Option<BTreeSet<&'a str>>,
}

impl<'a> Selection<'a> {
    fn of(expression: &'a Expression) -> Result<Self, String> {
        let combine = |parts: &'a [Expression], join: fn(Self, Self) -> Option<Self>| {
            let joined = parts
                .iter()
                .map(Self::of)
                .reduce(|a, b| join(a?, b?).ok_or_else(|| UNSUPPORTED_FORM.to_owned()));
            joined.unwrap_or(Ok(Self::default()))
        };
        match expression {
            Expression::All(parts) => combine(parts, Self::and),
            Expression::Any(parts) => combine(parts, Self::or),
            Expression::Not(_) => Err("! is not supported in a TCP rule".into()),
            Expression::Call(call) => Self::of_call(call),
        }
    }

    fn of_call(call: &'a Call) -> Result<Self, String> {
        let values = call.values.iter().map(String::as_str);
        let mut selection = Self::default();
        match call.name {
            "HostSNI" => {
                let hosts: BTreeSet<_> = values.map(host).collect::<Result<_, _>>()?;
                selection.hosts = (!hosts.contains(&HostPattern::default())).then_some(hosts);
            }
            "ClientIP" => selection.clients = Some(values.collect()),
            other => return Err(format!("the TCP matcher {other} is not supported")),
        }
        Ok(selection)
    }

    /// The intersection, or `None` if both sides restrict the hosts or both restrict the clients.
    fn and(self, other: Self) -> Option<Self> {
        let clash = (self.hosts.is_some() && other.hosts.is_some())
            || (self.clients.is_some() && other.clients.is_some());
        (!clash).then(|| Self {
            hosts: self.hosts.or(other.hosts),
            clients: self.clients.or(other.clients),
        })
    }

    /// The union, or `None` if the sides differ in both hosts and clients.
    fn or(self, other: Self) -> Option<Self> {
        (self.hosts == other.hosts || self.clients == other.clients).then(|| Self {
            hosts: self.hosts.zip(other.hosts).map(|(a, b)| &a | &b),
            clients: self.clients.zip(other.clients).map(|(a, b)| &a | &b),
        })
    }
}

fn host(name: &str) -> Result<HostPattern, String> {
    if name.contains(':') {
        return Err("HostSNI takes a name with no port".into());
    }
    HostPattern::parse(name)
}
