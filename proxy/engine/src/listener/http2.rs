//! One client's HTTP/2 connection.
//!
//! Its requests run in the connection's own task. They then contend for none of the library's locks,
//! and all that they write in one turn leaves together.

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

use super::signal::SignalWatch;
use super::{LINGER, ListenerContext, STOP_GRACE};
use crate::http::{ClientConnection, Incoming, serve as serve_request};
use crate::reply::ProxyError;
use crate::transport::{BufferedIo, CorkedIo, Http2Downstream, MAX_QUEUED, Timer, discard_body};

/// The protocol's 64 KiB would hold an upload to that much for each round trip.
const STREAM_WINDOW: u32 = 256 << 10;
/// Sixteen uploads to instances that do not read would hold up the others on their connection.
const CONNECTION_WINDOW: u32 = 16 * STREAM_WINDOW;
/// The library charges up to 256 bytes for each small frame that it holds, and past this ends the connection.
const SMALL_FRAME_BUDGET: usize = 8 << 20;
/// A reset frees one of the client's streams at once, but its request may be waiting for a guard or a
/// connection, and does not notice until then. So many such requests are allowed beyond the streams.
const MAX_ABANDONED_REQUESTS: usize = 150;
/// A connection is closed once it has had this many streams refused for that reason.
const MAX_REFUSED_STREAMS: usize = 32;
/// The library answers 431 by itself, and unrecorded, only past this many times `header_size`.
const HEADER_SIZE_LEEWAY: usize = 4;
/// For a client with no request under way to acknowledge a GOAWAY.
const GOAWAY_PATIENCE: Duration = Duration::from_secs(2);

struct Connection<'a> {
    client: &'a ClientConnection<'a>,
    limits: &'a Limits,
    h2: h2::server::Connection<CorkedIo, Bytes>,
    io: CorkedIo,
    requests: FuturesUnordered<BoxFuture<'a, ()>>,
    goaway: SignalWatch<'a>,
    stop_accepting: SignalWatch<'a>,
    timer: Timer,
    /// When the last request ended. `None` while any is under way.
    idle_since: Option<Instant>,
    has_had_request: bool,
    goaway_sent: Option<Instant>,
    refused_streams: usize,
}

/// Boxed, so that HTTP/1 connections do not carry its state.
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
        // The requests that are left now fail, and are recorded as any others are.
        drop(connection.h2);
        while connection.requests.next().await.is_some() {}
        if let Some(mut io) = connection.io.into_inner() {
            // The end of a large response may wait in the kernel for long. If the socket were closed, the
            // client's next WINDOW_UPDATE would reset the connection and destroy it.
            let mut linger = LINGER;
            if io.bytes_written > MAX_QUEUED as u64 {
                let idle = connection.idle_since.map(|since| since.elapsed());
                linger = linger.max(
                    limits
                        .write_timeout
                        .saturating_sub(idle.unwrap_or_default()),
                );
            }
            Box::pin(io.linger(linger)).await;
        }
    })
}

async fn handshake(
    io: &CorkedIo,
    limits: &Limits,
) -> Option<h2::server::Connection<CorkedIo, Bytes>> {
    let header_size = header_size(limits).saturating_mul(HEADER_SIZE_LEEWAY);
    let mut handshake = h2::server::Builder::new()
        .max_concurrent_streams(limits.http2_streams.get())
        .max_header_list_size(header_size.try_into().unwrap_or(u32::MAX))
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        // A page may cancel all its requests at once.
        .max_pending_accept_reset_streams(limits.http2_streams.get() as usize)
        .max_send_buffer_size(2 * MAX_QUEUED)
        .handshake(io.clone());
    poll_fn(|cx| {
        let connection = std::pin::Pin::new(&mut handshake).poll(cx);
        // After a failed write the next read fails too.
        let _ = io.poll_uncork(cx);
        connection.map(Result::ok)
    })
    .await
}

fn header_size(limits: &Limits) -> usize {
    limits.header_size.try_into().unwrap_or(usize::MAX)
}

impl Connection<'_> {
    /// Ready once the connection is to be closed.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            while let Poll::Ready(Some(())) = self.requests.poll_next_unpin(cx) {}
            let mut has_new_requests = false;
            // This also reads and writes the frames of every stream.
            while let Poll::Ready(accepted) = self.h2.poll_accept(cx) {
                let Some(Ok((request, responder))) = accepted else {
                    return Poll::Ready(());
                };
                self.start(request, responder, cx);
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

    fn start(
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
        // Forwarding it would let a client keep instances busy past its limit of streams.
        if responder.poll_reset(cx).is_ready() {
            incoming.body = Err(ProxyError::CANCELLED);
        }
        let (client, mut stream) = (self.client, Http2Downstream::new(body, responder));
        self.requests.push(Box::pin(async move {
            serve_request(client, &mut stream, incoming, &mut Timer::default()).await;
            // Some clients drop a response if the reset of their upload comes right behind it.
            if stream.is_answered_early() {
                Box::pin(discard_body(&mut stream, LINGER)).await;
            }
        }));
    }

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
            limit = limit.min(STOP_GRACE);
        }
        self.timer.poll_until(idle_since + limit, cx).is_ready()
    }

    /// After a GOAWAY the library ends the connection by itself, unless the client stalls.
    fn poll_drained(&mut self, goaway_sent: Instant, cx: &mut Context<'_>) -> Poll<()> {
        let Some(idle_since) = self.idle_since() else {
            return Poll::Pending;
        };
        let mut deadline = idle_since.max(goaway_sent) + GOAWAY_PATIENCE;
        // A response may still be queued after its request has ended.
        if self.h2.has_streams() || !self.io.is_flushed() {
            deadline = deadline.max(idle_since + self.limits.write_timeout);
        }
        self.timer.poll_until(deadline, cx)
    }

    fn idle_since(&mut self) -> Option<Instant> {
        let is_idle = self.requests.is_empty();
        is_idle.then(|| *self.idle_since.get_or_insert_with(Instant::now))
    }
}

fn read_request(head: http::request::Parts, has_ended: bool, header_size: usize) -> Incoming {
    match convert::request_head(head, header_size) {
        Ok(head) => Incoming {
            body: convert::body_length(&head.headers, has_ended).map_err(ProxyError::malformed),
            head,
        },
        Err(cause) => {
            let mut incoming = Incoming::unreadable(ProxyError::malformed(cause));
            incoming.head.version = Version::HTTP_2;
            incoming
        }
    }
}
