//! The open connections to one endpoint.
//!
//! Pingora owns those of the general path, and cannot evict a peer from its pool. So we keep their descriptors and shut
//! the sockets down ourselves; Pingora then sees them end, and drops them. Those of the fast path are
//! listed to be counted and cut, but never as idle: `kept.rs` looks after that.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::socket::{Shutdown, shutdown};
use parking_lot::Mutex;

const SHORTEST_IDLE: Duration = Duration::from_millis(25);
const REMEMBER_IMPATIENCE: Duration = Duration::from_secs(600);

#[derive(Debug, Clone, Default)]
pub struct Connections(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    /// A descriptor leaves before it is closed, so none here can be somebody else's.
    open: HashMap<RawFd, Open>,
    opened: u64,
    retired: bool,
    /// An idle time that is safe for an instance seen to close early, and when that was seen.
    impatience: Option<(Duration, Instant)>,
}

#[derive(Debug)]
struct Open {
    serial: u64,
    users: u32,
    /// Since when it is idle, and for how long we meant to keep it.
    idle: Option<(Instant, Duration)>,
}

/// One request's use of a connection.
#[derive(Debug)]
pub struct InUse {
    connections: Connections,
    fd: RawFd,
    serial: u64,
    idle_timeout: Duration,
}

impl Connections {
    pub fn opened(&self, fd: RawFd) {
        let mut state = self.0.lock();
        state.opened += 1;
        let serial = state.opened;
        state.open.insert(
            fd,
            Open {
                serial,
                users: 0,
                idle: None,
            },
        );
    }

    pub fn count(&self) -> usize {
        self.0.lock().open.len()
    }

    /// Call this before the descriptor is closed.
    pub fn closing(&self, fd: RawFd, now: Instant) {
        let idle = self.0.lock().open.remove(&fd).and_then(|open| open.idle);
        if let Some((since, meant)) = idle {
            self.closed_by_instance(since, meant, now);
        }
    }

    /// For a connection that had been idle `since`, and that we `meant` to keep for so long.
    pub(super) fn closed_by_instance(&self, since: Instant, meant: Duration, now: Instant) {
        if now - since < meant.mul_f32(0.75) {
            self.0.lock().impatience = Some((SHORTEST_IDLE.max((now - since) / 2), now));
        }
    }

    /// How long to keep an idle connection. We must be the first to close: a POST that crosses the
    /// instance's close on the wire cannot be sent again.
    pub fn idle_timeout(&self, configured: Duration, now: Instant) -> Duration {
        match self.0.lock().impatience {
            Some((safe, seen)) if now < seen + REMEMBER_IMPATIENCE => safe.min(configured),
            _ => configured,
        }
    }

    /// `None` if we have just shut this connection down.
    pub(super) fn take(&self, fd: RawFd, idle_timeout: Duration) -> Option<InUse> {
        let mut state = self.0.lock();
        let open = state.open.get_mut(&fd)?;
        open.users += 1;
        open.idle = None;
        Some(InUse {
            connections: self.clone(),
            fd,
            serial: open.serial,
            idle_timeout,
        })
    }

    pub(super) fn retire(&self) {
        let mut state = self.0.lock();
        state.retired = true;
        state.close(|open| open.idle.is_some());
    }

    /// Closes every connection, whatever is on it.
    pub fn cut(&self) {
        self.0.lock().close(|_| true);
    }
}

impl State {
    fn close(&mut self, chosen: impl Fn(&Open) -> bool) {
        for (fd, _) in self.open.extract_if(|_, open| chosen(open)) {
            // It fails only if the peer has closed first.
            let _ = shutdown(fd, Shutdown::Both);
        }
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut state = self.connections.0.lock();
        let open = state.open.get_mut(&self.fd);
        if let Some(open) = open.filter(|open| open.serial == self.serial) {
            open.users -= 1;
            open.idle = (open.users == 0).then(|| (Instant::now(), self.idle_timeout));
        }
        if state.retired {
            state.close(|open| open.idle.is_some());
        }
    }
}
