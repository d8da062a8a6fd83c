//! Access control for the `/v1` API.
//!
//! A client shows a bearer token: the admin token allows everything, and the read token allows
//! reads. Where no token is configured, only direct requests from this host are admitted.

use std::net::{IpAddr, SocketAddr};

use axum::extract::{ConnectInfo, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;
use tagway_config::{Config, Secret};
use tagway_engine::routing::normalize_host;

use super::{ApiError, Shared};

/// A client that [`authorize`] has admitted.
#[derive(Clone)]
pub struct Caller {
    pub address: SocketAddr,
    pub can_write: bool,
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = StatusCode;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        request
            .extensions
            .get()
            .cloned()
            .ok_or(StatusCode::FORBIDDEN)
    }
}

/// The middleware that admits or refuses a request, and attaches its [`Caller`].
pub async fn authorize(
    State(admin): Shared,
    ConnectInfo(address): ConnectInfo<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let config = admin.snapshots.load().config.clone();
    let credentials = Credentials {
        headers: request.headers(),
        peer: address.ip(),
        config: &config,
    };
    // Every request from a `forward_auth` filter has this header, and may carry a client's token.
    if credentials.headers.contains_key("x-forwarded-method") {
        return Err(forbidden("/v1 is not a service for forward_auth"));
    }
    if request.method().is_safe() {
        credentials.may_read()?;
    } else {
        credentials.may_write()?;
    }
    let can_write = credentials.may_write().is_ok();
    request
        .extensions_mut()
        .insert(Caller { address, can_write });
    Ok(next.run(request).await)
}

/// The facts about a request that decide its access.
struct Credentials<'a> {
    headers: &'a HeaderMap,
    peer: IpAddr,
    config: &'a Config,
}

impl Credentials<'_> {
    fn may_read(&self) -> Result<(), ApiError> {
        match (&self.config.admin_token, &self.config.admin_read_token) {
            (None, None) => self.ensure_local(),
            // Both tokens are always compared, so that timing does not show which one matched.
            (write, read) if self.has_token(write) | self.has_token(read) => Ok(()),
            _ => Err(needs_token()),
        }
    }

    fn may_write(&self) -> Result<(), ApiError> {
        let result = match &self.config.admin_token {
            None => self.ensure_local(),
            token if self.has_token(token) => Ok(()),
            _ => Err(needs_token()),
        };
        if result.is_err() && self.has_token(&self.config.admin_read_token) {
            return Err(forbidden(
                "this token only reads; a write needs the admin token",
            ));
        }
        result
    }

    /// Returns a header's value, which is empty if it is not visible ASCII.
    fn header(&self, name: HeaderName) -> Option<&str> {
        Some(self.headers.get(name)?.to_str().unwrap_or_default())
    }

    fn has_token(&self, token: &Option<Secret>) -> bool {
        let given = self
            .header(header::AUTHORIZATION)
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map_or("", |(_, given)| given.trim());
        token
            .as_ref()
            .is_some_and(|token| matches_token(given, token))
    }

    /// Admits only a direct request from this host. A loopback peer is not enough, since a browser
    /// or a proxy on this host also connects from loopback, on a stranger's behalf.
    fn ensure_local(&self) -> Result<(), ApiError> {
        if !self.peer.to_canonical().is_loopback() {
            let cause = "off loopback, /v1 needs a token: start tagway with TAGWAY_ADMIN_TOKEN set";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, cause));
        }
        let authority = self.header(header::HOST).unwrap_or_default();
        let host = normalize_host(authority);
        let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        let is_cross_site = self
            .header(header::ORIGIN)
            .is_some_and(|origin| origin.strip_prefix("http://") != Some(authority))
            || self
                .header(HeaderName::from_static("sec-fetch-site"))
                .is_some_and(|site| !matches!(site, "same-origin" | "none"));
        let is_proxied = self.headers.keys().map(HeaderName::as_str).any(|name| {
            name.starts_with("x-forwarded-") || matches!(name, "forwarded" | "via" | "x-real-ip")
        });
        let cause = if host != "localhost" && !is_address {
            "without a token, /v1 answers only to `localhost` or an IP address"
        } else if is_cross_site {
            "without a token, /v1 refuses requests from other sites"
        } else if is_proxied {
            "without a token, /v1 refuses requests that came through a proxy"
        } else {
            return Ok(());
        };
        Err(forbidden(cause))
    }
}

/// Compares in a time that depends only on the length of `given`, so that timing reveals neither
/// the token's bytes nor its length.
fn matches_token(given: &str, token: &Secret) -> bool {
    let token = token.reveal();
    let pairs = given.bytes().zip(token.bytes().cycle());
    let same_length = given.len().ct_eq(&token.len());
    pairs
        .fold(same_length, |same, (a, b)| same & a.ct_eq(&b))
        .into()
}

fn needs_token() -> ApiError {
    let cause =
        "send the admin token as `Authorization: Bearer TOKEN`; commands read it from TAGWAY_TOKEN";
    ApiError::new(StatusCode::UNAUTHORIZED, cause)
}

fn forbidden(cause: &str) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, cause)
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;

    use super::*;

    #[test]
    fn tokens_and_the_peer_decide_who_reads_and_who_writes() {
        let (loopback, mapped, remote) = ("127.0.0.1", "::ffff:127.0.0.1", "192.0.2.1");
        for (write, read, given, peer, expected) in [
            ("", "", "", loopback, [200, 200]),
            ("", "", "", mapped, [200, 200]),
            ("", "", "any", remote, [401, 401]),
            ("w", "r", "w", remote, [200, 200]),
            ("w", "r", "r", loopback, [200, 403]),
            ("w", "r", "ww", loopback, [401, 401]),
            ("w", "", "", loopback, [401, 401]),
            ("", "r", "r", remote, [200, 403]),
            ("", "r", "r", loopback, [200, 200]),
            ("", "r", "", loopback, [401, 200]),
            ("", "r", "", remote, [401, 401]),
        ] {
            let mut config = Config::default();
            (config.admin_token, config.admin_read_token) = (Secret::new(write), Secret::new(read));
            let credentials = Credentials {
                headers: &HeaderMap::from_iter([
                    (header::HOST, "localhost".parse().unwrap()),
                    (
                        header::AUTHORIZATION,
                        format!("Bearer {given}").parse().unwrap(),
                    ),
                ]),
                peer: peer.parse().unwrap(),
                config: &config,
            };
            let statuses = [credentials.may_read(), credentials.may_write()]
                .map(|result| result.into_response().status().as_u16());
            assert_eq!(statuses, expected, "{write:?} {read:?} {given:?} {peer}");
        }
    }
}
