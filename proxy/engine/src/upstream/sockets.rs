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

/// One endpoint's sockets. A socket is registered once when it opens, so requests pay nothing for
/// this.
#[derive(Debug, Default)]
pub struct Sockets(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    /// A descriptor is removed before it is closed, so none here can have been reused for another
    /// socket.
    open: HashSet<RawFd>,
    is_cut: bool,
}

impl Sockets {
    pub fn count(&self) -> usize {
        self.0.lock().open.len()
    }

    /// Shuts down every connection, whatever is in flight on it.
    pub fn cut(&self) {
        let mut state = self.0.lock();
        state.is_cut = true;
        for fd in state.open.drain() {
            // Shutdown fails only if the peer has closed first.
            let _ = shutdown(fd, Shutdown::Both);
        }
    }

    /// Whether `cut` was called. To a reader, a cut looks the same as the instance closing.
    pub fn is_cut(&self) -> bool {
        self.0.lock().is_cut
    }

    /// Adds a socket. The registration must be dropped before the socket is closed.
    pub(super) fn register(&self, fd: RawFd, file: CountedFile) -> SocketRegistration {
        self.0.lock().open.insert(fd);
        SocketRegistration {
            sockets: self.0.clone(),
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

impl Drop for SocketRegistration {
    fn drop(&mut self) {
        self.sockets.lock().open.remove(&self.fd);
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
