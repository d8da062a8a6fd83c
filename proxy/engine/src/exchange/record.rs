//! Records how an exchange and its attempts went: for ejection, rollouts, metrics, spans and the
//! access log.

use std::time::{Duration, Instant};

use super::Exchange;
use crate::reply::ProxyError;
use crate::routing::Dispatch;
use crate::telemetry::{AssetFallback, Cause, FailedAttempt, RequestRecord, milliseconds};
use crate::upstream::Outcome;

/// nginx's status for a client that left before its response.
const CLIENT_LEFT: u16 = 499;

/// The facts about an exchange that go into the metrics and the access log.
pub struct ExchangeSummary {
    /// The status that the client was sent. If the instance cut its response short, this is the
    /// status of that error instead.
    pub status: u16,
    pub error: Option<&'static str>,
    /// Why the current attempt has failed, and in the end why the exchange has.
    pub cause: Option<Cause>,
    pub bytes_in: u64,
    pub bytes_out: u64,
    /// A tunnel's bytes go into the metrics as they pass, since a tunnel may last for days. These
    /// two totals are only for the access log.
    pub tunnelled_in: u64,
    pub tunnelled_out: u64,
    /// The time from the request head to the instance's response head.
    pub head_time: Option<Duration>,
    /// The search of other versions, if an asset got a 404.
    pub asset_fallback: Option<Box<AssetFallback>>,
    /// Whether an `errors` filter that wanted a page got one, or else why not.
    pub error_page: Option<Result<(), &'static str>>,
    pub(super) connect_time: Option<Duration>,
    pub(super) retried: Vec<FailedAttempt>,
}

impl Default for ExchangeSummary {
    fn default() -> Self {
        Self {
            status: CLIENT_LEFT,
            error: None,
            cause: None,
            bytes_in: 0,
            bytes_out: 0,
            tunnelled_in: 0,
            tunnelled_out: 0,
            head_time: None,
            asset_fallback: None,
            error_page: None,
            connect_time: None,
            retried: Vec::new(),
        }
    }
}

impl Exchange<'_> {
    /// Ends the span of an attempt that failed with `error`, if that span is still open.
    pub fn end_attempt_span(&mut self, error: ProxyError) {
        if let Some(trace) = &mut self.client.trace {
            trace.fail_attempt(error.into());
        }
    }

    /// Ends the span of an attempt whose response the client may not get, if it is still open.
    pub fn end_answered_span(&mut self) {
        if let Some(trace) = &mut self.client.trace {
            trace.end_attempt();
        }
    }

    /// Records that the head of an instance's final response has arrived.
    pub fn record_response_head(&mut self, status: u16, now: Instant) {
        self.summary.status = status;
        self.summary.head_time = Some(now.saturating_duration_since(self.started));
        if let Some(trace) = &mut self.client.trace {
            trace.record_response(status);
        }
        if status >= 500 {
            self.note_cause(Cause::Status(status));
            self.record_outcome(Outcome::Failed, now);
            return;
        }
        if let Some(observation) = &mut self.observation {
            observation.record_response();
        }
        if let Some(lease) = &mut self.lease {
            lease.record_response_head();
        }
    }

    /// Records a final response that is held back. The time that it is held is not the instance's.
    pub fn record_held_response(&mut self, status: u16, now: Instant) {
        self.record_response_head(status, now);
        self.record_attempt(now, self.summary.cause);
    }

    /// Notes why the current attempt has failed, unless it has failed for another cause already.
    pub fn note_cause(&mut self, cause: Cause) {
        self.summary.cause.get_or_insert(cause);
    }

    /// Counts the exchange in its pool's meter, and its last attempt in the endpoint's. `wait` is
    /// the time until the response head, the TCP connection to the instance, or the failure.
    pub fn record_end(&mut self, wait: Duration) {
        let error = self.summary.cause.filter(|cause| cause.is_error());
        self.record_attempt(self.started + wait, error);
        let counters = self.counters();
        counters.meter.record(wait, error);
        // Maintenance is no error, but operators want to see how many requests it turns away.
        let is_counted = |cause: &Cause| cause.is_error() || *cause == Cause::Maintenance;
        if let Some(cause) = self.summary.cause.filter(is_counted) {
            counters.errors.add(cause);
        }
    }

    /// Counts the current attempt in its endpoint's meter, once.
    pub(super) fn record_attempt(&mut self, now: Instant, error: Option<Cause>) {
        if let (Some(began), Some(endpoint)) = (self.attempt_began.take(), self.endpoint()) {
            let wait = now.saturating_duration_since(began);
            endpoint.meter.record(wait, error);
        }
    }

    /// Records the attempt's outcome for ejection and for rollouts. Ejection uses only the first
    /// outcome of an attempt. Returns true if this outcome ejected the endpoint.
    pub fn record_outcome(&mut self, outcome: Outcome, now: Instant) -> bool {
        if let Some(observation) = &mut self.observation {
            if outcome == Outcome::Served {
                observation.record_response();
            } else {
                observation.record_failure();
            }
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
            let cause = self.summary.cause.unwrap_or(Cause::Internal);
            lease.endpoint().record_ejection(cause);
            tracing::warn!(service, instance, ?outcome, %cause, "instance ejected");
        }
        ejected
    }

    /// Records that the attempt's instance cannot be reached, which ejects it.
    pub fn record_unreachable(&mut self, error: ProxyError) {
        self.note_cause(error.cause);
        let is_newly_ejected = self.record_outcome(Outcome::Unreachable, Instant::now());
        if is_newly_ejected
            && error == ProxyError::CONNECTION_REFUSED
            && let (Some(dispatch), Some(endpoint)) = (&self.dispatch, self.endpoint())
        {
            self.engine
                .control
                .connection_refused(&dispatch.target.service, endpoint.key.address);
            // The instance may have deregistered unnoticed, so the retry waits for a fresh list.
            dispatch.target.observer.expire();
        }
    }

    /// Records that the instance takes a flow's datagrams, which ends its ejection from UDP routes.
    /// This is no outcome, so a later refusal still counts.
    pub fn record_reachable(&mut self) {
        if let (Some(lease), Some(forwarding)) = (&self.lease, self.forwarding()) {
            lease.record_connected(forwarding);
        }
        if let Some(mut observation) = self.observation.take() {
            observation.record_response();
        }
    }

    /// The part of the access log's line that HTTP, TCP and UDP have in common.
    pub fn to_record(&self) -> RequestRecord<'_> {
        let (dispatch, summary) = (self.dispatch.as_ref(), &self.summary);
        let pool = dispatch.and_then(Dispatch::pool);
        RequestRecord {
            client: Some(self.client.address),
            status: summary.status,
            bytes_in: summary.bytes_in + summary.tunnelled_in,
            bytes_out: summary.bytes_out + summary.tunnelled_out,
            listener: &self.listener.name,
            route: dispatch.map(|dispatch| dispatch.target.spec.matcher.to_string()),
            service: dispatch
                .map(|dispatch| &*dispatch.target.service)
                .filter(|name| !name.is_empty()),
            pool: pool.map(|pool| pool.name.to_string()),
            instance: self.endpoint().map(|it| it.key.id.as_str()),
            address: self.endpoint().map(|it| it.addresses.preferred()),
            retries: summary.retried.len() as u32,
            connect_ms: summary.connect_time.map(milliseconds),
            head_ms: summary.head_time.map(milliseconds),
            total_ms: milliseconds(self.started.elapsed()),
            error: summary.error,
            cause: summary.cause,
            retried: &summary.retried,
            asset_fallback: summary.asset_fallback.as_deref(),
            error_page: summary.error_page.map(|it| it.err().unwrap_or("served")),
            ..RequestRecord::default()
        }
    }
}
