//! Copies bytes both ways, for TCP routes and for upgraded HTTP connections such as WebSockets.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use crate::exchange::Exchange;
use crate::transport::{BufferedIo, Timer};

#[derive(Default)]
struct Direction {
    /// The source has closed its side.
    has_ended: bool,
    /// The close has been passed on.
    is_done: bool,
    /// Since the count was last taken.
    bytes: u64,
}

impl Direction {
    /// Reads only once all that was read before has been written.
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

/// Starts with whatever has been read or queued already. Passes a half-close on, and ends when both
/// sides have closed, or nothing has moved for `idle_timeout`.
pub async fn tunnel(
    exchange: &mut Exchange<'_>,
    client: &mut BufferedIo,
    instance: &mut BufferedIo,
    idle_timeout: Duration,
) -> io::Result<()> {
    let (mut inward, mut outward) = (Direction::default(), Direction::default());
    let (mut timer, mut last_moved, mut written) = (Timer::default(), Instant::now(), 0);
    poll_fn(|cx| {
        let sent = inward.poll_copy(client, instance, cx);
        let received = outward.poll_copy(instance, client, cx);
        let (bytes_in, bytes_out) = (
            std::mem::take(&mut inward.bytes),
            std::mem::take(&mut outward.bytes),
        );
        exchange.counters().bytes_in.add(bytes_in);
        exchange.counters().bytes_out.add(bytes_out);
        exchange.summary.tunnelled_in += bytes_in;
        exchange.summary.tunnelled_out += bytes_out;
        if let (Poll::Ready(()), Poll::Ready(())) = (sent?, received?) {
            return Poll::Ready(Ok(()));
        }
        // The cut at the end of a drain reads like a half-close.
        if outward.has_ended && exchange.instance().is_some_and(|it| it.sockets.is_cut()) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        if written != client.bytes_written + instance.bytes_written {
            written = client.bytes_written + instance.bytes_written;
            last_moved = Instant::now();
        }
        ready!(timer.poll_until(last_moved + idle_timeout, cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    })
    .await
}
