//! Tests that the simulation's models of Consul and Nomad match the real servers. Each test runs
//! one script on a model and on the real server, and compares the two transcripts.

mod consul;
#[allow(dead_code, unused_imports, reason = "the simulation uses the rest")]
#[path = "../../../proxy/src/simulation/models/mod.rs"]
mod models;
mod nomad;
mod transcript;
