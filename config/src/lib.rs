//! What users write: the config file, tags, registrations and traffic policy.
//!
//! Everything here is parsing and validation. Nothing here touches the network.

mod address;
mod problem;
mod registration;

pub use address::Address;
pub use problem::Problem;
pub use registration::{Check, Probe, Registration, check_name};
