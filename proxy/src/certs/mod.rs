//! Certificates from files, kept in step with the engine's TLS.

pub mod acme;
mod files;
mod problems;

pub use files::CertReloader;
pub use problems::ProblemSet;
