//! The connection pool of one endpoint.
//!
//! HTTP/1 connections are reused newest first, so that spare ones reach their idle timeout and
//! close. An HTTP/2 connection stays in the pool while streams share it. One sweeper task per
//! endpoint closes old connections, and wakes only when one expires or becomes readable.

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

/// The sweeper runs this much late, so that one sweep closes many connections. An expired
/// connection is never handed out.
const SWEEP_DELAY: Duration = Duration::from_millis(50);
const MIN_IDLE_TIMEOUT: Duration = Duration::from_millis(25);
/// How long an observed idle timeout is remembered.
const OBSERVED_TIMEOUT_TTL: Duration = Duration::from_secs(600);
/// The most streams on one HTTP/2 connection, if the instance allows that many.
pub(super) const MAX_STREAMS: usize = 100;

/// The connections to one endpoint that can take another request.
#[derive(Default)]
pub(super) struct IdlePool {
    state: Mutex<State>,
    /// Held while an HTTP/2 connection is opened, so that a burst of requests shares one. The value
    /// is the stream limit of the last connection.
    pub http2_connect_lock: tokio::sync::Mutex<Option<usize>>,
}

#[derive(Default)]
struct State {
    /// Idle HTTP/1 connections, with the newest last.
    http1: Vec<IdleConnection>,
    /// Idle HTTP/1 connections that are pinned to a client. They are kept apart so that other
    /// requests need not scan them.
    pinned: Vec<IdleConnection>,
    http2: Vec<SharedConnection>,
    sweeper: Sweeper,
    is_retired: bool,
    /// A safe idle timeout for an instance that was seen to close connections early, and when that
    /// was seen.
    observed_idle_timeout: Option<(Duration, Instant)>,
}

/// The state of the task that closes old connections.
#[derive(Default)]
enum Sweeper {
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

/// An HTTP/2 connection, which many requests use at once.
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

    /// Whether the connection has failed, or the instance has sent a GOAWAY.
    fn is_closing(&mut self) -> bool {
        let cx = &mut Context::from_waker(Waker::noop());
        matches!(self.sender.poll_ready(cx), Poll::Ready(Err(_)))
    }
}

/// The endpoints that have idle connections, starting with the one that has had them longest.
#[derive(Default)]
pub(super) struct IdleEndpoints(Mutex<BTreeMap<(Instant, u64), Arc<Endpoint>>>);

impl IdleEndpoints {
    /// Closes one idle connection, if there is any, to free its file descriptor.
    pub fn evict_one(&self) {
        let endpoints = self.0.lock();
        endpoints.values().any(|endpoint| endpoint.idle.evict_one());
    }
}

impl IdlePool {
    /// Takes the newest connection that matches `key`. A connection that is pinned to `owner` is
    /// preferred.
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

    /// Finds a connection with room for another stream. Returns its sender and the new stream's
    /// slot.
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

    /// Removes a connection from the pool. It closes when its last stream ends.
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
        if let Sweeper::Sleeping { waker, .. } = &old.sweeper {
            waker.wake_by_ref();
        }
    }

    pub fn is_retired(&self) -> bool {
        self.state.lock().is_retired
    }

    /// Returns whether there was a connection to close.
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

    /// Closes the connections that have expired or become unusable. Returns when the next one
    /// expires.
    fn sweep(&self, waker: &Waker, now: Instant) -> Option<Instant> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let mut is_unusable = |idle: &mut IdleConnection| {
            now >= idle.until || !is_quiet(idle, waker, now, &mut state.observed_idle_timeout)
        };
        let mut unusable: Vec<_> = state.http1.extract_if(.., &mut is_unusable).collect();
        unusable.extend(state.pinned.extract_if(.., &mut is_unusable));
        state.http2.retain_mut(|shared| {
            if shared.streams() > 0 {
                shared.last_used = now;
            }
            now < shared.last_used + shared.idle_timeout && !shared.is_closing()
        });
        let http1_deadlines = state
            .http1
            .iter()
            .chain(&state.pinned)
            .map(|idle| idle.until);
        let http2_deadlines = state.http2.iter().map(|it| it.last_used + it.idle_timeout);
        let next = http1_deadlines.chain(http2_deadlines).min();
        state.sweeper = next.map_or(Sweeper::None, |until| Sweeper::Sleeping {
            waker: waker.clone(),
            until,
        });
        // Close the connections outside the lock, so that requests do not wait for that.
        drop(guard);
        drop(unusable);
        next
    }
}

impl State {
    /// How long to keep an idle connection. tagway must close before the instance does, because a
    /// POST that crosses the instance's close on the wire cannot be retried.
    fn idle_timeout(&self, configured: Duration, now: Instant) -> Duration {
        match self.observed_idle_timeout {
            Some((safe, seen)) if now < seen + OBSERVED_TIMEOUT_TTL => safe.min(configured),
            _ => configured,
        }
    }

    /// Makes sure that a sweep happens by `due`, and starts the sweeper if it is not running.
    fn schedule_sweep(
        &mut self,
        due: Instant,
        endpoint: &Arc<Endpoint>,
        idle_endpoints: &Arc<IdleEndpoints>,
    ) {
        match &self.sweeper {
            Sweeper::None => {
                self.sweeper = Sweeper::Starting;
                tokio::spawn(run_sweeper(endpoint.clone(), idle_endpoints.clone()));
            }
            Sweeper::Sleeping { waker, until } if due < *until => waker.wake_by_ref(),
            Sweeper::Sleeping { .. } | Sweeper::Starting => {}
        }
    }
}

impl Endpoint {
    /// Returns an HTTP/1 connection to the pool.
    pub(super) fn put_http1(
        self: &Arc<Self>,
        connection: Box<Http1Connection>,
        mut idle_timeout: Duration,
        now: Instant,
        idle_endpoints: &Arc<IdleEndpoints>,
    ) {
        let state = &mut *self.idle.state.lock();
        if state.is_retired {
            return;
        }
        // A pinned connection keeps its full timeout, because closing it would end the client's
        // authentication.
        if connection.owner.is_none() {
            idle_timeout = state.idle_timeout(idle_timeout, now);
        }
        let mut idle = IdleConnection {
            connection,
            since: now,
            until: now + idle_timeout,
        };
        if let Sweeper::Sleeping { waker, .. } = &state.sweeper
            && !is_quiet(&mut idle, waker, now, &mut state.observed_idle_timeout)
        {
            return;
        }
        state.schedule_sweep(idle.until, self, idle_endpoints);
        match idle.connection.owner {
            Some(_) => state.pinned.push(idle),
            None => state.http1.push(idle),
        }
    }

    pub(super) fn put_http2(
        self: &Arc<Self>,
        shared: SharedConnection,
        idle_endpoints: &Arc<IdleEndpoints>,
    ) {
        let mut state = self.idle.state.lock();
        if !state.is_retired {
            state.schedule_sweep(shared.last_used + shared.idle_timeout, self, idle_endpoints);
            state.http2.push(shared);
        }
    }
}

/// The sweeper task of one endpoint. It ends once the endpoint's pool is empty.
async fn run_sweeper(endpoint: Arc<Endpoint>, idle_endpoints: Arc<IdleEndpoints>) {
    let key = (Instant::now(), endpoint.incarnation);
    idle_endpoints.0.lock().insert(key, endpoint.clone());
    let mut timer = Timer::default();
    poll_fn(|cx| {
        while let Some(next) = endpoint.idle.sweep(cx.waker(), Instant::now()) {
            ready!(timer.poll_until(next + SWEEP_DELAY, cx));
        }
        Poll::Ready(())
    })
    .await;
    idle_endpoints.0.lock().remove(&key);
}

/// Whether an idle connection has nothing to read. Any data, or a close, makes it unusable.
///
/// This checks Tokio's readiness and needs no system call, and `waker` is woken when the connection
/// becomes readable. An early close shortens the `observed` idle timeout.
fn is_quiet(
    idle: &mut IdleConnection,
    waker: &Waker,
    now: Instant,
    observed: &mut Option<(Duration, Instant)>,
) -> bool {
    let is_shared = idle.connection.owner.is_none();
    let io = idle.connection.transport.io();
    // Without `unconstrained`, a task that has used up its Tokio budget would see a closed socket
    // as quiet.
    let read = std::pin::pin!(tokio::task::unconstrained(poll_fn(|cx| io.poll_fill(cx))));
    let read = read.poll(&mut Context::from_waker(waker));
    if matches!(read, Poll::Ready(Ok(0) | Err(_))) && is_shared {
        let lasted = now.saturating_duration_since(idle.since);
        if lasted < (idle.until - idle.since).mul_f32(0.75) {
            *observed = Some((MIN_IDLE_TIMEOUT.max(lasted / 2), now));
        }
    }
    read.is_pending()
}

#[cfg(test)]
mod tests;
