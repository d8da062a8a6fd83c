//! Keeps valid certificates from one CA, for the hosts that the manager gives it.
//!
//! In each round it takes over imported certificates, syncs with the shared store if needed, starts
//! at most one order under the store's locks, and hands the certificates to the engine.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tagway_config::{AcmeSettings, Problem};
use tagway_discovery::{ProblemReporter, SharedStore};
use tagway_engine::tls::{IssuedCert, Tls, now};
use tokio::task::block_in_place;
use tokio::time::timeout;

use super::cert_store::CertStore;
use super::host::{Host, dns_names, is_wildcard, renewal_time};
use super::import::Imports;
use super::locks::OrderLocks;
use super::order::{OrderRequest, Stopped};
use super::plan::Wanted;
use super::running::RunningOrder;
use super::status::{Statuses, request_for};
use super::{StoreKeys, authority, renewal_info};
use crate::certs::{ProblemSet, Renewals};

/// The time between reads of the shared store while no order is expected.
const IDLE_READ_INTERVAL: Duration = Duration::from_secs(30);
/// How long the store may delay the start of a process that has no certificate.
const FIRST_READ_TIMEOUT: Duration = Duration::from_secs(2);

/// The state of one CA. Its methods take the `tables` that name the CA, of which there is at least
/// one. The first has the account's settings.
pub struct Directory {
    url: String,
    store: SharedStore,
    tls: Arc<Tls>,
    problems: ProblemSet,
    /// `None` while a round has taken it out.
    certs: Option<CertStore>,
    imports: Imports,
    /// The names of the certificates to keep valid.
    wanted: BTreeSet<String>,
    /// How each of them is validated.
    validations: Wanted,
    /// This replica's orders: at most one by DNS, and one other.
    orders: Vec<RunningOrder>,
    renew_before: Option<Duration>,
    next_read: Instant,
    renewals: Arc<Renewals>,
    /// The renewal requests of the last round.
    request_times: Vec<i64>,
    /// Why the last round could not use the shared store.
    store_error: Option<String>,
}

impl Directory {
    /// Installs the certificates that already exist.
    pub async fn open(
        tables: &[&AcmeSettings],
        store: SharedStore,
        local_copy: Option<SharedStore>,
        tls: Arc<Tls>,
        reporter: ProblemReporter,
        renewals: Arc<Renewals>,
    ) -> Self {
        let mut certs = CertStore::open(StoreKeys::of(tables[0]), store.clone(), local_copy).await;
        if certs.hosts().next().is_none() {
            // An error is ignored here, since the first round reports it.
            timeout(FIRST_READ_TIMEOUT, certs.pull()).await.ok();
        }
        let mut directory = Self {
            url: tables[0].directory.clone(),
            store,
            tls,
            problems: ProblemSet::new(reporter, "acme"),
            certs: None,
            imports: Imports::default(),
            wanted: BTreeSet::new(),
            validations: Wanted::new(),
            orders: Vec::new(),
            renew_before: None,
            next_read: Instant::now(),
            renewals,
            request_times: Vec::new(),
            store_error: None,
        };
        directory.refresh_imports(tables);
        directory.install(&certs);
        directory.certs = Some(certs);
        directory
    }

    /// Withdraws the certificates and the problems.
    pub fn close(&mut self) {
        self.tls.set_issued(&self.url, Vec::new());
        self.problems.replace([]);
        self.renewals.inventory().replace(&self.url, Vec::new());
    }

    /// Stops the orders in progress, and writes the records that are not saved yet.
    pub async fn flush(&mut self) {
        let Some(mut certs) = self.certs.take() else {
            return;
        };
        self.orders.iter().for_each(RunningOrder::stop);
        let copied = certs.save_local_copy().await;
        if let Err(cause) = certs.push().await.and(copied) {
            tracing::error!("a certificate is not saved: {cause:#}");
        }
        while let Some(order) = self.orders.pop() {
            if let Err(cause) = self.finish_order(&mut certs, order).await {
                tracing::error!("the outcome of an order is not saved: {cause:#}");
            }
        }
        self.certs = Some(certs);
    }

    /// Reads the imported files that have changed.
    pub fn refresh_imports(&mut self, tables: &[&AcmeSettings]) {
        block_in_place(|| self.imports.refresh(tables));
    }

    /// The record of the certificate with this name.
    pub fn host(&self, name: &str) -> Option<&Host> {
        self.certs.as_ref()?.host(name)
    }

    /// Whether the record of the certificate with this name cannot be read, which stops its orders.
    pub fn is_damaged(&self, name: &str) -> bool {
        let is_damaged =
            |certs: &CertStore| certs.record_errors.contains_key(&certs.keys.host(name));
        self.certs.as_ref().is_some_and(is_damaged)
    }

    /// The wildcards in the imported files.
    pub fn imported_wildcards(&self) -> impl Iterator<Item = &str> {
        let names = self.imports.names().map(|(name, _)| name.as_str());
        names.filter(|name| is_wildcard(name))
    }

    /// The wildcards whose records began with an import.
    pub fn adopted_wildcards(&self) -> impl Iterator<Item = &str> {
        let records = self
            .certs
            .iter()
            .flat_map(CertStore::hosts)
            .map(|it| &it.record);
        let adopted = records.filter(|it| it.is_imported && is_wildcard(&it.name));
        adopted.map(|it| it.name.as_str())
    }

    /// Whether the host has a certificate from this CA, ordered or imported.
    pub fn serves(&self, name: &str) -> bool {
        let host = self.certs.as_ref().and_then(|certs| certs.host(name));
        host.is_some_and(|host| host.certificate.is_some()) || self.imports.covering(name).is_some()
    }

    pub async fn round(&mut self, tables: &[&AcmeSettings], wanted: Wanted) {
        let Some(mut certs) = self.certs.take() else {
            return;
        };
        let settings = tables[0];
        self.wanted = wanted.keys().cloned().collect();
        self.validations = wanted;
        self.renew_before = settings.renew_before;
        while let Some(index) = self.orders.iter().position(RunningOrder::is_finished) {
            let order = self.orders.remove(index);
            // An error is ignored here, since the sync below writes again and reports it.
            self.finish_order(&mut certs, order).await.ok();
            self.next_read = Instant::now();
        }
        self.adopt_imports(&mut certs);
        self.notice_requests();
        // The store may be slow, and a new host must be listed meanwhile.
        self.publish_statuses(&certs, settings);
        let shared = self.sync_and_order(&mut certs, settings).await;
        let shared = shared.context("certificates cannot be ordered or shared");
        self.store_error = shared.as_ref().err().map(|cause| format!("{cause:#}"));
        let copied = certs.save_local_copy().await;
        let copied = copied.context("certificates cannot be saved in the state folder");
        self.install(&certs);
        self.publish_statuses(&certs, settings);

        let errors = [shared, copied].into_iter().filter_map(Result::err);
        let mut messages: Vec<_> = errors.map(|cause| format!("{cause:#}")).collect();
        for error in certs.record_errors.values() {
            messages.push(format!("{error}; it is left as it is"));
        }
        for name in self.due_hosts(&certs, settings) {
            messages.extend(certs.host(name).and_then(Host::describe_failure));
        }
        let pause = certs.throttle.describe_pause(now());
        messages.extend(pause.map(|pause| format!("at {}, {pause}", self.url)));
        messages.extend(self.imports.errors().cloned());
        messages.extend(self.due_wildcards(settings));
        let program_errors = tables
            .iter()
            .filter_map(|it| it.dns.as_ref()?.program_error());
        messages.extend(BTreeSet::from_iter(program_errors));
        let problems = messages.into_iter().map(|text| Problem::new("acme", text));
        self.problems.replace(problems);
        self.certs = Some(certs);
    }

    /// Has the store read after a new request, which may be for a certificate that is not here yet.
    fn notice_requests(&mut self) {
        let request_times = self.renewals.request_times();
        if request_times != self.request_times {
            self.request_times = request_times;
            self.next_read = Instant::now();
        }
    }

    fn publish_statuses(&self, certs: &CertStore, settings: &AcmeSettings) {
        let statuses = Statuses {
            certs,
            imports: &self.imports,
            wanted: &self.wanted,
            validations: &self.validations,
            renewals: &self.renewals,
            renew_before: settings.renew_before,
            store_error: self.store_error.as_deref(),
        };
        self.renewals
            .inventory()
            .replace(&self.url, statuses.list());
    }

    /// Syncs with the shared store, starts at most one order, and deletes abandoned records.
    async fn sync_and_order(
        &mut self,
        certs: &mut CertStore,
        settings: &AcmeSettings,
    ) -> anyhow::Result<()> {
        let is_in_progress = |name: &String| {
            let host = certs.host(name);
            host.is_some_and(|host| host.failure(now()).is_none())
                && !certs.throttle.is_paused(now())
        };
        if Instant::now() < self.next_read
            && self.next_to_order(certs, settings, true).is_none()
            && self.next_to_order(certs, settings, false).is_none()
            && renewal_info::next_to_ask(&self.wanted, certs, settings).is_empty()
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
        for by_dns in [true, false] {
            if self.next_to_order(certs, settings, by_dns).is_some()
                && let Some(locks) = OrderLocks::try_take(&self.store, &certs.keys, by_dns).await?
            {
                self.order_next(certs, settings, locks, by_dns).await?;
                break;
            }
        }
        self.ask_for_renewal_info(certs, settings).await?;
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

    /// Asks the CA about the next certificates, unless an order needs the lock or holds it.
    async fn ask_for_renewal_info(
        &self,
        certs: &mut CertStore,
        settings: &AcmeSettings,
    ) -> anyhow::Result<()> {
        if self.orders.iter().any(|order| !order.uses_dns)
            || renewal_info::next_to_ask(&self.wanted, certs, settings).is_empty()
        {
            return Ok(());
        }
        let Some(lock) = self.store.try_lock(&certs.keys.lock()).await? else {
            return Ok(());
        };
        let refreshed = renewal_info::refresh(&self.wanted, certs, settings).await;
        lock.release().await;
        refreshed
    }

    /// Starts the order for the next certificate that is due.
    async fn order_next(
        &mut self,
        certs: &mut CertStore,
        settings: &AcmeSettings,
        locks: OrderLocks,
        by_dns: bool,
    ) -> anyhow::Result<()> {
        // The last holder of the lock may have done the work since the store was read.
        certs.pull().await?;
        let Some(name) = self.next_to_order(certs, settings, by_dns) else {
            return Ok(());
        };
        let before = certs
            .host(name)
            .cloned()
            .unwrap_or_else(|| Host::named(name));
        let mut host = before.clone();
        let validation = self.validations[name].clone();
        host.begin_attempt(now());
        host.record.request = request_for(&self.renewals, certs, name);
        host.record.dns_wait = validation.longest_dns_wait(name).as_secs().cast_signed();
        certs.set(host);
        let claimed = certs.push().await;
        if !matches!(claimed, Ok(true)) {
            certs.set(before);
            return claimed.map(drop);
        }

        tracing::info!(host = name, "ordering a certificate");
        let request = OrderRequest {
            store: self.store.clone(),
            settings: settings.clone(),
            name: name.clone(),
            validation,
            replaces: before.certificate.and_then(|it| it.renewal_id()),
        };
        self.orders.push(RunningOrder::start(request, locks));
        Ok(())
    }

    /// Waits for an order, and stores its outcome. Only errors of the stores are returned; an error
    /// of the CA is written to the certificate's record.
    async fn finish_order(&self, certs: &mut CertStore, order: RunningOrder) -> anyhow::Result<()> {
        let name = order.name.clone();
        let (ordered, locks) = order.outcome().await;
        let mut host = certs
            .host(&name)
            .cloned()
            .unwrap_or_else(|| Host::named(&name));
        let installed = ordered.and_then(|pair| {
            host.install_ordered(pair, now())?;
            ensure!(
                !host.is_due(self.renew_before, now()),
                "the new certificate is already due for renewal: check the clock"
            );
            Ok(())
        });
        match installed {
            Ok(()) => {
                tracing::info!(host = name.as_str(), "certificate obtained");
                host.record.attempts = 0;
                host.record.retry_at = 0;
                certs.throttle.note_success();
            }
            Err(cause) if cause.is::<Stopped>() => host.withdraw_attempt(),
            Err(cause) => {
                authority::forget_account_if_unknown(&self.store, &certs.keys, &cause).await;
                tracing::warn!(host = name.as_str(), "an order failed: {cause:#}");
                host.fail_attempt(&format!("{cause:#}"), now());
                if let Some(retry_after) = certs.throttle.note_failure(&cause, now()) {
                    host.wait_until(retry_after);
                }
            }
        }
        certs.set(host);
        self.install(certs);
        let copied = certs.save_local_copy().await;
        let pushed = certs.push().await;
        if let Some(locks) = locks {
            locks.release().await;
        }
        pushed.and(copied)
    }

    fn due_hosts<'a>(
        &'a self,
        certs: &CertStore,
        settings: &AcmeSettings,
    ) -> impl Iterator<Item = &'a String> {
        let (renew_before, now) = (settings.renew_before, now());
        self.wanted.iter().filter(move |name| {
            certs.host(name).is_none_or(|h| h.is_due(renew_before, now))
                || request_for(&self.renewals, certs, name).is_some()
        })
    }

    /// Picks a certificate that is due and not in backoff, among those that are validated by DNS or
    /// among the others. Those with fewer failed orders come first.
    fn next_to_order(
        &self,
        certs: &CertStore,
        settings: &AcmeSettings,
        by_dns: bool,
    ) -> Option<&String> {
        if certs.throttle.is_paused(now())
            || self.orders.iter().any(|order| order.uses_dns == by_dns)
        {
            return None;
        }
        let can_start = |name: &&String| {
            let dns = self.validations[*name].dns.as_ref();
            dns.is_some() == by_dns
                && dns.is_none_or(|dns| dns.program_error().is_none())
                && self.orders.iter().all(|order| order.name != **name)
        };
        let record = |name: &str| certs.host(name).map(|host| &host.record);
        // A limit on new certificates does not count renewals, so under a limit they go first.
        let is_limited = certs.throttle.is_limited(now());
        let must_yield = |name: &str| is_limited && record(name).is_none_or(|it| it.pair.is_none());
        let may_order = |host: &Host| {
            let request = request_for(&self.renewals, certs, &host.record.name);
            host.record.retry_at <= now() || host.is_hurried_by(request, now())
        };
        self.due_hosts(certs, settings)
            .filter(can_start)
            .filter(|name| !certs.record_errors.contains_key(&certs.keys.host(name)))
            .filter(|name| certs.host(name).is_none_or(may_order))
            .min_by_key(|name| (must_yield(name), record(name).map_or(0, |it| it.attempts)))
    }

    /// Copies imported certificates into the records of the wanted hosts that have none as new. From
    /// there they are shared and renewed like any other.
    fn adopt_imports(&mut self, certs: &mut CertStore) {
        for name in &self.wanted {
            let Some((pair, imported)) = self.imports.covering(name) else {
                continue;
            };
            let own = certs.host(name).and_then(|host| host.certificate.as_ref());
            let is_replaced = certs.host(name).is_some_and(|it| it.has_replaced(imported));
            if is_replaced || own.is_some_and(|own| own.begins >= imported.begins) {
                continue;
            }
            let mut host = Host::named(name);
            host.record.is_imported = true;
            if host.install(pair.clone()).is_ok() {
                certs.set(host);
                self.next_read = Instant::now();
            }
        }
    }

    /// Returns a problem for each imported wildcard that is due, and that nothing will replace.
    fn due_wildcards(&self, settings: &AcmeSettings) -> Vec<String> {
        let wildcards = self
            .imports
            .names()
            .filter(|(name, _)| is_wildcard(name))
            .filter(|(name, _)| {
                !self
                    .wanted
                    .iter()
                    .flat_map(|it| dns_names(it))
                    .any(|it| it == name.as_str())
            });
        wildcards
            .filter(|(_, it)| now() >= renewal_time(it.begins, it.expires, settings.renew_before))
            .map(|(name, _)| format!(
                "the imported certificate for {name} is due, and is not renewed: that needs [acme.dns], and a name within the domains of [acme]; only the hosts that a route names exactly get a new one"
            ))
            .collect()
    }

    /// Hands the certificates to the engine. A host without a route keeps its certificate, since
    /// the route may be back in a moment.
    fn install(&self, certs: &CertStore) {
        let imported = self.imports.names().map(|(name, certificate)| {
            let imported = IssuedCert {
                certificate: certificate.clone(),
                is_renewed: false,
            };
            (name.clone(), imported)
        });
        let mut ordered = Vec::new();
        for host in certs.hosts() {
            if let Some(certificate) = &host.certificate {
                let issued = IssuedCert {
                    certificate: certificate.clone(),
                    is_renewed: self.wanted.contains(&host.record.name),
                };
                let names = dns_names(&host.record.name);
                ordered.extend(names.map(|name| (name.to_owned(), issued.clone())));
            }
        }
        self.tls
            .set_issued(&self.url, imported.chain(ordered).collect());
    }
}
