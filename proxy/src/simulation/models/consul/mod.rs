//! A Consul cluster, and the agents through which its clients reach it.

mod catalog;
mod kv;
mod sessions;
mod store;
mod txn;

use std::collections::BTreeMap;
use std::time::Duration;

use http::Method;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;

pub use catalog::{Check, Registration};
use store::Query;
pub use store::Store;

use super::api::{Call, Reply, block};

/// How long a server looks for a leader before it gives up.
const LEADER_SEARCH: Duration = Duration::from_secs(7);

#[derive(Debug, Clone)]
pub struct Settings {
    /// Consul 1.10 and later answer a watch on a service from the agent's own view.
    pub streams: bool,
    /// With `discovery_max_stale`, any server answers for the catalog unless told otherwise.
    pub reads_stale_by_default: bool,
    pub tombstone_ttl: Duration,
    pub connection_limit: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            streams: false,
            reads_stale_by_default: false,
            tombstone_ttl: Duration::from_secs(15 * 60),
            connection_limit: 200,
        }
    }
}

/// A token's rights. The default is none.
#[derive(Debug, Clone, Copy, Default)]
pub struct Rights {
    pub read_services: bool,
    pub read_nodes: bool,
    pub read_keys: bool,
    /// Also covers sessions and registrations.
    pub write: bool,
}

impl Rights {
    pub const ALL: Self = Self {
        read_services: true,
        read_nodes: true,
        read_keys: true,
        write: true,
    };
}

pub struct Consul {
    settings: Settings,
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    store: Store,
    /// Counts the times that `store` was replaced, which ends every blocking query.
    restores: u64,
    has_leader: bool,
    tokens: BTreeMap<String, Rights>,
    agents: BTreeMap<usize, Agent>,
}

#[derive(Default)]
struct Agent {
    /// The state of the follower that feeds this agent, while it is cut off from the leader.
    lagging_copy: Option<Store>,
    /// When the wait of each blocking query ends. One whose client has left stays until then.
    watches: Vec<Duration>,
    refusals: usize,
}

impl Consul {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            state: Mutex::new(State {
                store: Store::new(0, Duration::ZERO),
                restores: 0,
                has_leader: true,
                tokens: BTreeMap::new(),
                agents: BTreeMap::new(),
            }),
            changed: Notify::new(),
        }
    }

    pub fn read<T>(&self, read: impl FnOnce(&Store) -> T) -> T {
        read(&self.state.lock().store)
    }

    pub fn write<T>(&self, write: impl FnOnce(&mut Store) -> T) -> T {
        let store = &mut self.state.lock().store;
        let before = store.raft_index;
        let result = write(store);
        if store.raft_index != before {
            self.changed.notify_waiters();
        }
        result
    }

    /// Sets the cluster's clock, by which sessions and tombstones expire.
    pub fn advance_to(&self, now: Duration) {
        self.write(|store| {
            store.now = now;
            store.expire_sessions();
            store.collect_tombstones(self.settings.tombstone_ttl);
        });
    }

    /// With `None`, Consul no longer knows the token.
    pub fn set_token(&self, token: &str, rights: Option<Rights>) {
        let tokens = &mut self.state.lock().tokens;
        match rights {
            Some(rights) => tokens.insert(token.to_owned(), rights),
            None => tokens.remove(token),
        };
    }

    pub fn set_leader(&self, has_leader: bool) {
        self.state.lock().has_leader = has_leader;
        self.changed.notify_waiters();
    }

    /// Freezes the agent's streamed views and its stale reads, or lets them catch up.
    pub fn set_lagging(&self, agent: usize, is_lagging: bool) {
        let mut state = self.state.lock();
        let copy = is_lagging.then(|| state.store.clone());
        state.agents.entry(agent).or_default().lagging_copy = copy;
        self.changed.notify_waiters();
    }

    /// As `consul snapshot restore` does: the tables' indexes go back, and raft's goes on.
    pub fn restore(&self, mut snapshot: Store) {
        self.replace_store(|store| {
            snapshot.raft_index = store.raft_index.max(snapshot.raft_index) + 1;
            snapshot.now = store.now;
            snapshot
        });
    }

    /// Replaces the cluster by an empty one, with another server and an index that starts over.
    pub fn rebuild(&self) {
        let server = self.state.lock().restores + 1;
        self.replace_store(|store| Store::new(server, store.now));
    }

    /// How many requests the agent has turned away at its limit on connections.
    pub fn refusals(&self, agent: usize) -> usize {
        let state = self.state.lock();
        state.agents.get(&agent).map_or(0, |agent| agent.refusals)
    }

    pub async fn answer(&self, agent: usize, call: &Call) -> Reply {
        if !self.admits(agent) {
            return Reply::text(429, "Your IP is issuing too many concurrent connections");
        }
        // A blocking query keeps the rights that it began with.
        let rights = match &call.token {
            Some(token) => self.state.lock().tokens.get(token).copied(),
            None => Some(Rights::default()),
        };
        let Some(rights) = rights else {
            return Reply::text(403, "ACL not found");
        };
        if call.path == "status/leader" {
            let has_leader = self.state.lock().has_leader;
            return Reply::json(200, json!(if has_leader { "10.0.0.1:8300" } else { "" }));
        }
        if call.method == Method::GET {
            return self.query(agent, call, rights).await;
        }
        match self.find_leader().await {
            Ok(()) => self.write(|store| store.apply(call, rights)),
            Err(no_leader) => no_leader,
        }
    }

    async fn query(&self, agent: usize, call: &Call, rights: Rights) -> Reply {
        let query = Query::of(call);
        if matches!(query, Query::Key(_)) && !rights.read_keys {
            return Reply::denied();
        }
        let after = call.blocks_after();
        let is_streamed =
            self.settings.streams && after.is_some() && matches!(query, Query::Health(_));
        let wants_leader = call.has("leader") || call.has("consistent");
        let is_stale_by_default =
            self.settings.reads_stale_by_default && query.is_of_catalog() && !wants_leader;
        let may_lag = is_streamed || is_stale_by_default || call.has("stale");
        if !may_lag && let Err(no_leader) = self.find_leader().await {
            return no_leader;
        }
        if let Some(after) = after {
            let has_passed = |state: &State| state.view(agent, may_lag).index_of(&query) > after;
            self.hold(agent, call.wait(), has_passed).await;
        }
        let state = self.state.lock();
        let view = state.view(agent, may_lag);
        let reply = view
            .answer(&query, rights)
            .with("x-consul-index", view.index_of(&query));
        if is_streamed {
            return reply.with("x-consul-query-backend", "streaming");
        }
        let consistency = if may_lag {
            "stale"
        } else if call.has("consistent") {
            "consistent"
        } else {
            "leader"
        };
        reply
            .with("x-consul-effective-consistency", consistency)
            .with("x-consul-knownleader", state.has_leader)
            .with("x-consul-lastcontact", 0)
    }

    /// Holds a blocking query, which takes one of the agent's connections.
    async fn hold(&self, agent: usize, wait: Duration, is_ready: impl Fn(&State) -> bool) {
        let (restores, ends_at) = {
            let mut state = self.state.lock();
            let ends_at = state.store.now + wait;
            state.agents.entry(agent).or_default().watches.push(ends_at);
            (state.restores, ends_at)
        };
        block(&self.changed, wait, || {
            let state = self.state.lock();
            state.restores != restores || is_ready(&state)
        })
        .await;
        let mut state = self.state.lock();
        let watches = &mut state.agents.entry(agent).or_default().watches;
        if let Some(place) = watches.iter().position(|other| *other == ends_at) {
            watches.swap_remove(place);
        }
    }

    fn admits(&self, agent: usize) -> bool {
        let mut state = self.state.lock();
        let now = state.store.now;
        let agent = state.agents.entry(agent).or_default();
        agent.watches.retain(|ends_at| *ends_at > now);
        let has_room = agent.watches.len() < self.settings.connection_limit;
        agent.refusals += usize::from(!has_room);
        has_room
    }

    async fn find_leader(&self) -> Result<(), Reply> {
        let has_leader = || self.state.lock().has_leader;
        if !has_leader() {
            block(&self.changed, LEADER_SEARCH, has_leader).await;
        }
        let no_leader = || Reply::text(500, "No cluster leader").with("x-consul-index", 1);
        has_leader().then_some(()).ok_or_else(no_leader)
    }

    fn replace_store(&self, replace: impl FnOnce(&Store) -> Store) {
        let mut state = self.state.lock();
        state.store = replace(&state.store);
        state.restores += 1;
        self.changed.notify_waiters();
    }
}

impl State {
    fn view(&self, agent: usize, may_lag: bool) -> &Store {
        let agent = self.agents.get(&agent).filter(|_| may_lag);
        let copy = agent.and_then(|agent| agent.lagging_copy.as_ref());
        copy.unwrap_or(&self.store)
    }
}
