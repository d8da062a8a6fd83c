//! Starts the export of traces, and lists its troubles as `traces` problems.
//!
//! No fault of the `OTEL_*` variables or of the collector stops a start.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{Problem, StartupSettings};
use tagway_discovery::ProblemReporter;
use tagway_engine::filters::http_client;
use tagway_engine::telemetry::traces::{TraceSettings, Tracer};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

const KIND: &str = "traces";
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a full queue stays a problem after the last drop, so that bursts do not make it flap.
const DROP_MEMORY: Duration = Duration::from_secs(30);

/// Returns `None` if tracing is off.
pub async fn start(startup: &StartupSettings, problems: ProblemReporter) -> Option<Arc<Tracer>> {
    let (settings, warnings) = TraceSettings::from_env(startup);
    for (index, warning) in warnings.into_iter().enumerate() {
        let key = format!("traces-setting-{index}");
        problems.set(&key, Some(Problem::new(KIND, warning)));
    }
    let settings = settings?;
    let client = http_client(settings.uses_tls());
    match spawn_blocking(|| Tracer::start(settings, client))
        .await
        .ok()?
    {
        Ok(tracer) => {
            tracing::info!(collector = tracer.export.origin(), "exporting traces");
            tokio::spawn(report_losses(tracer.clone(), problems));
            Some(tracer)
        }
        Err(cause) => {
            let message = format!("traces are off, since their export cannot start: {cause:#}");
            problems.set("traces-export", Some(Problem::new(KIND, message)));
            None
        }
    }
}

/// Sends the last spans. A collector that hangs delays this only briefly.
pub async fn flush(tracer: Option<Arc<Tracer>>) {
    if let Some(tracer) = tracer {
        spawn_blocking(move || tracer.export.finish()).await.ok();
    }
}

/// Keeps a problem listed for as long as spans are being lost. It never returns.
async fn report_losses(tracer: Arc<Tracer>, problems: ProblemReporter) {
    let collector = tracer.export.origin();
    let mut drops = Drops::default();
    loop {
        sleep(CHECK_INTERVAL).await;
        let checked = tracer.clone();
        let failure = spawn_blocking(move || checked.export.check()).await;
        let dropped = tracer.export.dropped();
        let message = if let Ok(Some(cause)) = failure {
            // The failure explains these drops, so they must not outlast it as a problem.
            drops = Drops {
                total: dropped,
                latest: None,
            };
            Some(format!(
                "spans are being lost, because the collector at {collector} does not take them \
                ({cause}): check the collector, its URL and OTEL_EXPORTER_OTLP_HEADERS"
            ))
        } else if drops.are_recent(dropped, Instant::now()) {
            Some(format!(
                "spans are being dropped, because they come faster than the collector at \
                {collector} takes them: sample fewer requests, or raise OTEL_BSP_MAX_QUEUE_SIZE"
            ))
        } else {
            None
        };
        problems.set("traces-export", message.map(|it| Problem::new(KIND, it)));
    }
}

/// The spans that have found the queue full.
#[derive(Default)]
struct Drops {
    total: u64,
    latest: Option<Instant>,
}

impl Drops {
    /// Takes the new total, and returns whether it has risen lately.
    fn are_recent(&mut self, total: u64, now: Instant) -> bool {
        if total > self.total {
            (self.total, self.latest) = (total, Some(now));
        }
        self.latest.is_some_and(|latest| now - latest < DROP_MEMORY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drops_are_a_problem_until_none_has_come_for_a_while() {
        let (mut drops, start) = (Drops::default(), Instant::now());
        assert!(!drops.are_recent(0, start));
        assert!(drops.are_recent(3, start));
        assert!(drops.are_recent(3, start + DROP_MEMORY / 2));
        assert!(!drops.are_recent(3, start + DROP_MEMORY));
        assert!(drops.are_recent(4, start + DROP_MEMORY));
    }
}
