//! `--watch`: polls a rollout until it ends, or waits for a person.
//!
//! A terminal gets a report that is redrawn in place. A pipe gets one line for each change.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::ensure;

use super::{ServiceArgs, text};
use crate::cli::deploy::Outage;
use crate::cli::progress::Progress;
use crate::cli::terminal::{print, printable};
use crate::rollout::{EventDeduper, RolloutView};

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(250);

impl ServiceArgs {
    /// Returns an error if the rollout fails, ends with no verdict, or is replaced by another.
    pub(super) async fn watch(&self, mut rollout: RolloutView) -> anyhow::Result<()> {
        let progress = std::io::stdout().is_terminal().then(|| Progress::start(""));
        let started = rollout.started.clone();
        let mut deduper = EventDeduper::default();
        let mut outage = Outage::default();
        while rollout.live && !rollout.held {
            if let Some(progress) = &progress {
                progress.draw(text::report(&rollout));
            } else if !self.client.json && deduper.update(&rollout) {
                print(printable(&text::line(&rollout)))?;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            rollout = outage.tolerate(self.read().await)?.unwrap_or(rollout);
            ensure!(
                rollout.started == started,
                "another rollout has taken its place; see `tagway rollout status`"
            );
        }
        drop(progress);
        self.conclude(&rollout)
    }

    /// Prints a rollout that is over or held, and returns an error unless it has passed.
    pub(super) fn conclude(&self, rollout: &RolloutView) -> anyhow::Result<()> {
        self.print(rollout)?;
        ensure!(rollout.phase != "failed", "the rollout failed");
        ensure!(
            rollout.phase != "ended",
            "the rollout ended with no verdict"
        );
        Ok(())
    }
}
