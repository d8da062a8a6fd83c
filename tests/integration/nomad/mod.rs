//! Against real Nomad.

mod agent;
mod deploys;
mod policy;
mod source;
