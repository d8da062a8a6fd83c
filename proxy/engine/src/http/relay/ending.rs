//! How an attempt ends: who is to blame, what the client is told, and whether it may be tried again.

use super::{Download, Relay, Relayed, Stop, Upload};
use crate::exchange::Failure;
use crate::http::{grpc, respond};
use crate::reply::ProxyError;
use crate::transport;
use crate::upstream::{Delivery, Outcome};

impl Relay<'_, '_> {
    pub(super) fn finish(&mut self) -> Relayed {
        self.exchange.record_outcome(Outcome::Served, self.now);
        if !self.is_upgraded {
            Relayed::Whole { at: self.now }
        } else if self.upload == Upload::Over && self.body.has_ended() {
            Relayed::Upgraded
        } else {
            Relayed::Abandoned
        }
    }

    pub(super) async fn stop(&mut self, stop: Stop) -> Relayed {
        if let Stop::InstanceBroke(cause) = &stop {
            tracing::debug!(%cause, "an exchange with an instance failed");
            if cause.is_disconnect() {
                self.exchange
                    .instance()
                    .inspect(|it| it.note_break(self.now));
            }
        }
        // The whole connection may be hung, and new requests would keep it from ever growing old.
        if let (Stop::InstanceSilent, Some(endpoint)) = (&stop, self.exchange.instance()) {
            self.instance.stop_sharing(endpoint);
        }
        if self.download == Download::AwaitingHead {
            return self.stop_before_response(stop);
        }
        self.stop_within_response(stop).await;
        Relayed::Abandoned
    }

    fn stop_before_response(&mut self, stop: Stop) -> Relayed {
        let error = error_for(&stop);
        match stop {
            Stop::ClientLeft | Stop::ClientNotReading => return Relayed::Abandoned,
            Stop::BadRequest(_) => self.client.close_after_response(),
            Stop::InstanceBroke(cause) => return self.after_break(&cause, error),
            // A gRPC client that has not finished its request may be what the instance waits for.
            Stop::InstanceSilent if self.upload == Upload::Open => {}
            Stop::BadResponse | Stop::InstanceSilent => {
                self.exchange.record_outcome(Outcome::Failed, self.now);
            }
        }
        Relayed::Refused(error)
    }

    fn after_break(&mut self, cause: &transport::Error, error: ProxyError) -> Relayed {
        let is_unsent = self.instance.has_sent_nothing();
        if let transport::Error::Wire(cause) = cause
            && is_unsent
            && *cause != tagway_wire::Error::Truncated
            && self.instance.is_http2()
        {
            // It is the request that cannot be put into HTTP/2.
            return Relayed::Refused(ProxyError::malformed(*cause));
        }
        let reused = self.instance.is_reused;
        if cause.is_declined() || (is_unsent && reused) {
            // No harm is done, and the same instance may well take the request on a new connection.
            return Relayed::Failed(Failure {
                error,
                delivery: Delivery::Broken { reused: true },
                is_replayable: self.body.can_replay(),
            });
        }
        if !self.client_has_stalled {
            self.exchange.record_outcome(Outcome::Failed, self.now);
        }
        if !cause.is_disconnect() {
            return Relayed::Refused(error);
        }
        Relayed::Failed(Failure {
            error,
            delivery: Delivery::Broken { reused },
            is_replayable: self.body.can_replay()
                && (is_unsent || self.request.method.is_idempotent()),
        })
    }

    /// The client gets what has come, and then sees the response cut short.
    async fn stop_within_response(&mut self, stop: Stop) {
        let error = error_for(&stop);
        let is_cut_short = self.download != Download::Ended;
        if is_cut_short && self.blames_the_instance(&stop) {
            self.exchange.summary.status = error.status;
            if !self.client_has_stalled {
                self.exchange.record_outcome(Outcome::BrokeOff, self.now);
            }
        } else {
            self.exchange.record_outcome(Outcome::Served, self.now);
        }
        self.client.close_after_response();
        match stop {
            Stop::ClientLeft => return,
            Stop::ClientNotReading => {
                self.exchange.summary.error = Some("the client stopped reading");
                return;
            }
            _ => self.exchange.summary.error = Some(error.text),
        }
        if is_cut_short && self.is_grpc_call {
            // This fails only if the client has gone.
            let _ = self.client.queue_frame(grpc::failed_end(error));
        }
        respond::flush(self.exchange, self.client).await;
    }

    /// A stream may fall silent, and a gRPC server resets a call whose deadline has passed.
    fn blames_the_instance(&self, stop: &Stop) -> bool {
        match stop {
            Stop::ClientLeft | Stop::ClientNotReading | Stop::BadRequest(_) => false,
            Stop::InstanceSilent => !self.is_stream,
            Stop::InstanceBroke(cause) if cause.is_cancel() => {
                !self.request.headers.contains("grpc-timeout")
            }
            Stop::InstanceBroke(_) | Stop::BadResponse => true,
        }
    }
}

fn error_for(stop: &Stop) -> ProxyError {
    match stop {
        Stop::BadRequest(error) => *error,
        Stop::InstanceSilent => ProxyError::RESPONSE_TIMEOUT,
        Stop::InstanceBroke(cause) if cause.is_disconnect() => ProxyError::CONNECTION_CLOSED,
        Stop::InstanceBroke(_) | Stop::BadResponse => ProxyError::BAD_RESPONSE,
        // Nobody is left to tell.
        Stop::ClientLeft | Stop::ClientNotReading => ProxyError::INTERNAL,
    }
}
