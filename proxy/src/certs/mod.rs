//! Supplies the engine's TLS with certificates.
//!
//! `files` loads them from `--cert-dir` and `[[tls.certificate]]`, and `acme` orders them from a certificate authority. The
//! server starts both. A host that has a certificate in a file gets none from ACME.

pub mod acme;
mod conflicts;
mod expiry;
mod files;
mod hosts;
mod inventory;
mod problems;
mod renewals;
mod usage;

pub use conflicts::report_conflicts;
pub use expiry::report_expiries;
pub use files::CertReloader;
pub use inventory::{CertSource, CertStatus, Inventory, format_unix_time};
pub use problems::ProblemSet;
pub use renewals::Renewals;
pub use usage::Usage;
