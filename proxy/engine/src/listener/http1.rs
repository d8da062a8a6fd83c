//! Serves one HTTP/1 client connection.
//!
//! The loop reads a request head under the idle timeout, the header timeout and the size limit, and
//! passes it to `http::serve`. A head that cannot be read goes there too, with its error, so that
//! it gets a local reply and a log line like any other request.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tagway_wire::Error;

use super::limiter::RejectReason;
use super::{LINGER_TIMEOUT, ListenerContext, STOP_GRACE_PERIOD, http2};
use crate::http::{self, ClientConnection, IncomingRequest};
use crate::reply::ProxyError;
use crate::transport::{BufferedIo, Http1Downstream, Io, SignalWatch, Timer, discard_body};

/// The part of the HTTP/2 preface that looks like an HTTP/1 head (RFC 9113, section 3.4).
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\n";

/// The whole state of a connection between requests.
struct Connection<'a> {
    context: &'a ListenerContext,
    downstream: Http1Downstream,
    timer: Timer,
    stop_accepting: SignalWatch<'a>,
    /// True until the first head is read on a plain listener that allows h2c. Only a connection's
    /// first bytes may be the HTTP/2 preface, and over TLS only ALPN selects HTTP/2.
    may_be_http2: bool,
}

/// The limits and start times that apply while one request head is awaited.
struct HeadWait {
    idle_since: Instant,
    /// When the head's first byte arrived. The header timeout runs from then.
    first_byte_at: Option<Instant>,
    idle_timeout: Duration,
    header_timeout: Duration,
    header_size: usize,
}

/// The result of waiting for a request head.
enum NextOnConnection {
    Request(Box<IncomingRequest>),
    /// The client sent the HTTP/2 preface (h2c with prior knowledge).
    Http2,
    /// The client has left, or has been idle for too long.
    Close,
}

/// Serves requests one after another until the connection closes.
pub async fn serve(context: &ListenerContext, client: &ClientConnection<'_>, io: Box<dyn Io>) {
    let mut connection = Connection {
        context,
        downstream: Http1Downstream::new(BufferedIo::new(io)),
        timer: Timer::default(),
        stop_accepting: context.stop_accepting.watch(),
        may_be_http2: !context.listener.tls && context.engine.config().traffic.h2c,
    };
    loop {
        let mut wait = HeadWait::new(context);
        let incoming = match poll_fn(|cx| connection.poll_next(&mut wait, cx)).await {
            NextOnConnection::Request(incoming) => incoming,
            NextOnConnection::Http2 => {
                return http2::serve(context, client, connection.downstream.into_io()).await;
            }
            NextOnConnection::Close => return,
        };
        // Boxed, so that an idle connection does not carry a request's state.
        Box::pin(http::serve(
            client,
            &mut connection.downstream,
            *incoming,
            &mut connection.timer,
        ))
        .await;
        if !connection.downstream.is_reusable()
            && !Box::pin(connection.discard_body_or_close()).await
        {
            return;
        }
    }
}

impl HeadWait {
    fn new(context: &ListenerContext) -> Self {
        let routes = context.engine.routes.load();
        let limits = &routes.settings.config.limits;
        Self {
            idle_since: Instant::now(),
            first_byte_at: None,
            idle_timeout: limits.idle_timeout,
            header_timeout: limits.header_timeout,
            header_size: limits.header_size.try_into().unwrap_or(usize::MAX),
        }
    }
}

impl Connection<'_> {
    /// Reads until a whole head has arrived, the client closes, or a timeout expires.
    fn poll_next(&mut self, wait: &mut HeadWait, cx: &mut Context<'_>) -> Poll<NextOnConnection> {
        loop {
            if let Some(next) = self.parse(wait.header_size) {
                self.may_be_http2 = false;
                return Poll::Ready(next);
            }
            match self.downstream.io().poll_fill(cx) {
                Poll::Ready(Ok(0) | Err(_)) if self.downstream.io().input.is_empty() => {
                    return Poll::Ready(NextOnConnection::Close);
                }
                Poll::Ready(Ok(0) | Err(_)) => {
                    return Poll::Ready(self.reject(ProxyError::malformed(Error::Truncated), None));
                }
                Poll::Ready(Ok(_)) => {}
                Poll::Pending => break,
            }
        }
        // Part of a head has arrived, so the header timeout applies.
        if !self.downstream.io().input.is_empty() {
            let first_byte_at = *wait.first_byte_at.get_or_insert_with(Instant::now);
            ready!(
                self.timer
                    .poll_until(first_byte_at + wait.header_timeout, cx)
            );
            return Poll::Ready(
                self.reject(ProxyError::HEAD_TOO_SLOW, Some(RejectReason::HeaderTimeout)),
            );
        }
        // Nothing has arrived, so the idle timeout applies.
        if self.stop_accepting.has_fired(cx) {
            wait.idle_timeout = wait.idle_timeout.min(STOP_GRACE_PERIOD);
        }
        ready!(
            self.timer
                .poll_until(wait.idle_since + wait.idle_timeout, cx)
        );
        Poll::Ready(NextOnConnection::Close)
    }

    /// Parses the buffered input. Returns `None` if the head is not complete yet.
    fn parse(&mut self, header_size: usize) -> Option<NextOnConnection> {
        let input = &self.downstream.io().input;
        if input.is_empty() {
            return None;
        }
        if self.may_be_http2 && input.starts_with(HTTP2_PREFACE) {
            return Some(NextOnConnection::Http2);
        }
        match self.downstream.parse_head(header_size) {
            Ok(None) => None,
            Ok(Some(head)) => {
                let body = self.downstream.begin(&head).map_err(ProxyError::malformed);
                Some(NextOnConnection::Request(Box::new(IncomingRequest {
                    head,
                    body,
                })))
            }
            Err(cause) => {
                let reason = match cause {
                    Error::HeadTooLarge | Error::TooManyHeaders => Some(RejectReason::HeaderSize),
                    Error::NotHttp => Some(RejectReason::NotHttp),
                    _ => None,
                };
                Some(self.reject(ProxyError::malformed(cause), reason))
            }
        }
    }

    /// Turns an unreadable head into a request that gets `error` as its local reply.
    fn reject(&mut self, error: ProxyError, reason: Option<RejectReason>) -> NextOnConnection {
        if let Some(reason) = reason {
            self.context.limiter.count_rejection(reason);
        }
        self.downstream.begin_malformed();
        NextOnConnection::Request(Box::new(IncomingRequest::unreadable(error)))
    }

    /// Handles a connection that is not ready for another request after a response.
    ///
    /// Returns true if discarding the rest of the request body made the connection reusable.
    /// Otherwise closes the connection in a way that does not lose the response.
    async fn discard_body_or_close(&mut self) -> bool {
        let limits = &self.context.engine.config().limits;
        if !self.downstream.has_sent_response() {
            // A plain close, with no TLS alert, shows the client that its response was cut short.
            return false;
        }
        if self.downstream.keeps_alive() {
            discard_body(&mut self.downstream, limits.read_timeout).await;
            return self.downstream.is_reusable();
        }
        if self.downstream.may_send_more() {
            self.downstream.io().linger(LINGER_TIMEOUT).await;
        } else {
            self.downstream.io().close(LINGER_TIMEOUT).await;
        }
        false
    }
}
