//! From the entries of `/v1/health/service` to instances.

use serde::Deserialize;
use tagway_config::Address;

use super::checks::{Check, Fingerprint, Proven, check_ids, own_checks};
use crate::endpoint::or_default;
use crate::{Health, Instance, Source};

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Entry {
    #[serde(deserialize_with = "or_default")]
    node: Node,
    #[serde(deserialize_with = "or_default")]
    service: Registration,
    /// The node's checks and the instance's own.
    #[serde(deserialize_with = "or_default")]
    checks: Vec<Check>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Node {
    node: Option<String>,
    address: Option<String>,
    datacenter: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Registration {
    #[serde(rename = "ID")]
    id: Option<String>,
    service: Option<String>,
    tags: Option<Vec<String>>,
    address: Option<String>,
    port: Option<i64>,
    weights: Option<Weights>,
    create_index: Option<u64>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Weights {
    passing: Option<i64>,
    warning: Option<i64>,
}

/// One service as Consul described it.
#[derive(Debug, Default)]
pub(super) struct Reading {
    pub instances: Vec<Instance>,
    /// The ids of entries that cannot be connected to, each with the cause.
    pub unusable: Vec<(String, String)>,
    pub fingerprint: Fingerprint,
    pub proven: Proven,
}

impl Reading {
    /// `proven` is that of the service's last reading.
    pub fn new(entries: Vec<Entry>, proven: &Proven) -> Self {
        let mut reading = Self::default();
        reading.instances.reserve_exact(entries.len());
        for entry in entries {
            let node = entry.node.node.as_deref().unwrap_or_default();
            reading.fingerprint.add_instance(node, &entry.checks);
            let has_run = |check: &&Check| !check.is_blank() || proven.contains(&check.key());
            let results = || entry.checks.iter().filter(has_run);
            reading.proven.extend(results().map(Check::key));
            let unchecked = results().count() < entry.checks.len()
                && results().all(|check| check.health().serves());
            match entry.address() {
                Ok(address) => reading.instances.push(Instance {
                    unchecked,
                    ..entry.into_instance(address)
                }),
                Err(cause) => {
                    (reading.unusable).push((entry.service.id.unwrap_or_default(), cause))
                }
            }
        }
        // Consul promises no order, and a new order is no change.
        (reading.instances).sort_by(|a, b| (&a.node, &a.id).cmp(&(&b.node, &b.id)));
        reading
    }

    pub fn is_empty(&self) -> bool {
        self.instances.is_empty() && self.unusable.is_empty()
    }
}

impl Entry {
    fn address(&self) -> Result<Address, String> {
        let port = self.service.port.unwrap_or_default();
        let Ok(port @ 1..) = u16::try_from(port) else {
            return Err(format!("its port is {port}: register it with a real port"));
        };
        let hosts = [&self.service.address, &self.node.address];
        let host = (hosts.into_iter().flatten()).find(|host| !host.trim().is_empty());
        let host = host.map_or("", String::as_str);
        (Address::new(host, port).to_string().parse())
            .map_err(|_| format!("its address {host:?} is neither an IP address nor a host name"))
    }

    fn into_instance(self, address: Address) -> Instance {
        let Self {
            node,
            service,
            checks,
        } = self;
        let health = (checks.iter().map(Check::health).max()).unwrap_or(Health::Passing);
        let weight = service.weights.and_then(|weights| match health {
            Health::Warning => weights.warning,
            _ => weights.passing,
        });
        let name = service.service.unwrap_or_default();
        Instance {
            node: node.node.unwrap_or_default(),
            datacenter: node.datacenter.unwrap_or_default(),
            tags: service.tags.unwrap_or_default(),
            weight: weight.and_then(|w| w.try_into().ok()).unwrap_or(1),
            health,
            own_checks: Some(own_checks(&checks)),
            check_ids: check_ids(&checks),
            registered: service.create_index.unwrap_or_default(),
            ..Instance::new(
                Source::Consul,
                &name,
                &service.id.unwrap_or_default(),
                address,
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn malformed_entries_harm_only_themselves() {
        let entries = json!([
            {"Node": null, "Service": null, "Checks": null},
            {"Service": {"ID": "far", "Address": "10.0.0.1", "Port": 70000}},
            {"Service": {"ID": "url", "Address": "http://app", "Port": 80}},
            {"Node": {"Address": "::1"}, "Checks": [{"Status": "passing", "ServiceTags": null}],
             "Service": {"ID": "good", "Address": "", "Port": 80, "Tags": null, "Weights": null}},
        ]);
        let reading = Reading::new(serde_json::from_value(entries).unwrap(), &Proven::new());
        let unusable: Vec<_> = reading.unusable.iter().map(|(id, _)| id).collect();
        assert_eq!(unusable, ["", "far", "url"]);
        let [good] = &reading.instances[..] else {
            panic!("{reading:?}");
        };
        assert_eq!(good.address.to_string(), "[::1]:80");
        assert_eq!((good.weight, good.health), (1, Health::Passing));
    }
}
