//! Follows the `--failover` datacenters through the local agent, each as a source of its own.
//!
//! The list may name the agent's own datacenter, which is skipped. Readiness waits only briefly for
//! the others.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Deserialize;
use tokio::sync::watch;
use tracing::Instrument;

use super::client::Client;
use super::follower::Follower;
use super::kv::PolicyLink;
use super::publisher::Publisher;
use super::settings::ConsulSettings;
use crate::api::{ApiError, SettingError, backoff, invalid_setting};
use crate::feed::{CatalogOrigin, FIRST_LOAD_TIMEOUT, Feed, Usage};
use crate::model::{Remote, Selector, Source};

pub(super) fn sources(failover: &[String]) -> Result<BTreeSet<Source>, SettingError> {
    let source = |name: &String| match Remote::new(name) {
        Ok(remote) => Ok(Source::Remote(remote)),
        Err(cause) => invalid_setting(format!("--failover: {cause}")),
    };
    failover.iter().map(source).collect()
}

/// The remote followers, which start once the agent's own datacenter is known.
pub(super) struct Remotes {
    feed: Feed,
    followers: Vec<(Source, Follower)>,
}

impl Remotes {
    pub fn new(feed: Feed) -> Self {
        Self {
            feed,
            followers: Vec::new(),
        }
    }

    pub fn add(
        &mut self,
        source: Source,
        settings: &ConsulSettings,
        policy: &PolicyLink,
        selector: &watch::Receiver<Selector>,
        usage: &Usage,
    ) -> Result<(), SettingError> {
        let client = Arc::new(Client::new(settings.clone(), source)?);
        let origin = CatalogOrigin {
            address: settings.scope(),
            policy_prefix: None,
        };
        let saved = self.feed.expect_saved(source, origin);
        let publisher = Publisher::new(self.feed.clone(), source, policy.clone());
        let usage = usage.another_reader();
        let follower = Follower::new(client, publisher, &saved, selector.clone(), usage);
        self.followers.push((source, follower));
        Ok(())
    }

    pub fn start(self, local: Arc<Client>) {
        if self.followers.is_empty() {
            return;
        }
        let (feed, sources) = (self.feed.clone(), self.sources());
        // With no wait at all, a restart would answer 404 for what runs only elsewhere.
        tokio::spawn(async move {
            tokio::time::sleep(FIRST_LOAD_TIMEOUT).await;
            sources
                .into_iter()
                .for_each(|source| feed.stop_waiting_for(source));
        });
        tokio::spawn(async move { self.run(&local).await });
    }

    fn sources(&self) -> Vec<Source> {
        self.followers.iter().map(|(source, _)| *source).collect()
    }

    async fn run(self, local: &Client) {
        let mut failures = 0_u32;
        let own = loop {
            let error = match own_datacenter(local).await {
                Ok(own) => break own,
                Err(error) => error,
            };
            for source in self.sources() {
                self.feed.set_failure(source, Some(error.to_string()));
                self.feed.stop_waiting_for(source);
            }
            failures = failures.saturating_add(1);
            backoff::wait(backoff::retry_delay(failures)).await;
        };
        for (source, follower) in self.followers {
            if source.remote_datacenter() == own.as_deref() {
                self.feed.remove_source(source);
            } else {
                let span = tracing::warn_span!("remote", source = source.name());
                tokio::spawn(follower.run().instrument(span));
            }
        }
    }
}

/// The name of the agent's datacenter. `/v1/agent/self` is not used, since it would need another
/// right for the token.
async fn own_datacenter(local: &Client) -> Result<Option<String>, ApiError> {
    #[derive(Deserialize)]
    struct Server {
        #[serde(rename = "Datacenter")]
        datacenter: Option<String>,
    }

    let nearest_first = local.fetch(local.url(["catalog", "datacenters"])).await?;
    if let Some(own) = nearest_first.json::<Vec<String>>()?.into_iter().next() {
        return Ok(Some(own));
    }
    // That list can be empty when the servers have their WAN port off.
    let servers = local.fetch(local.url(["catalog", "service", "consul"]));
    let servers: Vec<Server> = servers.await?.json()?;
    Ok(servers.into_iter().find_map(|server| server.datacenter))
}
