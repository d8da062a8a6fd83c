//! The state that Consul's servers replicate, and the routes of the API that lead to it.

use std::time::Duration;

use http::Method;

use super::super::api::{Call, Reply, text_of};
use super::Rights;
use super::catalog::{Catalog, Registration};
use super::kv::Kv;
use super::sessions::Sessions;

#[derive(Clone)]
pub struct Store {
    /// Rises with every write, even one that changes nothing.
    pub(super) raft_index: u64,
    pub(super) now: Duration,
    pub(super) catalog: Catalog,
    pub(super) kv: Kv,
    pub(super) sessions: Sessions,
}

pub(super) enum Query<'a> {
    Services,
    Instances(String),
    Health(String),
    AllChecks,
    Key(&'a str),
    Tree(&'a str),
    Keys {
        prefix: &'a str,
        separator: Option<&'a str>,
    },
}

impl<'a> Query<'a> {
    pub fn of(call: &'a Call) -> Self {
        if let Some(key) = call.path.strip_prefix("kv/") {
            if call.has("keys") {
                return Self::Keys {
                    prefix: key,
                    separator: call.param("separator"),
                };
            }
            if call.has("recurse") {
                return Self::Tree(key);
            }
            return Self::Key(key);
        }
        match call.path.split('/').collect::<Vec<_>>()[..] {
            ["catalog", "services"] => Self::Services,
            ["catalog", "service", name] => Self::Instances(name.to_lowercase()),
            ["health", "service", name] => Self::Health(name.to_lowercase()),
            ["health", "state", "any"] => Self::AllChecks,
            _ => call.unmodelled(),
        }
    }

    pub fn is_of_catalog(&self) -> bool {
        !matches!(self, Self::Key(_) | Self::Tree(_) | Self::Keys { .. })
    }
}

impl Store {
    /// A new cluster, in which the one server has registered itself.
    pub(super) fn new(server: u64, now: Duration) -> Self {
        let mut store = Self {
            raft_index: 4,
            now,
            catalog: Catalog::new(server),
            kv: Kv::default(),
            sessions: Sessions::default(),
        };
        store.register(Registration::of_server());
        store
    }

    pub(super) fn next_index(&mut self) -> u64 {
        self.raft_index += 1;
        self.raft_index
    }

    pub(super) fn index_of(&self, query: &Query<'_>) -> u64 {
        let index = match query {
            Query::Services => self.catalog.services_index,
            Query::Instances(name) | Query::Health(name) => self.catalog.index_of(name),
            Query::AllChecks => self.catalog.checks_index,
            Query::Key(key) => self.kv.index_of_key(key),
            Query::Tree(prefix) | Query::Keys { prefix, .. } => self.kv.index_of_prefix(prefix),
        };
        index.max(1)
    }

    /// Entries that the token may not read are left out of an answer that is otherwise the same.
    pub(super) fn answer(&self, query: &Query<'_>, rights: Rights) -> Reply {
        let sees_instances = rights.read_services && rights.read_nodes;
        let filtered = |reply: Reply| reply.with("x-consul-results-filtered-by-acls", true);
        match query {
            Query::Services if !rights.read_services => filtered(Reply::text(200, "{}")),
            Query::Services => self.catalog.services(),
            _ if query.is_of_catalog() && !sees_instances => filtered(Reply::text(200, "[]")),
            Query::Instances(name) => self.catalog.instances(name),
            Query::Health(name) => self.catalog.health(name),
            Query::AllChecks => self.catalog.all_checks(),
            Query::Tree(_) if !rights.read_keys => filtered(Reply::text(404, "")),
            Query::Keys { prefix, .. } if !rights.read_keys => filtered(Kv::no_keys(prefix)),
            Query::Key(key) => self.kv.get(key),
            Query::Tree(prefix) => self.kv.get_tree(prefix),
            Query::Keys { prefix, separator } => self.kv.keys(prefix, *separator),
        }
    }

    pub(super) fn apply(&mut self, call: &Call, rights: Rights) -> Reply {
        if call.path == "txn" {
            return self.transact(&call.json(), rights);
        }
        if !rights.write {
            return Reply::denied();
        }
        match call.path.split('/').collect::<Vec<_>>()[..] {
            ["kv", ..] if call.method == Method::DELETE => self.delete_key(&call.path[3..]),
            ["kv", ..] => self.put_key(&call.path[3..], &String::from_utf8_lossy(&call.body)),
            ["catalog", "register"] => self.register(Registration::from_json(&call.json())),
            ["catalog", "deregister"] => self.deregister(&text_of(&call.json()["ServiceID"])),
            ["session", "create"] => return self.create_session(&call.json()),
            ["session", "renew", id] => return self.renew_session(id),
            ["session", "destroy", id] => self.destroy_session(id),
            _ => call.unmodelled(),
        }
        Reply::json(200, true)
    }
}
