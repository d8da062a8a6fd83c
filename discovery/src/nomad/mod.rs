//! Nomad as a source of instances, and of what it means to do with each allocation.
//!
//! The [`follower`] keeps a [`catalog`] current from Nomad's [`events`]. Those say nothing of
//! [`health`], which comes from [`polls`] of each allocation's [`checks`].

mod catalog;
mod checks;
mod client;
mod events;
mod follower;
mod health;
mod polls;
mod publisher;
mod records;
mod settings;

use std::sync::Arc;

use tokio::sync::watch;

pub use settings::NomadSettings;

use crate::feed::Origin;
use crate::{Feed, Selector, SettingError, Source};

/// A running Nomad source.
#[derive(Clone)]
pub struct Nomad {
    client: Arc<client::Client>,
    namespaces: settings::Namespaces,
}

impl Nomad {
    /// Follows the services that `selector` selects, for as long as the current runtime runs.
    /// Nomad need not be reachable yet.
    pub fn start(
        settings: NomadSettings,
        feed: &Feed,
        selector: watch::Receiver<Selector>,
    ) -> Result<Self, SettingError> {
        let origin = Origin {
            address: settings.scope(),
            policy_prefix: None,
        };
        let namespaces = settings.watched();
        let client = Arc::new(client::Client::new(settings)?);
        feed.expect_allocations();
        let saved = feed.expect_saved(Source::Nomad, origin);
        let follower =
            follower::Follower::new(client.clone(), namespaces.clone(), feed, &saved, selector);
        tokio::spawn(follower.run());
        Ok(Self { client, namespaces })
    }
}
