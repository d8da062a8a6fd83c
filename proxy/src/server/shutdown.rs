//! How tagway leaves: on a signal, or because a successor has taken over.

use std::sync::atomic::Ordering;

use anyhow::{Context, bail};
use futures::future::OptionFuture;
use tokio::time::{sleep, timeout};

use super::presence::Presence;
use super::{Server, listeners};

enum Cause {
    Signal,
    Successor,
}

impl Server {
    pub async fn run_until_stopped(mut self) -> anyhow::Result<()> {
        tokio::spawn(self.systemd.clone().announce_ready());
        let cause = tokio::select! {
            () = self.signals.reach(1) => Cause::Signal,
            () = self.handover.completed(&self.sockets) => Cause::Successor,
            // Serving on with a frozen table would hide the fault; exiting gets us restarted.
            Some(ended) = self.tasks.join_next() => {
                ended.context("a vital task failed")?;
                bail!("a vital task ended");
            }
        };
        self.systemd.stopping();
        let sockets_are_lent = self.handover.close();
        let admin = self.admin;
        let config = admin.published.load().config.clone();
        let deregistered = OptionFuture::from(self.presence.map(Presence::withdraw));
        let leave = async {
            self.goaway.fire();
            self.stop_leading.cancel();
            match cause {
                Cause::Signal => {
                    admin.engine.shutting_down.store(true, Ordering::Relaxed);
                    tracing::info!("shutting down");
                    deregistered.await;
                    sleep(config.traffic.shutdown_delay).await;
                    if !sockets_are_lent {
                        listeners::seal(&self.sockets, config.startup.reuse_port).await;
                    }
                }
                Cause::Successor => {
                    admin.feed.stop_saving();
                    self.stop_admin.cancel();
                    admin.engine.shutting_down.store(true, Ordering::Relaxed);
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
                    self.admin_connections.close();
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
