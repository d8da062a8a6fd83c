//! Metrics and logs.

mod counters;
mod metrics;

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

pub use counters::Counters;
pub use metrics::Exposition;

/// `TAGWAY_LOG` takes a level or tracing's filter directives.
pub fn start_logging() {
    let asked = std::env::var("TAGWAY_LOG").unwrap_or_default();
    // Pingora logs clients' faults as errors, and quotes their bytes.
    let filter = EnvFilter::new(format!("info,pingora=off,{asked}"));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();
}
