//! Schedules the follower's audits, and acts on their results.
//!
//! After a reset every service is read again, and the instances that vanish are held. Responses
//! that were parked for an audit are accepted or discarded here.

use std::time::Duration;

use tokio::time::Instant;

use super::mesh::service_of_sidecars;
use super::reads::ParkedResponse;
use super::{Follower, ReadResult, WATCH_WAIT};
use crate::api::ApiError;
use crate::api::backoff::{self, TokenBucket};
use crate::sources::consul::audit::{self, Audit, History, HistoryChange};
use crate::sources::consul::catalog::Catalog;
use crate::sources::consul::service::Service;
use crate::sources::consul::sidecars::MeshService;

const AUDIT_INTERVAL: Duration = Duration::from_secs(1);
/// An audit that takes longer suggests that connections have gone silent.
const SLOW_AUDIT: Duration = Duration::from_secs(1);
/// An audit that takes longer shows in the status, well before its request times out.
const UNRESPONSIVE_AUDIT: Duration = Duration::from_secs(3);

/// The audit that is running, and the reasons to run the next.
pub(super) struct AuditState {
    pub history: History,
    pub parked: Vec<ParkedResponse>,
    /// Whether the catalog's watch has failed, or gone back in time, since the last audit began.
    is_requested: bool,
    /// Whether connections may have been lost since the last audit that passed.
    connection_lost: bool,
    running: Option<RunningAudit>,
    last_ended: Instant,
    not_before: Instant,
    failures: u32,
    rate_limit: TokenBucket,
    /// When watches were last abandoned, and the time before that.
    abandoned: [Option<Instant>; 2],
}

struct RunningAudit {
    since: Instant,
    index_before: u64,
    parked: Vec<ParkedResponse>,
}

impl AuditState {
    pub fn new(history: History) -> Self {
        Self {
            history,
            parked: Vec::new(),
            is_requested: true,
            connection_lost: true,
            running: None,
            last_ended: Instant::now(),
            not_before: Instant::now(),
            failures: 0,
            rate_limit: TokenBucket::new(Duration::from_millis(100), 4),
            abandoned: [None; 2],
        }
    }

    /// When the next audit should begin. `None` while one is under way.
    pub fn due(&self) -> Option<Instant> {
        let due = if self.is_wanted() {
            self.not_before
        } else {
            self.last_ended + AUDIT_INTERVAL
        };
        self.running.is_none().then_some(due)
    }

    pub fn request(&mut self) {
        self.is_requested = true;
    }

    /// Whether Consul is so slow to respond that no request should wait for it.
    pub fn is_overdue(&self) -> bool {
        let running = self.running.as_ref();
        running.is_some_and(|audit| audit.since.elapsed() >= SLOW_AUDIT)
    }

    /// The source's failure message while an audit goes without a response.
    pub fn unresponsive_message(&self) -> Option<String> {
        let silent = self
            .running
            .as_ref()
            .is_some_and(|audit| audit.since.elapsed() >= UNRESPONSIVE_AUDIT);
        silent.then(|| "Consul does not answer: it may hang, or have no leader".to_owned())
    }

    fn is_wanted(&self) -> bool {
        self.is_requested || !self.parked.is_empty()
    }

    /// Whether the running watches may be abandoned; if so, records that they are. Consul may go on
    /// counting abandoned watches until their wait ends, and locks out a host with too many. Two
    /// sets of them, beside the live one, stay under its limit.
    fn may_abandon(&mut self) -> bool {
        let [last, before] = self.abandoned;
        let allowed = before.is_none_or(|before| before.elapsed() > WATCH_WAIT + WATCH_WAIT / 16);
        if allowed {
            self.abandoned = [Some(Instant::now()), last];
        }
        allowed
    }
}

impl Follower {
    pub(super) fn begin_audit(&mut self) {
        let (audit_state, now) = (&mut self.audit_state, Instant::now());
        let with_catalog = audit_state.is_wanted();
        audit_state.is_requested = false;
        audit_state.not_before = now + audit_state.rate_limit.reserve(1, now);
        audit_state.running = Some(RunningAudit {
            since: now,
            index_before: audit_state.history.index,
            parked: std::mem::take(&mut audit_state.parked),
        });
        let client = self.client.clone();
        self.reads
            .spawn(async move { ReadResult::Audit(Audit::run(&client, with_catalog).await) });
    }

    /// Records that Consul cannot be read. No service is read, and no response is accepted, until
    /// an audit passes.
    pub(super) fn fail(&mut self, error: ApiError) {
        if self.failure.is_none() {
            tracing::warn!("{error}; the last good state stands");
        }
        self.audit_state.connection_lost |= matches!(error, ApiError::Unreachable { .. });
        self.audit_state.request();
        self.failure = Some(error);
    }

    pub(super) fn accept_audit(&mut self, audit: Result<Audit, ApiError>) {
        let (audit_state, now) = (&mut self.audit_state, Instant::now());
        let Some(running) = audit_state.running.take() else {
            return;
        };
        audit_state.last_ended = now;
        audit_state.connection_lost |= now - running.since >= SLOW_AUDIT;
        let catalog = match audit {
            Ok(audit) => {
                audit_state.failures = 0;
                let change = audit_state.history.compare(&audit, running.index_before);
                self.apply_history_change(change);
                if change == HistoryChange::Reset {
                    None
                } else {
                    audit.catalog
                }
            }
            Err(error) => {
                audit_state.failures = audit_state.failures.saturating_add(1);
                audit_state.not_before = now + backoff::retry_delay(audit_state.failures);
                self.fail(error);
                None
            }
        };
        match catalog {
            Some((_, catalog)) => self.accept_parked(running.parked, &catalog),
            None => {
                for parked in running.parked {
                    self.read_again(&parked.start.key);
                }
            }
        }
    }

    /// Ends an outage after an audit has passed, and has services read again if Consul was reset or
    /// out of reach.
    fn apply_history_change(&mut self, change: HistoryChange) {
        let mut recovered = false;
        let mut connection_lost = false;
        // A failure since this audit began needs an audit of its own.
        if !self.audit_state.is_requested {
            recovered = self.failure.take().is_some();
            connection_lost = std::mem::take(&mut self.audit_state.connection_lost);
            self.publisher.mark_current();
        }
        if recovered {
            tracing::info!("Consul answers again");
        }
        let reset = change == HistoryChange::Reset;
        if reset {
            tracing::warn!("Consul has lost its state, or gone back to an earlier one");
        }
        let unsure =
            change == HistoryChange::Unknown && connection_lost && (recovered || !self.audited);
        if reset || unsure {
            self.publisher.mark_reset();
            self.mesh.values_mut().for_each(MeshService::mark_reset);
            self.services.update_all(Service::forget_history);
        }
        let interrupted =
            reset || change == HistoryChange::RightsChanged || (connection_lost && self.audited);
        if interrupted || recovered {
            self.services.update_all(|service| service.stale = true);
        }
        let watching = self.watches_running > 0;
        if reset || (interrupted && (!watching || self.audit_state.may_abandon())) {
            self.client.start_new_epoch();
        }
        self.audited |= !self.audit_state.is_requested;
        self.publisher.bookmark(&self.audit_state.history);
    }

    /// Accepts the responses that waited for an audit. A service whose instances were hidden rather
    /// than deregistered is marked as suspect, so that they are held.
    fn accept_parked(&mut self, parked: Vec<ParkedResponse>, catalog: &Catalog) {
        if parked.is_empty() {
            return;
        }
        self.hold_mass_removal(catalog);
        for ParkedResponse {
            start,
            index,
            snapshot,
        } in parked
        {
            let key = start.key.clone();
            let Some(service) = self.services.get(&key) else {
                continue;
            };
            let lost =
                service.loses_instances(&snapshot) && !service.has_overtaken(start.at, index);
            let hidden = lost && snapshot.is_empty() && catalog.lists(&service.name);
            // A new instance may have registered between the two responses.
            if hidden && !service.seemed_hidden {
                self.services
                    .update(&key, |service| service.seemed_hidden = true);
                self.read_again(&key);
                continue;
            }
            // A deregistration raises the index, and filtering by ACL does not.
            let unwritten = index <= service.index;
            if lost && (hidden || unwritten || self.audit_state.history.servers_are_hidden()) {
                self.mark_suspect(&key);
            }
            self.accept_snapshot(start, index, snapshot);
        }
    }

    /// Marks the services that have left the catalog as suspect, if too many left at once.
    fn hold_mass_removal(&mut self, catalog: &Catalog) {
        let mut populated = 0;
        let mut gone_keys = Vec::new();
        let mut gone_ids = Vec::new();
        for service in self.services.iter() {
            let is_service = service_of_sidecars(&service.key).is_none();
            let Some(id) = service.an_instance_id().filter(|_| is_service) else {
                continue;
            };
            populated += 1;
            if !catalog.lists(&service.name) {
                gone_keys.push(service.key.clone());
                gone_ids.push(id);
            }
        }
        if audit::is_mass_removal(&gone_ids, populated) {
            for key in gone_keys {
                self.mark_suspect(&key);
            }
        }
    }
}
