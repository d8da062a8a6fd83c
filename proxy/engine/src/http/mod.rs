//! One HTTP request, whatever its version. `serve.rs` has the stages, and `relay.rs` moves the bytes.

mod body;
mod compress;
mod grpc;
mod https;
mod mirror;
mod outgoing;
mod record;
mod relay;
mod respond;
mod serve;
mod upgrade;
mod validate;

pub use serve::{ClientConnection, Incoming, serve};
