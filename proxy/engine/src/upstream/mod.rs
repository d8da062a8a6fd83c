//! The upstream side: endpoints, load balancing, connections, ejection and retries.
//!
//! For one attempt, a [`Picker`] picks an [`Endpoint`] from a [`Pool`], the [`Connector`] provides
//! a connection, and a [`Lease`] reports the outcome. [`Attempts`] says whether a retry may follow.

mod addresses;
mod connection;
mod connector;
mod ejection;
mod endpoint;
mod idle;
mod pool;
mod probe;
mod retry;
mod sockets;

pub(crate) use connection::Upstream;
pub use connector::Connector;
pub(crate) use connector::{ConnectParams, connect_error};
pub use ejection::Outcome;
pub use endpoint::{EjectionRecord, Endpoint, EndpointKey, Lease};
pub(crate) use idle::PinnedConnections;
pub use pool::{Picker, Pool, WeightedEndpoint};
pub use probe::{GRPC_HEALTH, probe};
pub(crate) use retry::Delivery;
pub use retry::{Attempts, RetryBudget};
