//! Runs one attempt: streams the request to the instance and the response to the client, both at
//! once and in one task.
//!
//! Each direction reads only while its receiver has room, so memory is bounded whatever the peers
//! do. A direction flushes when it has nothing more to read, so a head and the data behind it leave
//! in one write.
//!
//! This file has the main loop and the request direction. `response.rs` has the response direction,
//! `timeouts.rs` the timeouts, `overdue.rs` the watch for an instance that hangs, and `outcome.rs`
//! what follows when the loop ends. `held.rs` holds a response back that may be replaced.

mod held;
mod outcome;
mod overdue;
mod response;
mod timeouts;

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tagway_wire::{BodyLength, Frame, RequestHead};

use self::held::HeldResponse;
use self::overdue::Overdue;
use super::body::{BodyError, RequestBody};
use super::compress::Compressor;
use super::{assets, grpc, upgrade};
use crate::exchange::{AttemptFailure, Exchange};
use crate::filters::GrpcWebFormat;
use crate::reply::ProxyError;
use crate::transport::{self, Downstream, MAX_QUEUED, Timer};
use crate::upstream::Upstream;

/// With this many requests in flight to an instance, other tasks are likely to be ready to write to
/// it too. See `Relay::should_batch`.
const BATCH_MIN_IN_FLIGHT: usize = 8;
/// A larger body is written at once, while it is still in the CPU's cache.
const BATCH_MAX_BODY_SIZE: u64 = 16 << 10;
/// A client that stalls an exchange for this long may have caused the instance's own timeout.
const CLIENT_STALL_THRESHOLD: Duration = Duration::from_secs(1);

/// How an attempt ended.
pub enum RelayOutcome {
    /// The whole response was sent to the client, at this time.
    Completed { at: Instant },
    /// The client has a 101, and both connections now speak another protocol.
    Upgraded(upgrade::Protocol),
    /// The client was sent an error page in place of the response, whose body is unread.
    Replaced,
    /// The client has left, or its response has begun and was cut short.
    Aborted,
    /// No response has begun and no retry is possible. The client gets this error.
    Error(ProxyError),
    /// No response has begun, and another attempt may be possible.
    Failed(AttemptFailure),
}

/// Why the relay stopped early.
enum StopReason {
    ClientLeft,
    ClientNotReading,
    /// The request's body is malformed, too large or too slow.
    BadRequest(ProxyError),
    /// The connection or stream to the instance failed, or the instance broke the protocol.
    UpstreamError(transport::Error),
    /// The instance's response is well-formed, but must not be passed on.
    BadResponse,
    UpstreamTimeout,
}

/// The state of the request direction, from the client to the instance.
#[derive(Clone, Copy, PartialEq, Eq)]
enum UploadState {
    /// More of the body is expected from the client.
    Open,
    /// The instance has not accepted everything that is queued for it.
    Blocked,
    /// The whole request is sent, or the instance accepts no more. In the second case the instance
    /// may still have responded.
    Finished,
}

/// The state of the response direction, from the instance to the client.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DownloadState {
    AwaitingHead,
    Body,
    /// The whole response is queued.
    Ended,
}

/// The state of one attempt.
pub struct Relay<'r, 'e> {
    exchange: &'r mut Exchange<'e>,
    request: &'r RequestHead,
    body: &'r mut RequestBody,
    downstream: &'r mut dyn Downstream,
    upstream: &'r mut Upstream,
    /// The head for the instance, until it is queued.
    outgoing: Option<RequestHead>,
    upload: UploadState,
    download: DownloadState,
    /// The client has not accepted everything that is queued for it.
    is_client_blocked: bool,
    is_grpc_call: bool,
    /// The request is for an asset, so a 404 is tried on other versions.
    is_asset: bool,
    /// The final response, while it is held back.
    held: Option<Box<HeldResponse>>,
    /// The response is an event stream or a gRPC response, where a long silence is not a failure.
    is_stream: bool,
    /// The response is a 101.
    upgraded_to: Option<upgrade::Protocol>,
    /// The client has kept the instance waiting, so a failure does not count against the instance.
    client_has_stalled: bool,
    /// False once `overdue.rs` has decided whether the wait for a head counts as overdue.
    may_become_overdue: bool,
    overdue: Option<Overdue>,
    /// The total size of the interim (1xx) responses so far.
    interim_size: usize,
    compressor: Option<Box<Compressor>>,
    /// The format that a gRPC response is being converted to.
    grpc_web: Option<GrpcWebFormat>,
    /// A final response with no `Content-Type`, while it waits for the first bytes of its body.
    untyped: Option<Box<HeldResponse>>,
    /// How long the instance may send nothing.
    timeout: Duration,
    /// The time at which the current poll began.
    now: Instant,
    /// When bytes last moved, in either direction.
    last_activity: Instant,
}

impl<'r, 'e> Relay<'r, 'e> {
    pub fn new(
        exchange: &'r mut Exchange<'e>,
        request: &'r RequestHead,
        body: &'r mut RequestBody,
        downstream: &'r mut dyn Downstream,
        upstream: &'r mut Upstream,
        outgoing: RequestHead,
    ) -> Self {
        Self {
            is_asset: assets::is_asset(exchange, request, &outgoing),
            is_grpc_call: grpc::is_call(request) || exchange.chain.directives.grpc_web.is_some(),
            held: None,
            timeout: exchange.timeout(),
            now: exchange.started,
            last_activity: exchange.started,
            exchange,
            request,
            body,
            downstream,
            upstream,
            outgoing: Some(outgoing),
            upload: UploadState::Open,
            download: DownloadState::AwaitingHead,
            is_client_blocked: false,
            is_stream: false,
            upgraded_to: None,
            client_has_stalled: false,
            may_become_overdue: true,
            overdue: None,
            interim_size: 0,
            compressor: None,
            grpc_web: None,
            untyped: None,
        }
    }

    /// Runs the attempt to its end.
    pub async fn run(&mut self, timer: &mut Timer) -> RelayOutcome {
        match poll_fn(|cx| self.poll(timer, cx)).await {
            Ok(()) => match self.held.take() {
                Some(held) => Box::pin(self.resume(*held, timer)).await,
                None => self.finish(),
            },
            Err(stop) => Box::pin(self.stop(stop)).await,
        }
    }

    /// The main loop: moves both directions as far as they go, and then checks the timeouts.
    fn poll(&mut self, timer: &mut Timer, cx: &mut Context<'_>) -> Poll<Result<(), StopReason>> {
        self.now = Instant::now();
        if let Some(head) = self.outgoing.take() {
            self.last_activity = self.now;
            self.queue_request(head)
                .map_err(StopReason::UpstreamError)?;
            if self.should_batch() {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        if self.waits_for_client() && self.now - self.last_activity >= CLIENT_STALL_THRESHOLD {
            self.client_has_stalled = true;
        }
        loop {
            self.pump_request(cx)?;
            self.pump_response(cx)?;
            if self.is_finished() || self.held.is_some() {
                return Poll::Ready(Ok(()));
            }
            if self.download != DownloadState::Ended && self.downstream.poll_gone(cx).is_ready() {
                return Poll::Ready(Err(StopReason::ClientLeft));
            }
            ready!(self.poll_timeout(timer, cx))?;
        }
    }

    /// Whether to yield once before the request is written. Other ready tasks then reach the same
    /// point, and their writes go out back to back, which wakes the instance once for many
    /// requests.
    fn should_batch(&self) -> bool {
        let is_small = match self.body.length {
            BodyLength::Empty => true,
            BodyLength::Known(length) => length <= BATCH_MAX_BODY_SIZE,
            BodyLength::Unknown => false,
        };
        let is_busy = self
            .exchange
            .endpoint()
            .is_some_and(|it| it.in_flight() >= BATCH_MIN_IN_FLIGHT);
        // The requests of a multiplexed connection share one task, so they already write in batches.
        is_small && is_busy && !self.request.is_multiplexed()
    }

    fn waits_for_client(&self) -> bool {
        self.is_client_blocked || (self.upload == UploadState::Open && !self.is_grpc_call)
    }

    /// Queues the head, and the part of the body that earlier attempts have read.
    fn queue_request(&mut self, head: RequestHead) -> Result<(), transport::Error> {
        self.upstream.queue_head(head, self.body.length)?;
        self.body.replay_to(self.upstream.body())
    }

    /// Moves the request body until the client has nothing more to read or the instance has no
    /// room.
    fn pump_request(&mut self, cx: &mut Context<'_>) -> Result<(), StopReason> {
        while self.upload != UploadState::Finished {
            let upstream = self.upstream.body();
            let mut is_input_pending = false;
            while !is_input_pending && !self.body.has_ended() && upstream.queued() < MAX_QUEUED {
                match self.body.poll_frame(self.downstream, self.exchange, cx) {
                    Poll::Pending => is_input_pending = true,
                    // Base64 may arrive in pieces too short to decode.
                    Poll::Ready(Ok(Frame::Data(data))) if data.is_empty() => {}
                    Poll::Ready(Ok(frame)) => {
                        self.last_activity = self.now;
                        // Only a body that differs from its stated length fails here.
                        let malformed = ProxyError::malformed(tagway_wire::Error::WrongLength);
                        upstream
                            .queue_frame(frame)
                            .map_err(|_| StopReason::BadRequest(malformed))?;
                    }
                    Poll::Ready(Err(BodyError::ClientLeft)) => return Err(StopReason::ClientLeft),
                    Poll::Ready(Err(BodyError::Refused(error))) => {
                        return Err(StopReason::BadRequest(error));
                    }
                }
            }
            let queued = upstream.queued();
            self.upload = match upstream.poll_flush(cx) {
                Poll::Pending => UploadState::Blocked,
                Poll::Ready(Ok(())) if !self.body.has_ended() => UploadState::Open,
                // A write error is ignored here. If the instance has gone without a response, the
                // next read reports that.
                Poll::Ready(_) => UploadState::Finished,
            };
            if upstream.queued() < queued {
                self.last_activity = self.now;
            }
            // A non-idempotent request cannot be retried once any of it is sent. Only HTTP/2 can
            // guarantee that the instance did not act on it.
            if !self.request.method.is_idempotent()
                && !self.upstream.is_http2()
                && !self.upstream.has_sent_nothing()
            {
                self.body.release_replay_buffer();
            }
            if is_input_pending || self.upload == UploadState::Blocked {
                break;
            }
        }
        Ok(())
    }

    /// Whether both directions are done. An instance may send a 2xx before it has read the whole
    /// request, so after a 2xx the upload continues.
    fn is_finished(&self) -> bool {
        let wants_upload =
            self.exchange.summary.status < 300 && !self.is_grpc_call && !self.body.awaits_continue;
        self.download == DownloadState::Ended
            && !self.is_client_blocked
            && (self.upload == UploadState::Finished || !wants_upload)
    }
}
