//! The sources of instances. Each runs its own tasks, and publishes a service's whole instance
//! list to the feed. A source that fails publishes nothing, so the last good state stands.

mod check;
pub(crate) mod consul;
pub(crate) mod nomad;
pub(crate) mod prober;
pub(crate) mod registry;
pub(crate) mod srv;
