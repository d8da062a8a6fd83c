//! A tunnel for a WebSocket, which ends with close frames when a drain must cut it.
//!
//! Bytes pass unchanged, as in any tunnel. The frames are followed only so that a close frame never
//! lands inside another frame.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::timeout;

use super::frames::{Frames, close_frame, masked_close_frame};
use super::tunnel::{Direction, IdleTimer, count_bytes, tunnel};
use crate::exchange::Exchange;
use crate::state::WebSockets;
use crate::transport::BufferedIo;

/// The client or the instance.
struct Peer<'a> {
    io: &'a mut BufferedIo,
    /// The copying of what this peer sends.
    sent: Direction,
    frames: Frames,
    make_close_frame: fn() -> Vec<u8>,
    state: State,
}

/// How far the closing of one peer's connection has come.
#[derive(Clone, Copy, PartialEq)]
enum State {
    /// The peer still gets the other one's frames.
    Open,
    /// A close frame is queued or sent, and the peer's own is awaited.
    Closing,
    /// Only what is queued remains to be written.
    Flushing,
    Closed,
}

/// Runs a WebSocket as [`tunnel`] would. It says "going away" to both peers when the instance's
/// drain or tagway's own runs out of time, and when an instance that is draining hangs up.
pub async fn websocket(
    exchange: &mut Exchange<'_>,
    client: &mut BufferedIo,
    instance: &mut BufferedIo,
    idle_timeout: Duration,
) -> io::Result<()> {
    let Some(endpoint) = exchange.endpoint().cloned() else {
        return tunnel(exchange, client, instance, idle_timeout).await;
    };
    let engine = exchange.engine;
    let _open = engine.websockets.open.token();
    instance.exempt_from_cut();
    let mut instance_drain_ended = endpoint.sockets.watch_cut();
    let mut own_drain_ended = engine.websockets.going_away.watch();
    let mut idle = IdleTimer::new(idle_timeout);
    let mut client = Peer::new(client, close_frame);
    let mut instance = Peer::new(instance, masked_close_frame);

    let must_go_away = poll_fn(|cx| -> Poll<io::Result<bool>> {
        if instance_drain_ended.has_fired(cx) || own_drain_ended.has_fired(cx) {
            return Poll::Ready(Ok(true));
        }
        let sent = client.poll_copy_to(&mut instance, cx);
        let received = instance.poll_copy_to(&mut client, cx);
        count_bytes(exchange, &mut client.sent, &mut instance.sent);
        let is_over = received.is_ready() || matches!(sent, Poll::Ready(Err(_)));
        if is_over && endpoint.is_draining() {
            return Poll::Ready(Ok(true));
        }
        let sent = client.sent.poll_pass_on_end(sent, instance.io, cx);
        let received = instance.sent.poll_pass_on_end(received, client.io, cx);
        if let (Poll::Ready(()), Poll::Ready(())) = (sent?, received?) {
            return Poll::Ready(Ok(false));
        }
        idle.poll_expired(client.io, instance.io, cx).map(Err)
    })
    .await?;
    if !must_go_away {
        return Ok(());
    }

    let closing = poll_fn(|cx| poll_go_away(&mut client, &mut instance, cx));
    let closed = timeout(WebSockets::CLOSE_TIMEOUT, closing).await;
    count_bytes(exchange, &mut client.sent, &mut instance.sent);
    Ok(closed?)
}

/// Closes both connections. Neither waits for the other, so a hung instance delays no client.
fn poll_go_away(client: &mut Peer<'_>, instance: &mut Peer<'_>, cx: &mut Context<'_>) -> Poll<()> {
    client.finish_relaying_to(instance, cx);
    instance.finish_relaying_to(client, cx);
    client.close(instance.state != State::Open, cx);
    instance.close(client.state != State::Open, cx);
    if client.state == State::Closed && instance.state == State::Closed {
        Poll::Ready(())
    } else {
        Poll::Pending
    }
}

impl<'a> Peer<'a> {
    fn new(io: &'a mut BufferedIo, make_close_frame: fn() -> Vec<u8>) -> Self {
        Self {
            io,
            sent: Direction::default(),
            frames: Frames::default(),
            make_close_frame,
            state: State::Open,
        }
    }

    fn poll_copy_to(&mut self, to: &mut Peer<'_>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let follow = |bytes: &[u8]| self.frames.follow(bytes);
        self.sent.poll_copy(self.io, to.io, follow, cx)
    }

    /// Relays the rest of the current frame, and queues a close frame behind it.
    fn finish_relaying_to(&mut self, to: &mut Peer<'_>, cx: &mut Context<'_>) {
        if to.state != State::Open {
            return;
        }
        match self.poll_finish_frame(to.io, cx) {
            Poll::Pending => {}
            // After half a frame, a close frame would be read as payload.
            Poll::Ready(Err(_)) => to.state = State::Flushing,
            Poll::Ready(Ok(())) => {
                if !self.frames.has_closed() {
                    to.io.output.push((to.make_close_frame)().into());
                }
                to.state = State::Closing;
            }
        }
    }

    fn poll_finish_frame(
        &mut self,
        to: &mut BufferedIo,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let length = self.frames.finish_frame(&self.io.input);
            to.output.push(self.io.input.split_to(length).freeze());
            self.sent.bytes += length as u64;
            if self.frames.is_at_boundary() {
                return Poll::Ready(Ok(()));
            }
            ready!(to.poll_flush(cx))?;
            if ready!(self.io.poll_fill(cx))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
        }
    }

    /// Takes this connection as far towards `Closed` as it can go now. Its input may be discarded
    /// only once the other peer has all that it will get.
    fn close(&mut self, may_discard: bool, cx: &mut Context<'_>) {
        let has_answered = may_discard && self.poll_discard_until_close(cx).is_ready();
        if self.state == State::Closing {
            let is_broken = matches!(self.io.poll_flush(cx), Poll::Ready(Err(_)));
            if has_answered || is_broken {
                self.state = State::Flushing;
            }
        }
        if self.state == State::Flushing && self.io.poll_shutdown(cx).is_ready() {
            self.state = State::Closed;
        }
    }

    /// Reads up to the peer's close frame. Closing with unread input would reset the connection,
    /// which can destroy the close frame that is on its way.
    fn poll_discard_until_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            self.frames.follow(&self.io.input);
            self.io.input.clear();
            if self.frames.has_closed() || ready!(self.io.poll_fill(cx))? == 0 {
                return Poll::Ready(Ok(()));
            }
        }
    }
}
