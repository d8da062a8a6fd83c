//! What exists: services, their instances and their traffic policy.
//!
//! Sources write to one [`Feed`]; one consumer reads it with [`Feed::changes`].

mod backoff;
mod consul;
mod feed;
mod instance;
mod policy;
mod selector;
mod usage;

pub use consul::{Consul, ConsulError, ConsulSettings};
pub use feed::{Changes, Feed, SourceStatus};
pub use instance::{Health, Instance, Source};
pub use policy::{POLICY_KEYS, PolicyKeys, WriteError};
pub use selector::Selector;
pub use usage::{Usage, UseMarker};
