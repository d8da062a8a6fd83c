//! Endpoints, pools, the choice of an instance, and what follows when one fails.
//! Every decision here is handed the time and the random source.

mod connections;
mod ejection;
mod endpoint;
mod kept;
mod pool;
mod retry;

pub use connections::Connections;
pub use ejection::Outcome;
pub use endpoint::{Endpoint, EndpointKey, Lease};
pub use pool::{Backend, Picker, Pool};
pub use retry::{Attempts, Failure, RetryBudget};
