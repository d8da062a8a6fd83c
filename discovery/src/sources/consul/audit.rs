//! Tells real deregistrations from a Consul that has lost its state, or hides it from tagway's
//! token.
//!
//! All three look like an empty 200. An *audit* reads Consul's servers and catalog index, and
//! compares them with the known [`History`]. The follower runs one each second, after any error,
//! and before it accepts a fetch that drops instances.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::catalog::Catalog;
use super::client::{Client, ConsulResponse};
use super::cursor::decode;
use crate::api::ApiError;
use crate::model::allocation_in;

/// The name under which the [`History`] is saved with the catalog.
pub(super) const BOOKMARK: &str = "catalog";
/// While an audit gets no response, a new connection tests at this interval whether Consul is back.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(1);
/// How long the loss of the right to see the servers makes lists suspect. That is time enough to
/// read every service again. After it, the token's new rights count as intended.
const MAX_SERVERS_HIDDEN: Duration = Duration::from_secs(60);
/// This many unrelated services do not leave in the same instant by design.
const MASS_REMOVAL_THRESHOLD: usize = 3;

/// The servers' nodes, each with the index at which it joined. A rebuilt cluster has none of them,
/// even when its index has already passed the old one. Empty if the token may not see them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Servers(BTreeSet<Server>);

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
struct Server {
    #[serde(rename = "ID")]
    id: String,
    #[serde(rename = "CreateIndex")]
    created: u64,
}

impl Servers {
    pub async fn read(client: &Client) -> Result<Self, ApiError> {
        Self::from_response(client.fetch(Self::url(client)).await)
    }

    /// Whether both lists belong to one cluster. `None` if either is empty.
    pub fn matches(&self, other: &Self) -> Option<bool> {
        if self.0.is_empty() || other.0.is_empty() {
            return None;
        }
        Some(!self.0.is_disjoint(&other.0))
    }

    pub fn url(client: &Client) -> reqwest::Url {
        client.url(["catalog", "service", "consul"])
    }

    fn from_response(response: Result<ConsulResponse, ApiError>) -> Result<Self, ApiError> {
        response?.json()
    }
}

/// The result of one audit.
pub(super) struct Audit {
    pub servers: Servers,
    /// The catalog's index and the catalog, if the audit was asked to read them.
    pub catalog: Option<(u64, Catalog)>,
}

/// The connection that an audit's requests go out on.
#[derive(Clone, Copy)]
enum Connection {
    Pooled,
    New,
}

impl Audit {
    /// Runs an audit, and begins it again whenever the client's epoch changes.
    pub async fn run(client: &Client, with_catalog: bool) -> Result<Self, ApiError> {
        loop {
            let attempt = Self::attempt(client, with_catalog);
            if let Some(audit) = client.within_epoch(client.epoch(), attempt).await {
                return audit;
            }
        }
    }

    /// Reads on the pooled connections. If that hangs, it also tries new ones, since Consul may
    /// return on new connections while the old ones stay silent for good.
    async fn attempt(client: &Client, with_catalog: bool) -> Result<Self, ApiError> {
        // Send no extra probes to a remote datacenter: each would hang in the agent and hold one of
        // its connections.
        if client.is_remote() {
            return Self::read(client, with_catalog, Connection::Pooled).await;
        }
        let wait_until_reachable = async {
            sleep(RECONNECT_INTERVAL).await;
            loop {
                let interval = sleep(RECONNECT_INTERVAL);
                let result = timeout(
                    RECONNECT_INTERVAL,
                    client.fetch_on_new_connection(Servers::url(client)),
                )
                .await;
                if let Ok(Ok(_)) = result {
                    return;
                }
                interval.await;
            }
        };
        let on_new_connection = async {
            wait_until_reachable.await;
            Self::read(client, with_catalog, Connection::New).await
        };
        tokio::select! {
            audit = Self::read(client, with_catalog, Connection::Pooled) => audit,
            audit = on_new_connection => audit,
        }
    }

    async fn read(
        client: &Client,
        with_catalog: bool,
        connection: Connection,
    ) -> Result<Self, ApiError> {
        let fetch = async |url| match connection {
            Connection::New => client.fetch_on_new_connection(url).await,
            Connection::Pooled => client.fetch(url).await,
        };
        let servers = Servers::from_response(fetch(Servers::url(client)).await)?;
        let catalog = if with_catalog {
            Some(decode(fetch(client.url(["catalog", "services"])).await).await?)
        } else {
            None
        };
        Ok(Self { servers, catalog })
    }
}

/// Identifies the cluster, and the point in its history, that tagway's view comes from. It is saved
/// with the catalog, so its field names are a stored format.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct History {
    /// The highest catalog index seen.
    pub index: u64,
    servers: Servers,
    #[serde(skip)]
    servers_hidden_since: Option<Instant>,
}

/// How an audit compares with the known [`History`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum HistoryChange {
    Same,
    /// Another cluster, or an earlier state of this one.
    Reset,
    /// The token has lost the right to see the servers, or has it back.
    RightsChanged,
    /// The index has not fallen, and nothing else is known.
    Unknown,
}

impl History {
    /// Compares an audit with the history, and updates the history. `index_before` is what
    /// [`Self::index`] was when the audit began.
    pub fn compare(&mut self, audit: &Audit, index_before: u64) -> HistoryChange {
        let index = audit.catalog.as_ref().map(|(index, _)| *index);
        let same_servers = self.servers.matches(&audit.servers);
        if index.is_some_and(|index| index < index_before) || same_servers == Some(false) {
            *self = Self {
                index: index.unwrap_or_default(),
                servers: audit.servers.clone(),
                servers_hidden_since: None,
            };
            return HistoryChange::Reset;
        }
        let were_hidden = self.servers_are_hidden();
        let are_hidden = audit.servers.0.is_empty() && !self.servers.0.is_empty();
        let since = self.servers_hidden_since.unwrap_or_else(Instant::now);
        self.servers_hidden_since =
            (are_hidden && since.elapsed() < MAX_SERVERS_HIDDEN).then_some(since);
        if !self.servers_are_hidden() {
            self.servers.clone_from(&audit.servers);
        }
        if were_hidden != self.servers_are_hidden() {
            HistoryChange::RightsChanged
        } else if same_servers.is_some() {
            HistoryChange::Same
        } else {
            HistoryChange::Unknown
        }
    }

    pub fn servers_are_hidden(&self) -> bool {
        self.servers_hidden_since.is_some()
    }
}

/// Whether too much of the catalog went at once to be deregistrations. `gone` has an
/// instance id of each service that went, and `total` counts those that had instances.
pub(super) fn is_mass_removal(gone: &[&str], total: usize) -> bool {
    let allocations: BTreeSet<_> = gone.iter().filter_map(|id| allocation_in(id)).collect();
    let others = gone.iter().filter(|id| allocation_in(id).is_none()).count();
    // An allocation's services leave together, and a job may well have three groups.
    let jobs = allocations.len().div_ceil(MASS_REMOVAL_THRESHOLD);
    let unrelated =
        others + jobs >= MASS_REMOVAL_THRESHOLD || allocations.len() > MASS_REMOVAL_THRESHOLD;
    unrelated && 2 * gone.len() >= total
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::feed::testing::released_catalog;

    #[test]
    fn the_released_bookmark_is_read() {
        let saved = released_catalog("consul/state/catalog-consul.json");
        let history: History = saved.bookmark(BOOKMARK);
        let server = Server {
            id: "c1c8cd9a-00a5-089d-0bb2-6a96b14bcf93".into(),
            created: 5,
        };
        assert_eq!(history.index, 16);
        assert_eq!(history.servers, Servers([server].into()));
    }

    fn audit(index: u64, servers: &[&str]) -> Audit {
        let server = |id: &&str| Server {
            id: (*id).to_owned(),
            created: 5,
        };
        Audit {
            servers: Servers(servers.iter().map(server).collect()),
            catalog: Some((index, Catalog::default())),
        }
    }

    #[test]
    fn a_reset_shows_in_the_index_or_in_the_servers() {
        let mut history = History::default();
        for (index, servers, change) in [
            (10, &["a"][..], HistoryChange::Unknown),
            (10, &["a", "b"], HistoryChange::Same),
            (11, &["b"], HistoryChange::Same),
            (9, &["b"], HistoryChange::Reset),
            (99, &["c"], HistoryChange::Reset),
            (10, &[], HistoryChange::RightsChanged),
            (10, &[], HistoryChange::Unknown),
            (10, &["c"], HistoryChange::RightsChanged),
        ] {
            assert_eq!(history.compare(&audit(index, servers), 10), change);
        }
    }

    #[test]
    fn a_stopped_job_is_no_mass_removal() {
        let ids = [1, 2, 3, 4].map(|n| format!("_nomad-task-{n:036}-group-web"));
        let groups = ids.each_ref().map(String::as_str);
        assert!(!is_mass_removal(&[groups[0]; 6], 6));
        assert!(!is_mass_removal(&groups[..3], 3));
        assert!(is_mass_removal(&groups, 4));

        let plain = ["a", "b", "c"];
        assert!(!is_mass_removal(&plain[..2], 2));
        assert!(is_mass_removal(&plain, 6) && !is_mass_removal(&plain, 7));
    }
}
