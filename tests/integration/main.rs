//! The real binary, against real Consul and real sockets. One test binary, so that it links once.

mod admin;
mod chaos;
mod churn;
mod config;
mod consul_access;
mod consul_health;
mod consul_policy;
mod consul_scale;
mod datacenters;
mod draining;
mod ejection;
mod harness;
mod job_check;
mod limits;
mod nomad;
mod outages;
mod pools;
mod proxying;
mod refusals;
mod registry;
mod retries;
mod shutdown;
mod situations;
mod streaming;
mod support;
mod upgrade;
