//! Finds what `tagway drain --node` is about: the instances on a node, service by service.
//!
//! A drained list has Nomad's id for a node, and the catalog knows the node's name only while an
//! instance runs there. A node's drain therefore adds the entry `node=NAME@NODE`, which matches no
//! instance, so that the name still finds the entries after the node has been emptied.

use std::collections::BTreeSet;
use std::sync::Arc;

use tagway_config::{Drained, closest};
use tagway_discovery::Instance;

use super::NamedInstance;
use crate::admin::ApiError;
use crate::control::{Service, SnapshotStore};

const NAME_PREFIX: &str = "node=";
/// The length of a Nomad node's id, and of the part of it that Nomad's commands print.
const NOMAD_ID_LEN: usize = 36;
const SHORT_ID_LEN: usize = 8;
const MAX_NODES_SHOWN: usize = 10;

/// A node as an operator names it.
pub struct NamedNode {
    pub name: String,
    /// The node as instances and drained lists give it, in lower case. A machine that runs both
    /// Consul and Nomad has several such keys.
    keys: BTreeSet<String>,
}

impl NamedNode {
    pub fn new(name: &str, services: &[Arc<Service>]) -> Self {
        let name = name.trim();
        let mut keys = BTreeSet::from([name.to_ascii_lowercase()]);
        for instance in registrations(services) {
            let nomad_name = instance.node_name.as_deref().map(str::to_ascii_lowercase);
            let has_name = nomad_name.iter().any(|it| it.eq_ignore_ascii_case(name));
            if has_name || is_id_of(name, &instance.node) {
                keys.insert(instance.node.to_ascii_lowercase());
                // Consul and Nomad both name a node after its host, unless told otherwise.
                keys.extend(nomad_name);
            }
        }
        for (id, node) in services.iter().flat_map(|it| entries(&it.policy.drained)) {
            let stored_name = id.strip_prefix(NAME_PREFIX);
            if stored_name.is_some_and(|it| it.eq_ignore_ascii_case(name)) || is_id_of(name, node) {
                keys.insert(node.to_ascii_lowercase());
            }
        }
        // An instance that has no node is on none.
        keys.remove("");
        Self {
            name: name.to_owned(),
            keys,
        }
    }

    fn has_key(&self, node: &str) -> bool {
        self.keys.contains(&node.to_ascii_lowercase())
    }

    /// The service's instances on the node, with those that have left it and are still in the
    /// drained list or still have requests in flight.
    pub fn instances(
        &self,
        service: &Arc<Service>,
        snapshots: &SnapshotStore,
    ) -> Vec<NamedInstance> {
        let listed = service.instances.iter().map(|it| &it.registration);
        let listed = listed.filter(|it| self.has_key(&it.node));
        let mut found = Vec::from_iter(listed.map(|it| (it.id.as_str(), it.node.as_str())));
        let drains = snapshots.drains.list();
        let leaving = drains.iter().filter(|it| it.service == service.name);
        let leaving =
            leaving.map(|it| (it.endpoint.key.id.as_str(), it.endpoint.key.node.as_str()));
        let stored =
            entries(&service.policy.drained).filter(|(id, _)| !id.starts_with(NAME_PREFIX));
        found.extend(leaving.chain(stored).filter(|(_, node)| self.has_key(node)));
        let mut seen = BTreeSet::new();
        found.retain(|(id, node)| seen.insert(Drained::entry(id, node).to_ascii_lowercase()));
        let named = |(id, node): (&str, &str)| NamedInstance {
            service: service.clone(),
            id: id.to_owned(),
            node: node.to_owned(),
        };
        found.into_iter().map(named).collect()
    }

    /// Adds to a drained list Nomad's name for the node, if `service` has it under another key.
    pub fn add_name(&self, service: &Service, drained: &mut Drained) -> Result<(), String> {
        let listed = service.instances.iter().map(|it| &it.registration);
        for instance in listed.filter(|it| self.has_key(&it.node)) {
            if let Some(name) = &instance.node_name
                && !name.eq_ignore_ascii_case(&instance.node)
            {
                drained.add(&format!("{NAME_PREFIX}{name}"), &instance.node)?;
            }
        }
        Ok(())
    }

    /// Removes from a drained list every entry that names the node.
    pub fn remove_from(&self, drained: &mut Drained) {
        drained.retain(|entry| {
            !entry
                .rsplit_once('@')
                .is_some_and(|(_, node)| self.has_key(node))
        });
    }

    /// The error for a node that has no instance, with the nodes that have some.
    pub fn unknown(&self, services: &[Arc<Service>]) -> ApiError {
        let listed = registrations(services).map(|it| it.node_name.as_deref().unwrap_or(&it.node));
        let stored = services.iter().flat_map(|it| entries(&it.policy.drained));
        let stored = stored.map(|(id, node)| id.strip_prefix(NAME_PREFIX).unwrap_or(node));
        let known: BTreeSet<_> = listed.chain(stored).filter(|it| !it.is_empty()).collect();
        let known = Vec::from_iter(known);
        let advice = match closest(&self.name, &known) {
            Some(node) => format!("did you mean `{node}`?"),
            None if known.is_empty() => "no instance has a node".to_owned(),
            None => {
                let shown = &known[..known.len().min(MAX_NODES_SHOWN)];
                format!("the known nodes include {}", shown.join(", "))
            }
        };
        ApiError::not_found(format!(
            "no instance is known on the node {:?}; {advice}",
            self.name
        ))
    }
}

/// Removes the name of each node on which no instance is drained any more.
pub fn drop_unused_names(drained: &mut Drained) {
    let instances = entries(drained).filter(|(id, _)| !id.starts_with(NAME_PREFIX));
    let used: BTreeSet<_> = instances.map(|(_, node)| node.to_owned()).collect();
    drained.retain(|entry| match entry.rsplit_once('@') {
        Some((id, node)) if id.starts_with(NAME_PREFIX) => used.contains(node),
        _ => true,
    });
}

/// The id and the node of each entry that has both.
fn entries(drained: &Drained) -> impl Iterator<Item = (&str, &str)> {
    drained.entries().filter_map(|entry| entry.rsplit_once('@'))
}

fn registrations(services: &[Arc<Service>]) -> impl Iterator<Item = &Instance> {
    let instances = services.iter().flat_map(|service| service.instances.iter());
    instances.map(|it| -> &Instance { &it.registration })
}

/// Whether `node` is a Nomad node's id, and `typed` is that id or its short form.
fn is_id_of(typed: &str, node: &str) -> bool {
    let is_id =
        node.len() == NOMAD_ID_LEN && node.bytes().all(|it| it.is_ascii_hexdigit() || it == b'-');
    let start = node.get(..typed.len());
    is_id && typed.len() >= SHORT_ID_LEN && start.is_some_and(|it| it.eq_ignore_ascii_case(typed))
}
