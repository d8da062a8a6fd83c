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
    admit(
        request.headers(),
        config.admin_token.as_ref(),
        admin.address.ip(),
    )?;
    Ok(next.run(request).await)
}

fn admit(headers: &HeaderMap, token: Option<&Secret>, bound_to: IpAddr) -> Result<(), ApiError> {
    match token {
        Some(token) => check_token(headers, token),
        None if bound_to.is_loopback() => check_local(headers),
        None => {
            let cause = "off loopback, /v1 needs a token: start tagway with TAGWAY_ADMIN_TOKEN set";
            Err(ApiError::new(StatusCode::UNAUTHORIZED, cause))
        }
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn off_loopback_only_a_token_admits() {
        let headers = HeaderMap::from_iter([
            (header::HOST, "localhost".parse().unwrap()),
            (header::AUTHORIZATION, "Bearer right".parse().unwrap()),
        ]);
        let admits =
            |token, ip: [u8; 4]| admit(&headers, Secret::new(token).as_ref(), ip.into()).is_ok();
        assert!(admits("", [127, 0, 0, 1]));
        assert!(!admits("", [0, 0, 0, 0]));
        assert!(!admits("other", [0, 0, 0, 0]));
        assert!(admits("right", [0, 0, 0, 0]));
    }
}
