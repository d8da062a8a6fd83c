//! The control plane: from what the sources report to the one snapshot that requests read.

mod admin_port;
mod balance;
mod clash;
mod commands;
mod declarations;
mod drains;
mod fixture;
mod importers;
mod member;
mod model;
mod observer;
mod policy_store;
mod probes;
mod readings;
mod reconciler;
mod service;
mod snapshot;
mod targets;
#[cfg(test)]
pub mod tests;
mod trial;
mod users_files;

pub use admin_port::AdminPort;
pub use drains::Draining;
pub use fixture::Fixture;
pub use member::Member;
pub use model::Model;
pub use policy_store::PolicyStore;
pub use reconciler::Reconciler;
pub use snapshot::{Service, Snapshot, SnapshotStore};
pub use trial::{Trial, candidates, has_baseline, has_colors_of, mark, marks};
