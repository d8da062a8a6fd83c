//! The relay's timeouts.
//!
//! One clock measures the time since bytes last moved in either direction. The peer that the relay
//! is waiting for decides which limit applies, and who is at fault when it expires.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::StatusCode;
use tagway_wire::{RequestHead, ResponseHead, name};

use super::{DownloadState, Relay, StopReason, UploadState};
use crate::reply::ProxyError;
use crate::transport::Timer;

/// How long to wait for the instance's 100 Continue before tagway sends its own. Some servers
/// ignore `Expect` and just wait for the body, and some clients wait forever.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

impl Relay<'_, '_> {
    /// Ready with `Err` when a timeout ends the attempt. Ready with `Ok` when the relay should go
    /// on, because a 100 Continue was queued or the timeout was extended.
    pub(super) fn poll_timeout(
        &mut self,
        timer: &mut Timer,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), StopReason>> {
        let ActiveTimeout { limit, reason } = self.active_timeout();
        let awaits_head = self.download == DownloadState::AwaitingHead;
        if awaits_head && self.body.awaits_continue && !self.body.was_continued {
            ready!(timer.poll_until(self.last_activity + CONTINUE_TIMEOUT.min(limit), cx));
            return Poll::Ready(self.forward_interim(ResponseHead::new(StatusCode::CONTINUE)));
        }
        ready!(self.poll_overdue(timer, cx));
        ready!(timer.poll_until(self.last_activity + limit, cx));
        // Some servers send the head of an event stream only with its first event.
        let stream_timeout = self.exchange.stream_timeout();
        if awaits_head && self.timeout < stream_timeout && accepts_events(self.request) {
            self.timeout = stream_timeout;
            return Poll::Ready(Ok(()));
        }
        Poll::Ready(Err(reason))
    }

    /// The timeout for the peer that the relay is waiting for.
    fn active_timeout(&self) -> ActiveTimeout {
        let limits = &self.exchange.config().limits;
        if self.is_client_blocked {
            return ActiveTimeout {
                limit: limits.write_timeout,
                reason: StopReason::ClientNotReading,
            };
        }
        // A gRPC client that watches for changes keeps its request open, with nothing more to send.
        if self.upload != UploadState::Open || (self.is_grpc_call && self.upstream.is_http2()) {
            return ActiveTimeout {
                limit: self.timeout,
                reason: StopReason::UpstreamTimeout,
            };
        }
        let mut limit = limits.read_timeout;
        if self.download == DownloadState::Body {
            // Both bodies are open, so either peer may be the next to send.
            limit = limit.max(self.timeout);
        }
        ActiveTimeout {
            limit,
            reason: StopReason::BadRequest(ProxyError::BODY_TOO_SLOW),
        }
    }
}

/// How long the relay may go without activity, and why it stops after that.
struct ActiveTimeout {
    limit: Duration,
    reason: StopReason,
}

/// Whether the client accepts server-sent events.
pub(super) fn accepts_events(request: &RequestHead) -> bool {
    let mut types = request
        .headers
        .list(name::ACCEPT)
        .flat_map(|it| it.split(|byte| *byte == b';'));
    types.any(|kind| kind.trim_ascii().eq_ignore_ascii_case(b"text/event-stream"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_may_stand_anywhere_among_the_accepted_types() {
        let accepts = |types: &str| {
            let mut request = RequestHead::default();
            request.headers.set(name::ACCEPT, types);
            accepts_events(&request)
        };
        assert!(accepts("text/event-stream"));
        assert!(accepts("application/json, Text/Event-Stream;q=0.9"));
        assert!(!accepts("text/html, */*"));
    }
}
