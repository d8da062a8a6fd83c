//! The access log: one line for each request or TCP connection, written when it ends.
//!
//! A line is formatted on the request's thread, as JSON or in the combined format, and a `Spool`
//! writes it.

mod combined;

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Context;
use serde::Serialize;
use tagway_config::{AccessLogFormat, LogSettings};
use tokio::signal::unix::{SignalKind, signal};

use super::spool::{Destination, Spool};
use super::{AssetFallback, Cause};

/// Enough for most lines.
const LINE_BYTES: usize = 640;

pub struct AccessLog {
    spool: Spool,
    format: AccessLogFormat,
    pub shows_query: bool,
}

/// One request or TCP connection that has ended. For a TCP connection, the HTTP fields are empty.
#[derive(Default, Serialize)]
pub struct RequestRecord<'a> {
    pub client: Option<IpAddr>,
    pub method: Option<&'a str>,
    pub host: &'a str,
    pub path: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query: Option<&'a str>,
    pub protocol: &'a str,
    pub status: u16,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub referer: Option<Cow<'a, str>>,
    pub user_agent: Option<Cow<'a, str>>,
    pub request_id: Option<Cow<'a, str>>,
    pub trace_id: Option<&'a str>,
    pub listener: &'a str,
    pub route: Option<String>,
    pub service: Option<&'a str>,
    pub pool: Option<String>,
    pub instance: Option<&'a str>,
    pub address: Option<SocketAddr>,
    pub retries: u32,
    pub connect_ms: Option<f64>,
    pub head_ms: Option<f64>,
    pub total_ms: f64,
    /// Why tagway refused the request, or cut its response short.
    pub error: Option<&'a str>,
    /// Why the request failed, whoever is at fault.
    pub cause: Option<Cause>,
    pub retried: &'a [FailedAttempt],
    #[serde(skip_serializing_if = "Option::is_none")]
    pub asset_fallback: Option<&'a AssetFallback>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_page: Option<&'a str>,
}

/// An attempt that failed, and was followed by another.
#[derive(Serialize)]
pub struct FailedAttempt {
    pub instance: String,
    pub cause: Cause,
}

#[derive(Serialize)]
struct Entry<'a> {
    time: String,
    #[serde(flatten)]
    record: RequestRecord<'a>,
}

impl AccessLog {
    /// Returns `None` if no access log is configured.
    pub fn open(settings: &LogSettings) -> anyhow::Result<Option<Arc<Self>>> {
        let Some(path) = &settings.access else {
            return Ok(None);
        };
        let destination = match path.to_str() {
            Some("-") => Destination::Stdout,
            _ => Destination::File(path.clone()),
        };
        Ok(Some(Arc::new(Self {
            spool: Spool::start("access log", destination)
                .with_context(|| format!("cannot open the access log {}", path.display()))?,
            format: settings.access_format,
            shows_query: settings.access_query,
        })))
    }

    /// Returns a task that reopens the file on SIGHUP, which logrotate sends after moving it.
    pub fn reopen_on_hangup(self: Arc<Self>) -> std::io::Result<impl Future<Output = ()>> {
        let mut hangup = signal(SignalKind::hangup())?;
        Ok(async move {
            while hangup.recv().await.is_some() {
                self.spool.reopen();
            }
        })
    }

    pub fn write(&self, record: RequestRecord<'_>) {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let entry = Entry { time, record };
        let mut line = Vec::with_capacity(LINE_BYTES);
        let formatted = match self.format {
            AccessLogFormat::Json => serde_json::to_writer(&mut line, &entry).is_ok(),
            AccessLogFormat::Combined => combined::write(&mut line, &entry).is_ok(),
        };
        debug_assert!(formatted, "writing to memory cannot fail");
        line.push(b'\n');
        self.spool.push(line);
    }

    pub fn dropped(&self) -> u64 {
        self.spool.dropped()
    }

    /// Blocks for a moment at most, while the last lines are written.
    pub fn finish(&self) {
        self.spool.finish();
    }
}
