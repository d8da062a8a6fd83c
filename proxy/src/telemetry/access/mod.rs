//! The access log: one line for each request or TCP connection, written when it ends.

mod combined;

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use serde::Serialize;
use tagway_config::{AccessLogFormat, LogSettings};
use tokio::signal::unix::{SignalKind, signal};

use super::milliseconds;
use super::spool::{Destination, Spool};
use crate::http::Exchange;
use crate::upstream::Endpoint;

/// Enough for most lines.
const LINE_BYTES: usize = 640;

pub struct AccessLog {
    spool: Spool,
    format: AccessLogFormat,
    pub shows_query: bool,
}

/// How far an exchange has come.
#[derive(Default)]
pub struct Progress {
    pub retries: u32,
    /// From the request's head to the head of an instance's response.
    pub head: Option<Duration>,
    /// The last one. It is noted only if there is an access log.
    attempt: Option<Attempt>,
}

struct Attempt {
    endpoint: Arc<Endpoint>,
    began: Instant,
    connect: Option<Duration>,
}

impl Progress {
    pub fn begin_attempt(&mut self, endpoint: Arc<Endpoint>) {
        self.attempt = Some(Attempt {
            endpoint,
            began: Instant::now(),
            connect: None,
        });
    }

    pub fn connected(&mut self) {
        if let Some(attempt) = &mut self.attempt {
            attempt.connect = Some(attempt.began.elapsed());
        }
    }
}

/// What the client asked for and got. A TCP connection leaves out what only HTTP has.
#[derive(Default, Serialize)]
pub struct Visit<'a> {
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
}

#[derive(Serialize)]
struct Entry<'a> {
    time: String,
    client: IpAddr,
    #[serde(flatten)]
    visit: Visit<'a>,
    route: Option<String>,
    service: Option<&'a str>,
    pool: Option<String>,
    instance: Option<&'a str>,
    address: Option<SocketAddr>,
    retries: u32,
    connect_ms: Option<f64>,
    head_ms: Option<f64>,
    total_ms: f64,
}

impl AccessLog {
    /// `None` if none is asked for.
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

    /// SIGHUP is how logrotate says that it has moved the file.
    pub fn reopen_on_hangup(self: Arc<Self>) -> std::io::Result<impl Future<Output = ()>> {
        let mut hangup = signal(SignalKind::hangup())?;
        Ok(async move {
            while hangup.recv().await.is_some() {
                self.spool.reopen();
            }
        })
    }

    pub fn write(&self, exchange: &Exchange, visit: Visit<'_>) {
        let entry = Entry::new(exchange, visit);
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

impl<'a> Entry<'a> {
    fn new(exchange: &'a Exchange, visit: Visit<'a>) -> Self {
        let (dispatch, progress) = (exchange.dispatch.as_ref(), &exchange.progress);
        let pool = dispatch.and_then(|to| {
            let mut pools = to.target.shares.iter().map(|share| &share.pool);
            pools.find(|pool| Arc::ptr_eq(&pool.counters, &to.counters))
        });
        let attempt = progress.attempt.as_ref();
        Self {
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            client: exchange.client.address,
            visit,
            route: dispatch.map(|to| to.target.spec.matcher.to_string()),
            service: (dispatch.map(|to| &*to.target.service)).filter(|name| !name.is_empty()),
            pool: pool.map(|pool| pool.name.to_string()),
            instance: attempt.map(|attempt| attempt.endpoint.key.id.as_str()),
            address: attempt.map(|attempt| attempt.endpoint.key.address),
            retries: progress.retries,
            connect_ms: attempt
                .and_then(|attempt| attempt.connect)
                .map(milliseconds),
            head_ms: progress.head.map(milliseconds),
            total_ms: milliseconds(exchange.started.elapsed()),
        }
    }
}
