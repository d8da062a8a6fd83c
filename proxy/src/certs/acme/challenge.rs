//! Responds to the HTTP-01 challenge of the order in progress.
//!
//! The CA may send its request to any replica, so the replica that orders publishes the challenge
//! in the shared store. A replica reads the store only when such a request arrives, at a limited
//! rate.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use tagway_config::Config;
use tagway_discovery::{Record, SharedStore, Version};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::StoreKeys;

/// The least time between reads of the store, however many requests arrive.
const MIN_READ_INTERVAL: Duration = Duration::from_millis(250);
/// How long a request waits for the store before it is routed like any other.
const READ_TIMEOUT: Duration = Duration::from_secs(3);

/// The challenge's record in the shared store. Orders are placed one at a time, so each challenge
/// replaces the one before it.
#[derive(Serialize, Deserialize)]
pub(super) struct Challenge {
    pub host: String,
    pub token: String,
    /// The key authorization (RFC 8555, section 8.1).
    pub answer: String,
}

impl Record for Challenge {
    const FORMAT: u32 = 1;
}

impl Challenge {
    pub async fn publish(&self, store: &SharedStore, keys: &StoreKeys) -> anyhow::Result<()> {
        let old = store.get::<Self>(&keys.challenge()).await?;
        let version = old.map_or(Version::ABSENT, |(_, version)| version);
        let written = store.put(&keys.challenge(), self, version).await?;
        ensure!(written.is_some(), "another replica is ordering too");
        Ok(())
    }
}

/// The result of one read of the store.
#[derive(Default)]
struct StoreRead {
    began: Option<Instant>,
    /// The challenge in progress at each CA.
    challenges: Vec<Challenge>,
}

impl StoreRead {
    fn find(&self, host: &str, token: &str) -> Option<&Challenge> {
        let mut challenges = self.challenges.iter();
        challenges.find(|challenge| challenge.host == host && challenge.token == token)
    }
}

/// The key of each CA's challenge.
fn challenge_keys(config: &Config) -> BTreeSet<String> {
    let authorities = config.acme.iter().flat_map(|acme| acme.authorities());
    authorities
        .map(|it| StoreKeys::of(it).challenge())
        .collect()
}

/// Looks up challenges for the engine.
#[derive(Default)]
pub struct Challenges {
    read_requested: Notify,
    last_read: watch::Sender<StoreRead>,
}

impl Challenges {
    /// Returns the response to a challenge. If the challenge is unknown, this waits for a read of
    /// the store that began after the call.
    pub async fn key_authorization(&self, host: &str, token: &str) -> Option<String> {
        let arrived = Some(Instant::now());
        self.read_requested.notify_one();
        let mut reads = self.last_read.subscribe();
        let conclusive =
            reads.wait_for(|read| read.began >= arrived || read.find(host, token).is_some());
        let read = timeout(READ_TIMEOUT, conclusive).await.ok()?.ok()?;
        read.find(host, token)
            .map(|challenge| challenge.answer.clone())
    }

    /// Reads the store when a request needs it. A single read serves all the requests that wait.
    pub async fn read_on_demand(
        self: Arc<Self>,
        store: SharedStore,
        config: watch::Receiver<Arc<Config>>,
    ) {
        loop {
            self.read_requested.notified().await;
            let began = Some(Instant::now());
            let keys = challenge_keys(&config.borrow());
            let mut challenges = Vec::new();
            for key in keys {
                if let Ok(Some((challenge, _))) = store.get::<Challenge>(&key).await {
                    challenges.push(challenge);
                }
            }
            self.last_read.send_replace(StoreRead { began, challenges });
            sleep(MIN_READ_INTERVAL).await;
        }
    }
}
