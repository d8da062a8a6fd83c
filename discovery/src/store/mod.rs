//! Stores for what tagway itself writes: the records and locks that replicas share, and traffic
//! policy in the state folder. Consul's and Nomad's own stores are with their sources.

pub(crate) mod leftovers;
pub(crate) mod local_policy;
pub(crate) mod shared;
