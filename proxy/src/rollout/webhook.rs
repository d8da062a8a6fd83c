//! Posts each rollout's latest step or outcome to `rollout_webhook`.
//!
//! The leader retries until the webhook accepts, and then marks the stored rollout as announced.
//! The same state may be posted twice, so each payload has an `id`.

use std::time::Duration;

use serde_json::json;
use tagway_config::{Policy, Rollout, Secret};
use tagway_discovery::PolicyKeys;
use tokio::time::sleep;

use super::Rollouts;
use crate::clock::unix_millis;
use crate::control::Service;

const TIMEOUT: Duration = Duration::from_secs(10);
const SEND_INTERVAL: Duration = Duration::from_millis(200);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// Older states are not posted, so that a webhook which is set up later gets no old outcomes.
const MAX_AGE_MILLIS: u64 = 3_600_000;

impl Rollouts {
    pub(super) fn needs_announcement(&self, service: &Service) -> bool {
        let is_new =
            |it: &Rollout| !it.announced && unix_millis() < it.since.saturating_add(MAX_AGE_MILLIS);
        self.snapshots.load().config.rollout_webhook.is_some()
            && service.policy.rollout.iter().any(is_new)
    }

    /// Posts every state that has not been announced. It never returns.
    pub(super) async fn announce(&self) {
        loop {
            self.until_any(|service| self.needs_announcement(service))
                .await;
            let mut pause = SEND_INTERVAL;
            for service in self
                .services()
                .iter()
                .filter(|it| self.needs_announcement(it))
            {
                let outcome = self.announce_one(service).await;
                if outcome.is_err() {
                    pause = RETRY_INTERVAL;
                }
                let explain = |cause| format!("rollout_webhook has not taken the news: {cause}");
                self.report("webhook", Some(&service.name), outcome.map_err(explain));
            }
            sleep(pause).await;
        }
    }

    async fn announce_one(&self, service: &Service) -> Result<(), String> {
        let url = self.snapshots.load().config.rollout_webhook.clone();
        let (Some(url), Some(view), Some(rollout)) =
            (url, self.view(service), &service.policy.rollout)
        else {
            return Ok(());
        };
        let set_announced = |announced: bool| {
            move |stored: &Policy, _: &mut PolicyKeys| {
                let is_same = |it: &Rollout| {
                    it.run == rollout.run && it.since == rollout.since && !it.announced
                };
                let mut rollout = stored
                    .rollout
                    .clone()
                    .filter(is_same)
                    .ok_or("it has gone on")?;
                rollout.announced = announced;
                Ok(rollout)
            }
        };
        // The snapshot may lag, so a write that changes nothing first confirms that this state is
        // still unannounced.
        if self.update(service, set_announced(false)).await.is_err() {
            return Ok(());
        }
        let mut payload = json!(view);
        payload["id"] = format!("{}-{}-{}", service.name, rollout.run, rollout.since).into();
        // Chat services show the field `text`.
        payload["text"] = format!(
            "The rollout of {} is {}: {}.",
            service.name, view.phase, view.reason
        )
        .into();
        post(&url, &payload)
            .await
            .map_err(|cause| format!("{:#}", anyhow::Error::from(cause.without_url())))?;
        self.update(service, set_announced(true)).await.ok();
        Ok(())
    }
}

async fn post(url: &Secret, payload: &serde_json::Value) -> reqwest::Result<()> {
    let is_tls = url.reveal().to_ascii_lowercase().starts_with("https:");
    let request = tagway_engine::filters::http_client(is_tls)
        .build()?
        .post(url.reveal())
        .timeout(TIMEOUT);
    request
        .json(payload)
        .send()
        .await?
        .error_for_status()
        .map(drop)
}
