//! Serves one HTTP/3 client connection, and passes each stream to `http::serve`.
//!
//! As for HTTP/2, the requests run in the connection's own task. QUIC gives a client a new stream
//! only once an old one has ended on both sides, so resets cannot take it past its stream limit.
//!
//! A connection ends in three [`Phase`]s, since closing it destroys whatever is still on its way.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use futures::stream::{FuturesUnordered, StreamExt};
use http::{Method, Version};
use tagway_config::{Config, Limits};
use tagway_wire::{BodyLength, RequestHead, h2, h3, name};
use tokio::time::timeout;

use super::multiplexing::{decoded_header_size, header_size};
use super::{LINGER_TIMEOUT, ListenerContext, STOP_GRACE_PERIOD};
use crate::http::{ClientConnection, IncomingRequest, serve as serve_request};
use crate::reply::ProxyError;
use crate::transport::{
    self, Accepted, Downstream, Http3Connection, Http3Downstream, SignalWatch, Timer, discard_body,
};

/// A connection is retired after this many requests that were unreadable or got no whole response.
/// quinn and `h3` keep a few bytes for some of them until the connection closes.
const MAX_FAILED_REQUESTS: usize = 1000;
/// How long a request that seldom has a body waits for the end of its stream.
const STREAM_END_TIMEOUT: Duration = Duration::from_secs(1);
/// A response up to this size leaves at once, with no need for an acknowledgement in between.
const SMALL_RESPONSE: usize = 8 << 10;
/// A client that is silent for this long has got a small response and left, or has gone without it.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(3);
/// The least time between two keep-alive packets, whatever the client's idle timeout is.
const MIN_KEEP_ALIVE_INTERVAL: Duration = Duration::from_millis(100);
/// The least time that the last frames get to arrive before the connection is closed.
const MIN_CLOSE_DELAY: Duration = Duration::from_millis(100);

/// How far the connection is on its way to being closed.
#[derive(Clone, Copy)]
enum Phase {
    Open,
    /// A GOAWAY has asked the client to go elsewhere. Some clients ignore it, so requests are served
    /// until there is a pause, or until `Connection::serve_until`.
    Draining {
        since: Instant,
    },
    /// The final GOAWAY is sent, and new requests are rejected.
    Closing {
        since: Instant,
    },
}

/// One HTTP/3 connection and the requests that run on it.
struct Connection<'a> {
    context: &'a ListenerContext,
    client: &'a ClientConnection<'a>,
    config: &'a Config,
    quic: &'a quinn::Connection,
    h3: Http3Connection,
    /// Each yields whether its request was read and fully answered.
    requests: FuturesUnordered<BoxFuture<'a, bool>>,
    goaway: SignalWatch<'a>,
    stop_accepting: SignalWatch<'a>,
    timer: Timer,
    phase: Phase,
    /// When even a busy connection gets the final GOAWAY.
    serve_until: Option<Instant>,
    /// When the last request ended. `None` while a request is in flight.
    idle_since: Option<Instant>,
    keep_alive_interval: Duration,
    next_keep_alive: Instant,
    has_had_request: bool,
    failed_requests: usize,
}

/// Serves the connection until it closes.
pub async fn serve(
    context: &ListenerContext,
    client: &ClientConnection<'_>,
    quic: &quinn::Connection,
    client_idle_timeout: Option<Duration>,
) {
    let config = context.engine.config();
    let limits = &config.limits;
    let opening = Http3Connection::new(quic.clone(), decoded_header_size(limits) as u64);
    let Ok(Some(h3)) = Box::pin(timeout(limits.header_timeout, opening)).await else {
        return;
    };
    let idle_timeout = client_idle_timeout.unwrap_or(Duration::MAX);
    let idle_timeout = idle_timeout.min(limits.idle_timeout);
    let now = Instant::now();
    let mut connection = Connection {
        context,
        client,
        config: &config,
        quic,
        h3,
        requests: FuturesUnordered::new(),
        goaway: context.goaway.watch(),
        stop_accepting: context.stop_accepting.watch(),
        timer: Timer::default(),
        phase: Phase::Open,
        serve_until: None,
        idle_since: Some(now),
        keep_alive_interval: MIN_KEEP_ALIVE_INTERVAL.max(idle_timeout / 3),
        next_keep_alive: now,
        has_had_request: false,
        failed_requests: 0,
    };
    poll_fn(|cx| connection.poll(cx)).await;
    // Closing the connection makes the remaining requests fail, and they are recorded as usual.
    drop(connection.h3);
    while connection.requests.next().await.is_some() {}
}

impl Connection<'_> {
    /// Drives the requests and the connection. Ready once the connection should be closed.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            self.notice_migration();
            while let Poll::Ready(accepted) = self.h3.poll_accept(cx) {
                match accepted {
                    Accepted::Request(stream) => self.start_request(stream),
                    Accepted::Rejected => self.context.limiter.http3_rejections.add(1),
                    Accepted::Closed => return Poll::Ready(()),
                }
            }
            while let Poll::Ready(Some(is_answered)) = self.requests.poll_next_unpin(cx) {
                self.failed_requests += usize::from(!is_answered);
            }
            let now = Instant::now();
            if self.requests.is_empty() {
                self.idle_since.get_or_insert(now);
            }
            self.notice_stop(now, cx);
            let phase_end = self.phase_end(cx);
            if phase_end.is_some_and(|end| end <= now) {
                if matches!(self.phase, Phase::Closing { .. }) {
                    return Poll::Ready(());
                }
                self.close_to_requests(now);
                continue;
            }
            let next_keep_alive = self.keep_alive(now);
            let deadline = phase_end.into_iter().chain(next_keep_alive).min();
            let Some(deadline) = deadline else {
                return Poll::Pending;
            };
            ready!(self.timer.poll_until(deadline, cx));
        }
    }

    fn start_request(&mut self, stream: Box<Http3Downstream>) {
        self.has_had_request = true;
        if self.idle_since.take().is_some() {
            self.next_keep_alive = Instant::now() + self.keep_alive_interval;
        }
        let serving = serve_stream(self.client, &self.config.limits, self.quic, stream);
        self.requests.push(Box::pin(serving));
    }

    /// Guards judge the address that the handshake has proved. So a client may change its port, as a
    /// NAT does, but sends no new request from another address.
    fn notice_migration(&mut self) {
        let address = self.quic.remote_address().ip().to_canonical();
        if address != self.client.peer.address && !matches!(self.phase, Phase::Closing { .. }) {
            self.close_to_requests(Instant::now());
        }
    }

    fn close_to_requests(&mut self, now: Instant) {
        self.h3.reject_further_requests();
        self.phase = Phase::Closing { since: now };
    }

    /// Begins to drain at a shutdown, or after too many failed requests.
    fn notice_stop(&mut self, now: Instant, cx: &mut Context<'_>) {
        let is_worn_out = self.failed_requests >= MAX_FAILED_REQUESTS;
        if is_worn_out || self.stop_accepting.has_fired(cx) {
            // The other half is left for the requests that are in flight by then.
            let half_of_drain = self.config.traffic.drain_timeout / 2;
            self.serve_until.get_or_insert(now + half_of_drain);
        }
        let should_drain = is_worn_out || self.goaway.has_fired(cx);
        // A client that has only just connected gets to send a request first.
        if should_drain && self.has_had_request && matches!(self.phase, Phase::Open) {
            self.h3.announce_goaway();
            self.phase = Phase::Draining { since: now };
        }
    }

    /// When the current phase ends, unless a request begins or ends before then.
    fn phase_end(&mut self, cx: &mut Context<'_>) -> Option<Instant> {
        match self.phase {
            Phase::Open => {
                let mut limit = self.config.limits.idle_timeout;
                if self.stop_accepting.has_fired(cx) {
                    limit = limit.min(STOP_GRACE_PERIOD);
                }
                Some(self.idle_since? + limit)
            }
            Phase::Draining { since } => {
                let pause = self.idle_since.map(|idle_since| idle_since.max(since));
                let pause_end = pause.map(|pause| pause + STOP_GRACE_PERIOD);
                pause_end.into_iter().chain(self.serve_until).min()
            }
            Phase::Closing { since } => {
                let delay = (3 * self.quic.rtt()).clamp(MIN_CLOSE_DELAY, LINGER_TIMEOUT);
                Some(self.idle_since?.max(since) + delay)
            }
        }
    }

    /// Keeps QUIC's idle timeout from ending a connection whose requests wait in silence. Returns
    /// when to do so next, or `None` if no request is in flight.
    fn keep_alive(&mut self, now: Instant) -> Option<Instant> {
        if self.idle_since.is_some() {
            return None;
        }
        if self.next_keep_alive <= now {
            self.h3.keep_alive();
            self.next_keep_alive = now + self.keep_alive_interval;
        }
        Some(self.next_keep_alive)
    }
}

/// Serves one request until the client has its response. Returns whether the request was read and
/// fully answered.
async fn serve_stream(
    client: &ClientConnection<'_>,
    limits: &Limits,
    quic: &quinn::Connection,
    mut stream: Box<Http3Downstream>,
) -> bool {
    let mut incoming = read_request(&mut stream, limits)
        .await
        .unwrap_or_else(IncomingRequest::unreadable);
    incoming.head.version = Version::HTTP_3;
    // A request that is already cancelled is not forwarded.
    if poll_fn(|cx| Poll::Ready(stream.poll_gone(cx).is_ready())).await {
        incoming.body = Err(ProxyError::CANCELLED);
    }
    let is_cancelled = incoming.body == Err(ProxyError::CANCELLED);
    let mut timer = Timer::default();
    serve_request(client, &mut *stream, incoming, &mut timer).await;
    // Some clients drop a response if the refusal of their upload comes right behind it.
    if stream.has_responded_early() && !is_cancelled {
        Box::pin(discard_body(&mut *stream, LINGER_TIMEOUT)).await;
    }
    wait_for_delivery(&mut stream, quic, limits.write_timeout, &mut timer).await;
    stream.has_responded()
}

/// Reads a request's head, and finds out how long its body is.
async fn read_request(
    stream: &mut Http3Downstream,
    limits: &Limits,
) -> Result<IncomingRequest, ProxyError> {
    let head = match timeout(limits.header_timeout, stream.read_head()).await {
        Ok(Ok(head)) => head,
        Ok(Err(transport::Error::Wire(cause))) => return Err(ProxyError::malformed(cause)),
        Ok(Err(_)) => return Err(ProxyError::CANCELLED),
        Err(_) => return Err(ProxyError::HEAD_TOO_SLOW),
    };
    let head = h3::request_head(head, header_size(limits)).map_err(ProxyError::malformed)?;
    let body = body_length(stream, &head).await;
    let body = body.map_err(ProxyError::malformed);
    Ok(IncomingRequest { head, body })
}

/// An HTTP/3 head does not say whether a body follows, and the stream's end may come in a later
/// packet. Many servers refuse a chunked GET, so such a request waits briefly for that packet.
async fn body_length(
    stream: &mut Http3Downstream,
    head: &RequestHead,
) -> Result<BodyLength, tagway_wire::Error> {
    let stated = head.headers.content_length()?;
    stream.expect_length(stated);
    let mut has_no_body = poll_fn(|cx| Poll::Ready(stream.poll_has_no_body(cx))).await;
    let expects_body = stated.is_some()
        || head.headers.contains(name::EXPECT)
        || [Method::POST, Method::PUT, Method::PATCH, Method::CONNECT].contains(&head.method);
    if has_no_body.is_pending() && !expects_body {
        let waiting = poll_fn(|cx| stream.poll_has_no_body(cx));
        has_no_body = Poll::Ready(timeout(STREAM_END_TIMEOUT, waiting).await == Ok(true));
    }
    // With a stated length of 0, the head alone would be a whole request to the instance.
    if let Some(cause) = stream.body_error() {
        return Err(cause);
    }
    h2::body_length(&head.headers, has_no_body == Poll::Ready(true))
}

/// Waits until the client has acknowledged the response, or has acknowledged nothing for too long.
/// Until then the request counts as in flight, so the connection is not closed under it.
async fn wait_for_delivery(
    stream: &mut Http3Downstream,
    quic: &quinn::Connection,
    write_timeout: Duration,
    timer: &mut Timer,
) {
    let interval = SILENCE_TIMEOUT.min(write_timeout);
    let is_small = stream.bytes_written() <= SMALL_RESPONSE;
    let limit = if is_small { interval } else { write_timeout };
    let (mut next_check, mut silence, mut last_acks) = (Instant::now(), Duration::ZERO, None);
    while silence < limit {
        next_check += interval;
        let is_delivered = poll_fn(|cx| match stream.poll_delivered(cx) {
            Poll::Ready(()) => Poll::Ready(true),
            Poll::Pending => timer.poll_until(next_check, cx).map(|()| false),
        });
        if is_delivered.await {
            return;
        }
        let acks = quic.stats().frame_rx.acks;
        if last_acks.replace(acks) == Some(acks) {
            silence += interval;
        } else {
            silence = Duration::ZERO;
        }
    }
    if !is_small {
        let client = quic.remote_address().ip().to_canonical();
        tracing::info!(%client, "an HTTP/3 client fell silent before it had the whole response");
        stream.abandon();
    }
}
