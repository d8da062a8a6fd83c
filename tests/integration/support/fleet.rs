//! A large catalog, written straight into Consul with no agents behind it.

use serde_json::{Value, json};

use super::{Backend, Consul};

const NODES: usize = 100;
const TRANSACTION_LIMIT: usize = 64;

/// A set of generated services. Service number 7 is named `svc-0007`, and has the route
/// `svc-0007.test`.
#[derive(Debug, Clone, Copy)]
pub struct Fleet {
    pub services: usize,
    pub instances: usize,
    /// Whether a service's instances have a health check.
    pub checked: fn(usize) -> bool,
}

impl Fleet {
    pub fn name(service: usize) -> String {
        format!("svc-{service:04}")
    }

    pub fn host(service: usize) -> String {
        format!("{}.test", Self::name(service))
    }

    pub async fn register(&self, consul: &Consul, backend: &Backend) {
        let node = |number| {
            let node = json!({"Node": format!("node-{number}"), "Address": "127.0.0.1"});
            json!({"Node": {"Verb": "set", "Node": node}})
        };
        let mut operations: Vec<_> = (0..NODES).map(node).collect();
        for service in 0..self.services {
            operations.extend(self.instances_on(service, backend));
            if (self.checked)(service) {
                operations.extend(self.checks(service, "passing"));
            }
        }
        transact(consul, &operations).await;
    }

    /// Gives all of a service's instances another port, at once.
    pub async fn move_to(&self, consul: &Consul, service: usize, backend: &Backend) {
        transact(consul, &self.instances_on(service, backend)).await;
    }

    pub async fn set_health(&self, consul: &Consul, service: usize, status: &str) {
        transact(consul, &self.checks(service, status)).await;
    }

    fn instances_on(&self, service: usize, backend: &Backend) -> Vec<Value> {
        let set = |(node, id)| {
            json!({"Service": {"Verb": "set", "Node": node, "Service": {
                "ID": id,
                "Service": Self::name(service),
                "Port": backend.address().port(),
                "Tags": [format!("tagway.route={}", Self::host(service))],
                "Weights": {"Passing": 1, "Warning": 1},
            }}})
        };
        self.places(service).map(set).collect()
    }

    fn checks(&self, service: usize, status: &str) -> Vec<Value> {
        let set = |(node, id)| {
            let check = json!({"Node": node, "CheckID": id, "ServiceID": id, "Status": status});
            json!({"Check": {"Verb": "set", "Check": check}})
        };
        self.places(service).map(set).collect()
    }

    /// The node and id of each instance.
    fn places(&self, service: usize) -> impl Iterator<Item = (String, String)> {
        (0..self.instances).map(move |instance| {
            let node = (service * self.instances + instance) % NODES;
            let id = format!("{}-{instance}", Self::name(service));
            (format!("node-{node}"), id)
        })
    }
}

async fn transact(consul: &Consul, operations: &[Value]) {
    for batch in operations.chunks(TRANSACTION_LIMIT) {
        consul.put("/v1/txn", &json!(batch)).await;
    }
}
