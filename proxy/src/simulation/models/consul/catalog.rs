//! Consul's catalog: instances and their checks, with an index for each table and each service.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::super::api::{Reply, text_of, uuid};
use super::Store;

#[derive(Debug, Clone, PartialEq)]
pub struct Registration {
    pub node: String,
    pub id: String,
    pub service: String,
    pub tags: Vec<String>,
    pub address: String,
    pub port: u16,
    pub check: Option<Check>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Check {
    pub status: String,
    /// Empty until the check first runs.
    pub output: String,
}

impl Registration {
    pub(super) fn of_server() -> Self {
        Self {
            node: "server".into(),
            id: "consul".into(),
            service: "consul".into(),
            tags: Vec::new(),
            address: "10.0.0.1".into(),
            port: 8300,
            check: None,
        }
    }

    /// Reads the body of `/v1/catalog/register`.
    pub(super) fn from_json(body: &Value) -> Self {
        let service = &body["Service"];
        let tags = service["Tags"].as_array().into_iter().flatten();
        Self {
            node: text_of(&body["Node"]),
            id: text_of(&service["ID"]),
            service: text_of(&service["Service"]),
            tags: tags.map(text_of).collect(),
            address: text_of(&body["Address"]),
            port: service["Port"].as_u64().unwrap_or_default() as u16,
            check: body.get("Check").map(|check| Check {
                status: text_of(&check["Status"]),
                output: text_of(&check["Output"]),
            }),
        }
    }

    fn check_json(&self) -> Option<Value> {
        let check = self.check.as_ref()?;
        Some(json!({
            "Node": self.node,
            "CheckID": format!("service:{}", self.id),
            "Status": check.status,
            "Output": check.output,
            "ServiceID": self.id,
            "ServiceName": self.service,
            "ServiceTags": self.tags,
        }))
    }
}

#[derive(Clone)]
struct Entry {
    registration: Registration,
    created: u64,
    modified: u64,
}

#[derive(Clone, Default)]
struct Service {
    index: u64,
    entries: BTreeMap<String, Entry>,
}

#[derive(Clone, Default)]
pub(super) struct Catalog {
    server_id: String,
    /// By name in lower case.
    services: BTreeMap<String, Service>,
    pub services_index: u64,
    pub checks_index: u64,
    /// When a service last lost its last instance. Every unknown service has this index.
    extinction_index: Option<u64>,
}

impl Store {
    pub fn register(&mut self, registration: Registration) {
        let index = self.next_index();
        let catalog = &mut self.catalog;
        let name = registration.service.to_lowercase();
        let service = catalog.services.entry(name).or_default();
        let before = service.entries.get(&registration.id);
        let old = before.map(|entry| &entry.registration);
        // Any write of a check counts as a change to that table.
        if registration.check.is_some() {
            catalog.checks_index = index;
        }
        if old == Some(&registration) {
            return;
        }
        let without_check = |registration: &Registration| Registration {
            check: None,
            ..registration.clone()
        };
        let modified = match before {
            Some(entry) if without_check(&entry.registration) == without_check(&registration) => {
                entry.modified
            }
            _ => index,
        };
        catalog.services_index = catalog.services_index.max(modified);

        let entry = Entry {
            created: before.map_or(index, |entry| entry.created),
            modified,
            registration,
        };
        service.index = index;
        service.entries.insert(entry.registration.id.clone(), entry);
    }

    pub fn deregister(&mut self, id: &str) {
        let index = self.next_index();
        let catalog = &mut self.catalog;
        for service in catalog.services.values_mut() {
            let Some(entry) = service.entries.remove(id) else {
                continue;
            };
            service.index = index;
            catalog.services_index = index;
            if entry.registration.check.is_some() {
                catalog.checks_index = index;
            }
            if service.entries.is_empty() {
                catalog.extinction_index = Some(index);
            }
        }
        catalog
            .services
            .retain(|_, service| !service.entries.is_empty());
    }
}

impl Catalog {
    pub fn new(server: u64) -> Self {
        Self {
            server_id: uuid(0xc0, server),
            ..Self::default()
        }
    }

    pub fn index_of(&self, name: &str) -> u64 {
        let own = self.services.get(name).map(|service| service.index);
        own.or(self.extinction_index)
            .unwrap_or(self.services_index.max(self.checks_index))
    }

    pub fn services(&self) -> Reply {
        let mut tags = BTreeMap::<&str, BTreeSet<&String>>::new();
        for registration in self.registrations() {
            let of_service = tags.entry(&registration.service).or_default();
            of_service.extend(&registration.tags);
        }
        Reply::text(200, serde_json::to_string(&tags).unwrap())
    }

    pub fn instances(&self, name: &str) -> Reply {
        let describe = |entry: &Entry| {
            let registration = &entry.registration;
            let is_server = registration.service == "consul";
            json!({
                "ID": if is_server { &self.server_id } else { "" },
                "Node": registration.node,
                "ServiceID": registration.id,
                "CreateIndex": entry.created,
                "ModifyIndex": entry.modified,
            })
        };
        Reply::json(200, Value::from_iter(self.entries(name).map(describe)))
    }

    pub fn health(&self, name: &str) -> Reply {
        let describe = |entry: &Entry| {
            let registration = &entry.registration;
            json!({
                "Node": {
                    "Node": registration.node,
                    "Address": registration.address,
                    "Datacenter": "dc1",
                },
                "Service": {
                    "ID": registration.id,
                    "Service": registration.service,
                    "Tags": registration.tags,
                    "Address": "",
                    "Port": registration.port,
                    "Weights": {"Passing": 1, "Warning": 1},
                    "CreateIndex": entry.created,
                    "ModifyIndex": entry.modified,
                },
                "Checks": Value::from_iter(registration.check_json()),
            })
        };
        Reply::json(200, Value::from_iter(self.entries(name).map(describe)))
    }

    pub fn all_checks(&self) -> Reply {
        let checks = self.registrations().filter_map(Registration::check_json);
        Reply::json(200, Value::from_iter(checks))
    }

    fn entries(&self, name: &str) -> impl Iterator<Item = &Entry> {
        let service = self.services.get(name).into_iter();
        service.flat_map(|service| service.entries.values())
    }

    fn registrations(&self) -> impl Iterator<Item = &Registration> {
        let entries = self.services.values().flat_map(|it| it.entries.values());
        entries.map(|entry| &entry.registration)
    }
}
