//! Supplies the engine's TLS with certificates.
//!
//! `files` loads them from `--cert-dir` and `[[tls.certificate]]`, `vault` reads or orders them in
//! Vault, and `acme` orders them from a certificate authority. The server starts all three. A host
//! gets its certificate from the first of them that has one for it.

pub mod acme;
mod conflicts;
pub mod connect;
mod expiry;
mod files;
mod hosts;
mod inventory;
mod problems;
mod renewals;
mod uncovered;
mod usage;
pub mod vault;

pub use conflicts::report_conflicts;
pub use expiry::report_expiries;
pub use files::CertReloader;
pub use inventory::{CertSource, CertStatus, Inventory, format_unix_time};
pub use problems::ProblemSet;
pub use renewals::Renewals;
pub use uncovered::report_uncovered;
pub use usage::Usage;
