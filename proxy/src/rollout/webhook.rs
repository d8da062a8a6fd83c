//! Tells `rollout_webhook` of each rollout's latest step or verdict, until it has taken it.

use std::time::Duration;

use serde_json::json;
use tagway_config::{Policy, Rollout, Secret};
use tagway_discovery::PolicyKeys;
use tokio::time::sleep;

use super::{Rollouts, now};
use crate::control::Service;

const TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(200);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// In milliseconds. A webhook that is set up later must not be told of old verdicts.
const NEWS_FOR: u64 = 3_600_000;

impl Rollouts {
    pub(super) fn has_news(&self, service: &Service) -> bool {
        let is_news = |it: &Rollout| !it.announced && now() < it.since.saturating_add(NEWS_FOR);
        self.snapshots.load().config.rollout_webhook.is_some()
            && service.policy.rollout.iter().any(is_news)
    }

    pub(super) async fn announce(&self) {
        loop {
            self.until_any(|service| self.has_news(service)).await;
            let mut pause = PAUSE;
            for service in self.services().iter().filter(|it| self.has_news(it)) {
                let outcome = self.announce_one(service).await;
                if outcome.is_err() {
                    pause = RETRY_PAUSE;
                }
                let explain = |cause| format!("rollout_webhook has not taken the news: {cause}");
                self.report("webhook", Some(&service.name), outcome.map_err(explain));
            }
            sleep(pause).await;
        }
    }

    async fn announce_one(&self, service: &Service) -> Result<(), String> {
        let url = self.snapshots.load().config.rollout_webhook.clone();
        let (Some(url), Some(view), Some(told)) =
            (url, self.view(service), &service.policy.rollout)
        else {
            return Ok(());
        };
        let mark = |announced: bool| {
            move |stored: &Policy, _: &mut PolicyKeys| {
                let is_same = |it: &Rollout| {
                    (it.run, it.since, it.announced) == (told.run, told.since, false)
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
        // Our view may lag behind a mark that has just been stored.
        if self.update(service, mark(false)).await.is_err() {
            return Ok(());
        }
        let mut news = json!(view);
        news["id"] = format!("{}-{}-{}", service.name, told.run, told.since).into();
        // The field that chat services show.
        news["text"] = format!(
            "The rollout of {} is {}: {}.",
            service.name, view.phase, view.reason
        )
        .into();
        post(&url, &news)
            .await
            .map_err(|cause| format!("{:#}", anyhow::Error::from(cause.without_url())))?;
        self.update(service, mark(true)).await.ok();
        Ok(())
    }
}

async fn post(url: &Secret, news: &serde_json::Value) -> reqwest::Result<()> {
    let is_tls = url.reveal().to_ascii_lowercase().starts_with("https:");
    let request = tagway_engine::filters::http_client(is_tls)
        .build()?
        .post(url.reveal())
        .timeout(TIMEOUT);
    request
        .json(news)
        .send()
        .await?
        .error_for_status()
        .map(drop)
}
