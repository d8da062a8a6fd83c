//! Access control for the `/v1` API.
//!
//! A client shows a bearer token: `admin_token`, `admin_read_token` or that of a `[[token]]`. Once
//! any token is configured, a read needs one, and once a token that writes is, a write needs one.
//! Until then, only direct requests from this host are admitted.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{ConnectInfo, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use subtle::ConstantTimeEq;
use tagway_config::{Config, NamedToken, Problem, Secret};
use tagway_engine::routing::normalize_host;

use super::confinement::confine;
use super::{ApiError, Shared};

/// Carries the token where `Authorization` is taken, as behind a route with basic authentication.
const TOKEN_HEADER: HeaderName = HeaderName::from_static("tagway-token");

/// A client that [`authorize`] has admitted.
#[derive(Clone)]
pub struct Caller {
    pub address: SocketAddr,
    /// The name of the client's token, or `local` if it was admitted without one.
    pub name: String,
    pub can_write: bool,
    /// The services that the token is confined to. `None` allows all.
    pub services: Option<BTreeSet<String>>,
    /// The config by which the client was admitted.
    config: Arc<Config>,
}

impl Caller {
    /// The client as the subject of a sentence in the audit trail.
    pub fn title(&self) -> &str {
        match self.name.as_str() {
            NamedToken::LOCAL => "A local client",
            name => name,
        }
    }

    /// Whether `service` is among those that the token is for.
    pub fn is_allowed(&self, service: &str) -> bool {
        let is_listed = |own: &BTreeSet<_>| own.contains(&service.trim().to_ascii_lowercase());
        self.services.as_ref().is_none_or(is_listed)
    }

    /// Only a token that reads is confined in what it sees. A pipeline or a dashboard that writes
    /// needs to see what else a change affects.
    pub fn sees_everything(&self) -> bool {
        self.can_write || self.services.is_none()
    }

    /// Whether a response may tell of `service`. The empty name stands for the proxy itself.
    pub fn may_see(&self, service: &str) -> bool {
        self.sees_everything() || service.is_empty() || self.is_allowed(service)
    }

    pub fn may_see_problem(&self, problem: &Problem) -> bool {
        self.may_see(problem.service.as_deref().unwrap_or_default())
    }

    /// Whether `config` has the same tokens as the config that admitted the client.
    pub fn has_same_tokens(&self, config: &Config) -> bool {
        self.config.admin_token == config.admin_token
            && self.config.admin_read_token == config.admin_read_token
            && self.config.tokens == config.tokens
    }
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
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (mut request, body) = request.into_parts();
    let config = admin.snapshots.load().config.clone();
    let credentials = Credentials {
        headers: &request.headers,
        peer: address.ip(),
        config: &config,
    };
    // Every request from a `forward_auth` filter has this header, and may carry a client's token.
    if credentials.headers.contains_key("x-forwarded-method") {
        return Err(forbidden("/v1 is not a service for forward_auth"));
    }
    let name = if request.method.is_safe() {
        credentials.reader()?
    } else {
        credentials.writer()?
    };
    let caller = Caller {
        address,
        name: name.to_owned(),
        can_write: credentials.writer().is_ok(),
        services: credentials.named_token().and_then(|it| it.services.clone()),
        config: config.clone(),
    };
    confine(&caller, &mut request, &admin.snapshots).await?;
    request.extensions.insert(caller);
    Ok(next.run(Request::from_parts(request, body)).await)
}

/// The facts about a request that decide its access.
struct Credentials<'a> {
    headers: &'a HeaderMap,
    peer: IpAddr,
    config: &'a Config,
}

impl Credentials<'_> {
    /// Admits a read, and returns the reader's name.
    fn reader(&self) -> Result<&str, ApiError> {
        let config = self.config;
        // Every token is always compared, so that timing does not show which one matched.
        let is_admin = self.has_token(config.admin_token.as_ref());
        let is_admin_read = self.has_token(config.admin_read_token.as_ref());
        match self.named_token() {
            Some(token) => Ok(&token.name),
            None if is_admin => Ok(NamedToken::ADMIN),
            None if is_admin_read => Ok(NamedToken::ADMIN_READ),
            None if config.admin_token.is_some()
                || config.admin_read_token.is_some()
                || !config.tokens.is_empty() =>
            {
                Err(needs_token())
            }
            None => self.ensure_local().map(|()| NamedToken::LOCAL),
        }
    }

    /// Admits a write, and returns the writer's name.
    fn writer(&self) -> Result<&str, ApiError> {
        let config = self.config;
        let is_admin = self.has_token(config.admin_token.as_ref());
        let is_admin_read = self.has_token(config.admin_read_token.as_ref());
        let has_write_token =
            config.admin_token.is_some() || config.tokens.iter().any(|token| token.can_write);
        let result = match self.named_token() {
            Some(token) if token.can_write => Ok(token.name.as_str()),
            Some(token) => Err(forbidden(&format!(
                "the token {:?} only reads; a write needs a token with can = \"write\"",
                token.name
            ))),
            None if is_admin => Ok(NamedToken::ADMIN),
            None if has_write_token => Err(needs_token()),
            None => self.ensure_local().map(|()| NamedToken::LOCAL),
        };
        if result.is_err() && is_admin_read {
            return Err(forbidden(
                "this token only reads; a write needs the admin token",
            ));
        }
        result
    }

    /// The `[[token]]` that the client has shown. The search never stops early.
    fn named_token(&self) -> Option<&NamedToken> {
        let mut shown = None;
        for token in &self.config.tokens {
            if self.has_token(Some(&token.secret)) {
                shown = Some(token);
            }
        }
        shown
    }

    /// Returns a header's value, which is empty if it is not visible ASCII.
    fn header(&self, name: HeaderName) -> Option<&str> {
        Some(self.headers.get(name)?.to_str().unwrap_or_default())
    }

    fn has_token(&self, token: Option<&Secret>) -> bool {
        let given = self
            .header(header::AUTHORIZATION)
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map_or("", |(_, given)| given.trim());
        let given = self.header(TOKEN_HEADER).map_or(given, str::trim);
        token.is_some_and(|token| matches_token(given, token))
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
            let statuses = [credentials.reader(), credentials.writer()]
                .map(|result| result.map(drop).into_response().status().as_u16());
            assert_eq!(statuses, expected, "{write:?} {read:?} {given:?} {peer}");
        }
    }

    #[test]
    fn a_named_token_ends_local_access_as_the_unnamed_ones_do() {
        for (can, given, expected) in [
            ("write", "", [Err(401), Err(401)]),
            ("write", "s", [Ok("ci"), Ok("ci")]),
            ("read", "", [Err(401), Ok("local")]),
            ("read", "s", [Ok("ci"), Err(403)]),
        ] {
            let text = format!("[[token]]\nname = 'ci'\nsecret = 's'\ncan = '{can}'");
            let bearer = format!("Bearer {given}");
            let credentials = Credentials {
                headers: &HeaderMap::from_iter([
                    (header::HOST, "localhost".parse().unwrap()),
                    (header::AUTHORIZATION, bearer.parse().unwrap()),
                ]),
                peer: [127, 0, 0, 1].into(),
                config: &Config::parse("", &text, &Default::default()).unwrap(),
            };
            let names = [credentials.reader(), credentials.writer()]
                .map(|result| result.map_err(|error| error.into_response().status().as_u16()));
            assert_eq!(names, expected, "{can} {given:?}");
        }
    }
}
