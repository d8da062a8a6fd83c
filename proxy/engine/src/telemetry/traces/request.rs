//! Follows one request through its attempts, and hands each span to the export when it ends.
//!
//! Every request has a [`RequestTrace`] while tracing is on, since its context must be passed on.
//! Only a sampled request has a [`Recording`].

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use opentelemetry::trace::{SpanContext, SpanId, TraceFlags, TraceId, TraceState};
use opentelemetry_sdk::trace::{IdGenerator, RandomIdGenerator, SpanData};
use tagway_wire::{Headers, RequestHead};

use super::Tracer;
use super::context::{self, TRACESTATE, TraceParent};
use super::span::{Attempt, Destination, ServedRequest, Span, SpanError};

/// One request's place in a trace.
#[derive(Debug)]
pub struct RequestTrace {
    /// The context of the request's own span.
    context: TraceParent,
    /// The client's span. `None` if the trace begins here.
    parent_id: Option<SpanId>,
    /// `None` if the request is not sampled, or if its span has ended.
    recording: Option<Box<Recording>>,
}

/// The state of a sampled request's spans.
#[derive(Debug)]
struct Recording {
    tracer: Arc<Tracer>,
    state: TraceState,
    /// The wall clock is read only once, so that no step of it can put a span outside its parent.
    start_time: SystemTime,
    started: Instant,
    attempts_begun: u32,
    attempt: Option<OpenAttempt>,
}

#[derive(Debug)]
struct OpenAttempt {
    id: SpanId,
    start_time: SystemTime,
    facts: Attempt,
}

impl RequestTrace {
    /// Continues the client's trace, or starts one if `headers` name none that is valid.
    pub fn begin(tracer: &Arc<Tracer>, headers: &Headers) -> Box<Self> {
        let (ids, parent) = (RandomIdGenerator::default(), TraceParent::read(headers));
        let trace_id = parent.map_or_else(|| ids.new_trace_id(), |parent| parent.trace_id);
        let is_sampled = tracer.samples(trace_id, parent);
        let recording = is_sampled.then(|| {
            Box::new(Recording {
                tracer: tracer.clone(),
                state: parent.map_or(TraceState::NONE, |_| context::read_state(headers)),
                start_time: SystemTime::now(),
                started: Instant::now(),
                attempts_begun: 0,
                attempt: None,
            })
        });
        Box::new(Self {
            context: TraceParent {
                trace_id,
                span_id: ids.new_span_id(),
                is_sampled,
            },
            parent_id: parent.map(|parent| parent.span_id),
            recording,
        })
    }

    pub fn id(&self) -> TraceId {
        self.context.trace_id
    }

    /// Passes the request's own context on, for a call that is no attempt and has no span.
    pub fn propagate(&self, headers: &mut Headers) {
        self.propagate_span(self.context.span_id, headers);
    }

    fn propagate_span(&self, span_id: SpanId, headers: &mut Headers) {
        let context = self.context;
        TraceParent { span_id, ..context }.write(headers);
        // A `tracestate` without a valid `traceparent` belongs to some other trace.
        if self.parent_id.is_none() {
            headers.remove(TRACESTATE);
        }
    }

    /// Begins the span of an attempt. `path` and `query` are the client's.
    pub fn begin_attempt(&mut self, to: &Destination<'_>, method: &str, path: &str, query: &[u8]) {
        let Some(recording) = &mut self.recording else {
            return;
        };
        let (settings, resends) = (&recording.tracer.settings, recording.attempts_begun);
        let mut facts = Attempt::new(settings, to, method, resends);
        facts.set_target(settings, path, query);
        recording.attempts_begun += 1;
        recording.attempt = Some(OpenAttempt {
            id: RandomIdGenerator::default().new_span_id(),
            start_time: recording.now(),
            facts,
        });
    }

    /// Puts the attempt's context into the head that the instance gets, and notes that head's URL.
    pub fn send_attempt(&mut self, outgoing: &mut RequestHead) {
        let mut span_id = self.context.span_id;
        if let Some(recording) = self.recording.as_deref_mut()
            && let Some(attempt) = &mut recording.attempt
        {
            let (path, query) = (outgoing.path(), outgoing.query().unwrap_or_default());
            let settings = &recording.tracer.settings;
            attempt.facts.set_target(settings, path, query);
            span_id = attempt.id;
        }
        self.propagate_span(span_id, &mut outgoing.headers);
    }

    /// Notes the status of the instance's response.
    pub fn record_response(&mut self, status: u16) {
        if let Some(attempt) = self.attempt() {
            attempt.status = Some(status);
        }
    }

    /// Notes that a response which is on its way to the client has failed.
    pub fn fail_response(&mut self, error: SpanError) {
        if let Some(attempt) = self.attempt() {
            attempt.error = Some(error);
        }
    }

    /// Ends the span of an attempt that gave the client no response.
    pub fn fail_attempt(&mut self, error: SpanError) {
        self.fail_response(error);
        self.end_attempt();
    }

    /// Ends the span of the current attempt, before the request's own ends.
    pub fn end_attempt(&mut self) {
        if let Some(recording) = &mut self.recording
            && let Some(attempt) = recording.attempt.take()
        {
            recording.end_attempt(self.context, attempt);
        }
    }

    /// Whether the request is sampled, and its span is yet to end.
    pub fn is_recording(&self) -> bool {
        self.recording.is_some()
    }

    /// Ends the request's span, and that of its last attempt.
    pub fn end(&mut self, mut served: ServedRequest<'_>) {
        let Some(mut recording) = self.recording.take() else {
            return;
        };
        let mut error = served.status.is_none().then_some(SpanError::CLIENT_LEFT);
        if let Some(mut attempt) = recording.attempt.take() {
            // The client has seen this attempt's response, so both spans have the same outcome.
            error = error.or(attempt.facts.error);
            attempt.facts.error = error;
            served.status = attempt.facts.status;
            recording.end_attempt(self.context, attempt);
        }
        let span = served.to_span(&recording.tracer.settings, error);
        let data = recording.span_data(self.context, span, recording.start_time);
        recording.tracer.export.push(SpanData {
            parent_span_id: self.parent_id.unwrap_or(SpanId::INVALID),
            parent_span_is_remote: self.parent_id.is_some(),
            ..data
        });
    }

    fn attempt(&mut self) -> Option<&mut Attempt> {
        Some(&mut self.recording.as_mut()?.attempt.as_mut()?.facts)
    }
}

impl Recording {
    fn now(&self) -> SystemTime {
        self.start_time + self.started.elapsed()
    }

    fn end_attempt(&self, request: TraceParent, attempt: OpenAttempt) {
        let context = TraceParent {
            span_id: attempt.id,
            ..request
        };
        let data = self.span_data(context, attempt.facts.into_span(), attempt.start_time);
        self.tracer.export.push(SpanData {
            parent_span_id: request.span_id,
            ..data
        });
    }

    /// A span that ends now, and has no parent yet.
    fn span_data(&self, context: TraceParent, span: Span, start_time: SystemTime) -> SpanData {
        let (flags, state) = (TraceFlags::SAMPLED, self.state.clone());
        SpanData {
            span_context: SpanContext::new(context.trace_id, context.span_id, flags, false, state),
            parent_span_id: SpanId::INVALID,
            parent_span_is_remote: false,
            span_kind: span.kind,
            name: span.name.into(),
            start_time,
            end_time: self.now(),
            attributes: span.attributes,
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: span.status,
            instrumentation_scope: self.tracer.scope.clone(),
        }
    }
}
