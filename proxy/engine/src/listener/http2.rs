//! Serves one HTTP/2 client connection, and passes each stream to `http::serve`.
//!
//! The requests run in the connection's own task. They therefore never contend for the `h2` crate's
//! locks, and everything that they write in one poll is sent together.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::{FuturesUnordered, StreamExt};
use h2::server::SendResponse;
use h2::{Reason, RecvStream};
use http::Version;
use tagway_config::Limits;
use tagway_wire::h2 as convert;
use tokio::time::timeout;

use super::multiplexing::{CONNECTION_WINDOW, STREAM_WINDOW, decoded_header_size, header_size};
use super::{LINGER_TIMEOUT, ListenerContext, STOP_GRACE_PERIOD};
use crate::http::{ClientConnection, IncomingRequest, serve as serve_request};
use crate::reply::ProxyError;
use crate::transport::{
    BufferedIo, CorkedIo, Http2Downstream, MAX_QUEUED, SignalWatch, Timer, discard_body,
};

/// `h2` charges up to 256 bytes for each small frame that it buffers, and closes the connection
/// past this total.
const SMALL_FRAME_BUDGET: usize = 8 << 20;
/// How many requests may run beyond the stream limit. A reset frees a client's stream at once, but
/// the request may be waiting for a guard or a connection, and notices only afterwards.
const MAX_ABANDONED_REQUESTS: usize = 150;
/// The connection is closed once this many streams were refused for exceeding that allowance.
const MAX_REFUSED_STREAMS: usize = 32;
/// How long a client with no request in flight has to acknowledge a GOAWAY.
const GOAWAY_TIMEOUT: Duration = Duration::from_secs(2);

/// One HTTP/2 connection and the requests that run on it.
struct Connection<'a> {
    client: &'a ClientConnection<'a>,
    limits: &'a Limits,
    h2: h2::server::Connection<CorkedIo, Bytes>,
    io: CorkedIo,
    requests: FuturesUnordered<BoxFuture<'a, ()>>,
    goaway: SignalWatch<'a>,
    stop_accepting: SignalWatch<'a>,
    timer: Timer,
    /// When the last request ended. `None` while a request is in flight.
    idle_since: Option<Instant>,
    has_had_request: bool,
    goaway_sent: Option<Instant>,
    refused_streams: usize,
}

/// Serves the connection until it closes. The future is boxed, so that HTTP/1 connections do not
/// carry its state.
pub fn serve<'a>(
    context: &'a ListenerContext,
    client: &'a ClientConnection<'a>,
    io: BufferedIo,
) -> BoxFuture<'a, ()> {
    Box::pin(async move {
        let (limits, io) = (&context.engine.config().limits, CorkedIo::new(io));
        let Ok(Some(h2)) = Box::pin(timeout(limits.header_timeout, handshake(&io, limits))).await
        else {
            return;
        };
        let mut connection = Connection {
            client,
            limits,
            h2,
            io,
            requests: FuturesUnordered::new(),
            goaway: context.goaway.watch(),
            stop_accepting: context.stop_accepting.watch(),
            timer: Timer::default(),
            idle_since: None,
            has_had_request: false,
            goaway_sent: None,
            refused_streams: 0,
        };
        poll_fn(|cx| connection.poll(cx)).await;
        // Dropping the connection makes the remaining requests fail, and they are recorded as
        // usual.
        drop(connection.h2);
        while connection.requests.next().await.is_some() {}
        if let Some(mut io) = connection.io.into_inner() {
            let limit = linger_timeout(&io, connection.idle_since, limits);
            Box::pin(io.linger(limit)).await;
        }
    })
}

/// How long to keep the socket open after the connection has ended.
///
/// The end of a large response may wait in the kernel for a long time. If the socket were closed,
/// the client's next WINDOW_UPDATE would reset the connection and destroy that data.
fn linger_timeout(io: &BufferedIo, idle_since: Option<Instant>, limits: &Limits) -> Duration {
    if io.bytes_written <= MAX_QUEUED as u64 {
        return LINGER_TIMEOUT;
    }
    let idle_time = idle_since.map_or(Duration::ZERO, |since| since.elapsed());
    LINGER_TIMEOUT.max(limits.write_timeout.saturating_sub(idle_time))
}

async fn handshake(
    io: &CorkedIo,
    limits: &Limits,
) -> Option<h2::server::Connection<CorkedIo, Bytes>> {
    let header_size = decoded_header_size(limits);
    let mut handshake = h2::server::Builder::new()
        .max_concurrent_streams(limits.http2_streams.get())
        .max_header_list_size(header_size.try_into().unwrap_or(u32::MAX))
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        // A browser may cancel all of a page's requests at once.
        .max_pending_accept_reset_streams(limits.http2_streams.get() as usize)
        .max_send_buffer_size(2 * MAX_QUEUED)
        .handshake(io.clone());
    poll_fn(|cx| {
        let connection = std::pin::Pin::new(&mut handshake).poll(cx);
        // A write error can be ignored, because the next read fails too.
        let _ = io.poll_uncork(cx);
        connection.map(Result::ok)
    })
    .await
}

impl Connection<'_> {
    /// Drives the requests and the connection. Ready once the connection should be closed.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            while let Poll::Ready(Some(())) = self.requests.poll_next_unpin(cx) {}
            let mut has_new_requests = false;
            // `poll_accept` also reads and writes the frames of every stream.
            while let Poll::Ready(accepted) = self.h2.poll_accept(cx) {
                let Some(Ok((request, responder))) = accepted else {
                    return Poll::Ready(());
                };
                self.start_request(request, responder, cx);
                has_new_requests = true;
            }
            if self.refused_streams >= MAX_REFUSED_STREAMS {
                tracing::debug!("an HTTP/2 client resets streams faster than they end");
                return Poll::Ready(());
            }
            if has_new_requests {
                continue;
            }
            if let Poll::Ready(Err(_)) = self.io.poll_uncork(cx) {
                return Poll::Ready(());
            }
            if let Some(sent) = self.goaway_sent {
                return self.poll_drained(sent, cx);
            }
            if !self.should_go_away(cx) {
                return Poll::Pending;
            }
            self.h2.graceful_shutdown();
            self.goaway_sent = Some(Instant::now());
        }
    }

    /// Adds a new stream's request to `requests`, or refuses the stream if too many are running.
    fn start_request(
        &mut self,
        request: http::Request<RecvStream>,
        mut responder: SendResponse<Bytes>,
        cx: &mut Context<'_>,
    ) {
        if self.requests.len() >= self.limits.http2_streams.get() as usize + MAX_ABANDONED_REQUESTS
        {
            self.refused_streams += 1;
            return responder.send_reset(Reason::REFUSED_STREAM);
        }
        self.has_had_request = true;
        self.idle_since = None;
        let (head, body) = request.into_parts();
        let mut incoming = read_request(head, body.is_end_stream(), header_size(self.limits));
        // A request that is already reset is not forwarded. Otherwise a client could keep instances
        // busy beyond its stream limit.
        if responder.poll_reset(cx).is_ready() {
            incoming.body = Err(ProxyError::CANCELLED);
        }
        let (client, mut stream) = (self.client, Http2Downstream::new(body, responder));
        self.requests.push(Box::pin(async move {
            serve_request(client, &mut stream, incoming, &mut Timer::default()).await;
            // Some clients drop a response if the reset of their upload comes right behind it.
            if stream.has_responded_early() {
                Box::pin(discard_body(&mut stream, LINGER_TIMEOUT)).await;
            }
        }));
    }

    /// Whether to send a GOAWAY, because of a shutdown or the idle timeout.
    fn should_go_away(&mut self, cx: &mut Context<'_>) -> bool {
        // A client that has only just connected gets to send a request first.
        if self.goaway.has_fired(cx) && self.has_had_request {
            return true;
        }
        let Some(idle_since) = self.idle_since() else {
            return false;
        };
        let mut limit = self.limits.idle_timeout;
        if self.stop_accepting.has_fired(cx) {
            limit = limit.min(STOP_GRACE_PERIOD);
        }
        self.timer.poll_until(idle_since + limit, cx).is_ready()
    }

    /// Ready once a client has stalled for too long after a GOAWAY. If the client cooperates, `h2`
    /// ends the connection first.
    fn poll_drained(&mut self, goaway_sent: Instant, cx: &mut Context<'_>) -> Poll<()> {
        let Some(idle_since) = self.idle_since() else {
            return Poll::Pending;
        };
        let mut deadline = idle_since.max(goaway_sent) + GOAWAY_TIMEOUT;
        // A response may still be queued after its request has ended.
        if self.h2.has_streams() || !self.io.is_flushed() {
            deadline = deadline.max(idle_since + self.limits.write_timeout);
        }
        self.timer.poll_until(deadline, cx)
    }

    /// When the connection became idle. `None` while a request is in flight.
    fn idle_since(&mut self) -> Option<Instant> {
        if !self.requests.is_empty() {
            return None;
        }
        Some(*self.idle_since.get_or_insert_with(Instant::now))
    }
}

/// Converts the head from `h2`'s types. `has_ended` means that the stream ended with the head.
fn read_request(
    head: http::request::Parts,
    has_ended: bool,
    header_size: usize,
) -> IncomingRequest {
    match convert::request_head(head, header_size) {
        Ok(head) => IncomingRequest {
            body: convert::body_length(&head.headers, has_ended).map_err(ProxyError::malformed),
            head,
        },
        Err(cause) => {
            let mut incoming = IncomingRequest::unreadable(ProxyError::malformed(cause));
            incoming.head.version = Version::HTTP_2;
            incoming
        }
    }
}
