//! Who may use `/v1`.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;
use tagway_config::Secret;

use super::{ApiError, Shared};
use crate::routing::normalize_host;

pub async fn guard(
    State(admin): Shared,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let config = admin.published.load().config.clone();
    match &config.admin_token {
        Some(token) => check_token(request.headers(), token)?,
        None if admin.address.ip().is_loopback() => check_local(request.headers())?,
        None => {
            let cause = "off loopback, /v1 needs a token: start tagway with TAGWAY_ADMIN_TOKEN set";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, cause));
        }
    }
    Ok(next.run(request).await)
}

fn text(headers: &HeaderMap, name: header::HeaderName) -> Option<&str> {
    Some(headers.get(name)?.to_str().unwrap_or_default())
}

fn check_token(headers: &HeaderMap, token: &Secret) -> Result<(), ApiError> {
    let given = (text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' ')))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map_or("", |(_, given)| given.trim());
    if given.as_bytes().ct_eq(token.reveal().as_bytes()).into() {
        return Ok(());
    }
    let cause =
        "send the admin token as `Authorization: Bearer TOKEN`; commands read it from TAGWAY_TOKEN";
    Err(ApiError::new(StatusCode::UNAUTHORIZED, cause))
}

/// A browser or a proxy on this host connects from loopback too, on a stranger's behalf.
fn check_local(headers: &HeaderMap) -> Result<(), ApiError> {
    let authority = text(headers, header::HOST).unwrap_or_default();
    let host = normalize_host(authority);
    let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let origin = text(headers, header::ORIGIN);
    let cause = if host != "localhost" && !is_address {
        "without a token, /v1 answers only to `localhost` or an IP address"
    } else if origin.is_some_and(|origin| origin.strip_prefix("http://") != Some(authority)) {
        "without a token, /v1 refuses requests from other sites"
    } else if headers.contains_key("x-forwarded-for") {
        "without a token, /v1 refuses requests that came through a proxy"
    } else {
        return Ok(());
    };
    Err(ApiError::new(StatusCode::FORBIDDEN, cause))
}
