//! One HTTP request or TCP connection, as far as the two are alike: route it, connect, retry, record.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{Action, Config, FilterRef, Forwarding, Listener, PoolRef, Protocol};
use tagway_wire::Headers;

use crate::client::{Client, Peer};
use crate::filters::Chain;
use crate::reply::ProxyError;
use crate::routing::{Dispatch, HashKey, NoInstance, Picked, Request, dispatch, is_ambiguous_path};
use crate::state::{Engine, Routes, Settings, WAIT_FOR_FIRST_TABLE};
use crate::telemetry::{CohortStats, Counters, Observation, RequestRecord, milliseconds};
use crate::upstream::{Attempts, Delivery, Dial, Endpoint, Lease, Outcome, Picker, Upstream};

/// nginx's status for a client that left before its response.
const CLIENT_LEFT: u16 = 499;

pub struct Exchange<'a> {
    pub engine: &'a Arc<Engine>,
    pub listener: &'a Listener,
    /// From the same load as `dispatch`.
    pub settings: Arc<Settings>,
    pub client: Client,
    pub started: Instant,
    /// The pool that a trusted client asked for.
    pub wanted_pool: Option<PoolRef>,
    pub dispatch: Option<Dispatch>,
    pub chain: Chain,
    /// The present attempt, if a rollout judges by it.
    pub observation: Option<Observation>,
    pub summary: Summary,
    hash_key: HashKey,
    /// When the instance was picked.
    picked_at: Instant,
    attempts: Attempts,
    /// Counts the present attempt as in flight to its instance.
    lease: Option<Lease>,
    /// The instance of the last attempt, once its lease has been given up.
    last_failed: Option<Arc<Endpoint>>,
}

/// How the exchange went, for its record.
pub struct Summary {
    /// The status that the client was sent, or the one that stands for a response that the instance broke off.
    pub status: u16,
    pub error: Option<&'static str>,
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// A tunnel's bytes are counted as they pass, since it may last for days.
    pub tunnelled_in: u64,
    pub tunnelled_out: u64,
    /// From the request's head to the head of an instance's response.
    pub head_time: Option<Duration>,
    connect_time: Option<Duration>,
    retries: u32,
}

/// An attempt that failed, and what is known of the request's fate.
pub struct Failure {
    pub error: ProxyError,
    pub delivery: Delivery,
    /// Whether the request is still at hand, and sending it again can do no harm.
    pub is_replayable: bool,
}

impl<'a> Exchange<'a> {
    pub fn new(
        engine: &'a Arc<Engine>,
        listener: &'a Listener,
        peer: &Peer,
        headers: &Headers,
    ) -> Self {
        let (settings, now) = (engine.routes.load().settings.clone(), Instant::now());
        Self {
            engine,
            listener,
            client: Client::identify(peer, headers, &settings.config.traffic.trusted_proxies),
            settings,
            started: now,
            picked_at: now,
            wanted_pool: None,
            dispatch: None,
            chain: Chain::default(),
            observation: None,
            summary: Summary {
                status: CLIENT_LEFT,
                error: None,
                bytes_in: 0,
                bytes_out: 0,
                tunnelled_in: 0,
                tunnelled_out: 0,
                head_time: None,
                connect_time: None,
                retries: 0,
            },
            hash_key: HashKey(fastrand::u64(..)),
            attempts: Attempts::default(),
            lease: None,
            last_failed: None,
        }
    }

    pub fn config(&self) -> &Config {
        &self.settings.config
    }

    pub fn picked(&self) -> Option<&Picked> {
        self.dispatch.as_ref()?.instance.as_ref().ok()
    }

    /// The route's options, as the picked instance declares them.
    pub fn forwarding(&self) -> Option<&Forwarding> {
        Some(&self.picked()?.spec.forwarding)
    }

    /// The instance of the present or last attempt.
    pub fn instance(&self) -> Option<&Arc<Endpoint>> {
        self.lease
            .as_ref()
            .map(Lease::endpoint)
            .or(self.last_failed.as_ref())
    }

    /// Of the picked pool, else of the service, else those for no route.
    pub fn counters(&self) -> &Counters {
        self.dispatch
            .as_ref()
            .map_or(&self.engine.unrouted, |to| &to.counters)
    }

    /// The longest silence allowed from the picked instance.
    pub fn timeout(&self) -> Duration {
        match self.forwarding() {
            Some(Forwarding {
                timeout: Some(timeout),
                ..
            }) => *timeout,
            Some(forwarding) if forwarding.protocol.is_grpc() => {
                self.config().limits.stream_timeout
            }
            _ => self.config().traffic.timeout,
        }
    }

    /// The longest silence allowed on an event stream or an upgraded connection.
    pub fn stream_timeout(&self) -> Duration {
        let of_route = self.forwarding().and_then(|it| it.timeout);
        of_route
            .unwrap_or_default()
            .max(self.config().limits.stream_timeout)
    }

    /// Picks a route and an instance from the newest table, after a short wait if the service's instances
    /// may be out of date, or the route is about to get one. With an error, `dispatch` still holds the route if there is one.
    pub async fn route(
        &mut self,
        request: &Request<'_>,
        mut now: Instant,
    ) -> Result<(), ProxyError> {
        let arrival = now;
        loop {
            let routes = self.engine.routes.load();
            let picked = self.pick(&routes, request, now);
            if let Some(dispatch @ Dispatch { target, .. }) = &self.dispatch
                && target.spec.action == Action::Forward
            {
                // A fresh list may have arrived after the pick, so the table is checked second.
                let is_fresh = target.observer.is_fresh(arrival, dispatch.source());
                if !is_fresh || !self.engine.routes.is_newest(&routes) {
                    drop(routes);
                    target
                        .observer
                        .wait_until_fresh(arrival, dispatch.source())
                        .await;
                    now = Instant::now();
                    continue;
                }
            }
            let Err(error) = picked else {
                return Ok(());
            };
            let for_sources = (!routes.loaded).then(|| self.started + WAIT_FOR_FIRST_TABLE);
            let wait_until = match &self.dispatch {
                None if error == ProxyError::LOADING => for_sources,
                Some(found) if matches!(error, ProxyError::EMPTY | ProxyError::EMPTY_COLOR) => {
                    found.target.wait_until.or(for_sources)
                }
                _ => None,
            };
            let generation = routes.generation;
            drop(routes);
            let deadline = wait_until.ok_or(error)?;
            if !Box::pin(self.engine.routes.newer_than(generation, deadline)).await {
                return Err(error);
            }
            now = Instant::now();
        }
    }

    fn pick(
        &mut self,
        routes: &Routes,
        request: &Request<'_>,
        now: Instant,
    ) -> Result<(), ProxyError> {
        if !Arc::ptr_eq(&self.settings, &routes.settings) {
            self.settings = routes.settings.clone();
        }
        self.dispatch = None;
        self.picked_at = now;
        if is_ambiguous_path(&routes.table, request) {
            return Err(ProxyError::AMBIGUOUS_PATH);
        }
        let picker = &mut Picker {
            attempts: &self.attempts,
            settings: &self.settings.config.upstream,
            now,
            rng: fastrand::Rng::new(),
        };
        self.dispatch = dispatch(
            &routes.table,
            request,
            self.wanted_pool.as_ref(),
            self.hash_key,
            picker,
        );
        let Some(Dispatch {
            instance, target, ..
        }) = &self.dispatch
        else {
            return Err(if routes.loaded {
                ProxyError::NO_ROUTE
            } else {
                ProxyError::LOADING
            });
        };
        match instance {
            Ok(_) => Ok(()),
            Err(NoInstance::Exhausted) => Err(ProxyError::OVERLOADED),
            Err(NoInstance::Empty) if target.spec.action != Action::Forward => {
                Err(ProxyError::SHUT)
            }
            Err(NoInstance::Empty) if target.spec.bad_gateway_when_empty => {
                Err(ProxyError::EMPTY_COLOR)
            }
            Err(NoInstance::Empty) => Err(ProxyError::EMPTY),
        }
    }

    /// Whether the guards of the listener and the route let a TCP connection in.
    pub fn admits_connection(&mut self) -> bool {
        let wanted = wanted_filters(&self.settings, self.listener, self.dispatch.as_ref());
        self.chain
            .admits(&self.settings.filters, &wanted, self.client.address)
    }

    /// Begins an attempt, and goes on to other instances until one can be reached.
    /// `owner` is the client connection, if it has logged in connections of its own.
    pub async fn connect(
        &mut self,
        request: &Request<'_>,
        owner: Option<u64>,
    ) -> Result<Upstream, ProxyError> {
        loop {
            let now = self.picked_at;
            let Some(Dispatch {
                instance: Ok(picked),
                target,
                ..
            }) = &self.dispatch
            else {
                return Err(ProxyError::INTERNAL);
            };
            if !self.attempts.is_retry() {
                target.retry_budget.note_request();
                // Rollouts do not sample retries: their pool is not picked at random.
                self.observation = picked.cohort.as_ref().map(CohortStats::observe);
            }
            let forwarding = &picked.spec.forwarding;
            let lease = self.lease.insert(picked.endpoint.lease(forwarding, now));
            let dial = Dial {
                endpoint: &picked.endpoint,
                protocol: if request.tcp {
                    Protocol::Tcp
                } else {
                    forwarding.protocol
                },
                forwarding,
                config: &self.settings.config,
                tls: &self.settings.upstream_tls,
                owner,
                opened_after: self.attempts.last_break(),
                now,
            };
            match self.engine.connector.connect(&dial).await {
                Ok(upstream) => {
                    lease.note_connected(forwarding);
                    self.summary.connect_time =
                        self.engine.access_log.as_ref().map(|_| now.elapsed());
                    return Ok(upstream);
                }
                Err(error) => Box::pin(self.retry_connect(error, request)).await?,
            }
        }
    }

    async fn retry_connect(
        &mut self,
        error: ProxyError,
        request: &Request<'_>,
    ) -> Result<(), ProxyError> {
        self.summary.connect_time = None;
        // Our own shortage is no fault of the instance, and would meet the next attempt too.
        if error == ProxyError::OUT_OF_SOCKETS {
            return Err(error);
        }
        let is_newly_ejected = self.record_outcome(Outcome::Unreachable, Instant::now());
        if is_newly_ejected
            && error == ProxyError::CONNECTION_REFUSED
            && let (Some(dispatch), Some(instance)) = (&self.dispatch, self.instance())
        {
            self.engine
                .control
                .connection_refused(&dispatch.target.service, instance.key.address);
            // The instance may have left unseen, so the retry waits for a fresh list.
            dispatch.target.observer.expire();
        }
        if self.started.elapsed() >= self.timeout() {
            return Err(error);
        }
        let failure = Failure {
            error,
            delivery: Delivery::Unreachable,
            is_replayable: true,
        };
        self.retry(failure, request).await
    }

    /// The one decision on whether another attempt follows. If so, picks its instance from the newest
    /// table. If not, returns the failure's error.
    pub async fn retry(
        &mut self,
        failure: Failure,
        request: &Request<'_>,
    ) -> Result<(), ProxyError> {
        let (now, error) = (Instant::now(), failure.error);
        let endpoint = self.instance().ok_or(error)?.clone();
        if !self
            .attempts
            .failed(&endpoint, failure.delivery, failure.is_replayable, now)
        {
            return Err(error);
        }
        // The failed attempt must not count against its instance's limit.
        self.lease = None;
        self.last_failed = Some(endpoint);
        self.observation = None;
        let failed = self.dispatch.take();
        if self.route(request, now).await.is_err() || !self.may_retry_at_pick(request) {
            // The request is counted where it failed.
            self.dispatch = failed;
            return Err(error);
        }
        failed.inspect(|failed| failed.counters.retries.add(1));
        self.summary.retries += 1;
        Ok(())
    }

    /// A retry never goes past a guard that it has not met, nor past its service's budget.
    fn may_retry_at_pick(&mut self, request: &Request<'_>) -> bool {
        if request.tcp && !self.admits_connection() {
            return false;
        }
        let (Some(dispatch), Some(picked)) = (&self.dispatch, self.picked()) else {
            return false;
        };
        let budget = &dispatch.target.retry_budget;
        self.chain.has_passed_guards(dispatch.filters())
            && self
                .attempts
                .may_go_to(&picked.endpoint, budget, Instant::now())
    }

    /// Notes the head of an instance's final response.
    pub fn note_response(&mut self, status: u16, now: Instant) {
        self.summary.status = status;
        self.summary.head_time = Some(now.saturating_duration_since(self.started));
        if status >= 500 {
            self.record_outcome(Outcome::Failed, now);
            return;
        }
        if let Some(observation) = &mut self.observation {
            observation.answered();
        }
        if let Some(lease) = &mut self.lease {
            lease.note_response();
        }
    }

    /// Records the attempt's outcome for ejection and for rollouts. Ejection takes only the first
    /// outcome of an attempt. Returns whether this one ejected the instance.
    pub fn record_outcome(&mut self, outcome: Outcome, now: Instant) -> bool {
        match (&mut self.observation, outcome) {
            (Some(observation), Outcome::Served) => observation.answered(),
            (Some(observation), _) => observation.failed(),
            (None, _) => {}
        }
        let (Some(lease), Some(dispatch)) = (&mut self.lease, &self.dispatch) else {
            return false;
        };
        if outcome == Outcome::Served {
            lease.record_success();
            return false;
        }
        let (Ok(picked), Some(pool)) = (&dispatch.instance, dispatch.pool()) else {
            return false;
        };
        let ejected = lease.record_failure(outcome, &picked.spec.forwarding, pool, now);
        if ejected {
            dispatch.counters.ejections.add(1);
            let (service, instance) = (&*dispatch.target.service, &lease.endpoint().key.id);
            tracing::warn!(service, instance, ?outcome, "instance ejected");
        }
        ejected
    }

    /// The part of the access log's line that HTTP and TCP have in common.
    pub fn to_record(&self) -> RequestRecord<'_> {
        let (dispatch, summary) = (self.dispatch.as_ref(), &self.summary);
        let pool = dispatch.and_then(Dispatch::pool);
        RequestRecord {
            client: Some(self.client.address),
            status: summary.status,
            bytes_in: summary.bytes_in + summary.tunnelled_in,
            bytes_out: summary.bytes_out + summary.tunnelled_out,
            listener: &self.listener.name,
            route: dispatch.map(|to| to.target.spec.matcher.to_string()),
            service: dispatch
                .map(|to| &*to.target.service)
                .filter(|name| !name.is_empty()),
            pool: pool.map(|pool| pool.name.to_string()),
            instance: self.instance().map(|it| it.key.id.as_str()),
            address: self.instance().map(|it| it.addresses.preferred()),
            retries: summary.retries,
            connect_ms: summary.connect_time.map(milliseconds),
            head_ms: summary.head_time.map(milliseconds),
            total_ms: milliseconds(self.started.elapsed()),
            error: summary.error,
            ..RequestRecord::default()
        }
    }
}

/// The listener's filters, then the route's. Some may repeat.
pub fn wanted_filters<'f>(
    settings: &'f Settings,
    listener: &Listener,
    dispatch: Option<&'f Dispatch>,
) -> Vec<&'f FilterRef> {
    let mut wanted = Vec::new();
    if let Some(of_listener) = settings.config.listener_filters.get(&listener.name) {
        wanted.extend(of_listener);
    }
    if let Some(dispatch) = dispatch {
        wanted.extend(dispatch.filters());
    }
    wanted
}
