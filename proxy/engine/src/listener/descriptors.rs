//! Passes listening sockets to another process during an upgrade.
//!
//! The message format is Pingora's, which every release of tagway can read.

use std::net::TcpListener;
use std::os::fd::{AsRawFd, FromRawFd};

use anyhow::Context;
use pingora_core::server::Fds;

/// Sockets on their way between processes, each with its listener's name.
pub type NamedSockets = Vec<(String, TcpListener)>;

/// Sends the sockets to the process that waits on the Unix socket `inbox`. Blocks until that
/// process has them.
pub fn send(sockets: &NamedSockets, inbox: &str) -> anyhow::Result<()> {
    let mut table = Fds::new();
    for (name, socket) in sockets {
        table.add(name.clone(), socket.as_raw_fd());
    }
    table.send_to_sock(inbox)?;
    Ok(())
}

/// Receives sockets on the Unix socket `inbox`. Blocks for a few seconds at most.
pub fn receive(inbox: &str) -> anyhow::Result<NamedSockets> {
    let mut table = Fds::new();
    table.get_from_sock(inbox).context("no sockets came")?;
    let (names, descriptors) = table.serialize();
    #[expect(unsafe_code, reason = "Pingora gives the descriptors as numbers")]
    // SAFETY: the kernel has just opened each one for us, and `Fds` never closes them.
    let own = |descriptor| unsafe { TcpListener::from_raw_fd(descriptor) };
    let sockets = descriptors.into_iter().map(own);
    Ok(names.into_iter().zip(sockets).collect())
}
