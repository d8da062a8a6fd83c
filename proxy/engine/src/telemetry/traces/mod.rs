//! Distributed tracing: a span for each HTTP request and for each of its attempts, exported by OTLP.
//!
//! - `settings.rs` reads the collector's URL and the `OTEL_*` variables.
//! - `context.rs` reads and writes the W3C `traceparent` header.
//! - `request.rs` follows one request, and `span.rs` describes it in OpenTelemetry's terms.
//! - `export.rs` queues the spans and sends them from a thread of its own.
//!
//! The spans are built as the SDK's `SpanData`, and not through its tracer. A request that is not
//! sampled then costs only its IDs.

mod context;
mod export;
mod request;
mod settings;
mod span;

use std::sync::Arc;

use opentelemetry::InstrumentationScope;
use opentelemetry::trace::{SpanKind, TraceId};
use opentelemetry_sdk::trace::{SamplingDecision, ShouldSample};

pub use export::Export;
pub use request::RequestTrace;
pub use settings::TraceSettings;
pub use span::{Destination, ServedRequest, SpanError};

use context::TraceParent;

/// The tracing state that all requests share. There is none while tracing is off.
#[derive(Debug)]
pub struct Tracer {
    pub export: Export,
    settings: TraceSettings,
    scope: InstrumentationScope,
}

impl Tracer {
    /// Starts the export. This blocks, so it must not be called from an async task.
    pub fn start(
        settings: TraceSettings,
        client: reqwest::ClientBuilder,
    ) -> anyhow::Result<Arc<Self>> {
        let scope = InstrumentationScope::builder("tagway").with_version(env!("CARGO_PKG_VERSION"));
        Ok(Arc::new(Self {
            export: Export::start(&settings, client)?,
            scope: scope.build(),
            settings,
        }))
    }

    /// Whether a request in this trace gets spans. `parent` is the context that the client sent.
    fn samples(&self, trace_id: TraceId, parent: Option<TraceParent>) -> bool {
        if let Some(parent) = parent
            && self.settings.follows_parent
        {
            return parent.is_sampled;
        }
        let sampler = &self.settings.sampler;
        let result = sampler.should_sample(None, trace_id, "", &SpanKind::Server, &[], &[]);
        result.decision == SamplingDecision::RecordAndSample
    }
}
