//! Starts the parts that turn the config and the catalogs into routing tables.
//!
//! This is the first step of `Server::start`, and comes before any socket is open. The state folder
//! stays read-only, so that a start that fails leaves the folder as it was.

use std::sync::Arc;

use tagway_config::{Config, StartupSettings};
use tagway_discovery::{Connect, Feed, Registry, Usage};
use tagway_engine::telemetry::AccessLog;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::liveness::Liveness;
use super::reload::{ConfigSource, Reloader};
use super::sources::Sources;
use super::state_folder;
use super::systemd::Systemd;
use crate::audit::AuditTrail;
use crate::control::{AdminPort, PolicyStore, Reconciler, SnapshotStore, replica_name};
use crate::monitor::{Monitor, report_gone_services};
use crate::rollout::Rollouts;

/// Handles to the running control plane, for the later steps of a start.
pub struct ControlPlane {
    /// The settings that no reload changes.
    pub startup: StartupSettings,
    pub config: watch::Receiver<Arc<Config>>,
    pub feed: Feed,
    pub registry: Registry,
    pub policy: PolicyStore,
    /// `None` without `--connect`.
    pub connect: Option<Connect>,
    pub snapshots: Arc<SnapshotStore>,
    pub admin_port: AdminPort,
    pub monitor: Arc<Monitor>,
    /// Rollouts write policy, so their task starts only once this process owns the state folder.
    pub rollouts: Arc<Rollouts>,
    pub audit: Arc<AuditTrail>,
    pub access_log: Option<Arc<AccessLog>>,
    pub systemd: Arc<Systemd>,
    pub liveness: Liveness,
}

impl ControlPlane {
    /// Starts the sources, and adds the reconciler, the reloader and the housekeeping to `tasks`.
    pub fn start(
        config: Config,
        source: ConfigSource,
        is_successor: bool,
        data_plane: &Handle,
        tasks: &mut JoinSet<()>,
    ) -> anyhow::Result<Self> {
        let startup = config.startup.clone();
        let feed = Feed::default();
        let usage = Usage::default();
        // `StateFolder::acquire` undoes both `stop_saving` and `freeze`.
        feed.stop_saving();
        let sources = Sources::start(&config, &feed, &usage)?;
        sources.registry.freeze();
        let registry = sources.registry.clone();
        let policy = sources.policy.clone();
        let connect = match (&startup.connect, &policy) {
            (None, _) => None,
            (Some(name), PolicyStore::Consul(consul)) => Some(consul.join_mesh(name, &feed)),
            (Some(_), _) => anyhow::bail!("--connect needs --consul"),
        };

        let (config_sender, config) = watch::channel(Arc::new(config));
        let reconciler = Reconciler::new(config.clone(), usage);
        let snapshots = reconciler.snapshots.clone();
        let admin_port = reconciler.admin_port.clone();
        let liveness = Liveness {
            data_plane: data_plane.clone(),
            reconciler: reconciler.ping.clone(),
        };
        let replica = replica_name(startup.admin);
        let audit = AuditTrail::new(&startup, &policy, replica, feed.problem_reporter());
        let audit = Arc::new(audit);
        tasks.spawn(audit.clone().run());
        let rollouts = Rollouts::new(
            snapshots.clone(),
            policy.clone(),
            sources.nomad.clone(),
            audit.clone(),
            feed.problem_reporter(),
            reconciler.refresh.clone(),
        );

        let monitor = Arc::new(Monitor::default());
        let problems = feed.problem_reporter();
        tasks.spawn(monitor.clone().run(snapshots.clone(), problems));

        let access_log = AccessLog::open(&startup.log)?;
        if let Some(log) = access_log.clone() {
            tasks.spawn(log.reopen_on_hangup()?);
        }
        let systemd = Arc::new(Systemd::new(snapshots.clone(), is_successor));
        tasks.spawn(systemd.clone().report_status(feed.clone()));
        tasks.spawn(state_folder::sweep_periodically(startup.state_dir.clone()));
        let reloader = Reloader::new(source, config_sender, sources, feed.problem_reporter())?;
        tasks.spawn(reloader.run(systemd.clone()));
        tasks.spawn(reconciler.run(feed.clone()));
        tasks.spawn(report_gone_services(
            snapshots.clone(),
            feed.problem_reporter(),
        ));

        Ok(Self {
            startup,
            config,
            feed,
            registry,
            policy,
            connect,
            snapshots,
            admin_port,
            monitor,
            rollouts: Arc::new(rollouts),
            audit,
            access_log,
            systemd,
            liveness,
        })
    }
}
