//! The control plane turns what the sources report into the snapshot that requests are routed by.
//!
//! A catalog change, such as a new instance in Consul, takes this path:
//!
//! 1. [`reconciler`] receives it from the discovery feed, and hands it to the model.
//! 2. [`model`] stores it and marks the service dirty. `Model::rebuild` then runs steps 3 to 5.
//! 3. [`tag_cache`] parses the service's tags, unless it has seen the same ones before.
//! 4. [`service`] compiles the service. It classifies each [`instance`], merges their routes into
//!    [`declarations`], and builds the [`targets`]: the pools of a route, each with its share.
//!    The result is one *claim* for each route that the service wants.
//! 5. [`clash`] picks the winning claims on each of those routes, which go into the route table.
//! 6. [`reconciler`] publishes the new [`snapshot`], and starts or stops [`drains`] and [`probes`].
//!
//! Steps 2 to 5 do no I/O and read no clock. They call [`compat`] for Fabio's and Traefik's rules,
//! and [`rollout_run`] for the shares that a rollout sets.

mod admin_port;
mod assets;
mod clash;
mod compat;
mod declarations;
mod departures;
mod dependents;
mod drains;
mod fixture;
mod instance;
mod mesh;
mod model;
mod observer;
mod page_pool;
mod policy_problems;
mod policy_store;
mod probes;
mod reconciler;
mod redirected;
mod replica_name;
mod rollout_run;
mod service;
mod snapshot;
mod tag_cache;
mod targets;
#[cfg(test)]
pub mod tests;
mod users_files;

pub use admin_port::AdminPort;
pub use departures::{Departure, Departures};
pub use drains::DrainingInstance;
pub use fixture::Fixture;
pub use instance::ServiceInstance;
pub use model::Model;
pub use policy_store::{PolicyChange, PolicyStore};
pub use reconciler::Reconciler;
pub use replica_name::replica_name;
pub use rollout_run::{
    RolloutRun, StepCohorts, awaits_rollout, candidates, fingerprint, fingerprints, has_baseline,
    has_colors_of, has_failed_canary,
};
pub use snapshot::{Service, Snapshot, SnapshotStore, percent};
