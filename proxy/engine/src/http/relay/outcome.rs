//! Turns the end of an attempt into a [`RelayOutcome`].
//!
//! This module decides whether the failure counts against the instance, what the client is told,
//! and whether a retry is safe. Once the response has begun, it can only be cut short.

use super::{DownloadState, Relay, RelayOutcome, StopReason, UploadState};
use crate::exchange::AttemptFailure;
use crate::http::{grpc, respond};
use crate::reply::ProxyError;
use crate::telemetry::Cause;
use crate::transport;
use crate::upstream::{Delivery, Outcome};

impl Relay<'_, '_> {
    /// Ends an attempt whose response was relayed completely.
    pub(super) fn finish(&mut self) -> RelayOutcome {
        self.exchange.record_outcome(Outcome::Served, self.now);
        let Some(protocol) = self.upgraded_to else {
            return RelayOutcome::Completed { at: self.now };
        };
        if self.upload == UploadState::Finished && self.body.has_ended() {
            RelayOutcome::Upgraded(protocol)
        } else {
            RelayOutcome::Aborted
        }
    }

    /// Ends an attempt that stopped early.
    pub(super) async fn stop(&mut self, stop: StopReason) -> RelayOutcome {
        if let StopReason::UpstreamError(cause) = &stop {
            tracing::debug!(%cause, "an exchange with an instance failed");
            if cause.is_disconnect()
                && let Some(endpoint) = self.exchange.endpoint()
            {
                endpoint.record_break(self.now);
            }
        }
        // After a timeout the whole HTTP/2 connection may be hung. Take it out of the pool, or new
        // requests would keep it from ever reaching its idle timeout.
        if let (StopReason::UpstreamTimeout, Some(endpoint)) = (&stop, self.exchange.endpoint()) {
            self.upstream.stop_sharing(endpoint);
        }
        self.exchange.note_cause(self.cause_of(&stop));
        if self.download == DownloadState::AwaitingHead {
            return self.stop_before_response(stop);
        }
        self.stop_during_response(stop).await;
        RelayOutcome::Aborted
    }

    /// The cause under which an attempt that stopped early is counted and logged.
    fn cause_of(&self, stop: &StopReason) -> Cause {
        let has_head = self.download != DownloadState::AwaitingHead;
        let endpoint = self.exchange.endpoint();
        match stop {
            StopReason::ClientLeft if has_head => Cause::ClientLeft,
            StopReason::ClientLeft => self.cause_of_leaving(),
            StopReason::ClientNotReading => Cause::ClientNotReading,
            StopReason::BadRequest(error) => error.cause,
            StopReason::UpstreamError(_) if endpoint.is_some_and(|it| it.sockets.is_cut()) => {
                Cause::DrainTimeout
            }
            _ if has_head && !self.is_upstream_at_fault(stop) => Cause::StreamTimeout,
            StopReason::UpstreamError(cause) if has_head && cause.is_disconnect() => {
                Cause::CutShort
            }
            _ => error_for(stop).cause,
        }
    }

    /// No response has begun, so a local reply or a retry is still possible.
    fn stop_before_response(&mut self, stop: StopReason) -> RelayOutcome {
        let error = ProxyError {
            cause: self.cause_of(&stop),
            ..error_for(&stop)
        };
        match stop {
            StopReason::ClientLeft | StopReason::ClientNotReading => return RelayOutcome::Aborted,
            StopReason::BadRequest(_) => self.downstream.close_after_response(),
            StopReason::UpstreamError(cause) => return self.after_upstream_error(&cause, error),
            // The instance may be waiting for a gRPC client to finish its request, so this timeout
            // does not count against it.
            StopReason::UpstreamTimeout if self.upload == UploadState::Open => {}
            StopReason::BadResponse | StopReason::UpstreamTimeout => {
                self.exchange.record_outcome(Outcome::Failed, self.now);
            }
        }
        RelayOutcome::Error(error)
    }

    /// Decides whether an upstream error before the response allows a retry.
    fn after_upstream_error(
        &mut self,
        cause: &transport::Error,
        error: ProxyError,
    ) -> RelayOutcome {
        let is_unsent = self.upstream.has_sent_nothing();
        if let transport::Error::Wire(cause) = cause
            && is_unsent
            && *cause != tagway_wire::Error::Truncated
            && self.upstream.is_http2()
        {
            // The request cannot be expressed in HTTP/2, which is the client's fault.
            return RelayOutcome::Error(ProxyError::malformed(*cause));
        }
        let reused = self.upstream.is_reused;
        if cause.is_declined() || (is_unsent && reused) {
            // The instance did not act on the request, and may well accept it on a new connection.
            return RelayOutcome::Failed(AttemptFailure {
                error,
                delivery: Delivery::Broken { reused: true },
                is_replayable: self.body.can_replay(),
            });
        }
        if !self.client_has_stalled {
            self.exchange.record_outcome(Outcome::Failed, self.now);
        }
        if !cause.is_disconnect() {
            return RelayOutcome::Error(error);
        }
        RelayOutcome::Failed(AttemptFailure {
            error,
            delivery: Delivery::Broken { reused },
            is_replayable: self.body.can_replay()
                && (is_unsent || self.request.method.is_idempotent()),
        })
    }

    /// Sends the client what has arrived so far, and then cuts the response short.
    async fn stop_during_response(&mut self, stop: StopReason) {
        let error = error_for(&stop);
        let is_cut_short = self.download != DownloadState::Ended;
        if is_cut_short && self.is_upstream_at_fault(&stop) {
            self.exchange.summary.status = error.status;
            if !self.client_has_stalled {
                self.exchange.record_outcome(Outcome::BrokeOff, self.now);
            }
        } else {
            self.exchange.record_outcome(Outcome::Served, self.now);
        }
        if is_cut_short && let Some(trace) = &mut self.exchange.client.trace {
            match stop {
                // A client may well leave once it has seen enough, as of an event stream.
                StopReason::ClientLeft | StopReason::ClientNotReading => {}
                _ => trace.fail_response(error.into()),
            }
        }
        self.downstream.close_after_response();
        match stop {
            StopReason::ClientLeft => return,
            StopReason::ClientNotReading => {
                self.exchange.summary.error = Some("the client stopped reading");
                return;
            }
            _ => self.exchange.summary.error = Some(error.text),
        }
        // gRPC-Web's trailers are in the body, where they could be read as the rest of a message.
        if is_cut_short && self.is_grpc_call && self.exchange.chain.directives.grpc_web.is_none() {
            // Queueing fails only if the client has gone.
            let _ = self.downstream.queue_frame(grpc::error_trailers(error));
        }
        respond::flush(self.exchange, self.downstream).await;
    }

    /// Whether a response that was cut short counts against the instance. Two cases do not: a
    /// stream may go quiet, and a gRPC server resets a call whose deadline has passed.
    fn is_upstream_at_fault(&self, stop: &StopReason) -> bool {
        match stop {
            StopReason::ClientLeft | StopReason::ClientNotReading | StopReason::BadRequest(_) => {
                false
            }
            StopReason::UpstreamTimeout => !self.is_stream,
            StopReason::UpstreamError(cause) if cause.is_cancel() => {
                !self.request.headers.contains("grpc-timeout")
            }
            StopReason::UpstreamError(_) | StopReason::BadResponse => true,
        }
    }
}

/// The error that the client or the access log gets for `stop`.
fn error_for(stop: &StopReason) -> ProxyError {
    match stop {
        StopReason::BadRequest(error) => *error,
        StopReason::UpstreamTimeout => ProxyError::RESPONSE_TIMEOUT,
        StopReason::UpstreamError(cause) if cause.is_disconnect() => ProxyError::CONNECTION_CLOSED,
        StopReason::UpstreamError(_) | StopReason::BadResponse => ProxyError::BAD_RESPONSE,
        // The client is gone, so this error is never sent.
        StopReason::ClientLeft | StopReason::ClientNotReading => ProxyError::INTERNAL,
    }
}
