//! Lets a replica with no saved catalog start while Consul has no leader.
//!
//! The client then makes stale reads until a leader is back. A stale read may be old, so it is used
//! only when tagway knows nothing, and never replaces a catalog.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::audit::Servers;
use super::client::Client;
use crate::feed::Feed;
use crate::model::Source;

/// An ordinary leader election is over within this time.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(2);
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn start_without_leader(client: Arc<Client>, feed: Feed) {
    let has_catalog = || {
        let sources = feed.sources();
        sources
            .iter()
            .any(|it| it.source == Source::Consul && it.loaded)
    };
    loop {
        sleep(ELECTION_TIMEOUT).await;
        if has_catalog() {
            return;
        }
        if knows_leader(&client).await == Some(false) && !has_catalog() {
            break;
        }
    }
    client.set_reads_stale(true);
    while knows_leader(&client).await != Some(true) {
        sleep(RECHECK_INTERVAL).await;
    }
    client.set_reads_stale(false);
}

/// Whether the server that responds knows of a leader. `None` if no server responds.
async fn knows_leader(client: &Client) -> Option<bool> {
    let response = client.fetch_stale(Servers::url(client)).await;
    response.ok().map(|response| response.knows_leader)
}
