//! The real binary, against real Consul and real sockets. One test binary, so that it links once.

mod harness;
mod support;
