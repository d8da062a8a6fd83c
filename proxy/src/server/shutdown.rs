//! How tagway leaves: on a signal, or because a successor has taken over.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::OptionFuture;
use tokio::time::{sleep, timeout};

use super::presence::Presence;
use super::{Server, listeners};

/// How long a successor's admin clients wait for this process to answer its own.
const LAST_ADMIN_REQUESTS: Duration = Duration::from_secs(1);

enum Cause {
    Signal,
    Successor,
}

impl Server {
    pub async fn run_until_stopped(mut self) -> anyhow::Result<()> {
        tokio::spawn(self.systemd.clone().announce_ready());
        let cause = tokio::select! {
            () = self.signals.reach(1) => {
                self.systemd.stopping();
                Cause::Signal
            }
            successor = self.handover.completed(&self.sockets) => {
                self.systemd.handed_over(successor);
                Cause::Successor
            }
            // Serving on with a frozen table would hide the fault; exiting gets us restarted.
            Some(ended) = self.tasks.join_next() => {
                ended.context("a vital task failed")?;
                bail!("a vital task ended");
            }
        };
        let sockets_are_lent = self.handover.close();
        let admin = self.admin;
        let config = admin.snapshots.load().config.clone();
        let deregistered = OptionFuture::from(self.presence.map(Presence::withdraw));
        let leave = async {
            self.goaway.fire();
            self.stop_leading.cancel();
            admin.engine.shutting_down.store(true, Ordering::Relaxed);
            // Even after a signal, a process that holds the sockets may be about to take over.
            if sockets_are_lent {
                self.stop_admin.cancel();
                self.admin_connections.close();
                timeout(LAST_ADMIN_REQUESTS, self.admin_connections.wait())
                    .await
                    .ok();
                self.state_folder.release().await;
                if !self.state_sender.finish().await {
                    self.state_folder.report_unsaved();
                }
            }
            match cause {
                Cause::Signal => {
                    tracing::info!("shutting down");
                    deregistered.await;
                    sleep(config.traffic.shutdown_delay).await;
                    if !sockets_are_lent {
                        listeners::seal(&self.sockets, config.startup.reuse_port).await;
                    }
                }
                Cause::Successor => {
                    tracing::info!("handed over to a new process");
                    deregistered.await;
                }
            }
            drop(self.sockets);
            self.stop_accepting.fire();
            tracing::info!(connections = admin.limiter.open(), "draining");
            let drained = async {
                self.connections.close();
                self.connections.wait().await;
                if self.stop_admin.is_cancelled() {
                    self.admin_connections.wait().await;
                }
            };
            if timeout(config.traffic.drain_timeout, drained)
                .await
                .is_err()
            {
                tracing::warn!(
                    connections = admin.limiter.open(),
                    "the drain timeout passed"
                );
            }
            if !sockets_are_lent {
                self.state_folder.release().await;
                self.state_folder.report_unsaved();
            }
            self.state_folder.flush_acme().await;
        };
        tokio::select! {
            () = leave => {}
            () = self.signals.reach(2) => tracing::warn!("stopping at once on a second signal"),
        }
        if let Some(log) = &admin.engine.access_log {
            log.finish();
        }
        Ok(())
    }
}
