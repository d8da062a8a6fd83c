//! tagway's control plane, and the program around it. Traffic itself is `tagway-engine`'s.
//!
//! To follow a catalog change, read `control/reconciler.rs`, then `control/model.rs`.
//! A module imports only those that are declared above it here, and a test holds that.

mod clock;

mod control;

mod rollout;

mod certs;

mod admin;

mod server;

mod cli;

#[cfg(test)]
mod simulation;

pub use cli::main;
#[doc(hidden)]
pub use control::Fixture;
