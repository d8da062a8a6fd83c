//! An instance of a service, to register with Consul or with the built-in registry.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::Backend;

/// A builder for the registration of one instance.
#[derive(Debug, Clone)]
pub struct Service {
    pub name: String,
    pub id: String,
    address: SocketAddr,
    tags: Vec<String>,
    check: Option<&'static str>,
}

impl Service {
    /// An instance of `name`, whose id is the backend's name.
    pub fn on(name: &str, backend: &Backend) -> Self {
        Self::at(name, backend.name(), backend.address())
    }

    pub fn at(name: &str, id: &str, address: SocketAddr) -> Self {
        Self {
            name: name.to_owned(),
            id: id.to_owned(),
            address,
            tags: Vec::new(),
            check: None,
        }
    }

    pub fn tags(mut self, tags: &[&str]) -> Self {
        self.tags.extend(tags.iter().map(|&tag| tag.to_owned()));
        self
    }

    /// In Consul, adds a TTL check that has this status until `Consul::set_check` changes it.
    pub fn check(mut self, status: &'static str) -> Self {
        self.check = Some(status);
        self
    }

    /// The body for Consul's `/v1/agent/service/register`.
    pub fn for_consul(&self) -> Value {
        json!({
            "Name": self.name,
            "ID": self.id,
            "Address": self.address.ip(),
            "Port": self.address.port(),
            "Tags": self.tags,
            "Check": self.check.map(|status| json!({"TTL": "1h", "Status": status})),
        })
    }

    /// The body for tagway's `/v1/registry/{service}/{id}`.
    pub fn for_registry(&self) -> Value {
        assert!(self.check.is_none(), "the registry has no TTL checks");
        json!({"address": self.address, "tags": self.tags})
    }
}
