//! Consul as a source of instances, and its KV store as the store of traffic policy.
//!
//! The [`follower`] decides which services to read and when, and [`kv`] follows and writes policy.
//! Both use one [`client`], whose [`connections`] stay within a budget. Each of the [`remotes`] has
//! its own follower and client. A *fetch* is a plain read, and a *watch* is a blocking query.

mod audit;
mod catalog;
mod checks;
mod client;
mod connect;
mod connections;
mod cursor;
mod diagnosis;
mod entries;
mod follower;
mod kv;
mod lag;
mod leaderless;
mod own_service;
mod publisher;
mod records;
mod remotes;
mod service;
mod settings;
mod sidecars;
mod slots;
mod watch_health;
mod watch_queue;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::watch;

pub use connect::{Connect, ConnectCredentials, Denial, LeafStatus};
pub use own_service::SelfRegistration;
pub use settings::ConsulSettings;

use crate::api::SettingError;
use crate::feed::{CatalogOrigin, Feed, ProblemReporter, Usage};
use crate::model::{PolicyKeys, PolicyVersions, Selector, Source, WriteError};
use crate::store::shared::{SharedStore, StoreError};

/// A running Consul source.
#[derive(Clone)]
pub struct Consul {
    client: Arc<client::Client>,
    problems: ProblemReporter,
    store: Arc<kv::KvStore>,
}

impl Consul {
    /// Follows the services that `selector` selects, for as long as the current runtime runs.
    /// Consul need not be reachable yet.
    pub fn start(
        mut settings: ConsulSettings,
        feed: &Feed,
        selector: watch::Receiver<Selector>,
        usage: Usage,
    ) -> Result<Self, SettingError> {
        let sources = remotes::sources(&settings.failover)?;
        settings.max_connections = connections::share(settings.max_connections, 1 + sources.len())?;
        let prefix = kv::folder(&settings.kv_prefix);
        let origin = CatalogOrigin {
            address: settings.scope(),
            policy_prefix: Some(prefix.clone()),
        };
        let client = Arc::new(client::Client::new(settings.clone(), Source::Consul)?);
        let saved = feed.expect_saved(Source::Consul, origin);
        let store = Arc::new(kv::KvStore::new(
            client.clone(),
            prefix,
            feed.clone(),
            &saved,
        ));
        let commands =
            kv::CommandLink::start(store.clone(), feed, &saved, settings.fabio_path.clone());
        let policy = store.clone().follow(commands);
        let mut remotes = remotes::Remotes::new(feed.clone());
        for source in sources {
            remotes.add(source, &settings, &policy, &selector, &usage)?;
        }
        remotes.start(client.clone());
        let publisher = publisher::Publisher::new(feed.clone(), Source::Consul, policy);
        let follower = follower::Follower::new(client.clone(), publisher, &saved, selector, usage);
        tokio::spawn(follower.run());
        tokio::spawn(leaderless::start_without_leader(
            client.clone(),
            feed.clone(),
        ));
        Ok(Self {
            client,
            problems: feed.problem_reporter(),
            store,
        })
    }

    /// Registers this process as an instance of `name` that listens at `address`. A failure is
    /// listed as a problem, and tried again.
    pub async fn register_self(&self, name: &str, address: SocketAddr) -> SelfRegistration {
        SelfRegistration::start(self.client.clone(), self.problems.clone(), name, address).await
    }

    /// Joins Consul Connect's mesh as the service `name`. Call it before [`Feed::changes`], which
    /// reports no load until [`Connect::stop_waiting_for_leaf`] is called.
    pub fn join_mesh(&self, name: &str, feed: &Feed) -> Connect {
        Connect::start(self.client.clone(), feed, name)
    }

    /// The records under `prefix` in the KV store.
    pub fn shared_store(&self, prefix: &str) -> SharedStore {
        SharedStore::new(records::ConsulRecords(self.client.clone()), prefix)
    }

    /// Reads the versions that the policy keys have now. With an empty prefix, only those of
    /// `services` are read.
    pub async fn read_policy_versions(
        &self,
        services: &BTreeSet<String>,
    ) -> Result<PolicyVersions, StoreError> {
        self.store.read_versions(services).await
    }

    /// Applies `edit` to a service's policy in one transaction, and returns the result.
    /// `edit` runs again if another writer got in between.
    pub async fn update_policy(
        &self,
        service: &str,
        edit: impl Fn(&mut PolicyKeys) -> Result<(), String> + Send + Sync,
    ) -> Result<PolicyKeys, WriteError> {
        self.store.update(&service.to_lowercase(), edit).await
    }
}
