//! What exists: services, their instances and their traffic policy.
//!
//! Sources write to one [`Feed`]; one consumer reads it with [`Feed::changes`].

mod backoff;
mod cause;
mod consul;
mod endpoint;
mod feed;
mod file_watch;
mod freshness;
mod instance;
mod leftovers;
mod local_policy;
mod nomad;
mod policy;
mod prober;
mod registry;
mod resolver;
mod selector;
mod shared;
mod source;
mod state_file;
#[cfg(test)]
mod testing;
mod usage;

pub use consul::{Consul, ConsulSettings, SelfRegistration};
pub use endpoint::{ServerModel, SettingError};
pub use feed::{Changes, Feed, ProblemReporter, SourceStatus};
pub use file_watch::{FileWatch, watch_file};
pub use freshness::ListScope;
pub use instance::{Health, Instance, OwnChecks, Placement};
pub use leftovers::remove_leftovers;
pub use local_policy::LocalPolicy;
pub use nomad::{Deployment, Nomad, NomadSettings};
pub use policy::{POLICY_KEYS, PolicyKeys, WriteError};
pub use prober::Prober;
pub use registry::{Put, Registrations, Registry, RegistryError};
pub use selector::Selector;
pub use shared::{Lock, Record, SharedStore, StoreError, Version};
pub use source::{Remote, Source};
pub use usage::{Usage, UseMarker};
