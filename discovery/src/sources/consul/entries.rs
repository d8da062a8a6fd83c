//! Turns the entries of `/v1/health/service` into instances.
//!
//! The follower makes a [`ServiceSnapshot`] of every response about a service. Each field may be
//! missing or null, and an entry with a bad address or port affects only itself.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use serde::Deserialize;
use tagway_config::Address;
use xxhash_rust::xxh3::Xxh3;

use super::checks::{
    Check, CheckFingerprint, ChecksWithResults, check_ids, failing_check, own_checks, own_health,
};
use super::sidecars::Sidecar;
use crate::api::or_default;
use crate::model::{Health, Instance, MeshPort, Source};

/// An instance with its node and checks, as Consul sends it.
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
    tagged_addresses: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Registration {
    #[serde(rename = "ID")]
    id: Option<String>,
    kind: Option<String>,
    service: Option<String>,
    tags: Option<Vec<String>>,
    address: Option<String>,
    port: Option<i64>,
    /// Since Consul 1.22, a service may have named ports in place of `port`.
    ports: Option<Vec<NamedPort>>,
    tagged_addresses: Option<BTreeMap<String, TaggedAddress>>,
    weights: Option<Weights>,
    create_index: Option<u64>,
    proxy: Option<Proxy>,
    connect: Option<Connect>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Proxy {
    destination_service_name: Option<String>,
    #[serde(rename = "DestinationServiceID")]
    destination_service_id: Option<String>,
    local_service_port: Option<i64>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Connect {
    native: Option<bool>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NamedPort {
    port: Option<i64>,
    default: Option<bool>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TaggedAddress {
    address: Option<String>,
    port: Option<i64>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Weights {
    passing: Option<i64>,
    warning: Option<i64>,
}

/// An entry that cannot be connected to, because of its address or port.
#[derive(Debug, Clone)]
pub(super) struct UnusableEntry {
    /// The instance, with an empty address. A sidecar may yet give it one.
    pub instance: Instance,
    pub cause: String,
}

/// A service as one response from Consul describes it.
#[derive(Debug, Default)]
pub(super) struct ServiceSnapshot {
    pub instances: Vec<Instance>,
    pub unusable: Vec<UnusableEntry>,
    pub fingerprint: CheckFingerprint,
    pub checks_with_results: ChecksWithResults,
    /// The entries that are Connect proxies, and so no instances.
    pub sidecars: Vec<Sidecar>,
    /// Whether Consul says that it left out instances which the token may not read.
    pub is_filtered: bool,
    /// Whether an instance has a route that only its sidecar's tags keep off plain text.
    pub relies_on_sidecar: bool,
}

impl ServiceSnapshot {
    /// `checks_with_results` comes from the service's last snapshot.
    pub fn new(
        entries: Vec<Entry>,
        checks_with_results: &ChecksWithResults,
        tagged_address: Option<&str>,
    ) -> Self {
        let mut snapshot = Self::default();
        snapshot.instances.reserve_exact(entries.len());
        for mut entry in entries {
            let node = entry.node.node.as_deref().unwrap_or_default();
            snapshot.fingerprint.add_instance(node, &entry.checks);
            let has_run =
                |check: &&Check| !check.is_blank() || checks_with_results.contains(&check.key());
            let results = || entry.checks.iter().filter(has_run);
            snapshot
                .checks_with_results
                .extend(results().map(Check::key));
            let unchecked = results().count() < entry.checks.len()
                && results().all(|check| check.health().serves());
            let is_sidecar = entry.service.kind.as_deref() == Some("connect-proxy");
            let proxy = entry.service.proxy.take().unwrap_or_default();
            let address = entry.address(tagged_address);
            let instance = Instance {
                unchecked,
                ..entry.into_instance(address.clone().unwrap_or_else(|_| Address::new("", 0)))
            };
            match address {
                // A sidecar inherits its service's tags, but speaks only the mesh's mutual TLS.
                Ok(_) if is_sidecar => snapshot.sidecars.push(proxy.into_sidecar(instance)),
                Ok(_) => snapshot.instances.push(instance),
                Err(cause) => snapshot.unusable.push(UnusableEntry { instance, cause }),
            }
        }
        // Consul promises no order, and a new order is no change.
        let order = |a: &Instance, b: &Instance| (&a.node, &a.id).cmp(&(&b.node, &b.id));
        snapshot.instances.sort_by(order);
        snapshot
            .sidecars
            .sort_by(|a, b| order(&a.registration, &b.registration));
        snapshot
            .unusable
            .sort_by(|a, b| order(&a.instance, &b.instance));
        snapshot
    }

    /// The sidecars and the instances that have an address.
    pub fn registrations(&self) -> impl Iterator<Item = &Instance> {
        let sidecars = self.sidecars.iter().map(|it| &it.registration);
        sidecars.chain(&self.instances)
    }

    pub fn is_empty(&self) -> bool {
        self.instances.is_empty() && self.unusable.is_empty() && self.sidecars.is_empty()
    }

    pub fn has_only_sidecars(&self) -> bool {
        self.instances.is_empty() && self.unusable.is_empty() && !self.sidecars.is_empty()
    }

    pub fn has_failing_check(&self) -> bool {
        self.registrations().any(|it| it.failing_check.is_some())
    }

    /// A digest that is equal for two snapshots that route alike. A check's output is not part of
    /// it.
    pub fn digest(&self) -> u64 {
        let mut hasher = Xxh3::new();
        let unusable = self.unusable.iter().map(|entry| &entry.instance);
        for instance in self.registrations().chain(unusable) {
            (&instance.node, &instance.id, &instance.address).hash(&mut hasher);
            (&instance.tags, instance.weight, instance.registered).hash(&mut hasher);
            instance.mesh.is_some().hash(&mut hasher);
        }
        for sidecar in &self.sidecars {
            (&sidecar.destination_id, sidecar.local_port).hash(&mut hasher);
        }
        (self.unusable.len(), &self.fingerprint.digest).hash(&mut hasher);
        hasher.finish()
    }
}

impl Proxy {
    fn into_sidecar(self, registration: Instance) -> Sidecar {
        Sidecar {
            registration,
            destination: self.destination_service_name.unwrap_or_default(),
            destination_id: self.destination_service_id.unwrap_or_default(),
            local_port: self.local_service_port.and_then(|it| it.try_into().ok()),
        }
    }
}

impl Registration {
    /// `Port`, or else the default among the named ports.
    fn port(&self) -> i64 {
        let named = self.ports.as_deref().unwrap_or_default();
        let default = named.iter().find(|port| port.default == Some(true));
        let named = default.or(named.first()).and_then(|port| port.port);
        self.port.filter(|port| *port != 0).or(named).unwrap_or(0)
    }
}

fn find_tagged<'a, T>(all: &'a Option<BTreeMap<String, T>>, tag: Option<&str>) -> Option<&'a T> {
    let tag = tag?;
    let found = all
        .as_ref()?
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(tag));
    found.map(|(_, address)| address)
}

impl Entry {
    /// The address to connect to. The service's address comes before its node's, as in Consul's own
    /// translation of addresses. For each of the two, the one with the `tag` comes before the plain
    /// one.
    fn address(&self, tag: Option<&str>) -> Result<Address, String> {
        let tagged = find_tagged(&self.service.tagged_addresses, tag);
        let tagged_port = tagged.and_then(|it| it.port).filter(|port| *port != 0);
        let port = tagged_port.unwrap_or(self.service.port());
        let Ok(port @ 1..) = u16::try_from(port) else {
            return Err(format!("its port is {port}: register it with a real port"));
        };
        let hosts = [
            tagged.and_then(|it| it.address.as_ref()),
            self.service.address.as_ref(),
            find_tagged(&self.node.tagged_addresses, tag),
            self.node.address.as_ref(),
        ];
        let host = hosts
            .into_iter()
            .flatten()
            .find(|host| !host.trim().is_empty());
        let host = host.map_or("", String::as_str);
        Address::new(host, port)
            .to_string()
            .parse()
            .map_err(|_| format!("its address {host:?} is neither an IP address nor a host name"))
    }

    fn into_instance(self, address: Address) -> Instance {
        let Self {
            node,
            service,
            checks,
        } = self;
        let health = checks
            .iter()
            .map(Check::health)
            .max()
            .unwrap_or(Health::Passing);
        let weight = service.weights.and_then(|weights| match health {
            Health::Warning => weights.warning,
            _ => weights.passing,
        });
        let name = service.service.unwrap_or_default();
        let is_native = service.connect.and_then(|it| it.native) == Some(true);
        Instance {
            mesh: is_native.then(|| Box::new(MeshPort::new(&name, address.clone()))),
            node: node.node.unwrap_or_default(),
            datacenter: node.datacenter.unwrap_or_default(),
            tags: service.tags.unwrap_or_default(),
            weight: weight.and_then(|w| w.try_into().ok()).unwrap_or(1),
            health,
            failing_check: failing_check(&checks),
            own_checks: Some(own_checks(&checks)),
            own_health: own_health(&checks),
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
        let snapshot = ServiceSnapshot::new(
            serde_json::from_value(entries).unwrap(),
            &ChecksWithResults::new(),
            None,
        );
        let unusable: Vec<_> = snapshot
            .unusable
            .iter()
            .map(|entry| &entry.instance.id)
            .collect();
        assert_eq!(unusable, ["", "far", "url"]);
        let [good] = &snapshot.instances[..] else {
            panic!("{snapshot:?}");
        };
        assert_eq!(good.address.to_string(), "[::1]:80");
        assert_eq!((good.weight, good.health), (1, Health::Passing));
    }

    fn address_of(entry: &serde_json::Value, tag: Option<&str>) -> String {
        let entries = serde_json::from_value(json!([entry])).unwrap();
        let snapshot = ServiceSnapshot::new(entries, &ChecksWithResults::new(), tag);
        snapshot.instances[0].address.to_string()
    }

    #[test]
    fn a_service_with_named_ports_is_reached_on_its_default_one() {
        let entry = json!({"Service": {"Address": "10.0.0.1", "Port": 0, "Ports": [
            {"Name": "metrics", "Port": 9090, "Default": false},
            {"Name": "http", "Port": 8080, "Default": true},
        ]}});
        assert_eq!(address_of(&entry, None), "10.0.0.1:8080");
    }

    #[test]
    fn a_tagged_address_is_used_where_there_is_one() {
        let node = json!({"Address": "10.0.0.9", "TaggedAddresses": {"wan": "192.0.2.9"}});
        let tagged = json!({"wan": {"Address": "192.0.2.1", "Port": 8443}, "lan": {"Port": 0}});
        let own = json!({"Address": "10.0.0.1", "Port": 80, "TaggedAddresses": tagged});
        let own = json!({"Node": node, "Service": own});
        let of_node = json!({"Node": node, "Service": {"Port": 80}});
        for (entry, tag, expected) in [
            (&own, None, "10.0.0.1:80"),
            (&own, Some("WAN"), "192.0.2.1:8443"),
            (&own, Some("lan"), "10.0.0.1:80"),
            (&of_node, Some("wan"), "192.0.2.9:80"),
            (&of_node, Some("wan_ipv6"), "10.0.0.9:80"),
        ] {
            assert_eq!(address_of(entry, tag), expected);
        }
    }
}
