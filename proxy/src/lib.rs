//! tagway's control plane, admin API and command line. The `tagway-engine` crate serves the
//! traffic.
//!
//! To follow a start, read `server/start.rs`. To follow a catalog change, read
//! `control/mod.rs`, which lists the steps.
//! A module imports only the modules that are declared above it here, and a test enforces that.

mod clock;

mod control;

mod audit;

mod rollout;

mod certs;

mod monitor;

mod history;

mod replicas;

mod admin;

mod server;

mod cli;

#[cfg(test)]
mod simulation;

pub use cli::main;
#[doc(hidden)]
pub use control::Fixture;
