//! Notices a request that an instance keeps waiting, long before any timeout ends it.
//!
//! The endpoint's meter counts such requests, and the control plane judges whether the instance
//! hangs. The relay's timer does the noticing, so a request that is answered promptly pays nothing.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use http::StatusCode;
use tagway_wire::RequestHead;
use xxhash_rust::xxh3::xxh3_64;

use super::timeouts::accepts_events;
use super::{DownloadState, Relay, UploadState};
use crate::telemetry::Cause;
use crate::transport::Timer;
use crate::upstream::Endpoint;

/// A request is overdue if the instance has had all of it for this long, and has sent no head.
const OVERDUE_AFTER: Duration = Duration::from_secs(2);
/// A client that leaves sooner than this has changed its mind, and has not run out of patience.
const MIN_CLIENT_TIMEOUT: Duration = Duration::from_millis(400);

/// Counts one request as overdue at its endpoint until it is dropped.
pub(super) struct Overdue {
    endpoint: Arc<Endpoint>,
    /// When the request began to wait.
    since: Instant,
}

impl Drop for Overdue {
    fn drop(&mut self) {
        self.endpoint.meter.end_overdue();
    }
}

impl Relay<'_, '_> {
    /// Pending while the request may yet become overdue, which happens before its timeout.
    pub(super) fn poll_overdue(&mut self, timer: &mut Timer, cx: &mut Context<'_>) -> Poll<()> {
        if !self.may_become_overdue || !self.waits_for_head() || self.timeout <= OVERDUE_AFTER {
            return Poll::Ready(());
        }
        ready!(timer.poll_until(self.last_activity + OVERDUE_AFTER, cx));
        self.may_become_overdue = false;
        if !self.is_meant_to_wait()
            && let Some(endpoint) = self.exchange.endpoint()
        {
            endpoint.meter.begin_overdue(url_hash(self.request));
            self.overdue = Some(Overdue {
                endpoint: endpoint.clone(),
                since: self.last_activity,
            });
        }
        Poll::Ready(())
    }

    /// Tells the endpoint's meter of a final response head. A good response to an overdue request
    /// shows how long the service may rightly take.
    pub(super) fn record_answer(&mut self, status: StatusCode) {
        let overdue = self.overdue.take();
        let Some(endpoint) = self.exchange.endpoint() else {
            return;
        };
        endpoint.meter.record_answer(|| url_hash(self.request));
        if let Some(overdue) = overdue.filter(|_| !status.is_server_error()) {
            let wait = self.now.saturating_duration_since(overdue.since);
            endpoint.meter.record_late_answer(wait);
        }
    }

    /// Why a client has left before its response began.
    pub(super) fn cause_of_leaving(&self) -> Cause {
        let waited = self.now.saturating_duration_since(self.last_activity);
        let was_kept_waiting = self.upload != UploadState::Open && waited >= MIN_CLIENT_TIMEOUT;
        if was_kept_waiting && !self.is_meant_to_wait() {
            Cause::ClientGaveUp
        } else {
            Cause::ClientLeft
        }
    }

    fn waits_for_head(&self) -> bool {
        self.download == DownloadState::AwaitingHead
            && self.upload == UploadState::Finished
            && !self.is_client_blocked
    }

    /// Whether the request or its route says that the response may take long.
    fn is_meant_to_wait(&self) -> bool {
        let route_timeout = self.exchange.forwarding().and_then(|it| it.timeout);
        let is_slow_route = route_timeout > Some(self.exchange.config().traffic.timeout);
        let is_endless_call = self.is_grpc_call && !self.request.headers.contains("grpc-timeout");
        is_slow_route
            || is_endless_call
            || accepts_events(self.request)
            || is_long_poll(self.request)
    }
}

fn url_hash(request: &RequestHead) -> u64 {
    xxh3_64(request.path().as_bytes()) ^ xxh3_64(request.query().unwrap_or_default())
}

/// Whether the URL is worded as long polls usually are, such as those of Socket.IO, Consul and
/// Kubernetes.
fn is_long_poll(request: &RequestHead) -> bool {
    let target = request.target().to_ascii_lowercase();
    let target = String::from_utf8_lossy(&target);
    let is_poll = |word: &str| matches!(word, "poll" | "polling" | "longpoll" | "longpolling");
    let asks_to_wait = |pair: &str| pair.starts_with("wait=") || pair.starts_with("watch=");
    let mut words = target.split(|c: char| !c.is_ascii_alphabetic());
    words.any(is_poll) || target.split(['?', '&']).skip(1).any(asks_to_wait)
}
