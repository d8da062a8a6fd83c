//! The signals that stop tagway. SIGHUP belongs to the reloader.

use tokio::signal::unix::{Signal, SignalKind, signal};

/// Has a write past the limit on file size fail as it does on a full disk. By default the signal
/// that comes with that error ends the process.
pub fn survive_file_size_limit() -> std::io::Result<()> {
    // The handler stays for the life of the process.
    signal(SignalKind::from_raw(nix::libc::SIGXFSZ)).map(drop)
}

pub struct StopSignals {
    terminate: Signal,
    /// Nomad's default outside Docker.
    interrupt: Signal,
    /// Starts a hand-over in other programs built on Pingora, so it may come out of habit.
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

    /// Waits until `count` have come since the start.
    pub async fn reach(&mut self, count: usize) {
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
