//! The HTTP-01 challenge of the order in progress, which the CA may ask any replica for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use tagway_config::Config;
use tagway_discovery::{Record, SharedStore, Version};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::Keys;

/// Between reads of the store, however many requests ask.
const READ_PAUSE: Duration = Duration::from_millis(250);
/// How long a request waits for the store before it goes on to the routes.
const PATIENCE: Duration = Duration::from_secs(3);

/// Orders are placed one at a time, so each challenge takes the place of the one before it.
#[derive(Serialize, Deserialize)]
pub(super) struct Challenge {
    pub host: String,
    pub token: String,
    pub answer: String,
}

impl Record for Challenge {
    const FORMAT: u32 = 1;
}

impl Challenge {
    pub async fn publish(&self, store: &SharedStore, keys: &Keys) -> anyhow::Result<()> {
        let old = store.get::<Self>(&keys.challenge()).await?;
        let version = old.map_or(Version::ABSENT, |(_, version)| version);
        let written = store.put(&keys.challenge(), self, version).await?;
        ensure!(written.is_some(), "another replica is ordering too");
        Ok(())
    }
}

#[derive(Default)]
struct Reading {
    began: Option<Instant>,
    found: Option<Challenge>,
}

#[derive(Default)]
pub struct Challenges {
    asked: Notify,
    last: watch::Sender<Reading>,
}

impl Challenges {
    /// Waits, if need be, for a read of the store that began after the call.
    pub async fn answer(&self, host: &str, token: &str) -> Option<String> {
        let answer_in = |reading: &Reading| {
            let found = reading.found.as_ref()?;
            (found.host == host && found.token == token).then(|| found.answer.clone())
        };
        let arrived = Some(Instant::now());
        self.asked.notify_one();
        let mut last = self.last.subscribe();
        let settled = last.wait_for(|read| read.began >= arrived || answer_in(read).is_some());
        answer_in(&*timeout(PATIENCE, settled).await.ok()?.ok()?)
    }

    /// Reads the store when asked to, once for all the requests that wait.
    pub async fn follow(self: Arc<Self>, store: SharedStore, config: watch::Receiver<Arc<Config>>) {
        loop {
            self.asked.notified().await;
            let began = Some(Instant::now());
            let keys = config.borrow().acme.as_ref().map(Keys::of);
            let stored = async { store.get(&keys?.challenge()).await.ok()? };
            let found = stored.await.map(|(challenge, _)| challenge);
            self.last.send_replace(Reading { began, found });
            sleep(READ_PAUSE).await;
        }
    }
}
