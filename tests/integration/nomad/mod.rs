//! Against real Nomad.

mod access;
mod agent;
mod deploys;
mod policy;
mod shipped;
mod source;
