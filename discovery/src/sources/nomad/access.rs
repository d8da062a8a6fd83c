//! Finds out which Nomad namespaces exist and may be read, and notices when that changes.
//!
//! An event stream covers only the namespaces that it began with, so the follower starts over after
//! a change. The same poll serves as the heartbeat that shows Nomad to be reachable.

use std::time::Duration;

use futures::future::select_all;
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::StatusCode;
use serde::Deserialize;
use tokio::time::sleep;

use super::audit::allocations_index;
use super::client::{Client, MAX_CONCURRENT_READS};
use super::settings::Namespaces;
use crate::api::ApiError;

/// How often the namespaces are read. The stream's own heartbeat is too slow, and goes on at a
/// server that has lost its leader.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const MAX_MISSED_HEARTBEATS: u32 = 3;

/// The token's access to the wanted namespaces at one time.
pub(super) struct Access {
    wanted: Namespaces,
    /// The wanted namespaces that exist and in which the token has any right at all.
    visible: Vec<String>,
    /// The namespaces that were named, or with `*` the visible ones.
    candidates: Vec<String>,
    /// The candidates in which the token has `read-job`.
    pub readable: Vec<String>,
}

impl Access {
    /// Fails if a namespace that was named is refused, or with `*` if all are.
    pub async fn read(client: &Client, wanted: &Namespaces) -> Result<Self, ApiError> {
        let visible = visible_namespaces(client, wanted).await?;
        let candidates = match wanted {
            Namespaces::All => visible.clone(),
            Namespaces::Named(_) => wanted.names(),
        };
        let tries = stream::iter(candidates.clone()).map(|name| async move {
            let allowed = may_read(client, wanted, &name).await?;
            Ok::<_, ApiError>(allowed.then_some(name))
        });
        let allowed: Vec<_> = tries.buffered(MAX_CONCURRENT_READS).try_collect().await?;
        let readable: Vec<_> = allowed.into_iter().flatten().collect();
        if readable.is_empty() {
            allocations_index(client, Namespaces::WILDCARD).await?;
        }
        Ok(Self {
            wanted: wanted.clone(),
            visible,
            candidates,
            readable,
        })
    }

    /// Returns when a namespace has come or gone, or the token has gained or lost one.
    /// Fails when Nomad stops answering.
    pub async fn changed(&self, client: &Client) -> Result<(), ApiError> {
        // A namespace can stay visible while `read-job` in it changes, so each beat tries one.
        let mut turns = self.candidates.iter().cycle();
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            if visible_namespaces(client, &self.wanted).await? != self.visible {
                return Ok(());
            }
            // With one namespace, the audit's reads already try the right.
            if self.candidates.len() > 1
                && let Some(name) = turns.next()
            {
                let allowed = may_read(client, &self.wanted, name);
                let allowed = client
                    .within(HEARTBEAT_INTERVAL * MAX_MISSED_HEARTBEATS, allowed)
                    .await?;
                if allowed != self.readable.contains(name) {
                    return Ok(());
                }
            }
        }
    }
}

/// Whether the token may read a namespace. This takes a plain read, because Nomad 1.11.2 and later
/// leave a refused stream silent.
async fn may_read(client: &Client, wanted: &Namespaces, name: &str) -> Result<bool, ApiError> {
    match allocations_index(client, name).await {
        Ok(_) => Ok(true),
        Err(error) if error.has_status(StatusCode::FORBIDDEN) && *wanted == Namespaces::All => {
            Ok(false)
        }
        Err(error) => Err(error),
    }
}

/// The `wanted` namespaces that exist and that the token sees. While a request goes unanswered,
/// others follow it, since Nomad may return on new connections while the old ones stay silent.
pub(super) async fn visible_namespaces(
    client: &Client,
    wanted: &Namespaces,
) -> Result<Vec<String>, ApiError> {
    #[derive(Deserialize)]
    struct Namespace {
        #[serde(rename = "Name")]
        name: String,
    }
    let attempts = (0..MAX_MISSED_HEARTBEATS).map(|beat| {
        Box::pin(async move {
            sleep(HEARTBEAT_INTERVAL * beat).await;
            client.get(client.url(["namespaces"], &[])).await
        })
    });
    let first = async { select_all(attempts).await.0 };
    let listed: Vec<Namespace> = match client
        .within(HEARTBEAT_INTERVAL * MAX_MISSED_HEARTBEATS, first)
        .await
    {
        // The 403 of a later read in a namespace gives a better message.
        Err(error) if error.has_status(StatusCode::FORBIDDEN) => Vec::new(),
        response => response?.json()?,
    };
    let names = listed.into_iter().map(|namespace| namespace.name);
    Ok(names.filter(|name| wanted.includes(name)).collect())
}
