//! Tests tagway against a real Nomad agent.

mod access;
mod agent;
mod deploys;
mod front;
mod instances;
mod lag;
mod policy;
mod probes;
mod production;
mod shipped;
mod source;
