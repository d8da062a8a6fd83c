//! Watches the traffic, and lists the services that fail their users as problems.

mod gone;

pub use gone::report_gone_services;
