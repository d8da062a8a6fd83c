//! Instances: their live state, the choice between them, connections to them, and what follows when one fails.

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
pub(crate) use connector::Dial;
pub use ejection::Outcome;
pub use endpoint::{Endpoint, EndpointKey, Lease};
pub(crate) use idle::PinnedConnections;
pub use pool::{Picker, Pool, WeightedEndpoint};
pub use probe::{GRPC_HEALTH, probe};
pub(crate) use retry::Delivery;
pub use retry::{Attempts, RetryBudget};
