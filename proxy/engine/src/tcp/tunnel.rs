//! Copies bytes both ways, for TCP routes and for upgraded HTTP connections such as WebSockets.
//!
//! One task drives both directions, and each direction buffers at most one read.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use crate::exchange::Exchange;
use crate::transport::{BufferedIo, Timer};

/// The state of copying in one direction.
#[derive(Default)]
pub(super) struct Direction {
    /// The source has closed its side.
    has_ended: bool,
    /// The close has been passed on.
    is_done: bool,
    /// The bytes copied since the metrics were last updated.
    pub bytes: u64,
}

impl Direction {
    /// Copies until the source closes, and shows each piece to `observe`. Reads only after
    /// everything read before has been written.
    pub fn poll_copy(
        &mut self,
        from: &mut BufferedIo,
        to: &mut BufferedIo,
        mut observe: impl FnMut(&[u8]),
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while !self.has_ended {
            observe(&from.input);
            self.bytes += from.input.len() as u64;
            to.output.push(std::mem::take(&mut from.input).freeze());
            ready!(to.poll_flush(cx))?;
            self.has_ended = ready!(from.poll_fill(cx))? == 0;
        }
        Poll::Ready(Ok(()))
    }

    /// Passes the source's close on, once `copied` says that the copy is complete.
    pub fn poll_pass_on_end(
        &mut self,
        copied: Poll<io::Result<()>>,
        to: &mut BufferedIo,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(copied)?;
        if !self.is_done {
            ready!(to.poll_shutdown(cx))?;
            self.is_done = true;
        }
        Poll::Ready(Ok(()))
    }
}

/// Expires when nothing has been written to either side for a time.
pub(super) struct IdleTimer {
    limit: Duration,
    timer: Timer,
    last_activity: Instant,
    written: u64,
}

impl IdleTimer {
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            timer: Timer::default(),
            last_activity: Instant::now(),
            written: 0,
        }
    }

    pub fn poll_expired(
        &mut self,
        client: &BufferedIo,
        instance: &BufferedIo,
        cx: &mut Context<'_>,
    ) -> Poll<io::Error> {
        let written = client.bytes_written + instance.bytes_written;
        if written != self.written {
            self.written = written;
            self.last_activity = Instant::now();
        }
        ready!(self.timer.poll_until(self.last_activity + self.limit, cx));
        Poll::Ready(io::ErrorKind::TimedOut.into())
    }
}

/// Moves the bytes that were copied since the last call into the metrics.
pub(super) fn count_bytes(
    exchange: &mut Exchange<'_>,
    to_upstream: &mut Direction,
    to_downstream: &mut Direction,
) {
    let bytes_in = std::mem::take(&mut to_upstream.bytes);
    let bytes_out = std::mem::take(&mut to_downstream.bytes);
    exchange.counters().bytes_in.add(bytes_in);
    exchange.counters().bytes_out.add(bytes_out);
    exchange.summary.tunnelled_in += bytes_in;
    exchange.summary.tunnelled_out += bytes_out;
}

/// Runs a tunnel, starting with whatever is already read or queued. A half-close is passed on. The
/// tunnel ends when both sides have closed, or when nothing has moved for `idle_timeout`.
pub async fn tunnel(
    exchange: &mut Exchange<'_>,
    client: &mut BufferedIo,
    instance: &mut BufferedIo,
    idle_timeout: Duration,
) -> io::Result<()> {
    let mut to_upstream = Direction::default();
    let mut to_downstream = Direction::default();
    let mut idle = IdleTimer::new(idle_timeout);
    poll_fn(|cx| {
        let sent = to_upstream.poll_copy(client, instance, |_| {}, cx);
        let sent = to_upstream.poll_pass_on_end(sent, instance, cx);
        let received = to_downstream.poll_copy(instance, client, |_| {}, cx);
        let received = to_downstream.poll_pass_on_end(received, client, cx);
        count_bytes(exchange, &mut to_upstream, &mut to_downstream);
        if let (Poll::Ready(()), Poll::Ready(())) = (sent?, received?) {
            return Poll::Ready(Ok(()));
        }
        // A cut at the end of a drain looks like a half-close, but must end both directions.
        if to_downstream.has_ended && exchange.endpoint().is_some_and(|it| it.sockets.is_cut()) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        idle.poll_expired(client, instance, cx).map(Err)
    })
    .await
}
