//! The whole control plane of several replicas, against [`models`] of Consul and Nomad, in
//! simulated time. `docs/simulation.md` says how to run it.
//!
//! A seed picks a [`setup`]. The [`scenario`] then mixes [`deploys`], an [`operator`]'s writes and
//! [`faults`], while each [`replica`] takes [`traffic`]. The [`invariants`] judge what happens by
//! the [`fleet`] and the [`history`] of policy. [`lockstep`] moves all the clocks.

mod deploys;
mod faults;
mod fleet;
mod history;
mod invariants;
mod link;
mod lockstep;
mod models;
mod operator;
mod replica;
mod scenario;
mod seeds;
mod setup;
mod traffic;
mod world;
