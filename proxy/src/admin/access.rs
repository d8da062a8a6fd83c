//! Who may use `/v1`.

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

/// A client that [`guard`] has admitted.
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

pub async fn guard(
    State(admin): Shared,
    ConnectInfo(address): ConnectInfo<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let config = admin.snapshots.load().config.clone();
    let claim = Claim {
        headers: request.headers(),
        peer: address.ip(),
        config: &config,
    };
    // Every call of `forward_auth` has this header, and may pass on a client's token.
    if claim.headers.contains_key("x-forwarded-method") {
        return Err(forbidden("/v1 is not a service for forward_auth"));
    }
    match request.method().is_safe() {
        true => claim.may_read()?,
        false => claim.may_write()?,
    }
    let can_write = claim.may_write().is_ok();
    request
        .extensions_mut()
        .insert(Caller { address, can_write });
    Ok(next.run(request).await)
}

struct Claim<'a> {
    headers: &'a HeaderMap,
    peer: IpAddr,
    config: &'a Config,
}

impl Claim<'_> {
    fn may_read(&self) -> Result<(), ApiError> {
        match (&self.config.admin_token, &self.config.admin_read_token) {
            (None, None) => self.ensure_local(),
            (write, read) if self.shows(write) | self.shows(read) => Ok(()),
            _ => Err(needs_token()),
        }
    }

    fn may_write(&self) -> Result<(), ApiError> {
        let verdict = match &self.config.admin_token {
            None => self.ensure_local(),
            token if self.shows(token) => Ok(()),
            _ => Err(needs_token()),
        };
        verdict.map_err(|refusal| match self.shows(&self.config.admin_read_token) {
            true => forbidden("this token only reads; a write needs the admin token"),
            false => refusal,
        })
    }

    fn text(&self, name: HeaderName) -> Option<&str> {
        Some(self.headers.get(name)?.to_str().unwrap_or_default())
    }

    fn shows(&self, token: &Option<Secret>) -> bool {
        let given = self
            .text(header::AUTHORIZATION)
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map_or("", |(_, given)| given.trim());
        token.as_ref().is_some_and(|token| is_token(given, token))
    }

    /// A browser or a proxy on this host connects from loopback too, on a stranger's behalf.
    fn ensure_local(&self) -> Result<(), ApiError> {
        if !self.peer.to_canonical().is_loopback() {
            let cause = "off loopback, /v1 needs a token: start tagway with TAGWAY_ADMIN_TOKEN set";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, cause));
        }
        let authority = self.text(header::HOST).unwrap_or_default();
        let host = normalize_host(authority);
        let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        let is_cross_site = self
            .text(header::ORIGIN)
            .is_some_and(|origin| origin.strip_prefix("http://") != Some(authority))
            || self
                .text(HeaderName::from_static("sec-fetch-site"))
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

/// Does one step for each byte given, so its time tells neither the token's bytes nor its length.
fn is_token(given: &str, token: &Secret) -> bool {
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
        let (near, mapped, far) = ("127.0.0.1", "::ffff:127.0.0.1", "192.0.2.1");
        for (write, read, given, peer, expected) in [
            ("", "", "", near, [200, 200]),
            ("", "", "", mapped, [200, 200]),
            ("", "", "any", far, [401, 401]),
            ("w", "r", "w", far, [200, 200]),
            ("w", "r", "r", near, [200, 403]),
            ("w", "r", "ww", near, [401, 401]),
            ("w", "", "", near, [401, 401]),
            ("", "r", "r", far, [200, 403]),
            ("", "r", "r", near, [200, 200]),
            ("", "r", "", near, [401, 200]),
            ("", "r", "", far, [401, 401]),
        ] {
            let mut config = Config::default();
            (config.admin_token, config.admin_read_token) = (Secret::new(write), Secret::new(read));
            let claim = Claim {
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
            let statuses = [claim.may_read(), claim.may_write()]
                .map(|verdict| verdict.into_response().status().as_u16());
            assert_eq!(statuses, expected, "{write:?} {read:?} {given:?} {peer}");
        }
    }
}
