//! Why a request or an attempt failed.
//!
//! A [`Cause`] has the same words in the access log, the metrics, the admin API and the problems.

use std::fmt;

use parking_lot::Mutex;
use serde::{Serialize, Serializer};

/// Why a request or an attempt did not end with a complete, good response.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cause {
    // The instance failed.
    ConnectionRefused,
    Unreachable,
    ConnectTimeout,
    BadCertificate,
    /// Another member of the mesh answered at the instance's address.
    WrongIdentity,
    TlsFailed,
    ConnectionClosed,
    BadResponse,
    ResponseTimeout,
    /// The connection ended in the middle of the response's body.
    CutShort,
    /// The instance answered with this status of 500 or above.
    Status(u16),
    /// The instance ended a call with this `grpc-status`, which means a server error.
    GrpcStatus(u16),
    /// The client left after the instance had kept it waiting for a response head.
    ClientGaveUp,

    // tagway could not pass the request on.
    NoHealthyInstance,
    Overloaded,
    RouteShut,
    Loading,
    AuthServiceFailed,
    OutOfSockets,
    /// The instance had left, and the request outlasted its drain.
    DrainTimeout,
    Loop,
    Internal,

    // Neither tagway nor the instance is at fault.
    /// An operator has put the service into maintenance.
    Maintenance,
    NoRoute,
    BadRequest,
    Denied,
    ClientLeft,
    ClientNotReading,
    /// An event stream or a gRPC call went quiet, or reached its deadline.
    StreamTimeout,
}

impl Cause {
    /// Whether the request counts as an error, because tagway or an instance let its client down.
    pub fn is_error(self) -> bool {
        !matches!(
            self,
            Self::Maintenance
                | Self::NoRoute
                | Self::BadRequest
                | Self::Denied
                | Self::ClientLeft
                | Self::ClientNotReading
                | Self::StreamTimeout
        )
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ConnectionRefused => "connection refused",
            Self::Unreachable => "instance unreachable",
            Self::ConnectTimeout => "connect timeout",
            Self::BadCertificate => "untrusted certificate",
            Self::WrongIdentity => "wrong SPIFFE name",
            Self::TlsFailed => "TLS handshake failed",
            Self::ConnectionClosed => "connection closed",
            Self::BadResponse => "bad response",
            Self::ResponseTimeout => "response timeout",
            Self::CutShort => "response cut short",
            Self::Status(status) => return write!(f, "status {status}"),
            Self::GrpcStatus(status) => return write!(f, "gRPC status {status}"),
            Self::ClientGaveUp => "client timeout",
            Self::NoHealthyInstance => "no healthy instance",
            Self::Overloaded => "overloaded",
            Self::RouteShut => "route shut",
            Self::Loading => "routes loading",
            Self::AuthServiceFailed => "auth service failed",
            Self::OutOfSockets => "out of sockets",
            Self::DrainTimeout => "drain timeout",
            Self::Loop => "routing loop",
            Self::Internal => "internal error",
            Self::Maintenance => "maintenance",
            Self::NoRoute => "no route",
            Self::BadRequest => "bad request",
            Self::Denied => "request denied",
            Self::ClientLeft => "client left",
            Self::ClientNotReading => "client not reading",
            Self::StreamTimeout => "stream timeout",
        })
    }
}

impl Serialize for Cause {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A count for each cause that has occurred. Only a request that fails takes the lock.
#[derive(Debug, Default)]
pub struct CauseCounts(Mutex<Vec<(Cause, u64)>>);

impl CauseCounts {
    pub fn add(&self, cause: Cause) {
        let mut counts = self.0.lock();
        match counts.iter_mut().find(|(counted, _)| *counted == cause) {
            Some((_, count)) => *count += 1,
            None => counts.push((cause, 1)),
        }
    }

    pub fn read(&self) -> Vec<(Cause, u64)> {
        self.0.lock().clone()
    }

    /// Returns the counts, and starts again from zero.
    pub(super) fn take(&self) -> Vec<(Cause, u64)> {
        std::mem::take(&mut self.0.lock())
    }
}
