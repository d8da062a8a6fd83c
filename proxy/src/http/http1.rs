//! One client's HTTP/1 connection: the loop over its requests, and the path that each takes.

use std::pin::{Pin, pin};
use std::time::Duration;

use bytes::BytesMut;
use futures::future::{FusedFuture, FutureExt};
use pingora_core::protocols::Stream;
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::l4::stream::Stream as Socket;
use pingora_core::server::ShutdownWatch;
use tokio::time::{Instant, Sleep, sleep};

use super::connection::{Connection, PARTING_GRACE, accepting_stopped};
use super::cork::Cork;
use super::fast::{self, Ending};
use super::gate::Reason;
use super::head::{self, HeadLimits, NoHead};
use super::headers::content_length;
use super::http2::PREFACE_HEAD;

impl Connection {
    pub(super) async fn serve_http1(&self, stream: Stream, stopped: &ShutdownWatch) {
        let mut stream: Stream = Box::new(Cork::new(stream));
        let mut may_be_http2 = self.published.load().config.traffic.h2c;
        let (mut alarm, mut stop) = (
            pin!(sleep(Duration::ZERO)),
            pin!(accepting_stopped(stopped).fuse()),
        );
        let reason = loop {
            let (limits, idle) = {
                let limits = &self.published.load().config.limits;
                (HeadLimits::from(limits), limits.idle_timeout)
            };
            let given_up = given_up(alarm.as_mut(), stop.as_mut(), idle);
            let head = match head::read(&mut stream, limits, given_up).await {
                Ok(head) => head,
                Err(NoHead::Absent) => return,
                Err(NoHead::TooSlow) => break Reason::HeaderTimeout,
                Err(NoHead::TooLarge) => break Reason::HeaderSize,
                Err(NoHead::NotHttp) => break Reason::NotHttp,
            };
            if std::mem::take(&mut may_be_http2) && head.starts_with(PREFACE_HEAD) {
                // Over TLS, only ALPN chooses HTTP/2.
                let Some(mut socket) = bare_socket(stream) else {
                    return;
                };
                socket.rewind(&head);
                return Box::pin(self.serve_http2(socket, stopped)).await;
            }
            // Boxed, so that an idle connection does not carry its size.
            match Box::pin(self.exchange(stream, head, stopped)).await {
                Some(reusable) => stream = reusable,
                None => return,
            }
        };
        self.gate.refuse(stream, reason).await;
    }

    /// `bytes` are a head, and what came with it. Gives the stream back if it can be used again.
    async fn exchange(
        &self,
        mut stream: Stream,
        bytes: BytesMut,
        stopped: &ShutdownWatch,
    ) -> Option<Stream> {
        let mut admitted = None;
        if self.published.load().config.traffic.fast_path {
            let mut session = self.session(stream, bytes.clone());
            // Then nothing more is read for it, and the general path can start over from `bytes`.
            if is_one_request(&mut session, bytes.len()).await
                && fast::may_take(session.req_header())
            {
                match fast::serve(&self.proxy, &mut session).await {
                    Ending::Answered => return Some(session.finish().await.ok()??.into_parts().0),
                    Ending::Failed => return None,
                    Ending::Unsuited(so_far) => admitted = Some(so_far),
                }
            }
            let ServerSession::H1(session) = session else {
                return None;
            };
            stream = session.into_inner();
        }
        let serving = (self.general).serve(self.session(stream, bytes), admitted, stopped);
        serving.await
    }

    fn session(&self, stream: Stream, head: BytesMut) -> ServerSession {
        let limits = &self.published.load().config.limits;
        let mut session = ServerSession::new_http1(stream);
        session.set_pipelined_prefix(head);
        session.set_read_timeout(Some(limits.read_timeout));
        session.set_write_timeout(Some(limits.write_timeout));
        session.set_total_drain_timeout(Some(limits.read_timeout));
        session
    }
}

/// Parses the head, and says whether it and its body are exactly `length` bytes.
async fn is_one_request(session: &mut ServerSession, length: usize) -> bool {
    let ServerSession::H1(session) = session else {
        return false;
    };
    let Ok(Some(of_head)) = session.read_request().await else {
        return false;
    };
    let of_body = content_length(&session.req_header().headers).unwrap_or(0);
    of_body.checked_add(of_head as u64) == Some(length as u64)
}

/// Ends the wait for a request: after the idle timeout, or soon after accepting has stopped.
/// The timer and the signal last as long as the connection, since setting them up takes locks.
async fn given_up(mut alarm: Pin<&mut Sleep>, stop: Pin<&mut impl FusedFuture>, idle: Duration) {
    let since = Instant::now();
    if !stop.is_terminated() {
        alarm.as_mut().reset(since + idle);
        tokio::select! {
            biased;
            () = alarm.as_mut() => return,
            _ = stop => {}
        }
    }
    alarm.as_mut().reset(since + idle.min(PARTING_GRACE));
    alarm.await;
}

fn bare_socket(stream: Stream) -> Option<Box<Socket>> {
    let inner = stream.into_any().downcast::<Cork>().ok()?.into_inner()?;
    inner.into_any().downcast().ok()
}
