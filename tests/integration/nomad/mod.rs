//! Against real Nomad.

mod agent;
mod policy;
mod source;
