//! Makes tagway a member of Consul Connect's mesh, for `--connect`.
//!
//! [`leaf`] hands the engine the certificates that Consul gives, and [`intentions`] reports the
//! services that tagway may not reach.

mod intentions;
mod leaf;

use std::sync::Arc;

use tagway_discovery::{Connect, ProblemReporter};
use tokio::task::JoinSet;

use super::Inventory;
use crate::control::SnapshotStore;

/// The problem of a leaf that is missing, or cannot be renewed.
pub const LEAF_PROBLEM: &str = "connect-leaf";
/// The problem of a service that intentions keep tagway from.
pub const DENIED_PROBLEM: &str = "connect-denied";

/// Adds the tasks of a member of the mesh to `tasks`.
pub fn start(
    connect: Connect,
    snapshots: Arc<SnapshotStore>,
    inventory: Arc<Inventory>,
    problems: ProblemReporter,
    tasks: &mut JoinSet<()>,
) {
    let mesh = snapshots.load().settings.upstream_tls.mesh.clone();
    let keeper = leaf::LeafKeeper::new(connect.clone(), mesh, inventory, problems.clone());
    tasks.spawn(keeper.run());
    tasks.spawn(intentions::report_denials(connect, snapshots, problems));
}
