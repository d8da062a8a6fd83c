//! Certificates from files, kept in step with the engine's TLS.

mod folder;
mod problems;
mod reloader;

pub use problems::ProblemSet;
pub use reloader::CertReloader;
