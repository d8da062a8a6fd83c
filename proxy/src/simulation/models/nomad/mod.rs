//! A Nomad cluster. It has no scheduler: its user places and stops the allocations.

mod deployments;
mod events;
mod variables;
mod workloads;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;

pub use deployments::Deployment;
pub use workloads::{Allocation, Registration};

use super::api::{Call, Reply, block};

pub const NAMESPACES: [&str; 3] = ["default", "other", "team"];

/// A token's rights. The default is none.
#[derive(Debug, Clone, Default)]
pub struct Rights {
    /// Where the rights below hold. `None` stands for `namespace "*"`.
    pub namespaces: Option<Vec<&'static str>>,
    pub read_jobs: bool,
    pub read_variables: bool,
    /// Covers Variables and deployments.
    pub write: bool,
}

impl Rights {
    pub const ALL: Self = Self {
        namespaces: None,
        read_jobs: true,
        read_variables: true,
        write: true,
    };

    fn covers(&self, namespace: &str) -> bool {
        let named = self.namespaces.as_ref();
        named.is_none_or(|named| named.contains(&namespace))
    }

    /// Whether a list of the namespace `asked`, which may be `*`, has what is in `namespace`.
    fn shows(&self, asked: &str, namespace: &str) -> bool {
        (asked == "*" || asked == namespace) && self.covers(namespace)
    }
}

#[derive(Default)]
pub struct Nomad {
    store: Mutex<Store>,
    tokens: Mutex<BTreeMap<String, Rights>>,
    changed: Notify,
}

/// The state that Nomad's servers replicate.
#[derive(Default)]
pub struct Store {
    raft_index: u64,
    now: Duration,
    workloads: workloads::Workloads,
    deployments: BTreeMap<String, Deployment>,
    variables: variables::Variables,
    events: events::Buffer,
}

impl Nomad {
    pub fn read<T>(&self, read: impl FnOnce(&Store) -> T) -> T {
        read(&self.store.lock())
    }

    pub fn write<T>(&self, write: impl FnOnce(&mut Store) -> T) -> T {
        let mut store = self.store.lock();
        let before = store.raft_index;
        let result = write(&mut store);
        if store.raft_index != before {
            self.changed.notify_waiters();
        }
        result
    }

    /// Sets the cluster's clock, by which locks expire.
    pub fn advance_to(&self, now: Duration) {
        self.write(|store| {
            store.now = now;
            store.expire_locks();
        });
    }

    /// With `None`, Nomad no longer knows the token.
    pub fn set_token(&self, token: &str, rights: Option<Rights>) {
        match rights {
            Some(rights) => self.tokens.lock().insert(token.to_owned(), rights),
            None => self.tokens.lock().remove(token),
        };
        self.changed.notify_waiters();
    }

    /// Replaces the cluster by an empty one, whose index starts over.
    pub fn rebuild(&self) {
        self.write(|store| {
            *store = Store {
                now: store.now,
                ..Store::default()
            };
        });
    }

    pub async fn answer(self: &Arc<Self>, call: &Call) -> Reply {
        if call.path == "event/stream" {
            return self.stream(call);
        }
        // A blocking query keeps the rights that it began with.
        let Some(rights) = self.rights_of(call.token.as_deref()) else {
            return Reply::denied();
        };
        if call.method != Method::GET {
            return self.write(|store| store.apply(call, &rights));
        }
        if let Some(after) = call.blocks_after() {
            let has_passed = || self.read(|store| store.index_of(call)) > after;
            block(&self.changed, call.wait(), has_passed).await;
        }
        self.read(|store| {
            let reply = store.answer(call, &rights);
            reply.with("x-nomad-index", store.index_of(call))
        })
    }

    fn rights_of(&self, token: Option<&str>) -> Option<Rights> {
        self.tokens.lock().get(token?).cloned()
    }
}

impl Store {
    fn next_index(&mut self) -> u64 {
        self.raft_index = self.raft_index.max(1) + 1;
        self.raft_index
    }

    /// Nomad keeps one index for a whole table, so any write to it wakes every query on it.
    fn index_of(&self, call: &Call) -> u64 {
        let index = match call.path.split('/').next() {
            Some("services" | "service") => self.workloads.services_index,
            Some("allocations" | "allocation" | "job") => self.workloads.allocations_index,
            Some("vars" | "var") => self.variables.index,
            _ => 1,
        };
        index.max(1)
    }

    fn answer(&self, call: &Call, rights: &Rights) -> Reply {
        let namespace = namespace_of(call);
        let may_read_jobs = rights.read_jobs && (namespace == "*" || rights.covers(namespace));
        match call.path.split('/').collect::<Vec<_>>()[..] {
            ["namespaces"] => {
                // A right to Variables alone shows no namespace.
                let visible = NAMESPACES
                    .into_iter()
                    .filter(|name| rights.read_jobs && rights.covers(name));
                Reply::json(200, Value::from_iter(visible.map(|it| json!({"Name": it}))))
            }
            ["vars"] => self.list_variables(call, rights),
            ["var", ..] => self.get_variable(call, rights),
            ["services"] if namespace == "*" && !rights.read_jobs => Reply::text(200, "[]"),
            _ if !may_read_jobs => Reply::denied(),
            ["services"] => self.list_services(namespace, rights),
            ["service", name] => self.get_service(namespace, name),
            ["allocations"] => self.list_allocations(namespace, rights),
            ["job", job, "allocations"] => self.list_allocations_of_job(namespace, job),
            ["allocation", id] => self.get_allocation(id),
            ["client", "allocation", id, "checks"] => self.get_checks(id),
            ["deployment", id] => self.get_deployment(id),
            _ => call.unmodelled(),
        }
    }

    fn apply(&mut self, call: &Call, rights: &Rights) -> Reply {
        if !rights.write || !rights.covers(namespace_of(call)) {
            return Reply::denied();
        }
        match call.path.split('/').collect::<Vec<_>>()[..] {
            ["var", ..] => self.write_variable(call),
            ["deployment", "promote", id] => self.promote(id),
            ["deployment", "fail", id] => self.fail(id),
            _ => call.unmodelled(),
        }
    }
}

fn namespace_of(call: &Call) -> &str {
    call.param("namespace").unwrap_or("default")
}
