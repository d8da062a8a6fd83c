//! tagway's membership of Consul Connect's mesh: its certificates, and the intentions about it.
//!
//! [`leaf`] follows the leaf and the roots, and [`intentions`] asks whether tagway may reach a
//! service. Finding the instances' sidecars needs no membership, and is the follower's job.

mod intentions;
mod leaf;

use std::sync::Arc;

use tokio::sync::watch;

pub use self::intentions::Denial;
pub use self::leaf::{ConnectCredentials, LeafStatus};
use super::client::Client;
use crate::feed::Feed;

/// The watches on the leaf and on the roots.
const WATCHES: usize = 2;

/// tagway as a service in the mesh. Clones share one state.
#[derive(Clone)]
pub struct Connect {
    name: String,
    client: Arc<Client>,
    feed: Feed,
    status: watch::Receiver<LeafStatus>,
}

impl Connect {
    pub(super) fn start(client: Arc<Client>, feed: &Feed, name: &str) -> Self {
        client.reserve_watches(WATCHES);
        feed.set_awaits_leaf(true);
        Self {
            status: leaf::follow(client.clone(), feed, name),
            name: name.to_owned(),
            client,
            feed: feed.clone(),
        }
    }

    /// tagway's name in the mesh, which intentions have as their source.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The newest certificates. They begin as those in the state folder, if it has any.
    pub fn leaf_status(&self) -> watch::Receiver<LeafStatus> {
        self.status.clone()
    }

    /// Lets readiness go ahead, which waits for this call so that no route starts without a leaf.
    pub fn stop_waiting_for_leaf(&self) {
        self.feed.set_awaits_leaf(false);
    }

    /// Why tagway may not connect to `destination`, or `None` if it may. The caller limits the rate.
    pub async fn denial(&self, destination: &str) -> Result<Option<Denial>, String> {
        let denial = intentions::denial(&self.client, &self.name, destination).await;
        denial.map_err(|error| error.to_string())
    }
}
