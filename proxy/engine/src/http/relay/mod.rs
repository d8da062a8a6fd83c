//! One attempt: the request to the instance and the response to the client, both at once.
//!
//! Each direction reads only while its receiver has room, so memory is bounded whatever the peers do.
//! It flushes when it has nothing more to read, so a head and the data behind it leave in one write.

mod deadline;
mod ending;
mod response;

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use http::Version;
use tagway_wire::{BodyLength, RequestHead};

use super::body::{BodyError, RequestBody};
use super::compress::Compressor;
use super::grpc;
use crate::exchange::{Exchange, Failure};
use crate::reply::ProxyError;
use crate::transport::{self, Downstream, MAX_QUEUED, Timer};
use crate::upstream::Upstream;

/// With this many requests in flight to an instance, others are likely to be ready to write too.
const BUSY: usize = 8;
/// A larger body is written at once, while it is still in the CPU's cache.
const MAX_BATCHED: u64 = 16 << 10;
/// A client that holds an exchange up for this long may have caused the instance's own timeout.
const CLIENT_STALL: Duration = Duration::from_secs(1);

/// How an attempt ended.
pub enum Relayed {
    /// The client has the whole response.
    Whole { at: Instant },
    /// The client has a 101, and both connections now speak another protocol.
    Upgraded,
    /// The client has left, or its response has begun and was cut short.
    Abandoned,
    /// No response has begun, and this is the reply to send.
    Refused(ProxyError),
    /// No response has begun, and another attempt may be possible.
    Failed(Failure),
}

/// Why the relay stopped early.
enum Stop {
    ClientLeft,
    ClientNotReading,
    /// The request's body is malformed, too large or too slow.
    BadRequest(ProxyError),
    InstanceBroke(transport::Error),
    /// The instance's response is well-formed, but must not be passed on.
    BadResponse,
    InstanceSilent,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Upload {
    Open,
    /// The instance has not taken all that is queued.
    Blocked,
    /// All is sent, or the instance takes no more. Then it may still have answered.
    Over,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Download {
    AwaitingHead,
    Body,
    /// The whole response is queued.
    Ended,
}

pub struct Relay<'r, 'e> {
    exchange: &'r mut Exchange<'e>,
    request: &'r RequestHead,
    body: &'r mut RequestBody,
    client: &'r mut dyn Downstream,
    instance: &'r mut Upstream,
    /// The head for the instance, until it is queued.
    outgoing: Option<RequestHead>,
    upload: Upload,
    download: Download,
    /// The client has not taken all that is queued.
    is_client_blocked: bool,
    is_grpc_call: bool,
    /// The response is an event stream or a gRPC call's, in which silence is no failure.
    is_stream: bool,
    /// The response is a 101.
    is_upgraded: bool,
    /// The client has kept the instance waiting for long, which may be why that gives up.
    client_has_stalled: bool,
    interim_size: usize,
    compressor: Option<Box<Compressor>>,
    /// The longest silence allowed from the instance.
    timeout: Duration,
    /// The time of the present poll.
    now: Instant,
    /// When bytes last moved, in either direction.
    last_moved: Instant,
}

impl<'r, 'e> Relay<'r, 'e> {
    pub fn new(
        exchange: &'r mut Exchange<'e>,
        request: &'r RequestHead,
        body: &'r mut RequestBody,
        client: &'r mut dyn Downstream,
        instance: &'r mut Upstream,
        outgoing: RequestHead,
    ) -> Self {
        Self {
            timeout: exchange.timeout(),
            now: exchange.started,
            last_moved: exchange.started,
            exchange,
            request,
            body,
            client,
            instance,
            outgoing: Some(outgoing),
            upload: Upload::Open,
            download: Download::AwaitingHead,
            is_client_blocked: false,
            is_grpc_call: grpc::is_call(request),
            is_stream: false,
            is_upgraded: false,
            client_has_stalled: false,
            interim_size: 0,
            compressor: None,
        }
    }

    pub async fn run(&mut self, timer: &mut Timer) -> Relayed {
        match poll_fn(|cx| self.poll(timer, cx)).await {
            Ok(()) => self.finish(),
            Err(stop) => Box::pin(self.stop(stop)).await,
        }
    }

    fn poll(&mut self, timer: &mut Timer, cx: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        self.now = Instant::now();
        if let Some(head) = self.outgoing.take() {
            self.last_moved = self.now;
            self.queue_request(head).map_err(Stop::InstanceBroke)?;
            if self.should_batch() {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        if self.waits_for_client() && self.now - self.last_moved >= CLIENT_STALL {
            self.client_has_stalled = true;
        }
        loop {
            self.pump_request(cx)?;
            self.pump_response(cx)?;
            if self.is_finished() {
                return Poll::Ready(Ok(()));
            }
            if self.download != Download::Ended && self.client.poll_gone(cx).is_ready() {
                return Poll::Ready(Err(Stop::ClientLeft));
            }
            ready!(self.poll_deadline(timer, cx))?;
        }
    }

    /// Whether to let the other tasks that are ready come as far, before the request is written. Their
    /// writes then follow one another, which wakes the instance once for many.
    fn should_batch(&self) -> bool {
        let is_small = match self.body.length {
            BodyLength::Empty => true,
            BodyLength::Known(length) => length <= MAX_BATCHED,
            BodyLength::Unknown => false,
        };
        let is_busy = self
            .exchange
            .instance()
            .is_some_and(|it| it.in_flight() >= BUSY);
        // The requests of an HTTP/2 connection share one task, and so write in batches already.
        is_small && is_busy && self.request.version != Version::HTTP_2
    }

    fn waits_for_client(&self) -> bool {
        self.is_client_blocked || (self.upload == Upload::Open && !self.is_grpc_call)
    }

    fn queue_request(&mut self, head: RequestHead) -> Result<(), transport::Error> {
        self.instance.queue_head(head, self.body.length)?;
        self.body.replay_to(self.instance.body())
    }

    /// Moves the request's body until the client has no more or the instance no room.
    fn pump_request(&mut self, cx: &mut Context<'_>) -> Result<(), Stop> {
        while self.upload != Upload::Over {
            let instance = self.instance.body();
            let mut is_starved = false;
            while !is_starved && !self.body.has_ended() && instance.queued() < MAX_QUEUED {
                match self.body.poll_frame(self.client, self.exchange, cx) {
                    Poll::Pending => is_starved = true,
                    Poll::Ready(Ok(frame)) => {
                        self.last_moved = self.now;
                        // Only a body that differs from its stated length fails here.
                        let malformed = ProxyError::malformed(tagway_wire::Error::WrongLength);
                        instance
                            .queue_frame(frame)
                            .map_err(|_| Stop::BadRequest(malformed))?;
                    }
                    Poll::Ready(Err(BodyError::ClientLeft)) => return Err(Stop::ClientLeft),
                    Poll::Ready(Err(BodyError::Refused(error))) => {
                        return Err(Stop::BadRequest(error));
                    }
                }
            }
            let queued = instance.queued();
            self.upload = match instance.poll_flush(cx) {
                Poll::Pending => Upload::Blocked,
                Poll::Ready(Ok(())) if !self.body.has_ended() => Upload::Open,
                // If the instance has gone without an answer, reading from it says so.
                Poll::Ready(_) => Upload::Over,
            };
            if instance.queued() < queued {
                self.last_moved = self.now;
            }
            // Once any of such a request has left, only HTTP/2 can vouch that it was not acted on.
            if !self.request.method.is_idempotent()
                && !self.instance.is_http2()
                && !self.instance.has_sent_nothing()
            {
                self.body.rule_out_retry();
            }
            if is_starved || self.upload == Upload::Blocked {
                break;
            }
        }
        Ok(())
    }

    /// An instance may accept a request before it has read it, so the upload outlasts a good response.
    fn is_finished(&self) -> bool {
        let wants_upload =
            self.exchange.summary.status < 300 && !self.is_grpc_call && !self.body.awaits_continue;
        self.download == Download::Ended
            && !self.is_client_blocked
            && (self.upload == Upload::Over || !wants_upload)
    }
}
