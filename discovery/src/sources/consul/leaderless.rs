//! Lets a replica with no saved catalog start while Consul has no leader.
//!
//! A follower's answer may be old, so it never replaces anything that tagway knows. It only beats
//! knowing nothing.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::audit::Servers;
use super::client::Client;
use crate::feed::Feed;
use crate::model::Source;

/// An ordinary election is over by then.
const PATIENCE: Duration = Duration::from_secs(2);
const RECHECK_PAUSE: Duration = Duration::from_secs(1);

pub(super) async fn start_without_leader(client: Arc<Client>, feed: Feed) {
    let has_catalog = || {
        let sources = feed.sources();
        sources
            .iter()
            .any(|it| it.source == Source::Consul && it.loaded)
    };
    loop {
        sleep(PATIENCE).await;
        if has_catalog() {
            return;
        }
        if knows_leader(&client).await == Some(false) && !has_catalog() {
            break;
        }
    }
    client.set_reads_stale(true);
    while knows_leader(&client).await != Some(true) {
        sleep(RECHECK_PAUSE).await;
    }
    client.set_reads_stale(false);
}

/// `None` if no server answers.
async fn knows_leader(client: &Client) -> Option<bool> {
    let reply = client.fetch_stale(Servers::url(client)).await;
    reply.ok().map(|reply| reply.knows_leader)
}
