//! One client's HTTP/1 connection: reading each head under its limits, and the loop over its requests.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tagway_wire::Error;

use super::limiter::RejectReason;
use super::signal::SignalWatch;
use super::{LINGER, ListenerContext, STOP_GRACE, http2};
use crate::http::{self, ClientConnection, Incoming};
use crate::reply::ProxyError;
use crate::transport::{BufferedIo, Http1Downstream, Io, Timer, discard_body};

/// The part of the HTTP/2 preface that looks like an HTTP/1 head (RFC 9113, section 3.4).
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\n";

/// All that an idle connection holds.
struct Connection<'a> {
    context: &'a ListenerContext,
    downstream: Http1Downstream,
    timer: Timer,
    stop_accepting: SignalWatch<'a>,
    /// Only a connection's first bytes may be the HTTP/2 preface, and over TLS only ALPN chooses it.
    may_be_http2: bool,
}

/// The wait for one head.
struct Wait {
    idle_since: Instant,
    /// When the head's first byte came.
    began: Option<Instant>,
    idle_timeout: Duration,
    header_timeout: Duration,
    header_size: usize,
}

enum Next {
    Request(Box<Incoming>),
    Http2,
    /// The client has left, or has been idle for too long.
    Close,
}

pub async fn serve(context: &ListenerContext, client: &ClientConnection<'_>, io: Box<dyn Io>) {
    let mut connection = Connection {
        context,
        downstream: Http1Downstream::new(BufferedIo::new(io)),
        timer: Timer::default(),
        stop_accepting: context.stop_accepting.watch(),
        may_be_http2: !context.listener.tls && context.engine.config().traffic.h2c,
    };
    loop {
        let mut wait = Wait::new(context);
        let incoming = match poll_fn(|cx| connection.poll_next(&mut wait, cx)).await {
            Next::Request(incoming) => incoming,
            Next::Http2 => {
                return http2::serve(context, client, connection.downstream.into_io()).await;
            }
            Next::Close => return,
        };
        // Boxed, so that an idle connection does not carry a request's state.
        Box::pin(http::serve(
            client,
            &mut connection.downstream,
            *incoming,
            &mut connection.timer,
        ))
        .await;
        if !connection.downstream.is_reusable() && !Box::pin(connection.recover_or_close()).await {
            return;
        }
    }
}

impl Wait {
    fn new(context: &ListenerContext) -> Self {
        let routes = context.engine.routes.load();
        let limits = &routes.settings.config.limits;
        Self {
            idle_since: Instant::now(),
            began: None,
            idle_timeout: limits.idle_timeout,
            header_timeout: limits.header_timeout,
            header_size: limits.header_size.try_into().unwrap_or(usize::MAX),
        }
    }
}

impl Connection<'_> {
    fn poll_next(&mut self, wait: &mut Wait, cx: &mut Context<'_>) -> Poll<Next> {
        loop {
            if let Some(next) = self.parse(wait.header_size) {
                self.may_be_http2 = false;
                return Poll::Ready(next);
            }
            match self.downstream.io().poll_fill(cx) {
                Poll::Ready(Ok(0) | Err(_)) if self.downstream.io().input.is_empty() => {
                    return Poll::Ready(Next::Close);
                }
                Poll::Ready(Ok(0) | Err(_)) => {
                    return Poll::Ready(self.refuse(ProxyError::malformed(Error::Truncated), None));
                }
                Poll::Ready(Ok(_)) => {}
                Poll::Pending => break,
            }
        }
        if !self.downstream.io().input.is_empty() {
            let began = *wait.began.get_or_insert_with(Instant::now);
            ready!(self.timer.poll_until(began + wait.header_timeout, cx));
            return Poll::Ready(
                self.refuse(ProxyError::HEAD_TOO_SLOW, Some(RejectReason::HeaderTimeout)),
            );
        }
        if self.stop_accepting.has_fired(cx) {
            wait.idle_timeout = wait.idle_timeout.min(STOP_GRACE);
        }
        ready!(
            self.timer
                .poll_until(wait.idle_since + wait.idle_timeout, cx)
        );
        Poll::Ready(Next::Close)
    }

    /// `None` if more input is needed.
    fn parse(&mut self, header_size: usize) -> Option<Next> {
        let input = &self.downstream.io().input;
        if input.is_empty() {
            return None;
        }
        if self.may_be_http2 && input.starts_with(HTTP2_PREFACE) {
            return Some(Next::Http2);
        }
        match self.downstream.parse_head(header_size) {
            Ok(None) => None,
            Ok(Some(head)) => {
                let body = self.downstream.begin(&head).map_err(ProxyError::malformed);
                Some(Next::Request(Box::new(Incoming { head, body })))
            }
            Err(cause) => {
                let reason = match cause {
                    Error::HeadTooLarge | Error::TooManyHeaders => Some(RejectReason::HeaderSize),
                    Error::NotHttp => Some(RejectReason::NotHttp),
                    _ => None,
                };
                Some(self.refuse(ProxyError::malformed(cause), reason))
            }
        }
    }

    fn refuse(&mut self, error: ProxyError, reason: Option<RejectReason>) -> Next {
        if let Some(reason) = reason {
            self.context.limiter.count(reason);
        }
        self.downstream.begin_refusal();
        Next::Request(Box::new(Incoming::unreadable(error)))
    }

    /// After an exchange that did not leave the connection ready for another: reads the rest of the
    /// request if that makes it so, and returns true. Else closes it without losing the response.
    async fn recover_or_close(&mut self) -> bool {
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
            self.downstream.io().linger(LINGER).await;
        } else {
            self.downstream.io().close(LINGER).await;
        }
        false
    }
}
