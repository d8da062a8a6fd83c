//! Converts messages to and from the types of the `http` crate, for the HTTP/2 and HTTP/3 clients.

use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Request};

use super::Run;
use super::message::{Fields, Message};
use super::row::{Row, Step};

/// RFC 9113 section 8.2.2 and RFC 9114 section 4.2 forbid these.
const CONNECTION_HEADERS: [&str; 4] = ["connection", "keep-alive", "proxy-connection", "upgrade"];

pub fn can_express(row: &Row) -> bool {
    let has_head = |step: &Step| head("http", &step.request()).is_some();
    !row.is_http1_only && row.steps.iter().all(has_head)
}

/// The head of a request from a row that `can_express` accepts, with the run's labels.
pub fn labelled_head(run: &Run<'_>, scheme: &str, request: &Message) -> Request<()> {
    let mut head = head(scheme, request).unwrap();
    for (name, value) in &run.labels {
        head.headers_mut().insert(*name, value.parse().unwrap());
    }
    head
}

/// `None` for a request that these protocols, or the `http` crate, cannot carry unchanged.
fn head(scheme: &str, request: &Message) -> Option<Request<()>> {
    let has = |name: &&str| request.header(name).is_some();
    let is_plain = request.word(2) == b"HTTP/1.1" && request.flaws.is_empty();
    if !is_plain || CONNECTION_HEADERS.iter().any(has) {
        return None;
    }
    let url = [
        scheme.as_bytes(),
        b"://",
        request.header("host")?,
        request.word(1),
    ]
    .concat();
    let head = Request::builder().method(request.word(0)).uri(url);
    let mut head = head.body(()).ok()?;
    *head.headers_mut() = header_map(&request.headers)?;
    head.headers_mut().remove("host");
    head.headers_mut().remove("transfer-encoding");
    let target = head.uri().path_and_query()?.as_str();
    (target.as_bytes() == request.word(1)).then_some(head)
}

pub fn message(parts: &Parts) -> Message {
    Message {
        start: vec![
            format!("{:?}", parts.version).into(),
            parts.status.as_str().into(),
        ],
        headers: fields(&parts.headers),
        ..Message::default()
    }
}

pub fn fields(map: &HeaderMap) -> Fields {
    Fields::from_iter(
        map.iter()
            .map(|(name, value)| (name.to_string(), value.as_bytes().into())),
    )
}

pub fn header_map(fields: &Fields) -> Option<HeaderMap> {
    let mut map = HeaderMap::new();
    for (name, value) in fields {
        let name = HeaderName::try_from(name).ok()?;
        map.append(name, HeaderValue::from_bytes(value).ok()?);
    }
    Some(map)
}
