//! The real binary, against real Consul and real sockets. One test binary, so that it links once.

mod consul_access;
mod consul_health;
mod consul_policy;
mod consul_scale;
mod harness;
mod support;
