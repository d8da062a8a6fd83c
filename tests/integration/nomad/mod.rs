//! Against real Nomad.

mod agent;
