//! Against real Nomad.

mod agent;
mod policy;
