//! Sets up the log of tagway's own events, on standard error.
//!
//! Events go through a [`Spool`], so a slow reader of the log blocks nothing.

use std::io::{self, IsTerminal};
use std::sync::Arc;

use tagway_config::LogFormat;
use tracing_subscriber::EnvFilter;

use super::spool::{Destination, Spool};

/// The running event log. Dropping it writes out the queued lines.
pub struct Log(Arc<Spool>);

impl Log {
    /// Installs the global subscriber. `TAGWAY_LOG` takes a level or tracing's filter directives.
    pub fn start(format: LogFormat) -> io::Result<Self> {
        let spool = Arc::new(Spool::start("log", Destination::Stderr)?);
        let asked = std::env::var("TAGWAY_LOG").unwrap_or_default();
        // Pingora logs clients' faults as errors, and quotes their bytes.
        let filter = EnvFilter::new(format!("info,pingora=off,{asked}"));
        let lines = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(spool.clone())
            .with_target(false);
        match format {
            LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).init(),
            LogFormat::Json => lines.json().flatten_event(true).init(),
        }
        Ok(Self(spool))
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.0.finish();
    }
}

/// tracing hands each event over in one write.
impl io::Write for &Spool {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
