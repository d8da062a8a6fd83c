//! The connections to one endpoint that can take another request.
//!
//! Of HTTP/1 connections the one used last is used next, so the rest grow old and are closed. An HTTP/2
//! connection stays here while it is in use. One task watches them all, and is woken only when one is
//! due or has something to read.

mod pinned;

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::client::SendRequest;
use parking_lot::Mutex;

use super::Endpoint;
use super::connection::{Http1Connection, PoolKey};
use crate::transport::Timer;
pub use pinned::PinnedConnections;

/// Closing this much late lets one look close many. None is handed out late.
const SLACK: Duration = Duration::from_millis(50);
const SHORTEST_IDLE_TIMEOUT: Duration = Duration::from_millis(25);
const REMEMBER_IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// On one HTTP/2 connection, if the instance allows that many.
pub(super) const MAX_STREAMS: usize = 100;

#[derive(Default)]
pub(super) struct IdlePool {
    state: Mutex<State>,
    /// This lock is held while an HTTP/2 connection is dialled, so that a burst of requests shares one.
    /// It holds how many streams the last one allowed.
    pub dialling: tokio::sync::Mutex<Option<usize>>,
}

#[derive(Default)]
struct State {
    /// The newest comes last.
    http1: Vec<IdleConnection>,
    /// HTTP/1 connections that have an owner. They are apart so that other requests need not pass them.
    pinned: Vec<IdleConnection>,
    http2: Vec<SharedConnection>,
    watcher: Watcher,
    is_retired: bool,
    /// An idle time that is safe for an instance that was seen to close early, and when that was seen.
    observed_idle_timeout: Option<(Duration, Instant)>,
}

#[derive(Default)]
enum Watcher {
    #[default]
    None,
    Starting,
    Sleeping {
        waker: Waker,
        until: Instant,
    },
}

struct IdleConnection {
    connection: Box<Http1Connection>,
    since: Instant,
    until: Instant,
}

pub(super) struct SharedConnection {
    pub key: PoolKey,
    pub sender: SendRequest<Bytes>,
    /// Each open stream holds a clone.
    pub slots: Arc<()>,
    pub opened: Instant,
    pub last_used: Instant,
    pub idle_timeout: Duration,
}

impl SharedConnection {
    fn streams(&self) -> usize {
        Arc::strong_count(&self.slots) - 1
    }

    /// Whether it has failed, or the instance has sent a GOAWAY.
    fn is_closing(&mut self) -> bool {
        let cx = &mut Context::from_waker(Waker::noop());
        matches!(self.sender.poll_ready(cx), Poll::Ready(Err(_)))
    }
}

/// The endpoints that have idle connections, with the one that has had them longest first.
#[derive(Default)]
pub(super) struct IdleEndpoints(Mutex<BTreeMap<(Instant, u64), Arc<Endpoint>>>);

impl IdleEndpoints {
    /// Closes one idle connection, if there is any, to free its file.
    pub fn evict_one(&self) {
        let endpoints = self.0.lock();
        endpoints.values().any(|endpoint| endpoint.idle.evict_one());
    }
}

impl IdlePool {
    /// The newest connection that fits. One that `owner` has logged in comes first.
    pub fn take_http1(
        &self,
        key: &PoolKey,
        owner: Option<u64>,
        now: Instant,
    ) -> Option<Box<Http1Connection>> {
        let mut state = self.state.lock();
        let limit = state.idle_timeout(Duration::MAX, now);
        let fits = |idle: &IdleConnection| now < idle.until && idle.connection.key == *key;
        let is_own = |idle: &IdleConnection| idle.connection.owner == owner && fits(idle);
        let is_safe =
            |idle: &IdleConnection| fits(idle) && now.saturating_duration_since(idle.since) < limit;
        loop {
            let mut idle = match owner.and_then(|_| state.pinned.iter().position(is_own)) {
                Some(own) => state.pinned.remove(own),
                None => {
                    let newest = state.http1.iter().rposition(is_safe)?;
                    state.http1.remove(newest)
                }
            };
            if is_quiet(
                &mut idle,
                Waker::noop(),
                now,
                &mut state.observed_idle_timeout,
            ) {
                return Some(idle.connection);
            }
        }
    }

    /// A connection with room for a stream, and that stream's slot.
    pub fn take_http2(
        &self,
        key: &PoolKey,
        opened_after: Option<Instant>,
        now: Instant,
    ) -> Option<(SendRequest<Bytes>, Arc<()>)> {
        let mut state = self.state.lock();
        state.http2.retain_mut(|shared| !shared.is_closing());
        let shared = state.http2.iter_mut().find(|shared| {
            shared.key == *key
                && Some(shared.opened) > opened_after
                && shared.streams() < MAX_STREAMS.min(shared.sender.current_max_send_streams())
        })?;
        shared.last_used = now;
        Some((shared.sender.clone(), shared.slots.clone()))
    }

    /// The connection closes with its last stream.
    pub fn remove_http2(&self, slot: &Arc<()>) {
        self.state
            .lock()
            .http2
            .retain(|shared| !Arc::ptr_eq(&shared.slots, slot));
    }

    /// Closes idle connections now, and the others as they fall idle.
    pub fn retire(&self) {
        let mut state = self.state.lock();
        let retired = State {
            is_retired: true,
            ..State::default()
        };
        let old = std::mem::replace(&mut *state, retired);
        drop(state);
        if let Watcher::Sleeping { waker, .. } = &old.watcher {
            waker.wake_by_ref();
        }
    }

    /// Whether there was a connection to close.
    fn evict_one(&self) -> bool {
        let mut state = self.state.lock();
        if !state.http1.is_empty() {
            state.http1.remove(0);
        } else if let Some(unused) = state.http2.iter().position(|it| it.streams() == 0) {
            state.http2.remove(unused);
        } else if !state.pinned.is_empty() {
            state.pinned.remove(0);
        } else {
            return false;
        }
        true
    }

    /// Closes the connections that are of no more use, and says when the next is due.
    fn sweep(&self, waker: &Waker, now: Instant) -> Option<Instant> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let mut is_spent = |idle: &mut IdleConnection| {
            now >= idle.until || !is_quiet(idle, waker, now, &mut state.observed_idle_timeout)
        };
        let mut spent: Vec<_> = state.http1.extract_if(.., &mut is_spent).collect();
        spent.extend(state.pinned.extract_if(.., &mut is_spent));
        state.http2.retain_mut(|shared| {
            if shared.streams() > 0 {
                shared.last_used = now;
            }
            now < shared.last_used + shared.idle_timeout && !shared.is_closing()
        });
        let of_http1 = state
            .http1
            .iter()
            .chain(&state.pinned)
            .map(|idle| idle.until);
        let of_http2 = state.http2.iter().map(|it| it.last_used + it.idle_timeout);
        let next = of_http1.chain(of_http2).min();
        state.watcher = next.map_or(Watcher::None, |until| Watcher::Sleeping {
            waker: waker.clone(),
            until,
        });
        // Requests need not wait for the closing.
        drop(guard);
        drop(spent);
        next
    }
}

impl State {
    /// How long to keep an idle connection. We must be the first to close: a POST that crosses the
    /// instance's close on the wire cannot be sent again.
    fn idle_timeout(&self, configured: Duration, now: Instant) -> Duration {
        match self.observed_idle_timeout {
            Some((safe, seen)) if now < seen + REMEMBER_IDLE_TIMEOUT => safe.min(configured),
            _ => configured,
        }
    }

    /// Has the watcher look at `due` or before, and starts one if there is none.
    fn watch_until(&mut self, due: Instant, endpoint: &Arc<Endpoint>, all: &Arc<IdleEndpoints>) {
        match &self.watcher {
            Watcher::None => {
                self.watcher = Watcher::Starting;
                tokio::spawn(watch(endpoint.clone(), all.clone()));
            }
            Watcher::Sleeping { waker, until } if due < *until => waker.wake_by_ref(),
            Watcher::Sleeping { .. } | Watcher::Starting => {}
        }
    }
}

impl Endpoint {
    pub(super) fn put_http1(
        self: &Arc<Self>,
        connection: Box<Http1Connection>,
        mut idle_timeout: Duration,
        now: Instant,
        all: &Arc<IdleEndpoints>,
    ) {
        let state = &mut *self.idle.state.lock();
        if state.is_retired {
            return;
        }
        // Closing a connection early would end its login.
        if connection.owner.is_none() {
            idle_timeout = state.idle_timeout(idle_timeout, now);
        }
        let mut idle = IdleConnection {
            connection,
            since: now,
            until: now + idle_timeout,
        };
        if let Watcher::Sleeping { waker, .. } = &state.watcher
            && !is_quiet(&mut idle, waker, now, &mut state.observed_idle_timeout)
        {
            return;
        }
        state.watch_until(idle.until, self, all);
        match idle.connection.owner {
            Some(_) => state.pinned.push(idle),
            None => state.http1.push(idle),
        }
    }

    pub(super) fn put_http2(self: &Arc<Self>, shared: SharedConnection, all: &Arc<IdleEndpoints>) {
        let mut state = self.idle.state.lock();
        if !state.is_retired {
            state.watch_until(shared.last_used + shared.idle_timeout, self, all);
            state.http2.push(shared);
        }
    }
}

/// Ends once the endpoint's pool is empty.
async fn watch(endpoint: Arc<Endpoint>, all: Arc<IdleEndpoints>) {
    let key = (Instant::now(), endpoint.incarnation);
    all.0.lock().insert(key, endpoint.clone());
    let mut timer = Timer::default();
    poll_fn(|cx| {
        while let Some(next) = endpoint.idle.sweep(cx.waker(), Instant::now()) {
            ready!(timer.poll_until(next + SLACK, cx));
        }
        Poll::Ready(())
    })
    .await;
    all.0.lock().remove(&key);
}

/// Anything to read, its end included, makes an idle connection useless. This asks Tokio, not the
/// kernel, and has `waker` woken when there is. An early close shortens the `observed` idle timeout.
fn is_quiet(
    idle: &mut IdleConnection,
    waker: &Waker,
    now: Instant,
    observed: &mut Option<(Duration, Instant)>,
) -> bool {
    let is_shared = idle.connection.owner.is_none();
    let io = idle.connection.transport.io();
    // Tokio's budget would have a task that has done much see a closed socket as quiet.
    let read = std::pin::pin!(tokio::task::unconstrained(poll_fn(|cx| io.poll_fill(cx))));
    let read = read.poll(&mut Context::from_waker(waker));
    if matches!(read, Poll::Ready(Ok(0) | Err(_))) && is_shared {
        let lasted = now.saturating_duration_since(idle.since);
        if lasted < (idle.until - idle.since).mul_f32(0.75) {
            *observed = Some((SHORTEST_IDLE_TIMEOUT.max(lasted / 2), now));
        }
    }
    read.is_pending()
}

#[cfg(test)]
mod tests;
