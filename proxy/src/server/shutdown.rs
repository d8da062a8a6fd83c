//! Stops the process, after a signal or after a successor has taken over.
//!
//! The process deregisters, closes its listeners, drains its connections and saves its state. If a
//! successor holds the sockets, the state is handed on first, because the successor waits for it.

use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::{Server, listeners, traces};
use crate::history::EventType;

/// How long this process's admin requests get to finish in an upgrade. The successor's admin
/// clients wait for that time.
const ADMIN_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(PartialEq)]
enum StopCause {
    Signal,
    Successor,
}

impl Server {
    /// Serves until there is a cause to stop, then shuts down. A second signal cuts that short.
    pub async fn run_until_stopped(mut self) -> anyhow::Result<()> {
        tokio::spawn(self.systemd.clone().announce_ready());
        let cause = self.wait_for_stop().await?;
        let sockets_are_shared = self.handover.close();
        let admin = self.admin;
        let config = admin.snapshots.load().config.clone();
        let stopped = match cause {
            StopCause::Signal => "tagway was told to stop.",
            StopCause::Successor => "The old tagway process handed over to a new one.",
        };
        admin.history.record(EventType::Stop, stopped);
        let shutdown = async {
            self.goaway.fire();
            self.stop_leading.cancel();
            admin.engine.shutting_down.store(true, Ordering::Relaxed);
            // Even after a signal, a process that holds the sockets may be about to take over.
            if sockets_are_shared {
                self.stop_admin.cancel();
                timeout(ADMIN_DRAIN_TIMEOUT, drain(&self.admin_connections))
                    .await
                    .ok();
                self.state_folder.release().await;
                if !self.state_sender.finish().await {
                    self.state_folder.report_unsaved();
                }
            }

            match cause {
                StopCause::Signal => tracing::info!("shutting down"),
                StopCause::Successor => tracing::info!("handed over to a new process"),
            }
            if let Some(registration) = self.consul_registration {
                registration.deregister().await;
            }
            if cause == StopCause::Signal {
                sleep(config.traffic.shutdown_delay).await;
                if !sockets_are_shared {
                    listeners::block_new_connections(&self.sockets, config.startup.reuse_port)
                        .await;
                }
            }
            drop(self.sockets);
            self.stop_accepting.fire();

            tracing::info!(connections = admin.limiter.open(), "draining");
            let drained = async {
                drain(&self.connections).await;
                if self.stop_admin.is_cancelled() {
                    self.admin_connections.wait().await;
                }
            };
            if timeout(config.traffic.drain_timeout, drained)
                .await
                .is_err()
            {
                let connections = admin.limiter.open();
                tracing::warn!(connections, "the drain timeout passed");
                admin.engine.websockets.close().await;
            }

            if !sockets_are_shared {
                self.state_folder.release().await;
                self.state_folder.report_unsaved();
            }
            self.state_folder.flush_acme().await;
            tokio::join!(admin.audit.finish(), admin.replicas.leave());
            traces::flush(admin.engine.tracer.clone()).await;
        };
        tokio::select! {
            () = shutdown => {}
            () = self.signals.wait_for(2) => tracing::warn!("stopping at once on a second signal"),
        }
        if let Some(log) = &admin.engine.access_log {
            log.finish();
        }
        Ok(())
    }

    /// Waits for a stop signal or a successor, and tells systemd. Fails if a vital task ends.
    async fn wait_for_stop(&mut self) -> anyhow::Result<StopCause> {
        tokio::select! {
            () = self.signals.wait_for(1) => {
                self.systemd.stopping();
                Ok(StopCause::Signal)
            }
            successor = self.handover.completed(&self.sockets) => {
                self.systemd.handed_over(successor);
                Ok(StopCause::Successor)
            }
            // Serving on with a frozen table would hide the failure. An exit leads to a restart.
            Some(ended) = self.tasks.join_next() => {
                ended.context("a vital task failed")?;
                bail!("a vital task ended");
            }
        }
    }
}

/// Waits until every tracked connection has ended.
async fn drain(connections: &TaskTracker) {
    connections.close();
    connections.wait().await;
}
