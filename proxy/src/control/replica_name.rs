//! The name under which this replica appears in the list of replicas and in the audit trail.

use std::net::{Ipv4Addr, SocketAddr};

/// The host's name with the port of the admin listener, as in `edge-1:9900`. A listener on one
/// particular address adds that, as in `edge-1/10.0.0.5:9900`, since others may share its port.
pub fn replica_name(admin: SocketAddr) -> String {
    let host = nix::unistd::gethostname().unwrap_or_default();
    let host = host.to_string_lossy();
    if admin.ip().is_unspecified() || admin.ip() == Ipv4Addr::LOCALHOST {
        format!("{host}:{}", admin.port())
    } else {
        format!("{host}/{admin}")
    }
}
