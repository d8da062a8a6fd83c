//! Handles one HTTP request, whatever its HTTP version.
//!
//! Start with `serve.rs`, which runs the stages in order. `relay/` moves the bytes of one attempt,
//! and each other file is one step that those two call.

mod assets;
mod body;
mod built_in;
mod compress;
mod error_page;
mod errors;
mod fabio;
mod grpc;
mod grpc_web;
mod https;
mod mirror;
mod outgoing;
mod record;
mod relay;
mod respond;
mod serve;
mod sniff;
mod subrequest;
mod trace;
mod upgrade;
mod validate;

pub use serve::{ClientConnection, IncomingRequest, serve};
