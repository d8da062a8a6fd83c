//! The state and the steps that HTTP requests, TCP connections and UDP flows share.
//!
//! `http/serve.rs`, `tcp/route.rs` and `udp/flow.rs` create an [`Exchange`] and call its steps:
//! [`Exchange::route`] picks an instance, [`Exchange::connect`] begins an attempt,
//! [`Exchange::record_outcome`] reports how it went, and after a failure [`Exchange::retry`] picks
//! again. `record.rs` has what is counted and logged.

mod record;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{Action, Config, FilterRef, Forwarding, Listener, PoolRef, Protocol};
use tagway_wire::Headers;

use record::ExchangeSummary;

use crate::client::{Client, Peer};
use crate::filters::Chain;
use crate::reply::ProxyError;
use crate::routing::{Dispatch, HashKey, NoInstance, Picked, Request, dispatch, is_ambiguous_path};
use crate::state::{Engine, FIRST_TABLE_TIMEOUT, Routes, Settings};
use crate::telemetry::{AssetOutcome, CohortStats, Counters, FailedAttempt, Observation};
use crate::upstream::{
    Attempts, ConnectParams, Delivery, Endpoint, Lease, Outcome, Picker, Upstream,
};

/// One HTTP request, TCP connection or UDP flow, across all its attempts.
pub struct Exchange<'a> {
    pub engine: &'a Arc<Engine>,
    pub listener: &'a Listener,
    /// The settings that were published with the table that `dispatch` came from.
    pub settings: Arc<Settings>,
    pub client: Client,
    pub started: Instant,
    /// The pool that a trusted client asked for.
    pub requested_pool: Option<PoolRef>,
    /// The route, pool and instance that were picked. `None` before routing, or if no route
    /// matches.
    pub dispatch: Option<Dispatch>,
    /// The filters that have run on this request.
    pub chain: Chain,
    /// The rollout's sample of the current attempt, if a rollout compares this route.
    pub observation: Option<Observation>,
    pub summary: ExchangeSummary,
    /// Makes the random choices of service and pool. It stays the same across retries.
    hash_key: HashKey,
    /// When the instance was picked.
    picked_at: Instant,
    /// When the current attempt began. `None` once its endpoint's meter has counted it.
    attempt_began: Option<Instant>,
    attempts: Attempts,
    /// Counts the current attempt as in flight to its endpoint.
    lease: Option<Lease>,
    /// The endpoint of the last failed attempt, after its lease was released.
    last_failed: Option<Arc<Endpoint>>,
}

/// A failed attempt, with the facts that decide on a retry.
pub struct AttemptFailure {
    pub error: ProxyError,
    pub delivery: Delivery,
    /// Whether the request is still buffered, and sending it again can do no harm.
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
            client: Client::identify(
                peer,
                headers,
                settings.config.trusted_proxies_on(&listener.name),
            ),
            settings,
            started: now,
            picked_at: now,
            requested_pool: None,
            dispatch: None,
            chain: Chain::default(),
            observation: None,
            summary: ExchangeSummary::default(),
            hash_key: HashKey(fastrand::u64(..)),
            attempt_began: None,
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

    /// The endpoint of the current attempt, or else of the last one.
    pub fn endpoint(&self) -> Option<&Arc<Endpoint>> {
        self.lease
            .as_ref()
            .map(Lease::endpoint)
            .or(self.last_failed.as_ref())
    }

    /// The token for a sticky cookie. An asset from another version must not move the client there.
    pub fn affinity_token(&self) -> Option<u64> {
        let fallback = self.summary.asset_fallback.as_ref();
        if fallback.is_some_and(|it| it.outcome == AssetOutcome::Found) {
            return None;
        }
        Some(self.endpoint()?.affinity_token)
    }

    /// The counters of the picked pool, else of the service, else of unrouted requests.
    pub fn counters(&self) -> &Counters {
        self.dispatch
            .as_ref()
            .map_or(&self.engine.unrouted, |dispatch| &dispatch.counters)
    }

    /// How long the picked instance may send nothing.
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

    /// How long an event stream or an upgraded connection may be idle.
    pub fn stream_timeout(&self) -> Duration {
        let route_timeout = self.forwarding().and_then(|it| it.timeout);
        route_timeout
            .unwrap_or_default()
            .max(self.config().limits.stream_timeout)
    }

    /// Picks a route and an instance from the newest table, and stores them in `dispatch`.
    ///
    /// This waits briefly in two cases: the service's instances may be stale, or the request has
    /// nowhere to go and a newer table is expected. After an error, `dispatch` still holds the
    /// route if one matched.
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
                // Ask discovery whether the service's instances are fresh, and only then whether
                // this table is the newest: the fresh list may be in a table newer than the pick.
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
            if error == ProxyError::MAINTENANCE {
                return Err(error);
            }
            let wait_until = self.deadline_for_newer_table(&routes, error);
            let generation = routes.generation;
            drop(routes);
            let routes = &self.engine.routes;
            let has_newer = match wait_until {
                Some(deadline) => Box::pin(routes.wait_for_newer_than(generation, deadline)).await,
                None => false,
            };
            if !has_newer {
                self.engine.control.found_nothing(request);
                return Err(error);
            }
            now = Instant::now();
        }
    }

    /// The deadline for a request that failed with `error` to get a newer table. `None` if a newer
    /// table is not expected to help.
    fn deadline_for_newer_table(&self, routes: &Routes, error: ProxyError) -> Option<Instant> {
        let while_loading = (!routes.loaded).then(|| self.started + FIRST_TABLE_TIMEOUT);
        match &self.dispatch {
            None if error == ProxyError::LOADING => while_loading,
            Some(dispatch)
                if matches!(
                    error,
                    ProxyError::NO_HEALTHY_INSTANCE | ProxyError::NO_HEALTHY_INSTANCE_502
                ) =>
            {
                dispatch.target.wait_until.or(while_loading)
            }
            _ => None,
        }
    }

    /// Routes the request once against `routes`, without waiting.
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
            self.requested_pool.as_ref(),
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
            Err(NoInstance::Maintenance) => Err(ProxyError::MAINTENANCE),
            Err(NoInstance::Exhausted) => Err(ProxyError::OVERLOADED),
            Err(NoInstance::Empty) if target.spec.action != Action::Forward => {
                // Routes that redirect or respond end here too. For those,
                // `reply_without_instance` sends the route's own reply instead.
                Err(ProxyError::SHUT)
            }
            Err(NoInstance::Empty) if target.spec.bad_gateway_when_empty => {
                Err(ProxyError::NO_HEALTHY_INSTANCE_502)
            }
            Err(NoInstance::Empty) => Err(ProxyError::NO_HEALTHY_INSTANCE),
        }
    }

    /// Whether the guards of the listener and the route let a TCP connection in.
    pub fn admits_connection(&mut self) -> bool {
        let filters = filter_refs(&self.settings, self.listener, self.dispatch.as_ref());
        self.chain
            .admits(&self.settings.filters, &filters, self.client.address)
    }

    /// Begins an attempt by connecting to the picked instance. If that fails, tries other instances
    /// until one can be reached.
    ///
    /// `owner` identifies the client connection, if upstream connections are pinned to it.
    pub async fn connect(
        &mut self,
        request: &Request<'_>,
        owner: Option<u64>,
    ) -> Result<Upstream, ProxyError> {
        loop {
            let now = self.picked_at;
            self.begin_attempt(request);
            let (Some(picked), Some(lease)) = (self.picked(), &self.lease) else {
                return Err(ProxyError::INTERNAL);
            };
            let forwarding = &picked.spec.forwarding;
            let params = ConnectParams {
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
            match self.engine.connector.connect(&params).await {
                Ok(upstream) => {
                    lease.record_connected(forwarding);
                    self.summary.connect_time =
                        self.engine.access_log.as_ref().map(|_| now.elapsed());
                    return Ok(upstream);
                }
                Err(error) => Box::pin(self.retry_connect(error, request)).await?,
            }
        }
    }

    /// Takes a lease on the picked instance, and starts the attempt's clock, sample and span.
    pub fn begin_attempt(&mut self, request: &Request<'_>) {
        let Some(dispatch) = &self.dispatch else {
            return;
        };
        let Ok(picked) = &dispatch.instance else {
            return;
        };
        if !self.attempts.is_retry() {
            dispatch.target.retry_budget.record_request();
            // Rollouts do not sample retries: their pool is not picked at random.
            self.observation = picked.cohort.as_ref().map(CohortStats::observe);
        }
        if let Some(trace) = self.client.trace.as_mut().filter(|it| it.is_recording()) {
            let to = dispatch.destination(Some(&picked.endpoint));
            trace.begin_attempt(&to, request.method.as_str(), request.path, request.query);
        }
        let now = self.picked_at;
        self.attempt_began = Some(now);
        self.lease = Some(picked.endpoint.lease(&picked.spec.forwarding, now));
    }

    /// Records a failed connect, and picks another instance if time remains.
    pub async fn retry_connect(
        &mut self,
        error: ProxyError,
        request: &Request<'_>,
    ) -> Result<(), ProxyError> {
        self.summary.connect_time = None;
        // A lack of sockets or of a leaf is not the instance's fault, and would fail the next attempt too.
        if matches!(error, ProxyError::OUT_OF_SOCKETS | ProxyError::NOT_IN_MESH) {
            return Err(error);
        }
        self.record_unreachable(error);
        if self.started.elapsed() >= self.timeout() {
            return Err(error);
        }
        let failure = AttemptFailure {
            error,
            delivery: Delivery::Unreachable,
            is_replayable: true,
        };
        self.retry(failure, request).await
    }

    /// Decides whether another attempt follows; every retry goes through here. If so, picks its
    /// instance from the newest table. If not, returns the failure's error.
    pub async fn retry(
        &mut self,
        failure: AttemptFailure,
        request: &Request<'_>,
    ) -> Result<(), ProxyError> {
        let (now, error) = (Instant::now(), failure.error);
        self.end_attempt_span(error);
        let endpoint = self.endpoint().ok_or(error)?.clone();
        let is_safe =
            self.attempts
                .record_failure(&endpoint, failure.delivery, failure.is_replayable, now);
        if !is_safe {
            return Err(error);
        }
        self.record_attempt(now, Some(error.cause));
        let instance = endpoint.key.id.clone();
        // The failed attempt must not count against its instance's limit.
        self.lease = None;
        self.last_failed = Some(endpoint);
        self.observation = None;
        let failed = self.dispatch.take();
        if self.route(request, now).await.is_err() || !self.may_retry_on_picked(request) {
            // Restore the old pick, so that the request is counted in the pool where it failed.
            self.dispatch = failed;
            return Err(error);
        }
        if let Some(failed) = failed {
            failed.counters.retries.add(1);
        }
        let cause = error.cause;
        self.summary.retried.push(FailedAttempt { instance, cause });
        self.summary.cause = None;
        Ok(())
    }

    /// Whether the retry may go to the new pick. The request must have passed all of that
    /// instance's guards, and the service's retry budget must allow it.
    fn may_retry_on_picked(&mut self, request: &Request<'_>) -> bool {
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
                .may_retry_on(&picked.endpoint, budget, Instant::now())
    }

    /// Ends the current attempt as a good one, and goes on with the response of another instance.
    /// `counters` are those of its pool.
    pub fn hand_over(&mut self, picked: Picked, counters: Arc<Counters>, lease: Lease) {
        self.record_outcome(Outcome::Served, Instant::now());
        self.lease = Some(lease);
        if let Some(dispatch) = &mut self.dispatch {
            dispatch.instance = Ok(picked);
            dispatch.counters = counters;
        }
    }
}

/// The filters that apply to a request: the listener's, then the route's. A filter may appear
/// twice.
pub fn filter_refs<'f>(
    settings: &'f Settings,
    listener: &Listener,
    dispatch: Option<&'f Dispatch>,
) -> Vec<&'f FilterRef> {
    let mut filters = Vec::new();
    if let Some(listener_filters) = settings.config.listener_filters.get(&listener.name) {
        filters.extend(listener_filters);
    }
    if let Some(dispatch) = dispatch {
        filters.extend(dispatch.filters());
    }
    filters
}
