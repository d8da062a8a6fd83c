//! Tells real deregistrations from a Consul that has lost its state, or hides it from our token.
//!
//! Neither shows in an answer: both are an empty 200. So the follower has its view audited once a
//! second, after any error, and before it believes an answer that empties a service.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::catalog::Catalog;
use super::client::{Client, Reply};
use super::cursor::decode;
use crate::api::ApiError;
use crate::model::allocation_in;

/// The name under which the [`History`] is saved with the catalog.
pub(super) const BOOKMARK: &str = "catalog";
/// While an audit goes unanswered, this often a new connection tries whether Consul is back.
const KNOCK_STEP: Duration = Duration::from_secs(1);
/// Time enough to read every service again. After it, the token is taken to be meant this way.
const BLIND_FOR: Duration = Duration::from_secs(60);
/// This many unrelated services do not leave in the same instant by design.
const SEVERAL: usize = 3;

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
        Self::from_reply(client.fetch(Self::url(client)).await)
    }

    /// Whether both are of one cluster. `None` if there is no telling.
    pub fn matches(&self, other: &Self) -> Option<bool> {
        (!self.0.is_empty() && !other.0.is_empty()).then(|| !self.0.is_disjoint(&other.0))
    }

    pub fn url(client: &Client) -> reqwest::Url {
        client.url(["catalog", "service", "consul"])
    }

    fn from_reply(reply: Result<Reply, ApiError>) -> Result<Self, ApiError> {
        reply?.json()
    }
}

pub(super) struct Audit {
    pub servers: Servers,
    /// With its index. Only a thorough audit reads it.
    pub catalog: Option<(u64, Catalog)>,
}

impl Audit {
    pub async fn run(client: &Client, thorough: bool) -> Result<Self, ApiError> {
        loop {
            let attempt = Self::attempt(client, thorough);
            if let Some(audit) = client.during(client.era(), attempt).await {
                return audit;
            }
        }
    }

    /// Consul may return on new connections while the old ones stay silent for good.
    async fn attempt(client: &Client, thorough: bool) -> Result<Self, ApiError> {
        // The agent holds a request for a hung datacenter open, so knocks would use up its limit.
        if client.is_remote() {
            return Self::read(client, thorough, false).await;
        }
        let knock = async {
            sleep(KNOCK_STEP).await;
            loop {
                let step = sleep(KNOCK_STEP);
                let answer = timeout(KNOCK_STEP, client.fetch_anew(Servers::url(client))).await;
                if let Ok(Ok(_)) = answer {
                    return;
                }
                step.await;
            }
        };
        tokio::select! {
            audit = Self::read(client, thorough, false) => audit,
            audit = async { knock.await; Self::read(client, thorough, true).await } => audit,
        }
    }

    async fn read(client: &Client, thorough: bool, anew: bool) -> Result<Self, ApiError> {
        let fetch = async |url| match anew {
            true => client.fetch_anew(url).await,
            false => client.fetch(url).await,
        };
        let servers = Servers::from_reply(fetch(Servers::url(client)).await)?;
        let catalog = match thorough {
            true => Some(decode(fetch(client.url(["catalog", "services"])).await).await?),
            false => None,
        };
        Ok(Self { servers, catalog })
    }
}

/// The history that our view of Consul belongs to.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct History {
    /// The catalog's.
    pub index: u64,
    servers: Servers,
    #[serde(skip)]
    blind_since: Option<Instant>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Same,
    /// Another cluster, or an earlier state of this one.
    Reset,
    /// The token has lost its sight of the servers, or has it back.
    RightsChanged,
    /// The index has not fallen, and nothing else is known.
    Unknown,
}

impl History {
    /// `index_before` is what [`Self::index`] was when the audit began.
    pub fn judge(&mut self, audit: &Audit, index_before: u64) -> Verdict {
        let index = audit.catalog.as_ref().map(|(index, _)| *index);
        let same_servers = self.servers.matches(&audit.servers);
        if index.is_some_and(|index| index < index_before) || same_servers == Some(false) {
            *self = Self {
                index: index.unwrap_or_default(),
                servers: audit.servers.clone(),
                blind_since: None,
            };
            return Verdict::Reset;
        }
        let was_blind = self.is_blind();
        let blind = audit.servers.0.is_empty() && !self.servers.0.is_empty();
        self.blind_since = self
            .blind_since
            .or(Some(Instant::now()))
            .filter(|since| blind && since.elapsed() < BLIND_FOR);
        if !self.is_blind() {
            self.servers.clone_from(&audit.servers);
        }
        match same_servers {
            _ if was_blind != self.is_blind() => Verdict::RightsChanged,
            Some(_) => Verdict::Same,
            None => Verdict::Unknown,
        }
    }

    pub fn is_blind(&self) -> bool {
        self.blind_since.is_some()
    }
}

/// Whether too much of the catalog went at once to be deregistrations. `gone` has an
/// instance id of each service that went, and `total` counts those that had instances.
pub(super) fn is_exodus(gone: &[&str], total: usize) -> bool {
    let allocations: BTreeSet<_> = gone.iter().filter_map(|id| allocation_in(id)).collect();
    let others = gone.iter().filter(|id| allocation_in(id).is_none()).count();
    // An allocation's services leave together, and a job may well have three groups.
    let jobs = allocations.len().div_ceil(SEVERAL);
    let unrelated = others + jobs >= SEVERAL || allocations.len() > SEVERAL;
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
        for (index, servers, verdict) in [
            (10, &["a"][..], Verdict::Unknown),
            (10, &["a", "b"], Verdict::Same),
            (11, &["b"], Verdict::Same),
            (9, &["b"], Verdict::Reset),
            (99, &["c"], Verdict::Reset),
            (10, &[], Verdict::RightsChanged),
            (10, &[], Verdict::Unknown),
            (10, &["c"], Verdict::RightsChanged),
        ] {
            assert_eq!(history.judge(&audit(index, servers), 10), verdict);
        }
    }

    #[test]
    fn a_stopped_job_is_no_exodus() {
        let ids = [1, 2, 3, 4].map(|n| format!("_nomad-task-{n:036}-group-web"));
        let groups = ids.each_ref().map(String::as_str);
        assert!(!is_exodus(&[groups[0]; 6], 6));
        assert!(!is_exodus(&groups[..3], 3));
        assert!(is_exodus(&groups, 4));

        let plain = ["a", "b", "c"];
        assert!(!is_exodus(&plain[..2], 2));
        assert!(is_exodus(&plain, 6) && !is_exodus(&plain, 7));
    }
}
