//! Keeps a valid certificate for each host that a TLS route names.
//!
//! Every replica runs a round each second: it syncs with the shared store if needed, places at most
//! one order under the store's lock, and hands the certificates to the engine.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, anyhow, ensure};
use tagway_config::{AcmeSettings, Problem};
use tagway_discovery::{Lock, ProblemReporter, SharedStore};
use tagway_engine::tls::{AcmeCert, Tls, now};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::cert_store::CertStore;
use super::host::Host;
use super::{StoreKeys, authority, order};
use crate::certs::ProblemSet;
use crate::control::{Snapshot, SnapshotStore};

const ROUND_INTERVAL: Duration = Duration::from_secs(1);
/// The time between reads of the shared store while no order is expected.
const IDLE_READ_INTERVAL: Duration = Duration::from_secs(30);
/// How long the store may delay the start of a process that has no certificate.
const FIRST_READ_TIMEOUT: Duration = Duration::from_secs(2);

/// The task that orders and renews certificates.
pub struct AcmeManager {
    store: SharedStore,
    local_copy: Option<SharedStore>,
    snapshots: Arc<SnapshotStore>,
    tls: Arc<Tls>,
    problems: ProblemSet,
    /// `None` without an `[acme]` table.
    certs: Option<CertStore>,
    /// The hosts that the routes need a certificate for.
    wanted: BTreeSet<String>,
    next_read: Instant,
}

impl AcmeManager {
    /// Installs the certificates that already exist. Nothing is ordered until [`Self::run`].
    pub async fn start(
        store: SharedStore,
        local_copy: Option<SharedStore>,
        snapshots: Arc<SnapshotStore>,
        tls: Arc<Tls>,
        reporter: ProblemReporter,
    ) -> Self {
        let config = snapshots.load().config.clone();
        let mut manager = Self {
            store,
            local_copy,
            snapshots,
            tls,
            problems: ProblemSet::new(reporter, "acme"),
            certs: None,
            wanted: BTreeSet::new(),
            next_read: Instant::now(),
        };
        if let Some(settings) = &config.acme {
            let mut certs = manager.take_cert_store(settings).await;
            if certs.hosts().next().is_none() {
                // An error is ignored here, since the first round reports it.
                timeout(FIRST_READ_TIMEOUT, certs.pull()).await.ok();
            }
            manager.install(&certs);
            manager.certs = Some(certs);
        }
        manager
    }

    /// Runs rounds for ever. A request on `flushes` is handled between two rounds: unsaved records
    /// are written, and then the request is acknowledged.
    pub async fn run(mut self, mut flushes: mpsc::Receiver<oneshot::Sender<()>>) {
        loop {
            let config = self.snapshots.load().config.clone();
            match &config.acme {
                Some(settings) => self.round(settings).await,
                None if self.certs.take().is_some() => {
                    self.tls.set_acme_certs([]);
                    self.problems.replace([]);
                }
                None => {}
            }
            tokio::select! {
                () = sleep(ROUND_INTERVAL) => {}
                Some(done) = flushes.recv() => {
                    self.flush().await;
                    done.send(()).ok();
                }
            }
        }
    }

    async fn flush(&mut self) {
        let Some(certs) = &mut self.certs else {
            return;
        };
        let copied = certs.save_local_copy().await;
        if let Err(cause) = certs.push().await.and(copied) {
            tracing::error!("a certificate is not saved: {cause:#}");
        }
    }

    /// Takes the certificate store out of `self`, or opens a new one if the directory has changed.
    async fn take_cert_store(&mut self, settings: &AcmeSettings) -> CertStore {
        let keys = StoreKeys::of(settings);
        match self.certs.take() {
            Some(certs) if certs.keys == keys => certs,
            _ => {
                self.next_read = Instant::now();
                CertStore::open(keys, self.store.clone(), self.local_copy.clone()).await
            }
        }
    }

    async fn round(&mut self, settings: &AcmeSettings) {
        let mut certs = self.take_cert_store(settings).await;
        self.wanted = wanted_hosts(&self.snapshots.load(), settings, &self.tls);
        let shared = self.sync_and_order(&mut certs, settings).await;
        let shared = shared.context("certificates cannot be ordered or shared");
        let copied = certs.save_local_copy().await;
        let copied = copied.context("certificates cannot be saved in the state folder");
        self.install(&certs);

        let errors = [shared, copied].into_iter().filter_map(Result::err);
        let mut messages: Vec<_> = errors.map(|cause| format!("{cause:#}")).collect();
        for error in certs.record_errors.values() {
            messages.push(format!("{error}; it is left as it is"));
        }
        for name in self.due_hosts(&certs, settings) {
            messages.extend(certs.host(name).and_then(describe_failed_order));
        }
        let problems = messages.into_iter().map(|text| Problem::new("acme", text));
        self.problems.replace(problems);
        self.certs = Some(certs);
    }

    /// Syncs with the shared store, places at most one order, and deletes abandoned records.
    async fn sync_and_order(
        &mut self,
        certs: &mut CertStore,
        settings: &AcmeSettings,
    ) -> anyhow::Result<()> {
        let is_in_progress = |name: &String| {
            let host = certs.host(name);
            host.is_some_and(|host| host.failure(now()).is_none())
        };
        if Instant::now() < self.next_read
            && self.next_to_order(certs, settings).is_none()
            && !self.due_hosts(certs, settings).any(is_in_progress)
        {
            return Ok(());
        }
        // The next read stays due until every step has succeeded, so that a failure is retried and
        // stays listed.
        self.next_read = Instant::now();
        certs.pull().await?;
        self.install(certs);
        certs.push().await?;
        if self.next_to_order(certs, settings).is_some()
            && let Some(lock) = self.store.try_lock(&certs.keys.lock()).await?
        {
            let ordered = self.order_next(certs, settings, &lock).await;
            lock.release().await;
            ordered?;
        }
        let abandoned = certs
            .hosts()
            .filter(|host| host.is_abandoned(now()))
            .map(|host| host.record.name.clone())
            .filter(|name| !self.wanted.contains(name));
        for name in abandoned.collect::<Vec<_>>() {
            certs.remove(&name).await?;
        }
        self.next_read = Instant::now() + IDLE_READ_INTERVAL;
        Ok(())
    }

    /// Orders the next certificate that is due. Only errors of the store are returned; an error of
    /// the CA is written to the host's record.
    async fn order_next(
        &self,
        certs: &mut CertStore,
        settings: &AcmeSettings,
        lock: &Lock,
    ) -> anyhow::Result<()> {
        // The last holder of the lock may have done the work since the store was read.
        certs.pull().await?;
        let Some(name) = self.next_to_order(certs, settings) else {
            return Ok(());
        };
        let before = certs
            .host(name)
            .cloned()
            .unwrap_or_else(|| Host::named(name));
        let mut host = before.clone();
        host.begin_attempt(now());
        certs.set(host.clone());
        let claimed = certs.push().await;
        if !matches!(claimed, Ok(true)) {
            certs.set(before);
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
                host.record.attempts = 0;
                host.record.retry_at = 0;
            }
            Err(cause) => {
                authority::forget_account_if_unknown(&self.store, &certs.keys, &cause).await;
                host.record.failure = Some(format!("{cause:#}").chars().take(1000).collect());
            }
        }
        certs.set(host);
        self.install(certs);
        certs.push().await.map(drop)
    }

    fn due_hosts<'a>(
        &'a self,
        certs: &CertStore,
        settings: &AcmeSettings,
    ) -> impl Iterator<Item = &'a String> {
        let (renew_before, now) = (settings.renew_before, now());
        self.wanted
            .iter()
            .filter(move |name| certs.host(name).is_none_or(|h| h.is_due(renew_before, now)))
    }

    /// Picks a host that is due and not in backoff. Hosts with fewer failed orders come first.
    fn next_to_order(&self, certs: &CertStore, settings: &AcmeSettings) -> Option<&String> {
        let record = |name: &str| certs.host(name).map(|host| &host.record);
        self.due_hosts(certs, settings)
            .filter(|name| !certs.record_errors.contains_key(&certs.keys.host(name)))
            .filter(|name| record(name).is_none_or(|record| record.retry_at <= now()))
            .min_by_key(|name| record(name).map_or(0, |record| record.attempts))
    }

    /// Hands the certificates to the engine. A host without a route keeps its certificate, since
    /// the route may be back in a moment.
    fn install(&self, certs: &CertStore) {
        self.tls.set_acme_certs(certs.hosts().filter_map(|host| {
            let name = host.record.name.clone();
            let ordered = AcmeCert {
                certificate: host.certificate.clone()?,
                is_renewed: self.wanted.contains(&name),
            };
            Some((name, ordered))
        }));
    }
}

/// Returns the problem to report, if the host's last order has failed.
fn describe_failed_order(host: &Host) -> Option<String> {
    let failure = host.failure(now())?;
    let name = &host.record.name;
    // The time comes from the store, and formatting fails on one that is out of range.
    let retry_at = Duration::from_secs(host.record.retry_at.clamp(0, 1 << 36).cast_unsigned());
    let retry_at = humantime::format_rfc3339_seconds(UNIX_EPOCH + retry_at);
    Some(format!(
        "the order for {name} failed, and is tried again at {retry_at}: {failure}"
    ))
}

/// Returns the exact hosts of the routes that terminate TLS, if `[acme]` allows them and no
/// certificate file covers them.
fn wanted_hosts(snapshot: &Snapshot, settings: &AcmeSettings, tls: &Tls) -> BTreeSet<String> {
    let listeners = &snapshot.config.startup.listeners;
    let is_secure = |name: &str| listeners.iter().any(|l| l.tls && l.name == name);
    snapshot
        .table
        .routes()
        .filter(|route| {
            if route.key.matcher.tcp {
                route.targets.iter().any(|t| t.spec.forwarding.ends_tls)
            } else {
                is_secure(&route.key.listener)
            }
        })
        .filter(|route| route.key.matcher.host.is_exact())
        .map(|route| route.key.matcher.host.suffix())
        .filter(|host| settings.allows(host) && !tls.has_file_for(host))
        .map(str::to_owned)
        .collect()
}
