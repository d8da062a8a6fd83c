//! What follows when an attempt fails, on either path: another one, or a word to the client.

use std::time::Instant;

use pingora_core::protocols::http::ServerSession;
use pingora_core::{Error, ErrorSource, ErrorType, Result};

use super::proxy::final_status;
use super::reply::{Refusal, Reply};
use super::{Exchange, Proxy, grpc, peer};
use crate::upstream::{Failure, Outcome};

/// We closed a pooled connection, as its instance left, just when a request took it.
pub const CLOSED_BY_US: ErrorType = ErrorType::Custom("closed by us");

impl Proxy {
    /// The error that comes back says whether to retry.
    pub(super) fn after_failed_connect(
        &self,
        exchange: &mut Exchange,
        mut error: Box<Error>,
    ) -> Box<Error> {
        exchange.refusal = Refusal::of(&error);
        let our_fault = error.etype == ErrorType::SocketError;
        if !our_fault
            && exchange.record(Outcome::Unreachable)
            && error.etype == ErrorType::ConnectRefused
            && let (Some(dispatch), Some(picked)) = (&exchange.dispatch, exchange.picked())
        {
            let address = picked.lease.endpoint().key.address;
            self.feed.refused(&dispatch.target.service, address);
        }
        error.set_retry(!our_fault && exchange.may_retry(Failure::Unreachable, true));
        error
    }

    /// For a failure on an open connection. The error that comes back says whether to retry: Pingora's
    /// loop checks neither that the body is still at hand nor that no reply has begun.
    pub(super) fn after_break(
        &self,
        session: &ServerSession,
        exchange: &mut Exchange,
        mut error: Box<Error>,
        reused: bool,
    ) -> Box<Error> {
        use ErrorType::{ConnectionClosed, ReadError, WriteError};
        let mut retry = error.etype == CLOSED_BY_US;
        if error.esource == ErrorSource::Upstream {
            exchange.refusal = Refusal::of(&error);
            if peer::was_not_processed(&error) && final_status(session).is_none() {
                // Counted as a stale connection: the same instance may well take it on a new one.
                let at_hand = !session.retry_buffer_truncated();
                error.set_retry(exchange.may_retry(Failure::Broken { reused: true }, at_hand));
                return error;
            }
            if !retry {
                exchange.record(Outcome::Failed);
            }
            if matches!(error.etype, ConnectionClosed | ReadError | WriteError) {
                exchange
                    .picked()
                    .inspect(|picked| picked.lease.endpoint().note_break(Instant::now()));
                let replayable = session.req_header().method.is_idempotent()
                    && !session.retry_buffer_truncated()
                    && final_status(session).is_none();
                retry = exchange.may_retry(Failure::Broken { reused }, replayable);
            }
        }
        error.set_retry(retry);
        error
    }

    /// Finds the instance for a retry.
    pub(super) async fn pick_again(
        &self,
        session: &ServerSession,
        exchange: &mut Exchange,
    ) -> Result<()> {
        let failed = exchange
            .dispatch
            .as_ref()
            .map(|failed| failed.counters.clone());
        let routed = exchange.route(self, session.req_header()).await.is_ok();
        if !routed
            || !(exchange.dispatch.iter()).all(|next| exchange.filters.has_met_guards_of(next))
        {
            return Error::e_explain(ErrorType::InternalError, "no further attempt is possible");
        }
        exchange.refusal = None;
        failed.inspect(|counters| counters.retries.add(1));
        exchange.progress.retries += 1;
        Ok(())
    }

    /// Tells the client of a failure that ends its request, if it can still be told.
    pub(super) async fn report(
        &self,
        session: &mut ServerSession,
        exchange: &Exchange,
        error: &Error,
    ) {
        let refusal = exchange.refusal.or_else(|| Refusal::of(error));
        if let Some(refusal) = refusal.filter(|_| final_status(session).is_none()) {
            session.set_keepalive(None);
            // If this fails too, the client has gone.
            let _ = self.answer(session, exchange, refusal.into()).await;
        } else if grpc::is_call(session.req_header())
            && let Some(Ok((head, text))) = refusal.map(|refusal| Reply::from(refusal).render())
        {
            let _ = grpc::abort(session, &head, &text).await;
        }
    }
}
