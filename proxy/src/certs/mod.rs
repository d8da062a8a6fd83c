//! Supplies the engine's TLS with certificates.
//!
//! `files` loads them from `--cert-dir`, and `acme` orders them from a certificate authority. The
//! server starts both. A host that has a certificate in a file gets none from ACME.

pub mod acme;
mod files;
mod problems;

pub use files::CertReloader;
pub use problems::ProblemSet;
