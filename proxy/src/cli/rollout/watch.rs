//! `--watch`: follows a rollout to its verdict.

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::ensure;

use super::{ServiceArgs, text};
use crate::cli::progress::Progress;
use crate::cli::terminal::{print, printable};
use crate::rollout::{RolloutView, Told};

const POLL_PAUSE: Duration = Duration::from_millis(250);

impl ServiceArgs {
    pub(super) async fn watch(&self, mut rollout: RolloutView) -> anyhow::Result<()> {
        let progress = std::io::stdout().is_terminal().then(|| Progress::start(""));
        let (started, mut told) = (rollout.started.clone(), Told::default());
        while rollout.live && !rollout.held {
            match &progress {
                Some(progress) => progress.draw(text::report(&rollout)),
                None if self.client.json || !told.update(&rollout) => {}
                None => print(printable(&text::line(&rollout)))?,
            }
            tokio::time::sleep(POLL_PAUSE).await;
            rollout = self.read().await?;
            ensure!(
                rollout.started == started,
                "another rollout has taken its place; see `tagway rollout status`"
            );
        }
        drop(progress);
        self.print(&rollout)?;
        ensure!(rollout.phase != "failed", "the rollout failed");
        ensure!(
            rollout.phase != "ended",
            "the rollout ended with no verdict"
        );
        Ok(())
    }
}
