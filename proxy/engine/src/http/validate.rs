//! The first stage of a request: the checks that come before routing.
//!
//! The path is normalized here, once, so that routes match the same path that instances receive.

use std::borrow::Cow;

use http::Method;
use tagway_config::{Config, PoolRef, normalize_path};
use tagway_wire::{BodyLength, RequestHead, name, validate};

use crate::exchange::Exchange;
use crate::reply::ProxyError;

/// A request that has passed through tagway this often is in a loop. Fewer passes are allowed,
/// because a gateway behind tagway may call back through it.
const MAX_VIA_HOPS: usize = 8;

/// Checks the head and normalizes its path. Returns `body` unchanged.
pub fn check_and_normalize(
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
    let own_hops = head
        .headers
        .list(name::VIA)
        .filter(|hop| hop.ends_with(b" tagway"));
    if own_hops.count() >= MAX_VIA_HOPS {
        return Err(ProxyError::LOOP);
    }
    if is_options_asterisk(head) {
        return Ok(body);
    }
    let path = normalize_path(head.path(), config.traffic.merge_slashes);
    if let Cow::Owned(path) = path.map_err(|_| ProxyError::BAD_PATH)? {
        head.set_path(&path);
    }
    Ok(body)
}

/// Whether the request is `OPTIONS *`, which serves as a ping. It names no resource, so it has no
/// route (RFC 9110, section 9.3.7).
pub fn is_options_asterisk(head: &RequestHead) -> bool {
    head.method == Method::OPTIONS && head.path() == "*"
}

/// The pool that the `Tagway-Pool` header names, if this client is allowed to choose one.
pub fn requested_pool(
    exchange: &Exchange<'_>,
    head: &RequestHead,
) -> Result<Option<PoolRef>, ProxyError> {
    let config = exchange.config();
    let Some(name) = head.headers.get(name::TAGWAY_POOL) else {
        return Ok(None);
    };
    if !config
        .traffic
        .pool_header_from
        .contains(exchange.client.address)
    {
        return Ok(None);
    }
    let colors = &config.routing.known.colors;
    let pool = colors.pool_or_role(&String::from_utf8_lossy(name));
    pool.map(Some).map_err(|_| ProxyError::BAD_POOL)
}
