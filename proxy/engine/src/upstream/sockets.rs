//! The open sockets to instances: those of one endpoint, which a drain may cut, and the count of all.

use std::collections::HashSet;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::sys::socket::{Shutdown, shutdown};
use parking_lot::Mutex;

/// One endpoint's sockets. They are listed once for each connection, so the cut costs a request nothing.
#[derive(Debug, Default)]
pub struct Sockets(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    /// A descriptor leaves before it is closed, so none here can be somebody else's.
    open: HashSet<RawFd>,
    is_cut: bool,
}

impl Sockets {
    pub fn count(&self) -> usize {
        self.0.lock().open.len()
    }

    /// Ends every connection, whatever is on it.
    pub fn cut(&self) {
        let mut state = self.0.lock();
        state.is_cut = true;
        for fd in state.open.drain() {
            // It fails only if the peer has closed first.
            let _ = shutdown(fd, Shutdown::Both);
        }
    }

    /// To a reader, the cut looks like the instance closing. This tells the two apart.
    pub fn is_cut(&self) -> bool {
        self.0.lock().is_cut
    }

    /// The listing must be dropped before the socket is closed.
    pub(super) fn list(&self, fd: RawFd, file: CountedFile) -> Listing {
        self.0.lock().open.insert(fd);
        Listing {
            sockets: self.0.clone(),
            fd,
            _file: file,
        }
    }
}

pub(super) struct Listing {
    sockets: Arc<Mutex<State>>,
    fd: RawFd,
    _file: CountedFile,
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.sockets.lock().open.remove(&self.fd);
    }
}

/// How many sockets to instances are open or being opened, over all endpoints.
#[derive(Debug, Default)]
pub(super) struct FileCount(Arc<AtomicUsize>);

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
