//! Keeps a certificate for each host that the routes need one for.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, anyhow, ensure};
use tagway_config::{AcmeSettings, Problem};
use tagway_discovery::{Feed, Lock, SharedStore};
use tagway_engine::tls::{Ordered, Tls, now};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::host::Host;
use super::stock::Stock;
use super::{Keys, authority, order};
use crate::certs::ProblemSet;
use crate::control::{Snapshot, SnapshotStore};

const ROUND_PAUSE: Duration = Duration::from_secs(1);
/// Between reads of the store while no order is awaited.
const IDLE_PAUSE: Duration = Duration::from_secs(30);
/// How long the store may delay the start of a process that has no certificate.
const FIRST_READ: Duration = Duration::from_secs(2);

pub struct Manager {
    store: SharedStore,
    copy: Option<SharedStore>,
    snapshots: Arc<SnapshotStore>,
    tls: Arc<Tls>,
    problems: ProblemSet,
    /// `None` without an `[acme]` table.
    stock: Option<Stock>,
    wanted: BTreeSet<String>,
    next_read: Instant,
}

impl Manager {
    /// Serves the certificates that exist already. Nothing is ordered until `run`.
    pub async fn start(
        store: SharedStore,
        copy: Option<SharedStore>,
        snapshots: Arc<SnapshotStore>,
        tls: Arc<Tls>,
        feed: Feed,
    ) -> Self {
        let config = snapshots.load().config.clone();
        let mut manager = Self {
            store,
            copy,
            snapshots,
            tls,
            problems: ProblemSet::new(feed, "acme"),
            stock: None,
            wanted: BTreeSet::new(),
            next_read: Instant::now(),
        };
        if let Some(settings) = &config.acme {
            let mut stock = manager.take_stock(settings).await;
            if stock.hosts().next().is_none() {
                // The first round reports a failure.
                timeout(FIRST_READ, stock.pull()).await.ok();
            }
            manager.serve(&stock);
            manager.stock = Some(stock);
        }
        manager
    }

    /// Each of `flushes` has what is unsaved written between two rounds, and is then answered.
    pub async fn run(mut self, mut flushes: mpsc::Receiver<oneshot::Sender<()>>) {
        loop {
            let config = self.snapshots.load().config.clone();
            match &config.acme {
                Some(settings) => self.round(settings).await,
                None if self.stock.take().is_some() => {
                    self.tls.set_ordered([]);
                    self.problems.replace([]);
                }
                None => {}
            }
            tokio::select! {
                () = sleep(ROUND_PAUSE) => {}
                Some(done) = flushes.recv() => {
                    self.flush().await;
                    done.send(()).ok();
                }
            }
        }
    }

    async fn flush(&mut self) {
        let Some(stock) = &mut self.stock else {
            return;
        };
        let copied = stock.save_copy().await;
        if let Err(cause) = stock.push().await.and(copied) {
            tracing::error!("a certificate is not saved: {cause:#}");
        }
    }

    async fn take_stock(&mut self, settings: &AcmeSettings) -> Stock {
        let keys = Keys::of(settings);
        match self.stock.take() {
            Some(stock) if stock.keys == keys => stock,
            _ => {
                self.next_read = Instant::now();
                Stock::open(keys, self.store.clone(), self.copy.clone()).await
            }
        }
    }

    async fn round(&mut self, settings: &AcmeSettings) {
        let mut stock = self.take_stock(settings).await;
        self.wanted = wanted_hosts(&self.snapshots.load(), settings, &self.tls);
        let shared = self.share(&mut stock, settings).await;
        let shared = shared.context("certificates cannot be ordered or shared");
        let copied = stock.save_copy().await;
        let copied = copied.context("certificates cannot be saved in the state folder");
        self.serve(&stock);

        let errors = [shared, copied].into_iter().filter_map(Result::err);
        let failed = self.due(&stock, settings).filter_map(|name| {
            let host = stock.host(name)?;
            let retry_at =
                Duration::from_secs(host.record.retry_at.clamp(0, 1 << 36).cast_unsigned());
            let retry_at = humantime::format_rfc3339_seconds(UNIX_EPOCH + retry_at);
            let failure = host.failure(now())?;
            Some(format!(
                "the order for {name} failed, and is tried again at {retry_at}: {failure}"
            ))
        });
        let faults = stock
            .faults
            .values()
            .map(|fault| format!("{fault}; it is left as it is"));
        let messages = errors.map(|cause| format!("{cause:#}"));
        let problems: Vec<_> = messages
            .chain(faults)
            .chain(failed)
            .map(|message| Problem::new("acme", message))
            .collect();
        self.problems.replace(problems);
        self.stock = Some(stock);
    }

    /// Catches up with the store, and places at most one order.
    async fn share(&mut self, stock: &mut Stock, settings: &AcmeSettings) -> anyhow::Result<()> {
        let is_in_progress = |name: &String| {
            let host = stock.host(name);
            host.is_some_and(|host| host.failure(now()).is_none())
        };
        if Instant::now() < self.next_read
            && self.next_to_order(stock, settings).is_none()
            && !self.due(stock, settings).any(is_in_progress)
        {
            return Ok(());
        }
        // Until all has gone well, so that a failure is tried again and stays listed.
        self.next_read = Instant::now();
        stock.pull().await?;
        self.serve(stock);
        stock.push().await?;
        if self.next_to_order(stock, settings).is_some()
            && let Some(lock) = self.store.try_lock(&stock.keys.lock()).await?
        {
            let ordered = self.order_next(stock, settings, &lock).await;
            lock.release().await;
            ordered?;
        }
        let abandoned = stock
            .hosts()
            .filter(|host| host.is_abandoned(now()))
            .map(|host| host.record.name.clone())
            .filter(|name| !self.wanted.contains(name));
        for name in abandoned.collect::<Vec<_>>() {
            stock.remove(&name).await?;
        }
        self.next_read = Instant::now() + IDLE_PAUSE;
        Ok(())
    }

    /// An error is the store's. The CA's is written to the host's record.
    async fn order_next(
        &self,
        stock: &mut Stock,
        settings: &AcmeSettings,
        lock: &Lock,
    ) -> anyhow::Result<()> {
        // The last holder of the lock may have done the work since the store was read.
        stock.pull().await?;
        let Some(name) = self.next_to_order(stock, settings) else {
            return Ok(());
        };
        let before = stock
            .host(name)
            .cloned()
            .unwrap_or_else(|| Host::named(name));
        let mut host = before.clone();
        host.begin_attempt(now());
        stock.set(host.clone());
        let claimed = stock.push().await;
        if !matches!(claimed, Ok(true)) {
            stock.set(before);
            return claimed.map(drop);
        }

        tracing::info!(host = name, "ordering a certificate");
        let ordered = tokio::select! {
            ordered = order::place(&self.store, settings, name) => ordered,
            () = lock.lost() => Err(anyhow!("the lock was lost")),
        };
        let installed = ordered.and_then(|pair| {
            host.install(pair)?;
            ensure!(
                !host.is_due(settings.renew_before, now()),
                "the new certificate is already due for renewal: check the clock"
            );
            Ok(())
        });
        match installed {
            Ok(()) => {
                tracing::info!(host = name, "certificate obtained");
                (host.record.attempts, host.record.retry_at) = (0, 0);
            }
            Err(cause) => {
                authority::forget_if_unknown(&self.store, &stock.keys, &cause).await;
                host.record.failure = Some(format!("{cause:#}").chars().take(1000).collect());
            }
        }
        stock.set(host);
        self.serve(stock);
        stock.push().await.map(drop)
    }

    fn due<'a>(
        &'a self,
        stock: &Stock,
        settings: &AcmeSettings,
    ) -> impl Iterator<Item = &'a String> {
        let (renew_before, now) = (settings.renew_before, now());
        self.wanted
            .iter()
            .filter(move |name| stock.host(name).is_none_or(|h| h.is_due(renew_before, now)))
    }

    /// Hosts that have failed less come first.
    fn next_to_order(&self, stock: &Stock, settings: &AcmeSettings) -> Option<&String> {
        let record = |name: &str| stock.host(name).map(|host| &host.record);
        self.due(stock, settings)
            .filter(|name| !stock.faults.contains_key(&stock.keys.host(name)))
            .filter(|name| record(name).is_none_or(|record| record.retry_at <= now()))
            .min_by_key(|name| record(name).map_or(0, |record| record.attempts))
    }

    /// A host without a route keeps its certificate, since the route may be back in a moment.
    fn serve(&self, stock: &Stock) {
        self.tls.set_ordered(stock.hosts().filter_map(|host| {
            let name = host.record.name.clone();
            let ordered = Ordered {
                certificate: host.certificate.clone()?,
                is_renewed: self.wanted.contains(&name),
            };
            Some((name, ordered))
        }));
    }
}

fn wanted_hosts(snapshot: &Snapshot, settings: &AcmeSettings, tls: &Tls) -> BTreeSet<String> {
    let listeners = &snapshot.config.startup.listeners;
    let is_secure = |name: &str| listeners.iter().any(|l| l.tls && l.name == name);
    snapshot
        .table
        .routes()
        .filter(|route| match route.key.matcher.tcp {
            true => route.targets.iter().any(|t| t.spec.forwarding.ends_tls),
            false => is_secure(&route.key.listener),
        })
        .filter(|route| route.key.matcher.host.is_exact())
        .map(|route| route.key.matcher.host.suffix())
        .filter(|host| settings.allows(host) && !tls.has_file_for(host))
        .map(str::to_owned)
        .collect()
}
