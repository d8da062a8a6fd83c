//! The request's URL: normalised once, then matched, rewritten and forwarded.

use std::borrow::Cow;

use http::header::HOST;
use http::uri::Authority;
use pingora_http::RequestHeader;
use tagway_config::{Forwarding, normalize_path, strip_path_prefix};

use super::reply::Refusal;

/// Leaves the request in origin form, with its authority in `Host` and its path normalised.
pub fn normalize(request: &mut RequestHeader, merge_slashes: bool) -> Result<(), Refusal> {
    if let Some(authority) = request.uri.authority().cloned() {
        (request.insert_header(HOST, authority.as_str())).map_err(|_| Refusal::BAD_HOST)?;
    }
    // Only HTTP/1.0 may leave the host out (RFC 9112, section 3.2).
    match request.headers.get(HOST) {
        None if request.version <= http::Version::HTTP_10 => {}
        Some(host) if host.is_empty() || is_authority(host.as_bytes()) => {}
        _ => return Err(Refusal::BAD_HOST),
    }
    if !request.raw_path_is_utf8() {
        return Err(Refusal::BAD_PATH);
    }
    let path = normalize_path(request.uri.path(), merge_slashes).map_err(|_| Refusal::BAD_PATH)?;
    if matches!(path, Cow::Owned(_)) || !request.raw_path().starts_with(b"/") {
        let target = with_query(&path, request);
        (request.set_raw_path(target.as_bytes())).map_err(|_| Refusal::BAD_PATH)?;
    } else if let (Some(_), Some(target)) = (request.uri.authority(), request.uri.path_and_query())
    {
        // As every HTTP/2 request has it.
        request.set_uri(target.clone().into());
    }
    Ok(())
}

fn is_authority(text: &[u8]) -> bool {
    Authority::try_from(text).is_ok_and(|authority| {
        let port = authority.as_str().strip_prefix(authority.host());
        port.is_some_and(|port| port.bytes().skip(1).all(|byte| byte.is_ascii_digit()))
    })
}

pub fn host(request: &RequestHeader) -> &str {
    let host = request.headers.get(HOST);
    host.and_then(|host| host.to_str().ok()).unwrap_or_default()
}

/// The path and query after `strip=` and `prepend=`.
pub fn rewrite(request: &RequestHeader, forwarding: &Forwarding) -> String {
    let path = request.uri.path();
    let rest = strip_path_prefix(path, &forwarding.strip).unwrap_or(path);
    match format!("{}{rest}", forwarding.prepend).as_str() {
        "" => with_query("/", request),
        path => with_query(path, request),
    }
}

/// Fills in `$host` and `$path`. The query goes with the path, unless the template has its own.
pub fn location(template: &str, request: &RequestHeader, forwarding: &Forwarding) -> String {
    let target = rewrite(request, forwarding);
    let has_query = template.contains('?');
    let path = target
        .split_once('?')
        .filter(|_| has_query)
        .map_or(&*target, |(path, _)| path);
    let host = crate::routing::normalize_host(host(request));
    let pieces = template
        .split("$path")
        .map(|piece| piece.replace("$host", &host));
    pieces.collect::<Vec<_>>().join(path)
}

pub fn with_query(path: &str, request: &RequestHeader) -> String {
    match request.uri.query() {
        Some(query) => format!("{path}?{query}"),
        None => path.to_owned(),
    }
}
