//! The reconciler is the only task that writes the snapshot.
//!
//! The task waits for an input (a catalog change, a reload, a probe result, a file or a deadline), hands
//! that to the [`Model`], and publishes the rebuilt snapshot. There is no debounce timer: changes
//! that arrive during a rebuild are merged by the feed, and go into the next rebuild together.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use tagway_config::Config;
use tagway_discovery::{Changes, Feed, ProblemReporter, Usage};
use tokio::sync::{mpsc, oneshot, watch};

use super::admin_port::host_addresses;
use super::compat::RouteCommands;
use super::model::Model;
use super::probes::Probes;
use super::users_files::FileWatchers;
use super::{AdminPort, SnapshotStore};
use crate::clock;

/// Owns the [`Model`], and does the I/O around it. The public fields are handles for other tasks,
/// which clone them before `run` takes the reconciler.
pub struct Reconciler {
    model: Model,
    probes: Probes,
    route_commands: RouteCommands,
    files: FileWatchers,
    config: watch::Receiver<Arc<Config>>,
    pub snapshots: Arc<SnapshotStore>,
    /// Send a service's name here to have it compiled again, as after a probe's result has changed.
    pub refresh: mpsc::UnboundedSender<Arc<str>>,
    refresh_requests: mpsc::UnboundedReceiver<Arc<str>>,
    pub admin_port: AdminPort,
    admin_bound: mpsc::Receiver<(SocketAddr, oneshot::Sender<()>)>,
    /// Liveness checks go here. The loop acknowledges each one, and changes nothing.
    pub ping: mpsc::Sender<oneshot::Sender<()>>,
    pings: mpsc::Receiver<oneshot::Sender<()>>,
}
impl Reconciler {
    /// Starts with a snapshot that holds only the config file's routes.
    pub fn new(mut config: watch::Receiver<Arc<Config>>, usage: Usage) -> Self {
        let mut model = Model::new(config.borrow_and_update().clone(), usage);
        let first = model.rebuild(clock::now()).snapshot;
        let (admin_port, admin_bound) = mpsc::channel(1);
        let (refresh, refresh_requests) = mpsc::unbounded_channel();
        let (ping, pings) = mpsc::channel(1);
        let snapshots = Arc::new(SnapshotStore::new(first));
        Self {
            probes: Probes::new(refresh.clone(), snapshots.clone()),
            refresh,
            refresh_requests,
            admin_port: AdminPort(admin_port),
            admin_bound,
            ping,
            pings,
            model,
            route_commands: RouteCommands::default(),
            files: FileWatchers::default(),
            config,
            snapshots,
        }
    }

    /// Runs until the task is dropped. Each input that changes the model ends in `publish`.
    pub async fn run(mut self, feed: Feed) {
        let problems = feed.problem_reporter();
        let mut next_drain_check = None;
        loop {
            tokio::select! {
                changes = feed.changes() => {
                    self.apply(changes, &problems);
                    // A reload's fixed instances must not be published under the old config's routes.
                    if self.config.borrow_and_update().has_changed() {
                        self.reload_config(&feed, &problems);
                    }
                }
                Ok(()) = self.config.changed() => self.reload_config(&feed, &problems),
                Some(service) = self.refresh_requests.recv() => self.model.mark_dirty(service),
                Some(file) = self.files.changed() => self.model.set_file(file.path, file.content),
                // `Model::rebuild` finds the services whose deadline has come.
                () = sleep_until(self.model.next_deadline()) => {}
                () = sleep_until(next_drain_check) => {
                    next_drain_check = self.advance_drains();
                    continue;
                }
                Some(pong) = self.pings.recv() => {
                    pong.send(()).ok();
                    continue;
                }
                Some((admin, done)) = self.admin_bound.recv() => {
                    self.model.set_admin(admin);
                    next_drain_check = self.publish();
                    done.send(()).ok();
                    continue;
                }
            }
            next_drain_check = self.publish();
        }
    }

    /// Hands a batch of catalog changes to the model. Requests see them after `publish`.
    pub(super) fn apply(&mut self, mut changes: Changes, problems: &ProblemReporter) {
        if let Some(keys) = changes.commands.take() {
            self.route_commands.keys = keys;
            self.parse_route_commands(problems);
        }
        self.model.apply(changes);
    }

    fn reload_config(&mut self, feed: &Feed, problems: &ProblemReporter) {
        // The new config's fixed instances are in the feed already. Its routes may need them.
        if let Some(changes) = feed.changes().now_or_never() {
            self.apply(changes, problems);
        }
        self.model.configure(self.config.borrow().clone());
        self.parse_route_commands(problems);
    }

    fn parse_route_commands(&mut self, problems: &ProblemReporter) {
        let config = self.config.borrow().clone();
        let commands = self.route_commands.parse(&config.routing, problems);
        self.model.set_fabio_commands(commands);
    }

    /// Rebuilds the snapshot and swaps it in, then brings the drains, probes and file watchers in
    /// line with it. Returns when the drains must next be checked.
    pub(super) fn publish(&mut self) -> Option<Instant> {
        if self.model.needs_host_addresses() {
            self.model.set_host_addresses(host_addresses());
        }
        let now = clock::now();
        let rebuilt = self.model.rebuild(now);
        self.snapshots.rebuilds.record(clock::now() - now);

        // From here on, new requests are routed by the new table.
        let old = self.snapshots.swap(rebuilt.snapshot);
        let new = self.snapshots.load();

        for name in &rebuilt.services {
            let service = new.services.get(name).map(AsRef::as_ref);
            if let Some(old) = old.services.get(name) {
                self.snapshots.drains.begin(old, service, now);
            }
            self.probes.sync(name, service);
        }
        let departures = &self.snapshots.departures;
        departures.update(&rebuilt.services, &old, &new, now);
        let folders = &new.config.routing.tag_file_dirs;
        self.files.sync(self.model.files(), folders);
        for problem in rebuilt.new_problems {
            tracing::warn!(kind = problem.kind, "{problem}");
        }
        self.advance_drains()
    }

    fn advance_drains(&self) -> Option<Instant> {
        let snapshot = self.snapshots.load();
        self.snapshots.drains.advance(&snapshot, clock::now())
    }
}

/// Sleeps forever if there is no deadline.
async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
