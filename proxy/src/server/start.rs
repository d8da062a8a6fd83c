//! The steps of a start, in their order.
//!
//! The order keeps an upgrade safe. A new process loads its routes and certificates before it asks
//! for the sockets, serves clients before the old process leaves, and writes to the state folder
//! only after that. So a start that fails leaves the old process serving.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use tagway_config::{Config, Listener, Switch};
use tagway_discovery::Feed;
use tagway_engine::listener::{self, ConnectionLimiter, ListenerContext};
use tagway_engine::state::Engine;
use tagway_engine::telemetry::traces::Tracer;
use tagway_engine::tls::Tls;
use tagway_engine::udp;
use tagway_engine::upstream::Connector;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::certificates::Certificates;
use super::consul_registration::ConsulRegistration;
use super::control_plane::ControlPlane;
use super::engine_hooks::{EngineHooks, admin_endpoint};
use super::handover::{Handover, Predecessor};
use super::signals::{self, StopSignals};
use super::sockets::{self, Inheritance, Sockets};
use super::state_folder::{self, StateFolder};
use super::state_transfer::{StateReceiver, StateSender};
use super::{ConfigSource, ROUTES_LOAD_TIMEOUT, Server, listeners, systemd, traces};
use crate::admin::{self, Admin};
use crate::certs::acme::AcmeManager;
use crate::control::replica_name;
use crate::history::{EventType, History};
use crate::replicas::{FolderUse, Replicas};

const CATCH_UP_POLL_INTERVAL: Duration = Duration::from_millis(25);
const SHARED_PORT_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The connections to an old process that has passed on its sockets, and still serves on them.
struct Takeover {
    predecessor: Predecessor,
    state: StateReceiver,
}

impl Server {
    /// Starts every part, and returns once clients and the admin API are being served.
    ///
    /// With `upgrade`, this process replaces the one that uses the same state folder, if any.
    pub async fn start(
        config: Config,
        source: ConfigSource,
        upgrade: bool,
        data_plane: &Handle,
    ) -> anyhow::Result<Self> {
        // Prepare the process.
        let startup = &config.startup;
        ensure!(
            startup.register_as.is_none() || startup.consul != Switch::Off,
            "--register-as needs --consul"
        );
        let mut signals = StopSignals::new()?;
        let files = sockets::raise_open_file_limit(&config)?;
        signals::survive_file_size_limit()?;
        let folder_is_in_use = match &startup.state_dir {
            Some(state_dir) => Predecessor::exists(state_dir).await,
            None => false,
        };
        let is_successor = upgrade && folder_is_in_use;
        let folder_use = if is_successor {
            FolderUse::Inherited
        } else if folder_is_in_use {
            FolderUse::Shared
        } else {
            FolderUse::Alone
        };
        state_folder::sweep(startup.state_dir.clone(), folder_is_in_use).await;

        // Begin to load routes and certificates.
        let mut tasks = JoinSet::new();
        let control = ControlPlane::start(config, source, is_successor, data_plane, &mut tasks)?;
        let certificates = Certificates::start(&control, &mut tasks).await?;
        let tracer = traces::start(&control.startup, control.feed.problem_reporter()).await;

        // Bind the sockets, or inherit them from the old process.
        let (sockets, takeover) = tokio::select! {
            biased;
            opened = open_sockets(&control, &certificates.tls, is_successor) => opened?,
            () = signals.wait_for(1) => bail!("stopped before it began to listen"),
        };
        control
            .admin_port
            .withhold(sockets.admin.local_addr()?)
            .await?;

        // Serve clients. ACME comes second, since its challenges arrive on the listeners.
        let engine = build_engine(&control, &certificates, &sockets, tracer, files.connections)?;
        let admin = build_admin(&control, &certificates, engine, &sockets, files, folder_use)?;
        let mut server = Self::new(&control, admin, tasks, signals, sockets);
        server.record_history();
        server.serve_clients(&control.config, data_plane)?;
        if let Some(acme) = certificates.acme {
            server.run_acme(acme);
        }
        server.register_in_consul(&control);
        server.join_fleet();
        if let Some(takeover) = takeover {
            server.take_over(takeover).await;
        }

        // Allow writes. Up to this point, admin clients have waited in the listener's queue.
        server.state_folder.acquire().await;
        server
            .tasks
            .spawn(server.admin.history.clone().keep_saved());
        server
            .tasks
            .spawn(control.rollouts.run(server.stop_leading.clone()));
        server.serve_admin()?;

        // Be ready for the next upgrade, and for systemd's watchdog.
        server.handover.listen().await;
        if is_successor {
            tracing::info!("took over from the old process");
        }
        tokio::spawn(control.systemd.ping_watchdog(control.liveness));
        Ok(server)
    }

    /// Returns a server that does not accept connections yet.
    fn new(
        control: &ControlPlane,
        admin: Admin,
        tasks: JoinSet<()>,
        signals: StopSignals,
        sockets: Sockets,
    ) -> Self {
        let ControlPlane {
            feed,
            registry,
            systemd,
            ..
        } = control;
        let state_dir = control.startup.state_dir.as_deref();
        let state_sender = StateSender::new(registry.clone(), feed.clone(), systemd.clone());
        let history = admin.history.clone();
        Self {
            admin: Arc::new(admin),
            tasks,
            signals,
            sockets,
            handover: Handover::new(state_dir, feed.problem_reporter(), state_sender.clone()),
            state_sender,
            state_folder: StateFolder {
                feed: feed.clone(),
                registry: registry.clone(),
                policy: control.policy.clone(),
                history,
                acme_flush: None,
            },
            consul_registration: None,
            systemd: systemd.clone(),
            goaway: Arc::default(),
            stop_leading: CancellationToken::new(),
            stop_accepting: Arc::default(),
            connections: TaskTracker::new(),
            stop_admin: CancellationToken::new(),
            admin_connections: TaskTracker::new(),
        }
    }

    fn record_history(&mut self) {
        let started = concat!("tagway ", env!("CARGO_PKG_VERSION"), " started.");
        self.admin.history.record(EventType::Start, started);
        self.tasks.spawn(self.admin.clone().record_history());
    }

    /// Runs each listener's accept loop on the data plane's runtime.
    fn serve_clients(
        &mut self,
        config: &watch::Receiver<Arc<Config>>,
        data_plane: &Handle,
    ) -> std::io::Result<()> {
        for (listener, socket) in &self.sockets.data {
            let context = self.listener_context(listener);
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
        for (listener, socket) in &self.sockets.datagram {
            let context = self.listener_context(listener);
            if listener.udp {
                let serving = udp::serve(socket, context, self.admin.flows.clone())?;
                self.tasks.spawn_on(serving, data_plane);
                tracing::info!(name = listener.name, address = %listener.address, "listening");
                continue;
            }
            // quinn registers the socket with the current runtime, and spawns its tasks there.
            let _data_plane = data_plane.enter();
            let serving = listener::serve_quic(socket.try_clone()?, context)?;
            self.tasks.spawn_on(serving, data_plane);
            tracing::info!(name = listener.name, address = %listener.address, "serving HTTP/3");
        }
        Ok(())
    }

    fn listener_context(&self, listener: &Listener) -> ListenerContext {
        ListenerContext {
            engine: self.admin.engine.clone(),
            listener: listener.clone(),
            limiter: self.admin.limiter.clone(),
            goaway: self.goaway.clone(),
            stop_accepting: self.stop_accepting.clone(),
            alive: self.connections.token(),
        }
    }

    /// Lets ACME order certificates, and gives the shutdown a way to flush them.
    fn run_acme(&mut self, acme: AcmeManager) {
        let (flush, flush_requests) = mpsc::channel(1);
        self.state_folder.acme_flush = Some(flush);
        self.tasks.spawn(acme.run(flush_requests));
    }

    fn register_in_consul(&mut self, control: &ControlPlane) {
        self.consul_registration = ConsulRegistration::start(
            &control.config.borrow(),
            &control.policy,
            &self.admin.engine.listeners,
            control.snapshots.clone(),
        );
    }

    /// Keeps this replica's record in the list of replicas.
    fn join_fleet(&mut self) {
        let admin = self.admin.clone();
        let replicas = admin.replicas.clone();
        self.tasks
            .spawn(replicas.run(move || admin.count_problems()));
    }

    /// Tells the old process to leave, and adopts its last changes.
    async fn take_over(&self, takeover: Takeover) {
        // The old process is about to deregister, and the service must never be empty.
        if let Some(registration) = &self.consul_registration {
            registration.first_attempt().await;
        }
        takeover.predecessor.tell_to_drain().await;
        self.systemd.took_over(takeover.state.watchdog);
        takeover.state.finish().await;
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

/// Binds the sockets or, for a successor, inherits them from the old process.
async fn open_sockets(
    control: &ControlPlane,
    tls: &Tls,
    is_successor: bool,
) -> anyhow::Result<(Sockets, Option<Takeover>)> {
    let ControlPlane {
        startup,
        registry,
        feed,
        snapshots,
        ..
    } = control;
    if is_successor && let Some(state_dir) = &startup.state_dir {
        ensure_ready_to_take_over(control, tls).await?;
        let (predecessor, inherited) = Predecessor::ask_for_sockets(state_dir)
            .await
            .context("the old process did not hand over")?;
        let sockets = Sockets::open(startup, inherited)?;
        let state = StateReceiver::catch_up(state_dir, registry, feed, snapshots)
            .await
            .context("state would be lost, so the old process stays")?;
        return Ok((sockets, Some(Takeover { predecessor, state })));
    }
    if startup.reuse_port {
        wait_until_fit_to_share_ports(control, tls).await;
    }
    Ok((Sockets::open(startup, Inheritance::default())?, None))
}

/// Binding a shared port takes clients away from the process that listens there. So for as long as
/// there is one, this process waits until it has its routes and certificates.
async fn wait_until_fit_to_share_ports(control: &ControlPlane, tls: &Tls) {
    routes_load_in_time(control).await;
    let mut logged = String::new();
    loop {
        let obstacle = if !control.snapshots.load().loaded {
            systemd::status(&control.snapshots, &control.feed)
        } else if lacks_certificates(control, tls) {
            "No certificate has loaded".to_owned()
        } else if lacks_leaf(control) {
            "There is no Connect leaf certificate".to_owned()
        } else {
            return;
        };
        if !control.startup.listeners.iter().any(sockets::is_taken) {
            if !control.snapshots.load().loaded {
                tracing::warn!("listening although the routes have not loaded");
            }
            return;
        }
        if obstacle != logged {
            tracing::warn!("leaving the shared ports to the other process for now: {obstacle}");
            logged = obstacle;
        }
        sleep(SHARED_PORT_POLL_INTERVAL).await;
    }
}

/// Only supplied certificates are required, since an issuer has no certificate until a route needs one.
fn lacks_certificates(control: &ControlPlane, tls: &Tls) -> bool {
    let config = control.snapshots.load().config.clone();
    let has_vault_kv = config.vault.as_ref().is_some_and(|it| !it.kv.is_empty());
    let has_supply = config.tls.cert_dir.is_some() || has_vault_kv;
    let has_tls_listener = control.startup.listeners.iter().any(|it| it.tls);
    has_tls_listener && has_supply && !tls.has_certificates()
}

/// Waits for the routes, and fails if this process could not serve in place of the old one.
async fn ensure_ready_to_take_over(control: &ControlPlane, tls: &Tls) -> anyhow::Result<()> {
    let ControlPlane {
        feed, snapshots, ..
    } = control;
    ensure!(
        routes_load_in_time(control).await,
        "the routes did not load, so the old process stays ({})",
        systemd::status(snapshots, feed)
    );
    // The old process has a fresher table than the saved catalog, so let it serve meanwhile.
    timeout(ROUTES_LOAD_TIMEOUT, sources_caught_up(feed))
        .await
        .ok();
    if lacks_certificates(control, tls) {
        bail!("no certificate loaded, so the old process stays");
    }
    if lacks_leaf(control) {
        bail!("there is no Connect leaf certificate, so the old process stays");
    }
    Ok(())
}

/// Whether some instance could be reached through the mesh, if only tagway had a leaf.
fn lacks_leaf(control: &ControlPlane) -> bool {
    let snapshot = control.snapshots.load();
    let mut endpoints = snapshot.services.values().flat_map(|it| it.endpoints());
    control.connect.is_some()
        && snapshot.settings.upstream_tls.mesh.expiry().is_none()
        && endpoints.any(|(_, endpoint)| endpoint.key.mesh_service.is_some())
}

async fn routes_load_in_time(control: &ControlPlane) -> bool {
    timeout(ROUTES_LOAD_TIMEOUT, control.snapshots.loaded())
        .await
        .is_ok()
}

/// Returns once every source has been read in full, or has failed.
async fn sources_caught_up(feed: &Feed) {
    while feed.sources().iter().any(|source| source.is_catching_up) {
        sleep(CATCH_UP_POLL_INTERVAL).await;
    }
}

fn build_engine(
    control: &ControlPlane,
    certificates: &Certificates,
    sockets: &Sockets,
    tracer: Option<Arc<Tracer>>,
    max_clients: usize,
) -> std::io::Result<Engine> {
    Ok(Engine {
        routes: control.snapshots.routes.clone(),
        control: Box::new(EngineHooks {
            feed: control.feed.clone(),
            challenges: certificates.challenges.clone(),
            snapshots: control.snapshots.clone(),
            admin: admin_endpoint(sockets.admin.local_addr()?),
        }),
        connector: Connector::new(max_clients),
        tls: certificates.tls.clone(),
        listeners: sockets.listeners().cloned().collect(),
        access_log: control.access_log.clone(),
        tracer,
        unrouted: Default::default(),
        mirrors_dropped: Default::default(),
        shutting_down: Default::default(),
        websockets: Default::default(),
    })
}

fn build_admin(
    control: &ControlPlane,
    certificates: &Certificates,
    engine: Engine,
    sockets: &Sockets,
    files: sockets::FileBudget,
    folder_use: FolderUse,
) -> std::io::Result<Admin> {
    let engine = Arc::new(engine);
    let name = replica_name(sockets.admin.local_addr()?);
    control.audit.set_replica(name.clone());
    let replicas = Replicas::new(
        name,
        folder_use,
        control.policy.clone(),
        control.snapshots.clone(),
        control.feed.clone(),
        engine.clone(),
    );
    Ok(Admin {
        address: sockets.admin.local_addr()?,
        started: Instant::now(),
        snapshots: control.snapshots.clone(),
        feed: control.feed.clone(),
        registry: control.registry.clone(),
        policy: control.policy.clone(),
        replicas: Arc::new(replicas),
        engine,
        limiter: Arc::new(ConnectionLimiter::new(files.connections)),
        flows: Arc::new(udp::Flows::new(files.flow_sockets)),
        events: Default::default(),
        monitor: control.monitor.clone(),
        history: Arc::new(History::new(
            control.snapshots.clone(),
            control.startup.state_dir.as_deref(),
            control.feed.problem_reporter(),
        )),
        rollouts: control.rollouts.clone(),
        audit: control.audit.clone(),
        inventory: certificates.inventory.clone(),
        renewals: certificates.renewals.clone(),
    })
}
