//! Against real Nomad.

mod access;
mod agent;
mod deploys;
mod front;
mod lag;
mod policy;
mod probes;
mod shipped;
mod source;
