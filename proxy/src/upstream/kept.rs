//! The idle connections that the fast path keeps to one endpoint.
//!
//! The one used last is used next, so the rest grow old and are closed. One task watches them all,
//! and is woken only when one is due or has something to read. There are never more than the
//! endpoint has had requests at once.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, ReadBuf};

use super::Endpoint;
use crate::http::Link;

/// Closing this much late lets one look close many. None is handed out late.
const SLACK: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub(super) struct Kept(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    idle: Vec<Idle>,
    watcher: Watcher,
    retired: bool,
}

#[derive(Debug, Default)]
enum Watcher {
    #[default]
    None,
    Starting,
    Sleeping {
        waker: Waker,
        until: Instant,
    },
}

#[derive(Debug)]
struct Idle {
    link: Link,
    since: Instant,
    until: Instant,
}

impl Endpoint {
    /// The newest connection that has been idle for less than `idle_timeout`.
    pub fn take_kept(&self, idle_timeout: Duration, now: Instant) -> Option<Link> {
        loop {
            let is_fresh = |idle: &mut Idle| now < idle.until.min(idle.since + idle_timeout);
            let mut idle = self.kept.0.lock().idle.pop_if(is_fresh)?;
            if self.is_quiet(&mut idle, Waker::noop(), now) {
                return Some(idle.link);
            }
        }
    }

    pub fn keep(self: &Arc<Self>, link: Link, idle_timeout: Duration, now: Instant) {
        let mut idle = Idle {
            link,
            since: now,
            until: now + idle_timeout,
        };
        let mut state = self.kept.0.lock();
        match &state.watcher {
            _ if state.retired => return,
            Watcher::None => {
                state.watcher = Watcher::Starting;
                tokio::spawn(self.clone().watch_kept());
            }
            Watcher::Starting => {}
            Watcher::Sleeping { waker, until } => {
                if !self.is_quiet(&mut idle, waker, now) {
                    return;
                }
                if idle.until < *until {
                    waker.wake_by_ref();
                }
            }
        }
        state.idle.push(idle);
    }

    /// Ends once none is left.
    async fn watch_kept(self: Arc<Self>) {
        let mut alarm = pin!(tokio::time::sleep(Duration::ZERO));
        poll_fn(|context| {
            while let Some(next) = self.sweep(context.waker(), Instant::now()) {
                alarm.as_mut().reset((next + SLACK).into());
                ready!(alarm.as_mut().poll(context));
            }
            Poll::Ready(())
        })
        .await;
    }

    /// Closes the connections that are of no more use, and says when the next is due.
    fn sweep(&self, waker: &Waker, now: Instant) -> Option<Instant> {
        let mut state = self.kept.0.lock();
        let is_spent = |idle: &mut Idle| now >= idle.until || !self.is_quiet(idle, waker, now);
        let spent: Vec<_> = state.idle.extract_if(.., is_spent).collect();
        let next = state.idle.iter().map(|idle| idle.until).min();
        state.watcher = next.map_or(Watcher::None, |until| Watcher::Sleeping {
            waker: waker.clone(),
            until,
        });
        // Requests need not wait for the closing.
        drop(state);
        drop(spent);
        next
    }

    /// Anything to read, its end included, makes an idle connection useless. This asks Tokio, not
    /// the kernel, and has `waker` woken when there is.
    fn is_quiet(&self, idle: &mut Idle, waker: &Waker, now: Instant) -> bool {
        let (context, byte) = (&mut Context::from_waker(waker), &mut [0]);
        let stray = &mut ReadBuf::new(byte);
        let read = Pin::new(&mut idle.link).poll_read(context, stray);
        if read.is_ready() && stray.filled().is_empty() {
            (self.connections).closed_by_instance(idle.since, idle.until - idle.since, now);
        }
        read.is_pending()
    }
}

impl Kept {
    pub(super) fn retire(&self) {
        let mut state = self.0.lock();
        state.retired = true;
        let idle = std::mem::take(&mut state.idle);
        if let Watcher::Sleeping { waker, .. } = &state.watcher {
            waker.wake_by_ref();
        }
        drop(state);
        drop(idle);
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

    use super::*;

    const LONG: Duration = Duration::from_secs(600);

    /// Returns the instance's end.
    fn keep_one(endpoint: &Arc<Endpoint>, idle_timeout: Duration) -> DuplexStream {
        let (ours, theirs) = duplex(10);
        endpoint.keep(Box::new(ours), idle_timeout, Instant::now());
        theirs
    }

    async fn is_closed(mut theirs: DuplexStream) -> bool {
        theirs.read_u8().await.is_err()
    }

    #[tokio::test]
    async fn the_newest_sound_connection_is_taken() {
        let endpoint = Endpoint::sample(0);
        let [_old, mut new, mut talking, closed] = [(); 4].map(|()| keep_one(&endpoint, LONG));
        talking.write_u8(0).await.unwrap();
        drop(closed);
        let mut taken = endpoint.take_kept(LONG, Instant::now()).unwrap();
        taken.write_u8(7).await.unwrap();
        assert_eq!(new.read_u8().await.unwrap(), 7);
        assert!(endpoint.take_kept(LONG, Instant::now() + LONG).is_none());
        assert!(endpoint.take_kept(LONG, Instant::now()).is_some());
    }

    #[tokio::test]
    async fn one_that_is_due_before_the_others_is_closed_in_its_time() {
        let endpoint = Endpoint::sample(0);
        let _lasting = keep_one(&endpoint, LONG);
        tokio::task::yield_now().await;
        assert!(is_closed(keep_one(&endpoint, Duration::from_millis(1))).await);
        assert!(endpoint.take_kept(LONG, Instant::now()).is_some());
    }

    #[tokio::test]
    async fn an_instance_that_closes_early_shortens_the_idle_time() {
        let endpoint = Endpoint::sample(0);
        drop(keep_one(&endpoint, LONG));
        while endpoint.connections.idle_timeout(LONG, Instant::now()) == LONG {
            tokio::task::yield_now().await;
        }
        assert!(endpoint.kept.0.lock().idle.is_empty());
    }

    #[tokio::test]
    async fn a_retired_endpoint_keeps_none() {
        let endpoint = Endpoint::sample(0);
        let before = keep_one(&endpoint, LONG);
        endpoint.retire();
        assert!(is_closed(before).await && is_closed(keep_one(&endpoint, LONG)).await);
    }
}
