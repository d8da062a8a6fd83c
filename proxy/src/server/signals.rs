//! Handles the signals that would otherwise end the process.
//!
//! SIGTERM and SIGINT are counted: the first starts a shutdown, and the second ends it at once.
//! SIGHUP is handled by the config reloader and the access log.

use tokio::signal::unix::{Signal, SignalKind, signal};

/// Makes a write past the file size limit fail as it does on a full disk. By default, the SIGXFSZ
/// that comes with that error ends the process.
pub fn survive_file_size_limit() -> std::io::Result<()> {
    // The handler stays for the life of the process.
    signal(SignalKind::from_raw(nix::libc::SIGXFSZ)).map(drop)
}

/// Counts the stop signals that the process has received.
pub struct StopSignals {
    terminate: Signal,
    /// SIGINT is Nomad's default stop signal outside Docker.
    interrupt: Signal,
    /// SIGQUIT only logs a hint. Other programs built on Pingora start an upgrade on it, so an
    /// operator may send it out of habit.
    quit: Signal,
    received: usize,
}

impl StopSignals {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            quit: signal(SignalKind::quit())?,
            received: 0,
        })
    }

    /// Waits until `count` stop signals have arrived since the start.
    pub async fn wait_for(&mut self, count: usize) {
        while self.received < count {
            tokio::select! {
                _ = self.terminate.recv() => self.received += 1,
                _ = self.interrupt.recv() => self.received += 1,
                _ = self.quit.recv() => {
                    tracing::warn!("SIGQUIT is ignored: `tagway run --upgrade` replaces this process");
                }
            }
        }
    }
}
