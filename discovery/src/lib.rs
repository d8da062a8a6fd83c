//! Service discovery: which services exist, their instances and their traffic policy.
//!
//! Every source writes to one [`Feed`], and one consumer reads it with [`Feed::changes`].
//! A module imports only the modules that are declared above it, and always by their path.

#[cfg(test)]
mod testing;

// Plain data: instances, sources, selectors and policy keys.
mod model;

// Files in the state folder, and watches on files.
mod files;

// The client side of Consul's, Nomad's and Vault's HTTP APIs.
mod api;

// The DNS client. It is public only for the proxy's ACME client, and is not stable.
#[doc(hidden)]
pub mod dns;

// The client that reads and orders certificates in Vault.
mod vault;

// The map that sources write and the consumer reads.
mod feed;

// Records, locks and local policy.
mod store;

// Consul, Nomad, DNS SRV and the built-in registry.
mod sources;

pub use api::{ServerModel, SettingError};
pub use feed::{Changes, Feed, ListScope, ProblemReporter, SourceStatus, Usage, UseMarker};
pub use files::file_watch::{FileWatch, watch_file};
pub use model::{
    FailingCheck, Health, Instance, JobVersion, OwnChecks, POLICY_KEYS, Placement, PolicyKeys,
    Remote, Selector, Source, WriteError, short_id,
};
pub use model::{MeshPort, PolicyScope, PolicyVersions, SrvRecord};
pub use sources::consul::{Connect, ConnectCredentials, Denial, LeafStatus};
pub use sources::consul::{Consul, ConsulSettings, SelfRegistration};
pub use sources::nomad::{
    AllocationProgress, DeployProgress, DeployState, DeployTarget, GroupProgress, JobError,
    NomadJobs, SubmittedJob,
};
pub use sources::nomad::{Deployment, Nomad, NomadSettings};
pub use sources::prober::Prober;
pub use sources::registry::{Put, Registrations, Registry, RegistryError};
pub use sources::srv::DnsSrv;
pub use store::leftovers::remove_leftovers;
pub use store::local_policy::LocalPolicy;
pub use store::shared::{Lock, Record, SharedStore, StoreError, Version};
pub use vault::{Vault, VaultError, VaultPair};
