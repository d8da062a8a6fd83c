//! Queues finished spans, and sends them to the collector in batches.
//!
//! The SDK's batch processor has the queue and the thread, so a request never waits for the
//! collector. The SDK tells nobody of the spans that it loses. This module counts them, and finds
//! the cause.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use http::header::CONTENT_TYPE;
use opentelemetry_otlp::{Protocol, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, SpanData, SpanExporter, SpanProcessor,
};
use parking_lot::Mutex;
use reqwest::{Url, blocking};

use super::TraceSettings;
use crate::telemetry::Count;

/// How long the last spans may delay a shutdown.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// The queue of spans on their way to the collector.
#[derive(Debug)]
pub struct Export {
    processor: BatchSpanProcessor,
    queue_size: usize,
    dropped: Count,
    collector: Arc<Collector>,
}

/// The collector, and how exports to it have gone.
#[derive(Debug)]
struct Collector {
    url: Url,
    client: blocking::Client,
    /// The spans that are queued or being sent.
    pending: AtomicUsize,
    exported: Count,
    failed: Count,
    /// Why the latest export failed, if it did.
    failure: Mutex<Option<Failure>>,
}

#[derive(Debug, Clone)]
struct Failure {
    cause: String,
    /// Whether a probe failed too. Only then does a probe that succeeds show a recovery.
    fails_probes: bool,
}

impl Export {
    pub(super) fn start(
        settings: &TraceSettings,
        client: reqwest::ClientBuilder,
    ) -> anyhow::Result<Self> {
        let client = blocking::ClientBuilder::from(client)
            .default_headers(settings.headers.clone())
            .timeout(settings.timeout)
            .build()?;
        let mut otlp = opentelemetry_otlp::SpanExporter::builder()
            .with_http()
            .with_http_client(client.clone())
            .with_protocol(Protocol::HttpBinary)
            .with_endpoint(settings.url.as_str())
            .with_timeout(settings.timeout)
            .build()
            // The library's message quotes the URL, whose path or query may hold a key.
            .map_err(|_| anyhow::anyhow!("the collector's URL is not valid"))?;
        otlp.set_resource(&settings.resource);
        let collector = Arc::new(Collector {
            url: settings.url.clone(),
            client,
            pending: AtomicUsize::new(0),
            exported: Count::default(),
            failed: Count::default(),
            failure: Mutex::new(None),
        });
        let exporter = CountingExporter {
            otlp,
            collector: collector.clone(),
        };
        let batches = BatchConfigBuilder::default()
            .with_max_queue_size(settings.queue_size)
            .with_max_export_batch_size(settings.batch_size)
            .with_scheduled_delay(settings.batch_delay);
        Ok(Self {
            processor: BatchSpanProcessor::new(exporter, batches.build()),
            queue_size: settings.queue_size,
            dropped: Count::default(),
            collector,
        })
    }

    /// Queues a span. If the queue is full, the span is dropped here, where it can be counted.
    pub(super) fn push(&self, span: SpanData) {
        let pending = &self.collector.pending;
        if pending.fetch_add(1, Ordering::AcqRel) < self.queue_size {
            self.processor.on_end(span);
        } else {
            pending.fetch_sub(1, Ordering::AcqRel);
            self.dropped.add(1);
        }
    }

    /// The spans that the collector has accepted.
    pub fn exported(&self) -> u64 {
        self.collector.exported.get()
    }

    /// The spans that were lost in an export that failed.
    pub fn failed(&self) -> u64 {
        self.collector.failed.get()
    }

    /// The spans that found the queue full.
    pub fn dropped(&self) -> u64 {
        self.dropped.get()
    }

    /// The collector's scheme, host and port. The rest of its URL may hold a key.
    pub fn origin(&self) -> String {
        self.collector.url.origin().ascii_serialization()
    }

    /// Why exports fail, if they do. This may block while it probes the collector, which notices a
    /// recovery even if there are no spans to send.
    pub fn check(&self) -> Option<String> {
        let collector = &self.collector;
        let failure = collector.failure.lock().clone()?;
        if failure.fails_probes && matches!(collector.probe(), Ok(true)) {
            *collector.failure.lock() = None;
            return None;
        }
        Some(failure.cause)
    }

    /// Sends the queued spans. Blocks for a moment at most, and logs how many were left.
    pub fn finish(&self) {
        let failed_earlier = self.failed();
        // The counts below show a flush that failed or timed out.
        let _ = self.processor.shutdown_with_timeout(FLUSH_TIMEOUT);
        let pending = self.collector.pending.load(Ordering::Acquire) as u64;
        let spans = pending + self.failed() - failed_earlier;
        if spans > 0 {
            tracing::warn!(spans, "the collector did not take the last spans");
        }
    }
}

impl Collector {
    /// Sends an export with no spans, and returns whether the collector accepted it.
    fn probe(&self) -> reqwest::Result<bool> {
        let request = self.client.post(self.url.clone()).timeout(PROBE_TIMEOUT);
        let request = request.header(CONTENT_TYPE, "application/x-protobuf");
        Ok(request.body(Vec::new()).send()?.status().is_success())
    }

    /// Finds out why an export failed. The exporter's error names a status code, but calls every
    /// other cause a network error, so a probe has to tell them apart.
    fn diagnose(&self, error: &OTelSdkError) -> Failure {
        let probed = self.probe();
        let fails_probes = !matches!(probed, Ok(true));
        let cause = match (probed, error) {
            (Err(cause), _) if cause.is_timeout() => "it does not answer in time".to_owned(),
            (Err(cause), _) => anyhow::Error::from(cause.without_url())
                .root_cause()
                .to_string(),
            (Ok(_), OTelSdkError::InternalFailure(message)) => message.clone(),
            (Ok(_), other) => other.to_string(),
        };
        Failure {
            cause,
            fails_probes,
        }
    }
}

/// The OTLP exporter, with a record of each export's result.
#[derive(Debug)]
struct CountingExporter {
    otlp: opentelemetry_otlp::SpanExporter,
    collector: Arc<Collector>,
}

impl SpanExporter for CountingExporter {
    /// Runs on the batch processor's thread, which may block.
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let (collector, spans) = (&self.collector, batch.len());
        let result = self.otlp.export(batch).await;
        match result {
            Ok(()) => collector.exported.add(spans as u64),
            Err(_) => collector.failed.add(spans as u64),
        }
        collector.pending.fetch_sub(spans, Ordering::AcqRel);
        let failure = result.as_ref().err().map(|error| collector.diagnose(error));
        *collector.failure.lock() = failure;
        result
    }
}
