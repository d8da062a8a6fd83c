//! The headers that a proxy adds, and those it must not pass on.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{StatusCode, Version};
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};
use tagway_config::{Forwarding, Listener, strip_path_prefix};

use super::client::Client;
use super::draft::{Draft, Value};
use super::url;

pub const POOL: &str = "tagway-pool";
pub const REQUEST_ID: &str = "X-Request-Id";
const FORWARDED_FOR: &str = "X-Forwarded-For";
const HOP_BY_HOP: [&str; 6] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authenticate",
    "te",
    "upgrade",
];
const MAX_REQUEST_ID_LEN: usize = 128;
const HEX: &[u8; 16] = b"0123456789abcdef";

/// Only a trusted proxy's is kept.
pub fn request_id(headers: &HeaderMap, client: &Client) -> HeaderValue {
    let given = (client.via_trusted_proxy.then(|| headers.get(REQUEST_ID))).flatten();
    if let Some(id) = given.filter(|id| (1..=MAX_REQUEST_ID_LEN).contains(&id.len())) {
        return id.clone();
    }
    let random = fastrand::u128(..).to_be_bytes();
    let digits = random.map(|byte| [byte >> 4, byte & 15].map(|digit| HEX[usize::from(digit)]));
    HeaderValue::from_bytes(digits.as_flattened()).expect("hex digits are a header value")
}

/// Tells the backend who asked, and for what.
pub fn add_forwarded(request: &mut Draft, client: &Client, listener: &Listener) -> Result<()> {
    let is_unwanted = |name: &&HeaderName| {
        name.as_str() == POOL || (!client.via_trusted_proxy && speaks_for_a_proxy(name.as_str()))
    };
    let unwanted: Vec<_> = request
        .head()
        .headers
        .keys()
        .filter(is_unwanted)
        .cloned()
        .collect();
    for name in unwanted {
        request.edit().remove_header(&name);
    }
    let via = const { HeaderValue::from_static("1.1 tagway") };
    match request.has("Via") {
        true => request.edit().append_header("Via", via).map(drop)?,
        false => request.set("Via", &via)?,
    }
    if request.has(FORWARDED_FOR) {
        let mut hops = Vec::new();
        for earlier in request.head().headers.get_all(FORWARDED_FOR) {
            hops.extend([earlier.as_bytes(), b", "].into_iter().flatten());
        }
        client.peer.write_to(&mut hops);
        request.edit().insert_header(FORWARDED_FOR, hops)?;
    } else {
        request.set(FORWARDED_FOR, &client.peer)?;
    }
    if let Some(host) = request.head().headers.get(header::HOST).cloned() {
        request.set_if_absent("X-Forwarded-Host", &host)?;
    }
    let scheme = match listener.tls {
        true => const { HeaderValue::from_static("https") },
        false => const { HeaderValue::from_static("http") },
    };
    request.set_if_absent("X-Forwarded-Proto", &scheme)?;
    request.set_if_absent("X-Forwarded-Port", &listener.address.port())?;
    request.set("X-Real-Ip", &client.address)
}

/// CGI-style servers read `x_forwarded_for` as `x-forwarded-for`, so both spellings count.
fn speaks_for_a_proxy(name: &str) -> bool {
    let mut words = name.as_bytes().split(|byte| b"-_".contains(byte));
    name.starts_with(['f', 'x'])
        && matches!(
            [words.next(), words.next(), words.next()],
            [Some(b"forwarded"), None, _]
                | [Some(b"x"), Some(b"forwarded"), _]
                | [Some(b"x"), Some(b"real"), Some(b"ip")]
                | [Some(b"x"), Some(b"request"), Some(b"id")]
        )
}

/// Applies the picked instance's `strip=`, `prepend=` and `host=`.
pub fn apply_forwarding(request: &mut Draft, forwarding: &Forwarding) -> Result<()> {
    let Forwarding { strip, prepend, .. } = forwarding;
    if !strip.is_empty() && strip_path_prefix(request.head().uri.path(), strip).is_some() {
        request.edit().insert_header("X-Forwarded-Prefix", strip)?;
    }
    if !strip.is_empty() || !prepend.is_empty() {
        let target = url::rewrite(request.head(), forwarding);
        request.edit().set_raw_path(target.as_bytes())?;
    }
    match &forwarding.host {
        Some(host) => request.edit().insert_header(header::HOST, host),
        None if request.has("host") => Ok(()),
        // The backend is addressed in HTTP/1.1, which needs the header even when it is empty.
        None => request.edit().insert_header(header::HOST, ""),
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
    let nominated: Vec<_> = connection_options(&response.headers)
        .filter(|name| !name.eq_ignore_ascii_case(b"keep-alive"))
        .collect();
    let is_final = !response.status.is_informational();
    let is_nominated = |name: &HeaderName| {
        !matches!(*name, header::CONTENT_LENGTH | header::TRANSFER_ENCODING)
            && nominated
                .iter()
                .any(|it| it.eq_ignore_ascii_case(name.as_ref()))
    };
    let is_unwanted = |name: &&HeaderName| match **name {
        // Pingora replaces or removes this one as it writes the head.
        header::CONNECTION => !is_final,
        header::TRAILER if client_version != Version::HTTP_2 => true,
        _ => HOP_BY_HOP.contains(&name.as_str()) || is_nominated(name),
    };
    // One pass over what is there costs less than a look-up for each that might be.
    let unwanted: Vec<_> = response
        .headers
        .keys()
        .filter(is_unwanted)
        .cloned()
        .collect();
    for name in unwanted {
        response.remove_header(&name);
    }
    if client_version != Version::HTTP_2 {
        response.set_version(Version::HTTP_11);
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
