//! The helpers that the tests are built from. Everything here listens on loopback, and stops when
//! it is dropped.

#![allow(
    dead_code,
    unused_imports,
    reason = "the tests and the benchmarks each use a part"
)]

mod app;
mod backend;
mod browser;
mod certificates;
mod chat;
mod command;
mod consul;
mod fleet;
pub mod hashed_site;
mod http;
pub mod http3;
mod job;
mod knot;
mod launch;
mod load;
mod nginx;
mod nomad;
mod port;
mod process;
mod puppet;
mod relay;
mod service;
mod tagway;
mod traefik;
mod vault;
mod wait;
mod wire;

pub use app::{App, DELAY_HEADER, PostLog};
pub use backend::Backend;
pub use browser::{Browser, key};
pub use chat::Chat;
pub use command::{Outcome, run_tagway};
pub use consul::{Consul, ConsulOptions};
pub use fleet::Fleet;
pub use http::{Reply, Request, client, client_builder};
pub use job::{Job, Provider};
pub use knot::{Knot, TsigKey};
pub use launch::Launch;
pub use load::{Kind, Load, Tally};
pub use nginx::Nginx;
pub use nix::sys::signal::Signal;
pub use nomad::{Nomad, NomadOptions};
pub use port::Port;
pub use process::{Process, tool};
pub use puppet::{Breaker, Connection, Puppet};
pub use relay::Relay;
pub use service::Service;
pub use tagway::Tagway;
pub use traefik::Traefik;
pub use vault::Vault;
pub use wait::{eventually, eventually_eq, eventually_some, in_time};
pub use wire::Wire;
