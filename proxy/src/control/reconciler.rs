//! The one task that writes the snapshot. It takes whatever is dirty, with no fixed debounce.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use tagway_config::Config;
use tagway_discovery::{Changes, Feed, Usage};
use tokio::sync::{mpsc, oneshot, watch};

use super::admin_port::host_addresses;
use super::commands::Commands;
use super::model::Model;
use super::probes::Probes;
use super::users_files::FileWatchers;
use super::{AdminPort, SnapshotStore};
use crate::clock;

pub struct Reconciler {
    model: Model,
    probes: Probes,
    commands: Commands,
    files: FileWatchers,
    config: watch::Receiver<Arc<Config>>,
    pub snapshots: Arc<SnapshotStore>,
    /// Takes the services whose live state has changed.
    pub refresh: mpsc::UnboundedSender<Arc<str>>,
    refreshed: mpsc::UnboundedReceiver<Arc<str>>,
    pub admin_port: AdminPort,
    admin_bound: mpsc::Receiver<(SocketAddr, oneshot::Sender<()>)>,
    /// Takes requests for a sign of life, which change nothing.
    pub ping: mpsc::Sender<oneshot::Sender<()>>,
    pinged: mpsc::Receiver<oneshot::Sender<()>>,
}

impl Reconciler {
    pub fn new(mut config: watch::Receiver<Arc<Config>>, usage: Usage) -> Self {
        let mut model = Model::new(config.borrow_and_update().clone(), usage);
        let first = model.rebuild(clock::now()).snapshot;
        let (admin_port, admin_bound) = mpsc::channel(1);
        let (refresh, refreshed) = mpsc::unbounded_channel();
        let (ping, pinged) = mpsc::channel(1);
        let snapshots = Arc::new(SnapshotStore::new(first));
        Self {
            probes: Probes::new(refresh.clone(), snapshots.clone()),
            refresh,
            refreshed,
            admin_port: AdminPort(admin_port),
            admin_bound,
            ping,
            pinged,
            model,
            commands: Commands::default(),
            files: FileWatchers::default(),
            config,
            snapshots,
        }
    }

    pub async fn run(mut self, feed: Feed) {
        let mut next_drain = None;
        loop {
            tokio::select! {
                changes = feed.changes() => self.apply(changes, &feed),
                Ok(()) = self.config.changed() => self.configure(&feed),
                Some(service) = self.refreshed.recv() => self.model.refresh(service),
                Some(file) = self.files.changed() => self.model.set_file(file.path, file.content),
                () = at(self.model.next_deadline()) => {}
                () = at(next_drain) => {
                    next_drain = self.advance_drains();
                    continue;
                }
                Some(answer) = self.pinged.recv() => {
                    answer.send(()).ok();
                    continue;
                }
                Some((admin, done)) = self.admin_bound.recv() => {
                    self.model.set_admin(admin);
                    next_drain = self.publish();
                    done.send(()).ok();
                    continue;
                }
            }
            next_drain = self.publish();
        }
    }

    pub(super) fn apply(&mut self, mut changes: Changes, feed: &Feed) {
        if let Some(keys) = changes.commands.take() {
            self.commands.keys = keys;
            self.read_commands(feed);
        }
        self.model.apply(changes);
    }

    fn configure(&mut self, feed: &Feed) {
        self.model.configure(self.config.borrow().clone());
        self.read_commands(feed);
    }

    fn read_commands(&mut self, feed: &Feed) {
        let config = self.config.borrow().clone();
        self.model
            .set_fabio_commands(self.commands.read(&config, feed));
    }

    /// Returns when the drains need another look.
    pub(super) fn publish(&mut self) -> Option<Instant> {
        if self.model.needs_host_addresses() {
            self.model.set_host_addresses(host_addresses());
        }
        let now = clock::now();
        let rebuilt = self.model.rebuild(now);
        self.snapshots.rebuilds.record(clock::now() - now);
        let old = self.snapshots.swap(rebuilt.snapshot);
        let new = self.snapshots.load();
        for name in &rebuilt.services {
            let service = new.services.get(name).map(AsRef::as_ref);
            if let Some(old) = old.services.get(name) {
                self.snapshots.drains.begin(old, service, now);
            }
            self.probes.follow(name, service);
        }
        let folders = &new.config.routing.tag_file_dirs;
        self.files.follow(self.model.files(), folders);
        for problem in rebuilt.new_problems {
            tracing::warn!(kind = problem.kind, "{problem}");
        }
        self.advance_drains()
    }

    fn advance_drains(&self) -> Option<Instant> {
        self.snapshots
            .drains
            .advance(&self.snapshots.load(), clock::now())
    }
}

async fn at(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
