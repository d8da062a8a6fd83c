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
struct Direction {
    /// The source has closed its side.
    has_ended: bool,
    /// The close has been passed on.
    is_done: bool,
    /// The bytes copied since the metrics were last updated.
    bytes: u64,
}

impl Direction {
    /// Copies until the source closes. Reads only after everything read before has been written.
    fn poll_copy(
        &mut self,
        from: &mut BufferedIo,
        to: &mut BufferedIo,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while !self.has_ended {
            self.bytes += from.input.len() as u64;
            to.output.push(std::mem::take(&mut from.input).freeze());
            ready!(to.poll_flush(cx))?;
            self.has_ended = ready!(from.poll_fill(cx))? == 0;
        }
        if !self.is_done {
            ready!(to.poll_shutdown(cx))?;
            self.is_done = true;
        }
        Poll::Ready(Ok(()))
    }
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
    let mut timer = Timer::default();
    let mut last_activity = Instant::now();
    let mut written = 0;
    poll_fn(|cx| {
        let sent = to_upstream.poll_copy(client, instance, cx);
        let received = to_downstream.poll_copy(instance, client, cx);
        let bytes_in = std::mem::take(&mut to_upstream.bytes);
        let bytes_out = std::mem::take(&mut to_downstream.bytes);
        exchange.counters().bytes_in.add(bytes_in);
        exchange.counters().bytes_out.add(bytes_out);
        exchange.summary.tunnelled_in += bytes_in;
        exchange.summary.tunnelled_out += bytes_out;
        if let (Poll::Ready(()), Poll::Ready(())) = (sent?, received?) {
            return Poll::Ready(Ok(()));
        }
        // A cut at the end of a drain looks like a half-close, but must end both directions.
        if to_downstream.has_ended && exchange.endpoint().is_some_and(|it| it.sockets.is_cut()) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        if written != client.bytes_written + instance.bytes_written {
            written = client.bytes_written + instance.bytes_written;
            last_activity = Instant::now();
        }
        ready!(timer.poll_until(last_activity + idle_timeout, cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    })
    .await
}
