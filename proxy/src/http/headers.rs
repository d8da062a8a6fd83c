//! The headers that a proxy adds, and those it must not pass on.

use std::net::IpAddr;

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
pub fn add_forwarded(
    request: &mut RequestHeader,
    client: &Client,
    listener: &Listener,
) -> Result<()> {
    let is_believed = client.via_trusted_proxy;
    let is_unwanted = |name: &&HeaderName| {
        name.as_str() == POOL || (!is_believed && speaks_for_a_proxy(name.as_str()))
    };
    let unwanted: Vec<_> = request
        .headers
        .keys()
        .filter(is_unwanted)
        .cloned()
        .collect();
    for name in unwanted {
        request.remove_header(&name);
    }
    request.append_header("Via", const { HeaderValue::from_static("1.1 tagway") })?;

    let (peer, address) = (address_value(client.peer), client.address);
    let hops = match is_believed {
        true => {
            let earlier = request.headers.get_all("x-forwarded-for").iter();
            let hops: Vec<_> = earlier.chain([&peer]).map(HeaderValue::as_bytes).collect();
            HeaderValue::try_from(hops.join(&b", "[..])).expect("joined values are a value")
        }
        false => peer.clone(),
    };
    request.insert_header("X-Forwarded-For", hops)?;
    let host = request.headers.get(header::HOST).cloned();
    let scheme = match listener.tls {
        true => const { HeaderValue::from_static("https") },
        false => const { HeaderValue::from_static("http") },
    };
    for (name, value) in [
        ("X-Forwarded-Host", host),
        ("X-Forwarded-Proto", Some(scheme)),
        ("X-Forwarded-Port", Some(listener.address.port().into())),
    ] {
        if let Some(value) = value.filter(|_| !(is_believed && request.headers.contains_key(name)))
        {
            request.insert_header(name, value)?;
        }
    }
    match address == client.peer {
        true => request.insert_header("X-Real-Ip", peer),
        false => request.insert_header("X-Real-Ip", address_value(address)),
    }
}

fn address_value(address: IpAddr) -> HeaderValue {
    HeaderValue::try_from(address.to_string()).expect("an address is a header value")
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
    let nominated: Vec<_> = connection_options(&response.headers).collect();
    let is_nominated = |name: &HeaderName| {
        !matches!(*name, header::CONTENT_LENGTH | header::TRANSFER_ENCODING)
            && nominated
                .iter()
                .any(|it| it.eq_ignore_ascii_case(name.as_ref()))
    };
    let is_unwanted = |name: &&HeaderName| {
        HOP_BY_HOP.contains(&name.as_str())
            || is_nominated(name)
            || (*name == header::TRAILER && client_version != Version::HTTP_2)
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
