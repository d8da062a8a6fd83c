//! What happens to traffic.
//!
//! To follow a request, read `http/http1.rs` and `http/proxy.rs`, then `routing/`. To follow a catalog change, read
//! `control/reconciler.rs`, then `control/model.rs`.

mod acme;
mod admin;
mod cli;
mod control;
mod http;
mod rollout;
mod routing;
mod server;
mod tcp;
mod telemetry;
mod tls;
mod upstream;

pub use cli::main;
#[doc(hidden)]
pub use control::Fixture;
