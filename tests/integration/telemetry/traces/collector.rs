//! An OTLP receiver that decodes the protobuf, and keeps the spans for the tests to read.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::routing::post;
use bytes::Bytes;
use http::{HeaderMap, Uri};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value as AnyValue;
use opentelemetry_proto::tonic::trace::v1::Span;
use parking_lot::Mutex;
use prost::Message;
use serde_json::{Value, json};

use crate::support::{Backend, Launch, Tagway, eventually_some};

/// Each span is kept as one JSON object, with its fields beside its attributes. It also has the
/// `resource`, the `posted_to` path and the `authorization` header of its export.
pub struct Collector {
    server: Backend,
    spans: Arc<Mutex<Vec<Value>>>,
}

impl Collector {
    pub fn on(address: SocketAddr) -> Self {
        let spans = Arc::<Mutex<Vec<Value>>>::default();
        let kept = spans.clone();
        let receive = move |uri: Uri, headers: HeaderMap, body: Bytes| async move {
            assert_eq!(headers["content-type"], "application/x-protobuf");
            let authorization = headers.get("authorization").map(|it| it.to_str().unwrap());
            for export in ExportTraceServiceRequest::decode(body)
                .unwrap()
                .resource_spans
            {
                let resource = attributes(&export.resource.unwrap().attributes);
                for span in export.scope_spans.iter().flat_map(|scope| &scope.spans) {
                    let mut span = to_json(span);
                    span["resource"] = resource.clone();
                    span["posted_to"] = uri.path().into();
                    span["authorization"] = authorization.into();
                    kept.lock().push(span);
                }
            }
        };
        let routes = Router::new().route("/{*path}", post(receive));
        let server = Backend::on(address, "collector", routes);
        Self { server, spans }
    }

    pub fn start() -> Self {
        Self::on(([127, 0, 0, 1], 0).into())
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.server.address())
    }

    /// A tagway that exports to this collector with little delay.
    pub fn tagway(&self) -> Launch {
        let launch = Tagway::run().args(&["--otlp-endpoint", &self.url()]);
        launch.env("OTEL_BSP_SCHEDULE_DELAY", "20")
    }

    pub fn spans(&self) -> Vec<Value> {
        self.spans.lock().clone()
    }

    /// Waits for the span of a request for `path`. Returns it, and the spans of its attempts.
    pub async fn request_to(&self, path: &str) -> (Value, Vec<Value>) {
        let find = async || self.spans().into_iter().find(|it| it["url.path"] == path);
        let server = eventually_some(&format!("a span for {path}"), find).await;
        // Attempts end first, so their spans have arrived.
        let mut attempts = self.spans();
        attempts.retain(|span| span["parent"] == server["id"]);
        (server, attempts)
    }
}

/// Asserts that `span` has each of the fields in `expected`. A null stands for a missing one.
#[track_caller]
pub fn assert_has(span: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&span[key], value, "{key} in {span:#}");
    }
}

fn to_json(span: &Span) -> Value {
    let hex = |id: &[u8]| -> String { id.iter().map(|byte| format!("{byte:02x}")).collect() };
    let mut json = attributes(&span.attributes);
    json["trace"] = hex(&span.trace_id).into();
    json["id"] = hex(&span.span_id).into();
    json["parent"] = hex(&span.parent_span_id).into();
    json["state"] = span.trace_state.as_str().into();
    json["name"] = span.name.as_str().into();
    json["kind"] = span.kind().as_str_name().into();
    json["status"] = span.status.as_ref().unwrap().code().as_str_name().into();
    json["start"] = span.start_time_unix_nano.into();
    json["end"] = span.end_time_unix_nano.into();
    json
}

fn attributes(pairs: &[KeyValue]) -> Value {
    let mut object = json!({});
    for pair in pairs {
        assert!(object.get(&pair.key).is_none(), "{} twice", pair.key);
        object[&pair.key] = match pair.value.clone().unwrap().value.unwrap() {
            AnyValue::StringValue(text) => text.into(),
            AnyValue::IntValue(number) => number.into(),
            other => panic!("an unexpected value: {other:?}"),
        };
    }
    object
}
