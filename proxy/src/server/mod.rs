//! Starts the parts, joins them, and stops them.
//!
//! Requests run on a runtime of their own, so that no catalog, scrape or reload can delay them.

mod listeners;
mod reload;
mod sources;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::Context;
use tagway_config::Config;
use tagway_discovery::{Feed, Usage};
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub use pingora_core::tls::install_default_crypto_provider;
pub use reload::ConfigSource;

use crate::admin::{self, Admin};
use crate::control::Reconciler;
use crate::http::Proxy;
use listeners::Sockets;
use reload::Reloader;
use sources::Sources;

pub struct Server {
    pub admin: Arc<Admin>,
    /// None of these ends while all is well.
    tasks: JoinSet<()>,
    stop_signals: [Signal; 2],
    stop_accepting: watch::Sender<bool>,
}

/// Runs `main` on the control plane's runtime, and hands it the data plane's.
pub fn with_runtimes(
    config: &Config,
    main: impl AsyncFnOnce(Handle) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let threads = config
        .startup
        .threads
        .map_or_else(std::thread::available_parallelism, Ok)?;
    let runtime = |name, threads| {
        Builder::new_multi_thread()
            .thread_name(name)
            .worker_threads(threads)
            .enable_all()
            .build()
    };
    let (control, data) = (runtime("control", 2)?, runtime("data", threads.get())?);
    let result = control.block_on(main(data.handle().clone()));
    data.shutdown_background();
    control.shutdown_background();
    result
}

impl Server {
    pub fn start(
        config: Config,
        source: ConfigSource,
        data_plane: &Handle,
    ) -> anyhow::Result<Self> {
        let stop_signals = [
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ];
        let sockets = Sockets::bind(&config.startup)?;
        let (feed, usage) = (Feed::default(), Usage::default());
        let sources = Sources::start(&config, &feed, &usage)?;
        let config = watch::Sender::new(Arc::new(config));
        let reconciler = Reconciler::new(config.subscribe(), usage);
        let admin = Arc::new(Admin {
            address: sockets.admin.local_addr()?,
            listeners: sockets
                .data
                .iter()
                .map(|(listener, _)| listener.clone())
                .collect(),
            started: Instant::now(),
            published: reconciler.published.clone(),
            feed: feed.clone(),
            registry: sources.registry.clone(),
            policy: sources.policy.clone(),
            unrouted: Arc::default(),
            leaving: AtomicBool::new(false),
        });

        let mut tasks = JoinSet::new();
        tasks.spawn(Reloader::new(source, config, sources, feed.clone())?.run());
        tasks.spawn(reconciler.run(feed));
        let stop_accepting = watch::Sender::new(false);
        for (listener, socket) in sockets.data {
            tracing::info!(name = listener.name, address = %listener.address, "listening");
            let proxy = Proxy {
                listener,
                published: admin.published.clone(),
                feed: admin.feed.clone(),
                unrouted: admin.unrouted.clone(),
            };
            tasks.spawn_on(
                listeners::serve(socket, proxy, stop_accepting.subscribe()),
                data_plane,
            );
        }
        let api = axum::serve(
            tokio::net::TcpListener::from_std(sockets.admin)?,
            admin::router(admin.clone()),
        );
        tasks.spawn(async { drop(api.await) });
        tracing::info!(address = %admin.address, "admin listening");
        Ok(Self {
            admin,
            tasks,
            stop_signals,
            stop_accepting,
        })
    }

    pub async fn run_until_stopped(mut self) -> anyhow::Result<()> {
        let [terminate, interrupt] = &mut self.stop_signals;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            // Serving on with a frozen table would hide the fault; exiting gets us restarted.
            Some(ended) = self.tasks.join_next() => {
                ended.context("a vital task failed")?;
                anyhow::bail!("a vital task ended");
            }
        }
        tracing::info!("shutting down");
        self.admin.leaving.store(true, Ordering::Relaxed);
        let traffic = self.admin.published.load().config.traffic.clone();
        tokio::time::sleep(traffic.shutdown_delay).await;
        self.stop_accepting.send_replace(true);
        let finished = async {
            while self.admin.published.load().in_flight() > 0 {
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        };
        if tokio::time::timeout(traffic.drain_timeout, finished)
            .await
            .is_err()
        {
            tracing::warn!("the drain timeout passed with requests still in flight");
        }
        Ok(())
    }
}
