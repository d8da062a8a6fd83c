//! Pairs the instances of a service in the mesh with their sidecars.
//!
//! The follower reads such a service twice: its instances from `/v1/health/service`, and its
//! sidecars from `/v1/health/connect`. A [`MeshService`] keeps the last of each, and joins them into
//! one snapshot. The instance keeps its id, pool and weight, and the sidecar adds a [`MeshPort`] and
//! its tags.

use std::collections::{HashMap, HashSet};

use tagway_config::{Address, ConnectSelector};

use super::entries::{ServiceSnapshot, UnusableEntry};
use crate::model::{Health, Instance, MeshPort};

/// A Connect proxy, and the instance that it stands in front of.
#[derive(Debug, Clone)]
pub(super) struct Sidecar {
    pub registration: Instance,
    pub destination: String,
    /// The id of the instance on the same node. It is empty for a proxy that names none.
    pub destination_id: String,
    /// The port to which the proxy passes connections.
    pub local_port: Option<u16>,
}

impl Sidecar {
    fn key(&self) -> (String, Address) {
        let Instance { id, address, .. } = &self.registration;
        (id.clone(), address.clone())
    }

    fn fronts(&self, instance: &Instance) -> bool {
        if self.destination_id.is_empty() {
            self.local_port == Some(instance.address.port())
        } else {
            self.destination_id == instance.id
        }
    }
}

/// The two halves of a service in the mesh, as they were last read.
#[derive(Default)]
pub(super) struct MeshService {
    instances: Option<Instances>,
    sidecars: Option<Vec<Sidecar>>,
    /// For each list of tags that instances have, the tags of such an instance's sidecar. An instance
    /// that lacks a sidecar takes these, since they may be all that keeps its routes off plain text.
    sidecar_tags: HashMap<Vec<String>, Vec<String>>,
    /// The sidecars that were serving when Consul lost its state. Each counts as passing until its
    /// checks have run again.
    served_before_reset: HashSet<(String, Address)>,
}

struct Instances {
    usable: Vec<Instance>,
    unusable: Vec<UnusableEntry>,
    is_filtered: bool,
}

impl MeshService {
    pub fn set_instances(&mut self, snapshot: ServiceSnapshot) {
        self.instances = Some(Instances {
            usable: snapshot.instances,
            unusable: snapshot.unusable,
            is_filtered: snapshot.is_filtered,
        });
    }

    pub fn set_sidecars(&mut self, sidecars: Vec<Sidecar>) {
        for checked in sidecars.iter().filter(|it| !it.registration.unchecked) {
            self.served_before_reset.remove(&checked.key());
        }
        self.sidecars = Some(sidecars);
    }

    pub fn has_sidecars(&self) -> bool {
        self.sidecars.as_ref().is_none_or(|all| !all.is_empty())
    }

    /// Keeps the service from being published until its instances have been read again.
    pub fn forget_instances(&mut self) {
        self.instances = None;
    }

    /// Forgets both halves, since nothing that was read before a reset may be published after it.
    pub fn mark_reset(&mut self) {
        self.forget_instances();
        let sidecars = self.sidecars.take().unwrap_or_default();
        let serving = sidecars.iter().filter(|it| it.registration.health.serves());
        self.served_before_reset.extend(serving.map(Sidecar::key));
    }

    /// The service's instances with their sidecars. `None` until both halves have been read.
    pub fn join(&mut self, selector: &ConnectSelector) -> Option<ServiceSnapshot> {
        let (instances, sidecars) = (self.instances.as_ref()?, self.sidecars.as_ref()?);
        let mut on_node = HashMap::<&str, Vec<&Sidecar>>::new();
        for sidecar in sidecars {
            let node = &sidecar.registration.node;
            on_node.entry(node).or_default().push(sidecar);
        }
        let mut take_sidecar = |instance: &Instance| {
            let candidates = on_node.get_mut(instance.node.as_str())?;
            let fronting = candidates.extract_if(.., |it| it.fronts(instance));
            fronting.min_by_key(|it| it.registration.health)
        };

        let mut snapshot = ServiceSnapshot {
            is_filtered: instances.is_filtered,
            ..ServiceSnapshot::default()
        };
        let mut pairs = Vec::new();
        for instance in &instances.usable {
            pairs.push((instance.clone(), take_sidecar(instance)));
        }
        // An instance needs no port of its own if its sidecar has one.
        for entry in &instances.unusable {
            match take_sidecar(&entry.instance) {
                Some(sidecar) => pairs.push((at_sidecar(&entry.instance, sidecar), Some(sidecar))),
                None => snapshot.unusable.push(entry.clone()),
            }
        }
        // A proxy that names no instance is one itself. Any other has outlived its instance.
        let unpaired = on_node.into_values().flatten();
        for sidecar in unpaired.filter(|it| it.destination_id.is_empty()) {
            let mut instance = sidecar.registration.clone();
            instance.service.clone_from(&sidecar.destination);
            pairs.push((instance, Some(sidecar)));
        }
        pairs.sort_by(|(a, _), (b, _)| (&a.node, &a.id).cmp(&(&b.node, &b.id)));

        if !pairs.is_empty() {
            let in_use: HashSet<_> = pairs.iter().map(|(instance, _)| &instance.tags).collect();
            self.sidecar_tags.retain(|tags, _| in_use.contains(tags));
        }
        for (instance, sidecar) in &pairs {
            if let Some(sidecar) = sidecar {
                let tags = sidecar.registration.tags.clone();
                self.sidecar_tags.insert(instance.tags.clone(), tags);
            }
        }
        for (mut instance, sidecar) in pairs {
            let own_tags = sidecar.map(|it| &it.registration.tags);
            if let Some(tags) = own_tags.or_else(|| self.sidecar_tags.get(&instance.tags)) {
                snapshot.relies_on_sidecar |= selector.relies_on_sidecar(&instance.tags, tags);
                instance.tags = selector.merge_tags(&instance.tags, tags);
            }
            if let Some(sidecar) = sidecar {
                instance.mesh = Some(Box::new(self.mesh_port(sidecar, &instance)));
            }
            snapshot.instances.push(instance);
        }
        Some(snapshot)
    }

    fn mesh_port(&self, sidecar: &Sidecar, instance: &Instance) -> MeshPort {
        let registration = &sidecar.registration;
        let mut port = MeshPort::new(&sidecar.destination, registration.address.clone());
        port.is_only_port = instance.address == registration.address;
        let is_excused =
            registration.unchecked && self.served_before_reset.contains(&sidecar.key());
        if registration.health != Health::Passing && !is_excused {
            port.health = registration.health;
            port.failing_check.clone_from(&registration.failing_check);
        }
        port
    }
}

fn at_sidecar(instance: &Instance, sidecar: &Sidecar) -> Instance {
    Instance {
        address: sidecar.registration.address.clone(),
        socket: sidecar.registration.socket,
        ..instance.clone()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::checks::ChecksWithResults;
    use super::*;

    const ROUTE: &str = "tagway.route=/ connect=true";

    fn snapshot(entries: &[Value]) -> ServiceSnapshot {
        let entries = serde_json::from_value(json!(entries)).unwrap();
        ServiceSnapshot::new(entries, &ChecksWithResults::new(), None)
    }

    fn app(id: &str, port: u16) -> Value {
        json!({"Service": {"ID": id, "Service": "shop", "Address": "10.0.0.1", "Port": port}})
    }

    fn sidecar(destination_id: &str, port: u16, status: &str) -> Value {
        let proxy =
            json!({"DestinationServiceName": "shop", "DestinationServiceID": destination_id});
        json!({"Checks": [{"CheckID": "tcp", "Status": status}], "Service": {
            "Kind": "connect-proxy", "ID": format!("proxy-{port}"), "Service": "proxy",
            "Address": "10.0.0.1", "Port": port, "Tags": [ROUTE], "Proxy": proxy,
        }})
    }

    fn join(service: &mut MeshService, apps: &[Value], sidecars: &[Value]) -> Vec<Instance> {
        service.set_instances(snapshot(apps));
        service.set_sidecars(snapshot(sidecars).sidecars);
        service.join(&ConnectSelector::default()).unwrap().instances
    }

    #[test]
    fn each_instance_gets_its_own_sidecar_and_never_loses_its_tags() {
        let mut service = MeshService::default();
        let apps = [app("a", 80), app("alone", 81), app("portless", 0)];
        let sidecars = [("a", 1), ("portless", 2), ("gone", 3), ("", 4)];
        let sidecars = sidecars.map(|(id, port)| sidecar(id, port, "passing"));
        let joined = join(&mut service, &apps, &sidecars);
        let port = |it: &Instance| Some(it.mesh.as_ref()?.address.port());
        assert_eq!(
            Vec::from_iter(joined.iter().map(|it| (it.id.as_str(), port(it)))),
            [
                ("a", Some(1)),
                ("alone", None),
                ("portless", Some(2)),
                ("proxy-4", Some(4))
            ]
        );
        assert!(joined.iter().all(|it| it.tags == [ROUTE]));
        assert_eq!(join(&mut service, &apps[..1], &[])[0].tags, [ROUTE]);
    }

    #[test]
    fn only_a_sidecar_that_served_before_a_reset_need_not_wait_for_its_check() {
        let (mut service, apps) = (MeshService::default(), [app("a", 80)]);
        let health = |service: &mut MeshService, status| {
            let joined = join(service, &apps, &[sidecar("a", 1, status)]);
            joined[0].mesh.as_ref().unwrap().health
        };
        assert_eq!(health(&mut service, "critical"), Health::Critical);
        assert_eq!(health(&mut service, "passing"), Health::Passing);
        service.mark_reset();
        assert!(service.join(&ConnectSelector::default()).is_none());
        assert_eq!(health(&mut service, "critical"), Health::Passing);
        assert_eq!(health(&mut service, "passing"), Health::Passing);
        assert_eq!(health(&mut service, "critical"), Health::Critical);
    }
}
