//! Tracks the open sockets to instances.
//!
//! [`Sockets`] lists those of one endpoint, so that the end of a drain can cut them. [`FileCount`]
//! counts those of all endpoints, for the limit on open files.

use std::collections::HashSet;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::sys::socket::{Shutdown, shutdown};
use parking_lot::Mutex;

use crate::transport::{Signal, SignalWatch, SocketGuard};

/// One endpoint's sockets. A socket is registered once when it opens, so requests pay nothing for
/// this.
#[derive(Debug, Default)]
pub struct Sockets {
    state: Arc<Mutex<State>>,
    cut: Signal,
}

#[derive(Debug, Default)]
struct State {
    /// A descriptor is removed before it is closed, so none here can have been reused for another
    /// socket.
    open: HashSet<RawFd>,
    /// The sockets of WebSockets, which must outlast a cut to send a close frame.
    exempt: HashSet<RawFd>,
    is_cut: bool,
}

impl Sockets {
    pub fn count(&self) -> usize {
        self.state.lock().open.len()
    }

    /// Shuts down every connection that is not exempt, whatever is in flight on it.
    pub fn cut(&self) {
        let mut state = self.state.lock();
        state.is_cut = true;
        let State { open, exempt, .. } = &mut *state;
        for fd in open.drain().filter(|fd| !exempt.contains(fd)) {
            // Shutdown fails only if the peer has closed first.
            let _ = shutdown(fd, Shutdown::Both);
        }
        self.cut.fire();
    }

    /// Lets the user of an exempt socket learn of the cut.
    pub(crate) fn watch_cut(&self) -> SignalWatch<'_> {
        self.cut.watch()
    }

    /// Whether `cut` was called. To a reader, a cut looks the same as the instance closing.
    pub fn is_cut(&self) -> bool {
        self.state.lock().is_cut
    }

    /// Adds a socket. The registration must be dropped before the socket is closed.
    pub(super) fn register(&self, fd: RawFd, file: CountedFile) -> SocketRegistration {
        self.state.lock().open.insert(fd);
        SocketRegistration {
            sockets: self.state.clone(),
            fd,
            _file: file,
        }
    }
}

/// Keeps a socket listed and counted until it is dropped.
pub(super) struct SocketRegistration {
    sockets: Arc<Mutex<State>>,
    fd: RawFd,
    _file: CountedFile,
}

impl SocketGuard for SocketRegistration {
    fn exempt_from_cut(&self) {
        self.sockets.lock().exempt.insert(self.fd);
    }
}

impl Drop for SocketRegistration {
    fn drop(&mut self) {
        let mut state = self.sockets.lock();
        state.open.remove(&self.fd);
        state.exempt.remove(&self.fd);
    }
}

/// How many sockets to instances are open or being opened, over all endpoints.
#[derive(Debug, Default)]
pub(super) struct FileCount(Arc<AtomicUsize>);

/// Counts one socket until it is dropped.
pub(super) struct CountedFile(Arc<AtomicUsize>);

impl FileCount {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn add_one(&self) -> CountedFile {
        self.0.fetch_add(1, Relaxed);
        CountedFile(self.0.clone())
    }
}

impl Drop for CountedFile {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
