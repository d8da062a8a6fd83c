//! How long the relay waits. There is one clock, which any movement resets, and one peer to blame.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::StatusCode;
use tagway_wire::{RequestHead, ResponseHead, name};

use super::{Download, Relay, Stop, Upload};
use crate::reply::ProxyError;
use crate::transport::Timer;

/// Some servers ignore `Expect` and just wait for the body, and some clients wait for ever.
const WAIT_FOR_CONTINUE: Duration = Duration::from_secs(1);

impl Relay<'_, '_> {
    /// Ready without an error if the wait has ended in something new to do.
    pub(super) fn poll_deadline(
        &mut self,
        timer: &mut Timer,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Stop>> {
        let (limit, stop) = self.patience();
        let awaits_head = self.download == Download::AwaitingHead;
        if awaits_head && self.body.awaits_continue && !self.body.was_continued {
            ready!(timer.poll_until(self.last_moved + WAIT_FOR_CONTINUE.min(limit), cx));
            return Poll::Ready(self.pass_interim(ResponseHead::new(StatusCode::CONTINUE)));
        }
        ready!(timer.poll_until(self.last_moved + limit, cx));
        // Some servers send the head of an event stream only with its first event.
        let stream_timeout = self.exchange.stream_timeout();
        if awaits_head && self.timeout < stream_timeout && accepts_events(self.request) {
            self.timeout = stream_timeout;
            return Poll::Ready(Ok(()));
        }
        Poll::Ready(Err(stop))
    }

    /// The longest silence allowed from the peer that holds things up, and what follows it.
    fn patience(&self) -> (Duration, Stop) {
        let limits = &self.exchange.config().limits;
        if self.is_client_blocked {
            return (limits.write_timeout, Stop::ClientNotReading);
        }
        // A gRPC client that watches for changes keeps its request open, with nothing more to send.
        if self.upload != Upload::Open || (self.is_grpc_call && self.instance.is_http2()) {
            return (self.timeout, Stop::InstanceSilent);
        }
        let mut limit = limits.read_timeout;
        if self.download == Download::Body {
            // Either peer may be the next to speak.
            limit = limit.max(self.timeout);
        }
        (limit, Stop::BadRequest(ProxyError::BODY_TOO_SLOW))
    }
}

fn accepts_events(request: &RequestHead) -> bool {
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
