//! Requests that are refused before they are routed.

use std::borrow::Cow;

use http::Method;
use tagway_config::{Config, PoolRef, normalize_path};
use tagway_wire::{BodyLength, RequestHead, name, validate};

use crate::exchange::Exchange;
use crate::reply::ProxyError;

/// A gateway behind tagway may call back through it, so a few passes are not yet a loop.
const MAX_PASSES: usize = 8;

/// Checks the head, and leaves its path in the one spelling that is both matched and forwarded.
pub fn accept(
    head: &mut RequestHead,
    body: BodyLength,
    config: &Config,
) -> Result<BodyLength, ProxyError> {
    if head.method == Method::CONNECT {
        return Err(ProxyError::CONNECT);
    }
    validate::host(head).map_err(ProxyError::malformed)?;
    if matches!(body, BodyLength::Known(length) if length > config.limits.body_size) {
        return Err(ProxyError::BODY_TOO_LARGE);
    }
    let passes = head
        .headers
        .list(name::VIA)
        .filter(|hop| hop.ends_with(b" tagway"));
    if passes.count() >= MAX_PASSES {
        return Err(ProxyError::LOOP);
    }
    if is_about_the_server(head) {
        return Ok(body);
    }
    let path = normalize_path(head.path(), config.traffic.merge_slashes);
    if let Cow::Owned(path) = path.map_err(|_| ProxyError::BAD_PATH)? {
        head.set_path(&path);
    }
    Ok(body)
}

/// `OPTIONS *` names no resource, so it has no route (RFC 9110, section 9.3.7). It serves as a ping.
pub fn is_about_the_server(head: &RequestHead) -> bool {
    head.method == Method::OPTIONS && head.path() == "*"
}

/// The pool in `Tagway-Pool`, if the client may choose one.
pub fn wanted_pool(
    exchange: &Exchange<'_>,
    head: &RequestHead,
) -> Result<Option<PoolRef>, ProxyError> {
    let config = exchange.config();
    match head.headers.get(name::TAGWAY_POOL) {
        Some(name)
            if config
                .traffic
                .pool_header_from
                .contains(exchange.client.address) =>
        {
            let pool = config
                .routing
                .known
                .colors
                .pool_or_role(&String::from_utf8_lossy(name));
            pool.map(Some).map_err(|_| ProxyError::BAD_POOL)
        }
        _ => Ok(None),
    }
}
