//! When the follower has its view audited, and what it does with the verdict.

use std::time::Duration;

use tokio::time::Instant;

use super::reads::Parked;
use super::{Answer, Follower, WAIT};
use crate::api::ApiError;
use crate::api::backoff::{self, Pace};
use crate::sources::consul::audit::{self, Audit, History, Verdict};
use crate::sources::consul::catalog::Catalog;
use crate::sources::consul::service::Service;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// An audit that takes longer suggests that connections have gone silent.
const OVERDUE: Duration = Duration::from_secs(1);
/// An audit that takes longer shows in the status, well before its request times out.
const SILENT: Duration = Duration::from_secs(3);

pub(super) struct Auditing {
    pub history: History,
    pub parked: Vec<Parked>,
    /// Whether the catalog's watch has failed, or gone back in time, since the last audit began.
    broken: bool,
    /// Whether connections may have been lost since the last audit that passed.
    cut: bool,
    running: Option<Running>,
    last_ended: Instant,
    not_before: Instant,
    failures: u32,
    pace: Pace,
    /// When watches were last abandoned, and the time before that.
    abandoned: [Option<Instant>; 2],
}

struct Running {
    since: Instant,
    index_before: u64,
    parked: Vec<Parked>,
}

impl Auditing {
    pub fn new(history: History) -> Self {
        Self {
            history,
            parked: Vec::new(),
            broken: true,
            cut: true,
            running: None,
            last_ended: Instant::now(),
            not_before: Instant::now(),
            failures: 0,
            pace: Pace::new(Duration::from_millis(100), 4),
            abandoned: [None; 2],
        }
    }

    /// When the next audit should begin. `None` while one is under way.
    pub fn due(&self) -> Option<Instant> {
        let due = match self.is_wanted() {
            true => self.not_before,
            false => self.last_ended + HEARTBEAT,
        };
        self.running.is_none().then_some(due)
    }

    pub fn request(&mut self) {
        self.broken = true;
    }

    /// Whether Consul is slow to answer, so that no request should wait for it.
    pub fn is_overdue(&self) -> bool {
        let running = self.running.as_ref();
        running.is_some_and(|audit| audit.since.elapsed() >= OVERDUE)
    }

    pub fn silence(&self) -> Option<String> {
        let silent = self
            .running
            .as_ref()
            .is_some_and(|audit| audit.since.elapsed() >= SILENT);
        silent.then(|| "Consul does not answer: it may hang, or have no leader".to_owned())
    }

    fn is_wanted(&self) -> bool {
        self.broken || !self.parked.is_empty()
    }

    /// Consul may go on counting abandoned watches until their wait ends, and locks out a host
    /// with too many. Two sets of them, beside the live one, stay under its limit.
    fn may_abandon(&mut self) -> bool {
        let [last, before] = self.abandoned;
        let allowed = before.is_none_or(|before| before.elapsed() > WAIT + WAIT / 16);
        if allowed {
            self.abandoned = [Some(Instant::now()), last];
        }
        allowed
    }
}

impl Follower {
    pub(super) fn begin_audit(&mut self) {
        let (auditing, now) = (&mut self.auditing, Instant::now());
        let thorough = auditing.is_wanted();
        auditing.broken = false;
        auditing.not_before = now + auditing.pace.spend(1, now);
        auditing.running = Some(Running {
            since: now,
            index_before: auditing.history.index,
            parked: std::mem::take(&mut auditing.parked),
        });
        let client = self.client.clone();
        self.reads
            .spawn(async move { Answer::Audit(Audit::run(&client, thorough).await) });
    }

    /// Nothing more is read, and nothing is believed, until an audit passes.
    pub(super) fn fail(&mut self, error: ApiError) {
        if self.failure.is_none() {
            tracing::warn!("{error}; the last good state stands");
        }
        self.auditing.cut |= matches!(error, ApiError::Unreachable { .. });
        self.auditing.request();
        self.failure = Some(error);
    }

    pub(super) fn accept_audit(&mut self, audit: Result<Audit, ApiError>) {
        let (auditing, now) = (&mut self.auditing, Instant::now());
        let Some(running) = auditing.running.take() else {
            return;
        };
        auditing.last_ended = now;
        auditing.cut |= now - running.since >= OVERDUE;
        let catalog = match audit {
            Ok(audit) => {
                auditing.failures = 0;
                let verdict = auditing.history.judge(&audit, running.index_before);
                self.follow_verdict(verdict);
                audit.catalog.filter(|_| verdict != Verdict::Reset)
            }
            Err(error) => {
                auditing.failures = auditing.failures.saturating_add(1);
                auditing.not_before = now + backoff::pause_after(auditing.failures);
                self.fail(error);
                None
            }
        };
        match catalog {
            Some((_, catalog)) => self.believe(running.parked, &catalog),
            None => running
                .parked
                .into_iter()
                .for_each(|p| self.read_again(&p.start.key)),
        }
    }

    fn follow_verdict(&mut self, verdict: Verdict) {
        let mut recovered = false;
        let mut cut = false;
        // A failure since this audit began needs an audit of its own.
        if !self.auditing.broken {
            recovered = self.failure.take().is_some();
            cut = std::mem::take(&mut self.auditing.cut);
            self.publisher.heard();
        }
        if recovered {
            tracing::info!("Consul answers again");
        }
        let reset = verdict == Verdict::Reset;
        if reset {
            tracing::warn!("Consul has lost its state, or gone back to an earlier one");
        }
        let unsure = verdict == Verdict::Unknown && cut && (recovered || !self.audited);
        if reset || unsure {
            self.publisher.distrust();
            self.services.update_all(Service::forget_history);
        }
        let interrupted = reset || verdict == Verdict::RightsChanged || cut && self.audited;
        if interrupted || recovered {
            self.services.update_all(|service| service.stale = true);
        }
        let watching = self.watches_running > 0;
        if reset || interrupted && (!watching || self.auditing.may_abandon()) {
            self.client.start_over();
        }
        self.audited |= !self.auditing.broken;
        self.publisher.bookmark(&self.auditing.history);
    }

    fn believe(&mut self, parked: Vec<Parked>, catalog: &Catalog) {
        if parked.is_empty() {
            return;
        }
        self.doubt_an_exodus(catalog);
        for Parked {
            start,
            index,
            reading,
        } in parked
        {
            let key = start.key.clone();
            let Some(service) = self.services.get(&key) else {
                continue;
            };
            let lost = service.loses_instances(&reading) && !service.has_overtaken(start.at, index);
            let hidden = lost && reading.is_empty() && catalog.lists(&service.name);
            // A new instance may have registered between the two answers.
            if hidden && !service.seemed_hidden {
                self.services
                    .update(&key, |service| service.seemed_hidden = true);
                self.read_again(&key);
                continue;
            }
            // A deregistration raises the index, and filtering by ACL does not.
            let unwritten = index <= service.index;
            if lost && (hidden || unwritten || self.auditing.history.is_blind()) {
                self.publisher.doubt(&key);
            }
            self.accept_reading(start, index, reading);
        }
    }

    fn doubt_an_exodus(&mut self, catalog: &Catalog) {
        let populated: Vec<_> = self
            .services
            .iter()
            .filter_map(|service| Some((service, service.an_instance_id()?)))
            .collect();
        let gone = populated
            .iter()
            .filter(|(service, _)| !catalog.lists(&service.name));
        let (keys, ids): (Vec<_>, Vec<_>) = gone.map(|(service, id)| (&service.key, *id)).unzip();
        if audit::is_exodus(&ids, populated.len()) {
            keys.into_iter().for_each(|key| self.publisher.doubt(key));
        }
    }
}
