//! What is known of one request, and the decisions about it.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::HeaderValue;
use pingora_http::RequestHeader;
use tagway_config::{Action, Config, PoolRef};

use super::client::Client;
use super::filters::Chain;
use super::handshake::Handshake;
use super::reply::{Refusal, Reply};
use super::{Proxy, headers, url};
use crate::control::Published;
use crate::routing::{
    Dispatch, NoInstance, Picked, Request, Ticket, dispatch, evades_a_guard, normalize_host,
};
use crate::telemetry::{Arm, Observation, Progress};
use crate::upstream::{Attempts, Failure, Outcome, Picker};

/// How long a client with no route waits for sources that have yet to report.
pub const WAIT_FOR_FIRST_TABLE: Duration = Duration::from_secs(2);

pub struct Exchange {
    pub config: Arc<Config>,
    pub client: Client,
    /// Whether the client spoke TLS, to us or to a trusted proxy.
    pub by_https: bool,
    pub id: HeaderValue,
    pub started: Instant,
    pub dispatch: Option<Dispatch>,
    pub attempts: Attempts,
    pub progress: Progress,
    /// The present attempt, if a rollout judges by it.
    pub observation: Option<Observation>,
    pub filters: Chain,
    /// In bytes. A filter may lower it.
    pub body_limit: u64,
    /// The level at which a filter has the response compressed.
    pub compression: Option<u32>,
    /// What to answer if the attempt that has just failed stays the last.
    pub refusal: Option<Refusal>,
    /// The connector of an attempt that asks for an upgrade.
    pub handshake: Option<Arc<Handshake>>,
    ticket: Ticket,
}

impl Exchange {
    pub fn new(config: Arc<Config>) -> Self {
        let nobody = IpAddr::from(Ipv4Addr::UNSPECIFIED);
        Self {
            body_limit: config.limits.body_size,
            config,
            client: Client {
                peer: nobody,
                via_trusted_proxy: false,
                address: nobody,
            },
            by_https: false,
            id: HeaderValue::from_static(""),
            started: Instant::now(),
            dispatch: None,
            attempts: Attempts::default(),
            progress: Progress::default(),
            observation: None,
            filters: Chain::default(),
            compression: None,
            refusal: None,
            handshake: None,
            ticket: Ticket(fastrand::u64(..)),
        }
    }

    pub fn picked(&self) -> Option<&Picked> {
        self.dispatch.as_ref()?.instance.as_ref().ok()
    }

    pub fn picked_mut(&mut self) -> Option<&mut Picked> {
        self.dispatch.as_mut()?.instance.as_mut().ok()
    }

    /// Keeps the picked instance for the access log, since a search for a retry forgets it.
    pub fn note_attempt(&mut self) {
        if let Some(endpoint) = self.picked().map(|picked| picked.lease.endpoint().clone()) {
            self.progress.begin_attempt(endpoint);
        }
    }

    /// Call as an attempt leaves for its instance. A retry's side is not chosen by chance, so it is no sample.
    pub fn observe(&mut self) {
        let first = self.picked().filter(|_| !self.attempts.is_retry());
        self.observation = first.and_then(|it| it.arm.as_ref().map(Arm::observe));
    }

    /// The longest silence allowed from the picked instance.
    pub fn timeout(&self) -> Duration {
        let of_route = self
            .picked()
            .and_then(|picked| picked.spec.forwarding.timeout);
        of_route.unwrap_or(match self.protocol().is_grpc() {
            true => self.config.limits.stream_timeout,
            false => self.config.traffic.timeout,
        })
    }

    /// Picks an instance from the newest table, or says what to answer instead.
    pub async fn route(&mut self, proxy: &Proxy, head: &RequestHeader) -> Result<(), Reply> {
        let wanted = self.wanted_pool(head)?;
        let host = normalize_host(url::host(head));
        let request = Request {
            listener: &proxy.listener.name,
            tcp: false,
            host: &host,
            path: head.uri.path(),
            query: head.uri.query().unwrap_or_default(),
            https: self.by_https,
            method: &head.method,
            headers: &head.headers,
            client: self.client.address,
        };
        let Err(refusal) = self.seek(&proxy.published, &request, wanted.as_ref()).await else {
            return Ok(());
        };
        let spec = self.dispatch.as_ref().map(|found| &found.target.spec);
        Err(match spec.map(|spec| (&spec.action, &spec.forwarding)) {
            Some((Action::Respond(status), _)) => Reply::Fixed(*status),
            Some((Action::Redirect(status, template), forwarding)) => {
                Reply::Redirect(*status, url::location(template, head, forwarding))
            }
            _ => refusal.into(),
        })
    }

    /// Fills `dispatch`, after a short wait if the route is about to get an instance.
    pub async fn seek(
        &mut self,
        published: &Published,
        request: &Request<'_>,
        wanted: Option<&PoolRef>,
    ) -> Result<(), Refusal> {
        loop {
            let (snapshot, now) = (published.load(), Instant::now());
            let (generation, loaded) = (snapshot.generation, snapshot.loaded);
            // The last attempt's lease must not count against the instance's limit.
            self.dispatch = None;
            if evades_a_guard(&snapshot.table, request) {
                return Err(Refusal::AMBIGUOUS_PATH);
            }
            let picker = &mut Picker {
                attempts: &self.attempts,
                settings: &self.config.upstream,
                now,
                rng: fastrand::Rng::new(),
            };
            self.dispatch = dispatch(&snapshot.table, request, wanted, self.ticket, picker);
            drop(snapshot);
            let (refusal, wait_until) = match &self.dispatch {
                Some(Dispatch {
                    instance: Ok(picked),
                    target,
                    ..
                }) => {
                    let allowed =
                        self.attempts
                            .may_go_to(picked.lease.endpoint(), &target.retry_budget, now);
                    return allowed.then_some(()).ok_or(Refusal::EMPTY);
                }
                Some(Dispatch {
                    instance: Err(NoInstance::Exhausted),
                    ..
                }) => (Refusal::OVERLOADED, None),
                Some(Dispatch { target, .. }) => match &target.spec.action {
                    Action::Forward if target.spec.bad_gateway_when_empty => {
                        (Refusal::EMPTY_COLOR, target.wait_until)
                    }
                    Action::Forward => (Refusal::EMPTY, target.wait_until),
                    _ => return Err(Refusal::SHUT),
                },
                None if loaded => (Refusal::NO_ROUTE, None),
                None => (Refusal::LOADING, None),
            };
            match wait_until.or((!loaded).then(|| self.started + WAIT_FOR_FIRST_TABLE)) {
                Some(deadline) if Box::pin(published.newer_than(generation, deadline)).await => {}
                _ => return Err(refusal),
            }
        }
    }

    /// Tells the picked instance's endpoint how the attempt went. Only the first word counts.
    pub fn record(&mut self, outcome: Outcome) -> bool {
        match (&mut self.observation, outcome) {
            (Some(attempt), Outcome::Served) => attempt.answered(),
            (Some(attempt), _) => attempt.failed(),
            (None, _) => {}
        }
        let Some(Dispatch {
            instance: Ok(picked),
            counters,
            target,
            ..
        }) = &mut self.dispatch
        else {
            return false;
        };
        let ejected = picked.lease.record(outcome, Instant::now());
        if ejected {
            counters.ejections.add(1);
            let (service, instance) = (&*target.service, &picked.lease.endpoint().key.id);
            tracing::warn!(service, instance, ?outcome, "instance ejected");
        }
        ejected
    }

    /// Whether another attempt may follow this failure.
    pub fn may_retry(&mut self, failure: Failure, replayable: bool) -> bool {
        let in_time = failure != Failure::Unreachable || self.started.elapsed() < self.timeout();
        let Some(Dispatch {
            instance: Ok(picked),
            ..
        }) = &self.dispatch
        else {
            return false;
        };
        self.attempts
            .failed(picked.lease.endpoint(), failure, replayable)
            && in_time
    }

    fn wanted_pool(&self, head: &RequestHeader) -> Result<Option<PoolRef>, Refusal> {
        let trusted = self
            .config
            .traffic
            .pool_header_from
            .contains(self.client.address);
        let Some(name) = trusted.then(|| head.headers.get(headers::POOL)).flatten() else {
            return Ok(None);
        };
        let pool = self
            .config
            .routing
            .known
            .colors
            .pool_or_role(name.to_str().unwrap_or_default());
        pool.map(Some).map_err(|_| Refusal::BAD_POOL)
    }
}
