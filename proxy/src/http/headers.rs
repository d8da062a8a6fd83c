//! The headers that a proxy adds, and those it must not pass on.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{StatusCode, Version};
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};
use tagway_config::{Forwarding, Listener, strip_path_prefix};

use super::client::Client;
use super::url;

pub const POOL: &str = "tagway-pool";
pub const REQUEST_ID: &str = "X-Request-Id";
const HOP_BY_HOP: [&str; 6] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authenticate",
    "te",
    "upgrade",
];
const MAX_REQUEST_ID_LEN: usize = 128;

pub fn request_id(headers: &HeaderMap, client: &Client) -> HeaderValue {
    let usable = |id: &&HeaderValue| {
        client.via_trusted_proxy && (1..=MAX_REQUEST_ID_LEN).contains(&id.len())
    };
    headers
        .get(REQUEST_ID)
        .filter(usable)
        .cloned()
        .unwrap_or_else(|| {
            let id = format!("{:016x}{:016x}", fastrand::u64(..), fastrand::u64(..));
            HeaderValue::try_from(id).expect("hex digits are a header value")
        })
}

/// Tells the backend who asked, and for what.
pub fn add_forwarded(
    request: &mut RequestHeader,
    client: &Client,
    listener: &Listener,
) -> Result<()> {
    let forged = |name: &&HeaderName| !client.via_trusted_proxy && speaks_for_a_proxy(name);
    for name in request
        .headers
        .keys()
        .filter(forged)
        .cloned()
        .collect::<Vec<_>>()
    {
        request.remove_header(&name);
    }
    request.remove_header(POOL);
    request.append_header("Via", HeaderValue::from_static("1.1 tagway"))?;

    let peer = client.peer.to_string();
    let hops = request
        .headers
        .get_all("x-forwarded-for")
        .iter()
        .map(HeaderValue::as_bytes);
    let hops = hops
        .chain([peer.as_bytes()])
        .collect::<Vec<_>>()
        .join(&b", "[..]);
    request.insert_header("X-Forwarded-For", hops)?;
    if let Some(host) = request.headers.get(header::HOST).cloned() {
        insert_if_absent(request, "X-Forwarded-Host", || host)?;
    }
    insert_if_absent(request, "X-Forwarded-Proto", || {
        HeaderValue::from_static(if listener.tls { "https" } else { "http" })
    })?;
    insert_if_absent(request, "X-Forwarded-Port", || {
        HeaderValue::from(listener.address.port())
    })?;
    request.insert_header("X-Real-Ip", client.address.to_string())
}

/// CGI-style servers read `x_forwarded_for` as `x-forwarded-for`, so both spellings count.
fn speaks_for_a_proxy(name: &HeaderName) -> bool {
    let mut words = name.as_str().split(['-', '_']);
    matches!(
        [words.next(), words.next(), words.next()],
        [Some("forwarded"), None, _]
            | [Some("x"), Some("forwarded"), _]
            | [Some("x"), Some("real"), Some("ip")]
            | [Some("x"), Some("request"), Some("id")]
    )
}

fn insert_if_absent(
    request: &mut RequestHeader,
    name: &'static str,
    value: impl FnOnce() -> HeaderValue,
) -> Result<()> {
    if request.headers.contains_key(name) {
        return Ok(());
    }
    request.insert_header(name, value())
}

/// Applies the picked instance's `strip=`, `prepend=` and `host=`.
pub fn apply_forwarding(request: &mut RequestHeader, forwarding: &Forwarding) -> Result<()> {
    let Forwarding { strip, prepend, .. } = forwarding;
    if !strip.is_empty() && strip_path_prefix(request.uri.path(), strip).is_some() {
        request.insert_header("X-Forwarded-Prefix", strip)?;
    }
    if !strip.is_empty() || !prepend.is_empty() {
        request.set_raw_path(url::rewrite(request, forwarding).as_bytes())?;
    }
    match &forwarding.host {
        Some(host) => request.insert_header(header::HOST, host),
        None if request.headers.contains_key(header::HOST) => Ok(()),
        // The backend is addressed in HTTP/1.1, which needs the header even when it is empty.
        None => request.insert_header(header::HOST, ""),
    }
}

/// Pingora misses a `close` that is not on the first `Connection` line (RFC 9112, section 9.6).
pub fn asks_to_close(headers: &HeaderMap) -> bool {
    connection_options(headers).any(|option| option.eq_ignore_ascii_case(b"close"))
}

fn connection_options(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    (headers.get_all(header::CONNECTION).iter())
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
}

/// A copy of the request for a filter to send elsewhere, over a connection of its own.
pub fn without_hop_by_hop(request: &RequestHeader) -> RequestHeader {
    let mut copy = request.clone();
    let nominated =
        connection_options(&request.headers).filter_map(|name| std::str::from_utf8(name).ok());
    let of_the_body = [
        "content-length",
        "transfer-encoding",
        "expect",
        "proxy-authorization",
    ];
    for name in nominated
        .filter(|name| !name.eq_ignore_ascii_case("host"))
        .chain(HOP_BY_HOP)
        .chain(of_the_body)
    {
        copy.remove_header(name);
    }
    copy
}

/// Pingora does this for requests, but not for responses (RFC 9110, section 7.6.1).
pub fn remove_hop_by_hop(response: &mut ResponseHeader, client_version: Version) {
    if response.status == StatusCode::SWITCHING_PROTOCOLS {
        return;
    }
    let nominated: Vec<HeaderName> = connection_options(&response.headers)
        .filter_map(|name| HeaderName::from_bytes(name).ok())
        .filter(|name| name != header::CONTENT_LENGTH && name != header::TRANSFER_ENCODING)
        .collect();
    for name in nominated.iter().map(HeaderName::as_str).chain(HOP_BY_HOP) {
        response.remove_header(name);
    }
    if client_version != Version::HTTP_2 {
        response.remove_header(&header::TRAILER);
        response.set_version(Version::HTTP_11);
    }
    // An HTTP/1.0 client cannot read chunks: its body ends when the connection does.
    if client_version == Version::HTTP_10 {
        response.remove_header(&header::TRANSFER_ENCODING);
    }
}

pub fn accepts_events(request: &RequestHeader) -> bool {
    (request.headers.get_all(header::ACCEPT).iter())
        .flat_map(|line| line.as_bytes().split(|byte| b",;".contains(byte)))
        .any(|kind| kind.trim_ascii().eq_ignore_ascii_case(b"text/event-stream"))
}

pub fn content_length(headers: &HeaderMap) -> Option<u64> {
    headers
        .get(header::CONTENT_LENGTH)?
        .to_str()
        .ok()?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_may_stand_anywhere_among_the_accepted_types() {
        let accepts = |types: &str| {
            let mut request = RequestHeader::build("GET", b"/", None).unwrap();
            request.insert_header("accept", types).unwrap();
            accepts_events(&request)
        };
        assert!(accepts("text/event-stream"));
        assert!(accepts("application/json, Text/Event-Stream;q=0.9"));
        assert!(!accepts("text/html, */*"));
    }
}
