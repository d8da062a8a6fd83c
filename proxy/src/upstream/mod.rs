//! Endpoints, pools and the choice of an instance. No I/O happens here.

mod endpoint;
mod pool;

pub use endpoint::{Endpoint, EndpointKey, Lease};
pub use pool::{Backend, Pool};
