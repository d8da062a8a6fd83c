//! Describes requests and attempts by OpenTelemetry's semantic conventions for HTTP: their spans'
//! names, attributes and status.

use std::net::{IpAddr, SocketAddr};

use http::Version;
use http::uri::Authority;
use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanKind, Status};
use tagway_config::{Matcher, PoolName, Protocol, Rule, Text, mask};
use tagway_wire::RequestHead;

use super::TraceSettings;

/// Longer values are cut, so that the queue's limit on spans also bounds its memory.
const MAX_VALUE_LEN: usize = 2048;
/// Enough for most spans.
const ATTRIBUTES: usize = 20;

/// Why a span failed, where no status code says so.
#[derive(Debug, Clone, Copy)]
pub struct SpanError {
    /// The value of `error.type`.
    pub kind: &'static str,
    pub text: &'static str,
}

impl SpanError {
    pub const CLIENT_LEFT: Self = Self {
        kind: "client_left",
        text: "the client left before the response",
    };
    pub const GRPC_SERVER_ERROR: Self = Self {
        kind: "grpc_server_error",
        text: "the backend ended the gRPC call with a server error",
    };
}

/// Where a request was routed.
pub struct Destination<'a> {
    pub route: &'a Matcher,
    /// Empty for a route that needs no service.
    pub service: &'a str,
    pub pool: Option<&'a PoolName>,
    /// The instance's ID, and the address that an attempt tries first.
    pub instance: Option<(&'a str, SocketAddr)>,
    pub protocol: Protocol,
}

/// The facts about a request that has ended.
pub struct ServedRequest<'a> {
    pub head: &'a RequestHead,
    pub is_https: bool,
    pub client: IpAddr,
    pub peer: IpAddr,
    pub request_id: &'a [u8],
    pub destination: Option<Destination<'a>>,
    /// `None` if the client left before it was sent a status.
    pub status: Option<u16>,
    /// The text of the error that a local reply reported.
    pub refusal: Option<&'static str>,
}

/// The facts about one attempt, which are gathered while it runs.
#[derive(Debug)]
pub struct Attempt {
    span: Span,
    /// The scheme and the authority of the instance's URL.
    origin: String,
    url: String,
    pub status: Option<u16>,
    pub error: Option<SpanError>,
}

/// A span without its IDs and times.
#[derive(Debug)]
pub struct Span {
    pub kind: SpanKind,
    pub name: String,
    pub attributes: Vec<KeyValue>,
    pub status: Status,
}

impl ServedRequest<'_> {
    pub(super) fn to_span(&self, settings: &TraceSettings, error: Option<SpanError>) -> Span {
        let (head, path) = (self.head, self.head.path());
        // A head that could not be read has no path, and its method is only a default.
        let method = (!path.is_empty()).then(|| head.method.as_str());
        let mut span = Span::new(SpanKind::Server, settings, method);
        span.add("url.scheme", if self.is_https { "https" } else { "http" });
        // Any other target is an authority, which may hold a password.
        if path.starts_with('/') || path == "*" {
            span.add("url.path", path);
        }
        if let Some(query) = shown_query(settings, head.query().unwrap_or_default()) {
            span.add("url.query", query);
        }
        if let Ok(authority) = head.host().parse::<Authority>() {
            let default_port = if self.is_https { 443 } else { 80 };
            span.add("server.address", authority.host().trim_matches(['[', ']']));
            span.add_number("server.port", authority.port_u16().unwrap_or(default_port));
        }
        span.add("client.address", self.client.to_string());
        span.add("network.peer.address", self.peer.to_string());
        if method.is_some() {
            span.add_version(head.version);
        }
        if let Some(agent) = head.headers.get("User-Agent") {
            span.add("user_agent.original", String::from_utf8_lossy(agent));
        }
        let request_id = String::from_utf8_lossy(self.request_id);
        span.add("tagway.request_id", request_id);
        if let Some(destination) = &self.destination {
            span.add_destination(destination);
            if let Some(route) = route_path(destination.route) {
                span.name = format!("{} {route}", span.name);
                span.add("http.route", route);
            }
        }
        if let Some(refusal) = self.refusal {
            span.add("tagway.error", refusal);
        }
        span.set_outcome(self.status, error, self.refusal.unwrap_or_default());
        span
    }
}

impl Attempt {
    pub fn new(settings: &TraceSettings, to: &Destination<'_>, method: &str, resends: u32) -> Self {
        let mut span = Span::new(SpanKind::Client, settings, Some(method));
        span.add_destination(to);
        if resends > 0 {
            span.add_number("http.request.resend_count", resends);
        }
        let is_http2 = to.protocol.is_http2();
        span.add_version(if is_http2 {
            Version::HTTP_2
        } else {
            Version::HTTP_11
        });
        let mut origin = String::new();
        if let Some((_, address)) = to.instance {
            let scheme = if to.protocol.is_tls() {
                "https"
            } else {
                "http"
            };
            origin = format!("{scheme}://{address}");
            span.add("server.address", address.ip().to_string());
            span.add_number("server.port", address.port());
        }
        Self {
            span,
            origin,
            url: String::new(),
            status: None,
            error: None,
        }
    }

    pub fn set_target(&mut self, settings: &TraceSettings, path: &str, query: &[u8]) {
        self.url = match shown_query(settings, query) {
            Some(query) => [self.origin.as_str(), path, "?", &query].concat(),
            None => [self.origin.as_str(), path].concat(),
        };
    }

    pub fn into_span(mut self) -> Span {
        self.span.add("url.full", self.url);
        self.span.set_outcome(self.status, self.error, "");
        self.span
    }
}

impl Span {
    /// A span that is named after its method. Clients can make up any number of methods, so an
    /// unknown one does not go into the name.
    fn new(kind: SpanKind, settings: &TraceSettings, method: Option<&str>) -> Self {
        let known = method.filter(|method| settings.known_methods.iter().any(|it| it == method));
        let mut span = Self {
            kind,
            name: known.unwrap_or("HTTP").to_owned(),
            attributes: Vec::with_capacity(ATTRIBUTES),
            status: Status::Unset,
        };
        span.add("http.request.method", known.unwrap_or("_OTHER"));
        if let (None, Some(method)) = (known, method) {
            span.add("http.request.method_original", method);
        }
        span
    }

    fn add(&mut self, key: &'static str, value: impl Into<String>) {
        let mut value: String = value.into();
        if value.len() > MAX_VALUE_LEN {
            value = value[..value.floor_char_boundary(MAX_VALUE_LEN)].to_owned();
        }
        self.attributes.push(KeyValue::new(key, value));
    }

    fn add_number(&mut self, key: &'static str, value: impl Into<i64>) {
        let value: i64 = value.into();
        self.attributes.push(KeyValue::new(key, value));
    }

    fn add_version(&mut self, version: Version) {
        let number = match version {
            Version::HTTP_3 => "3",
            Version::HTTP_2 => "2",
            Version::HTTP_11 => "1.1",
            _ => "1.0",
        };
        self.add("network.protocol.version", number);
    }

    fn add_destination(&mut self, destination: &Destination<'_>) {
        self.add("tagway.route", destination.route.to_string());
        if !destination.service.is_empty() {
            self.add("tagway.service", destination.service);
        }
        if let Some(pool) = destination.pool {
            self.add("tagway.pool", pool.to_string());
        }
        if let Some((instance, _)) = destination.instance {
            self.add("tagway.instance", instance);
        }
    }

    /// Sets the span's status. `reason` explains a status code that counts as an error.
    fn set_outcome(&mut self, status: Option<u16>, error: Option<SpanError>, reason: &'static str) {
        if let Some(status) = status {
            self.add_number("http.response.status_code", status);
        }
        // A 4xx is the caller's fault, so it fails only the caller's span.
        let lowest_error = if self.kind == SpanKind::Client {
            400
        } else {
            500
        };
        if let Some(error) = error {
            self.add("error.type", error.kind);
            self.status = Status::error(error.text);
        } else if let Some(status) = status.filter(|status| *status >= lowest_error) {
            self.add("error.type", status.to_string());
            self.status = Status::error(reason);
        }
    }
}

/// The query with its credentials masked, if there is one and queries may be shown.
fn shown_query(settings: &TraceSettings, query: &[u8]) -> Option<String> {
    if !settings.shows_query || query.is_empty() {
        return None;
    }
    // `mask` knows a query's first parameter by the question mark.
    let masked = mask(&format!("?{}", String::from_utf8_lossy(query)));
    Some(masked.strip_prefix('?').unwrap_or(&masked).to_owned())
}

/// The path that a route is for. `None` for a Fabio or Traefik rule with no one literal path.
fn route_path(route: &Matcher) -> Option<&str> {
    match &route.ranked {
        Some(ranked) => rule_path(&ranked.rule),
        None if route.path.is_empty() => Some("/"),
        None => Some(&route.path),
    }
}

fn rule_path(rule: &Rule) -> Option<&str> {
    match rule {
        Rule::Path(Text::Is(path) | Text::StartsWith(path) | Text::StartsWithAnyCase(path)) => {
            Some(path)
        }
        Rule::All(parts) => parts.iter().find_map(rule_path),
        _ => None,
    }
}
