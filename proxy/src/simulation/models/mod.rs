//! Models of Consul and Nomad, as a client of their HTTP APIs sees them.
//!
//! `tests/integration/contract` compiles this folder too, and runs the same steps on the models and
//! on the real servers. So nothing here refers to the rest of the crate.
//!
//! These behaviours follow the docs or the source alone, since a single Consul 1.7 or Nomad agent
//! cannot show them, or would take minutes to:
//! - Consul's streamed views, its followers that lag, `discovery_max_stale` and the loss of its leader;
//! - `X-Consul-Results-Filtered-By-ACLs`, and 429 as the answer past the limit on connections;
//! - the collection of tombstones, and the expiry of sessions and of Nomad's locks;
//! - the 30 s between Nomad's heartbeats, and when it closes a stream that it has refused.

pub mod api;
pub mod consul;
pub mod nomad;
