//! Starts the parts and joins them.
//!
//! Requests run on a runtime of their own, so that no catalog, scrape or reload can delay them.

mod control_plane;
mod handover;
mod listeners;
mod liveness;
mod presence;
mod reload;
mod shutdown;
mod signals;
mod sockets;
mod sources;
mod state_folder;
mod state_transfer;
mod systemd;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use tagway_config::{Config, StartupSettings, Switch};
use tagway_discovery::{Feed, Registry, SharedStore, Usage};
use tagway_engine::listener::{self, ConnectionLimiter, ListenerContext, Signal};
use tagway_engine::state::Engine;
use tagway_engine::telemetry::{AccessLog, Log};
use tagway_engine::tls::Tls;
use tagway_engine::upstream::Connector;
use tokio::runtime::{Builder, Handle};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use reload::ConfigSource;
pub use sources::Sources;
pub use tagway_engine::tls::install_default_crypto_provider;

use crate::admin::{self, Admin};
use crate::certs::CertReloader;
use crate::certs::acme::{Challenges, Manager};
use crate::control::{Reconciler, SnapshotStore};
use crate::rollout::Rollouts;
use control_plane::Hooks;
use handover::{Handover, Predecessor};
use liveness::Liveness;
use presence::Presence;
use reload::Reloader;
use signals::StopSignals;
use sockets::Sockets;
use state_folder::StateFolder;
use state_transfer::{StateReceiver, StateSender};
use systemd::Systemd;

/// For a process that starts beside another, and would do worse than it without a table.
const WAIT_FOR_TABLE: Duration = Duration::from_secs(10);

pub struct Server {
    pub admin: Arc<Admin>,
    /// None of these ends while all is well.
    tasks: JoinSet<()>,
    signals: StopSignals,
    sockets: Sockets,
    handover: Handover,
    state_sender: StateSender,
    state_folder: StateFolder,
    presence: Option<Presence>,
    systemd: Arc<Systemd>,
    /// Has HTTP/2 clients told to go elsewhere.
    goaway: Arc<Signal>,
    /// Has the lead of rollouts handed on.
    stop_leading: CancellationToken,
    stop_accepting: Arc<Signal>,
    /// Empty once the accept loops and all their connections have ended.
    connections: TaskTracker,
    stop_admin: CancellationToken,
    /// Likewise for the admin listener.
    admin_connections: TaskTracker,
}

/// Starts the log, runs `main` on the control plane's runtime, and hands it the data plane's.
pub fn with_runtimes(
    config: &Config,
    main: impl AsyncFnOnce(Handle) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let _log = Log::start(config.startup.log.format)?;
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
    /// With `upgrade`, takes the place of the process that uses the same state folder, if any.
    pub async fn start(
        config: Config,
        source: ConfigSource,
        upgrade: bool,
        data_plane: &Handle,
    ) -> anyhow::Result<Self> {
        let startup = config.startup.clone();
        ensure!(
            startup.register_as.is_none() || startup.consul != Switch::Off,
            "--register-as needs --consul"
        );
        let mut signals = StopSignals::new()?;
        let max_clients = sockets::make_room_for_clients(&config)?;
        signals::survive_file_size_limit()?;
        let beside_another = match &startup.state_dir {
            Some(state_dir) => Predecessor::exists(state_dir).await,
            None => false,
        };
        let is_successor = upgrade && beside_another;
        state_folder::sweep(startup.state_dir.clone(), beside_another).await;
        let (feed, usage) = (Feed::default(), Usage::default());
        // A start that fails must leave the state folder as it was.
        feed.stop_saving();
        let sources = Sources::start(&config, &feed, &usage)?;
        sources.registry.freeze();
        let (registry, policy) = (sources.registry.clone(), sources.policy.clone());
        let (reconfigure, config) = watch::channel(Arc::new(config));
        let reconciler = Reconciler::new(config.clone(), usage);
        let snapshots = reconciler.snapshots.clone();
        let admin_port = reconciler.admin_port.clone();
        let liveness = Liveness {
            data_plane: data_plane.clone(),
            reconciler: reconciler.ping.clone(),
        };
        let (nomad, refresh) = (sources.nomad.clone(), reconciler.refresh.clone());
        let rollouts = Rollouts::new(
            snapshots.clone(),
            policy.clone(),
            nomad,
            feed.problem_reporter(),
            refresh,
        );
        let mut tasks = JoinSet::new();
        let access_log = AccessLog::open(&startup.log)?;
        if let Some(log) = access_log.clone() {
            tasks.spawn(log.reopen_on_hangup()?);
        }
        let systemd = Arc::new(Systemd::new(snapshots.clone(), is_successor));
        tasks.spawn(systemd.clone().report_status(feed.clone()));
        tasks.spawn(state_folder::keep_swept(startup.state_dir.clone()));
        let reloader = Reloader::new(source, reconfigure, sources, feed.clone())?;
        tasks.spawn(reloader.run(systemd.clone()));
        tasks.spawn(reconciler.run(feed.clone()));
        let tls = Arc::<Tls>::default();
        let local = SharedStore::local(startup.state_dir.as_deref(), &startup.secret_prefix);
        let (secrets, copy) = match policy.shared_store(&startup.secret_prefix) {
            Some(shared) => (shared, startup.state_dir.is_some().then_some(local)),
            None => (local, None),
        };
        let challenges = Arc::<Challenges>::default();
        tasks.spawn(challenges.clone().follow(secrets.clone(), config.clone()));
        let mut acme = None;
        let has_certificates =
            config.borrow().tls.cert_dir.is_some() || config.borrow().acme.is_some();
        if startup
            .listeners
            .iter()
            .any(|l| l.tls || (l.tcp && has_certificates))
        {
            let certificates = CertReloader::start(tls.clone(), &config.borrow(), feed.clone())?;
            tasks.spawn(certificates.run(config.clone()));
            let (snapshots, tls) = (snapshots.clone(), tls.clone());
            acme = Some(Manager::start(secrets, copy, snapshots, tls, feed.clone()).await);
        }

        let (sockets, predecessor) = tokio::select! {
            biased;
            opened = open_sockets(&startup, is_successor, &snapshots, &tls, &registry, &feed) => opened?,
            () = signals.reach(1) => bail!("stopped before it began to listen"),
        };
        admin_port.withhold(sockets.admin.local_addr()?).await?;
        let listeners: Vec<_> = sockets
            .data
            .iter()
            .map(|(listener, _)| listener.clone())
            .collect();
        let engine = Engine {
            routes: snapshots.routes.clone(),
            control: Box::new(Hooks {
                feed: feed.clone(),
                challenges,
            }),
            connector: Connector::new(max_clients),
            tls,
            listeners,
            access_log,
            unrouted: Default::default(),
            mirrors_dropped: Default::default(),
            shutting_down: Default::default(),
        };
        let state_sender = StateSender::new(registry.clone(), feed.clone(), systemd.clone());
        let (acme_flush, acme_flushes) = mpsc::channel(1);
        let state_folder = StateFolder {
            feed: feed.clone(),
            registry: registry.clone(),
            policy: policy.clone(),
            acme_flush: acme.is_some().then_some(acme_flush),
        };
        let admin = Arc::new(Admin {
            address: sockets.admin.local_addr()?,
            started: Instant::now(),
            snapshots,
            feed: feed.clone(),
            registry,
            policy,
            engine: Arc::new(engine),
            limiter: Arc::new(ConnectionLimiter::new(max_clients)),
            events: Default::default(),
            rollouts: Arc::new(rollouts),
        });
        let mut server = Self {
            admin,
            tasks,
            signals,
            sockets,
            handover: Handover::new(startup.state_dir.as_deref(), feed, state_sender.clone()),
            state_sender,
            state_folder,
            presence: None,
            systemd,
            goaway: Arc::default(),
            stop_leading: CancellationToken::new(),
            stop_accepting: Arc::default(),
            connections: TaskTracker::new(),
            stop_admin: CancellationToken::new(),
            admin_connections: TaskTracker::new(),
        };
        server.serve_clients(&config, data_plane)?;
        // Only now can a challenge be answered.
        if let Some(acme) = acme {
            server.tasks.spawn(acme.run(acme_flushes));
        }
        server.presence = Presence::start(&server.admin, &config.borrow());
        if let Some((predecessor, state)) = predecessor {
            server.take_over(predecessor, state).await;
        }
        // Only now may anything write. Until here, admin clients wait in the listener's queue.
        server.state_folder.acquire().await;
        let rollouts = server.admin.rollouts.clone();
        server
            .tasks
            .spawn(rollouts.run(server.stop_leading.clone()));
        server.serve_admin()?;
        server.handover.claim().await;
        if is_successor {
            tracing::info!("took over from the old process");
        }
        tokio::spawn(server.systemd.clone().feed_watchdog(liveness));
        Ok(server)
    }

    async fn take_over(&self, predecessor: Predecessor, state: StateReceiver) {
        // The old process is about to deregister, and the service must never be empty.
        if let Some(presence) = &self.presence {
            presence.announced().await;
        }
        predecessor.relieve().await;
        self.systemd.took_over(state.watchdog);
        state.finish().await;
    }

    fn serve_clients(
        &mut self,
        config: &watch::Receiver<Arc<Config>>,
        data_plane: &Handle,
    ) -> std::io::Result<()> {
        for (listener, socket) in &self.sockets.data {
            let context = ListenerContext {
                engine: self.admin.engine.clone(),
                listener: listener.clone(),
                limiter: self.admin.limiter.clone(),
                goaway: self.goaway.clone(),
                stop_accepting: self.stop_accepting.clone(),
                alive: self.connections.token(),
            };
            let accepting = listener::accept(socket, context)?;
            let following = listeners::follow_write_timeout(socket.try_clone()?, config.clone());
            let serving = async {
                tokio::select! {
                    biased;
                    () = following => {}
                    () = accepting => {}
                }
            };
            self.tasks.spawn_on(serving, data_plane);
            tracing::info!(name = listener.name, address = %listener.address, "listening");
        }
        Ok(())
    }

    fn serve_admin(&mut self) -> std::io::Result<()> {
        let socket = tokio::net::TcpListener::from_std(self.sockets.admin.try_clone()?)?;
        let router = admin::router(self.admin.clone());
        let api = admin::serve(socket, router, self.stop_admin.clone());
        self.tasks.spawn(self.admin_connections.track_future(api));
        tracing::info!(address = %self.admin.address, "admin listening");
        Ok(())
    }
}

/// Returns once every source has been read in full, or has failed.
async fn caught_up(feed: &Feed) {
    while feed.sources().iter().any(|source| source.is_catching_up) {
        sleep(Duration::from_millis(25)).await;
    }
}

async fn open_sockets(
    startup: &StartupSettings,
    is_successor: bool,
    snapshots: &SnapshotStore,
    tls: &Tls,
    registry: &Registry,
    feed: &Feed,
) -> anyhow::Result<(Sockets, Option<(Predecessor, StateReceiver)>)> {
    let table_in_time = async || timeout(WAIT_FOR_TABLE, snapshots.loaded()).await.is_ok();
    if let Some(state_dir) = startup.state_dir.as_deref().filter(|_| is_successor) {
        ensure!(
            table_in_time().await,
            "the routes did not load, so the old process stays ({})",
            systemd::status(snapshots, feed)
        );
        // The old process has a fresher table than the saved catalog, so let it serve meanwhile.
        timeout(WAIT_FOR_TABLE, caught_up(feed)).await.ok();
        // ACME alone has no certificate until a route needs one.
        let expects_files = snapshots.load().config.tls.cert_dir.is_some();
        ensure!(
            !startup.listeners.iter().any(|l| l.tls) || !expects_files || tls.has_certificates(),
            "no certificate loaded, so the old process stays"
        );
        let (predecessor, inherited) = Predecessor::ask_for_sockets(state_dir)
            .await
            .context("the old process did not hand over")?;
        let sockets = Sockets::open(startup, inherited)?;
        let state = StateReceiver::catch_up(state_dir, registry, feed, snapshots)
            .await
            .context("state would be lost, so the old process stays")?;
        return Ok((sockets, Some((predecessor, state))));
    }
    if startup.reuse_port && !table_in_time().await {
        tracing::warn!("listening although the routes have not loaded");
    }
    Ok((Sockets::open(startup, Vec::new())?, None))
}
