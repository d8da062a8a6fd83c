//! Forward authentication: asks another service whether a request may pass, like nginx's
//! `auth_request`.
//!
//! A 2xx lets the request through, and chosen headers of that response go to the instance. Any
//! other response goes to the client.

use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, StatusCode, header};
use tagway_config::AuthService;
use tagway_wire::{Headers, RequestHead, h2 as convert, name};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::chain::sets_cookie;
use super::{Chain, Filter, FilterContext, FilterResult, LocalReply, Next, http_client};
use crate::headers::forwarded_copy;
use crate::reply::ProxyError;
use crate::telemetry::Cause;
use crate::telemetry::traces::RequestTrace;

/// The largest body of a refusal, if the filter sets no limit on responses.
const DEFAULT_REFUSAL_SIZE: u64 = 64 << 10;
/// A refusal is held in memory, so no setting allows a larger one.
const MAX_REFUSAL_SIZE: u64 = 4 << 20;
/// The HTTP client divides this among a name's addresses, so one that hangs leaves time for the
/// others.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// The headers in which nginx describes the request. They are removed, because some authentication
/// services read them instead of tagway's.
const NGINX_ORIGINAL_HEADERS: [&str; 3] = ["x-original-url", "x-original-uri", "x-original-method"];
/// These headers route and frame the request, so no pattern copies them.
const NEVER_COPIED: [&str; 5] = [
    "host",
    "content-length",
    "transfer-encoding",
    "connection",
    "upgrade",
];

#[derive(Clone, Copy, PartialEq)]
enum TlsMode {
    None,
    Verified,
    Unverified,
}

/// The HTTP clients that all forward authentication filters share, one for each [`TlsMode`].
/// Each is built on first use, since that reads the system's roots.
#[derive(Default)]
pub struct AuthClients([OnceCell<Option<reqwest::Client>>; 3]);

impl AuthClients {
    /// Returns `None` if TLS cannot be set up. Every request is then refused.
    async fn get(&self, tls: TlsMode) -> Option<&reqwest::Client> {
        let build = move || {
            http_client(tls == TlsMode::Verified)
                .tls_danger_accept_invalid_certs(tls == TlsMode::Unverified)
                .connect_timeout(CONNECT_TIMEOUT)
                .build()
                .inspect_err(|cause| tracing::error!(%cause, "forward_auth cannot set up TLS"))
                .ok()
        };
        let built = move || async move { spawn_blocking(build).await.ok().flatten() };
        self.0[tls as usize].get_or_init(built).await.as_ref()
    }
}

pub struct ForwardAuth {
    tls: TlsMode,
    service: AuthService,
    pub max_response_size: Option<u64>,
}

impl ForwardAuth {
    pub fn new(service: AuthService) -> Self {
        let tls = if service.url.scheme_str() != Some("https") {
            TlsMode::None
        } else if service.verifies_certificate {
            TlsMode::Verified
        } else {
            TlsMode::Unverified
        };
        Self {
            tls,
            service,
            max_response_size: None,
        }
    }

    async fn authorize(&self, context: FilterContext<'_>) -> Result<(), LocalReply> {
        let auth_failed = ProxyError::AUTH_SERVICE_FAILED.with_status(self.service.failure);
        let checked = if self.service.sees_edits {
            context.edited_request()?
        } else {
            forwarded_copy(context.request, context.client)
        };
        let mut auth_response = self
            .send_auth_request(
                context.auth_clients,
                checked,
                context.client.trace.as_deref(),
            )
            .await
            .ok_or(auth_failed)?;
        let body = self.read_body(&mut auth_response, auth_failed).await?;
        if !auth_response.status().is_success() {
            return Err(self.refusal_reply(auth_response, body).ok_or(auth_failed)?);
        }
        self.copy_from_response(auth_response.headers(), context.request, context.chain);
        Ok(())
    }

    /// Asks the service about the request `checked`. Returns `None` if no response arrives.
    async fn send_auth_request(
        &self,
        clients: &AuthClients,
        mut checked: RequestHead,
        trace: Option<&RequestTrace>,
    ) -> Option<reqwest::Response> {
        let service = &self.service;
        let (target, host) = (checked.target().into_owned(), checked.host().to_owned());
        let headers = &mut checked.headers;
        // The auth request has no body, and goes to a different host.
        for name in [
            name::HOST,
            name::CONTENT_LENGTH,
            name::EXPECT,
            name::TRAILER,
        ] {
            headers.remove(name);
        }
        for original in NGINX_ORIGINAL_HEADERS {
            headers.remove(original);
        }
        headers.retain(|name| {
            service.send_headers.is_empty()
                || service
                    .send_headers
                    .iter()
                    .any(|wanted| name == wanted.into())
                || name
                    .as_bytes()
                    .to_ascii_lowercase()
                    .starts_with(b"x-forwarded-")
        });
        // The service must check what was routed, even if a trusted proxy sent other values.
        headers.set("X-Forwarded-Method", checked.method.as_str());
        headers.set("X-Forwarded-Uri", target);
        headers.set(name::X_FORWARDED_HOST, host);
        if let Some(trace) = trace {
            trace.propagate(headers);
        }
        let auth_headers = convert::to_header_map(checked.headers).ok()?;
        let method = if service.keeps_method {
            checked.method.clone()
        } else {
            Method::GET
        };
        let request = clients
            .get(self.tls)
            .await?
            .request(method, service.url.to_string());
        request
            .headers(auth_headers)
            .timeout(service.timeout)
            .send()
            .await
            .ok()
    }

    /// Reads the response's body if the client is to get it, or if its size is limited. Returns the
    /// body for the client.
    async fn read_body(
        &self,
        response: &mut reqwest::Response,
        failure: ProxyError,
    ) -> Result<Vec<u8>, ProxyError> {
        let status = response.status();
        let signs_in = status == StatusCode::UNAUTHORIZED && self.service.sign_in.is_some();
        let is_passed_on = !status.is_success() && !signs_in;
        let (limit, too_large) = match self.max_response_size {
            Some(limit) => (limit, ProxyError::AUTH_RESPONSE_TOO_LARGE),
            None if is_passed_on => (DEFAULT_REFUSAL_SIZE, failure),
            None => return Ok(Vec::new()),
        };
        let (mut body, mut size) = (Vec::new(), 0);
        while let Some(chunk) = response.chunk().await.map_err(|_| failure)? {
            size += chunk.len() as u64;
            if size > limit || (is_passed_on && size > MAX_REFUSAL_SIZE) {
                return Err(too_large);
            }
            if is_passed_on {
                body.extend_from_slice(&chunk);
            }
        }
        Ok(body)
    }

    /// The local reply for a request that the service refused.
    fn refusal_reply(
        &self,
        mut auth_response: reqwest::Response,
        body: Vec<u8>,
    ) -> Option<LocalReply> {
        if let (Some(page), StatusCode::UNAUTHORIZED) =
            (&self.service.sign_in, auth_response.status())
        {
            return Some(LocalReply::redirect(StatusCode::FOUND, page));
        }
        if self.service.resolves_location
            && let Some(location) = auth_response.headers().get(header::LOCATION)
            && let Ok(relative) = location.to_str()
            && reqwest::Url::parse(relative).is_err()
        {
            let location = auth_response
                .url()
                .join(relative)
                .ok()?
                .as_str()
                .parse()
                .ok()?;
            auth_response
                .headers_mut()
                .insert(header::LOCATION, location);
        }
        to_local_reply(&auth_response, body)
    }

    /// Whether a `copy_matching` pattern selects this header. `name` is in lower case.
    fn copies_by_pattern(&self, name: &str) -> bool {
        let mut patterns = self.service.copy_matching.iter();
        patterns.any(|pattern| pattern.0.is_match(&name.replace('_', "-")))
            && !NEVER_COPIED.contains(&name)
    }

    /// Copies the chosen headers and cookies from the service's response. A chosen header that the
    /// response lacks is removed from the request, or the client could supply it.
    fn copy_from_response(
        &self,
        auth_response: &http::HeaderMap,
        request: &RequestHead,
        chain: &mut Chain,
    ) {
        let sent = request.headers.iter();
        let sent: Vec<_> = sent
            .flat_map(|(name, _)| HeaderName::from_bytes(name.as_bytes()))
            .collect();
        let matching = sent
            .iter()
            .chain(auth_response.keys())
            .filter(|name| self.copies_by_pattern(name.as_str()));
        let bytes_of = |value: &HeaderValue| value.as_bytes().to_vec();
        for name in self.service.copy_headers.iter().chain(matching) {
            let values = auth_response.get_all(name).iter().map(bytes_of).collect();
            chain.identity.push((name.clone(), values));
        }
        let names = &self.service.copy_cookies;
        // The instance's own cookie of the same name would override the service's.
        if auth_response.contains_key(header::SET_COOKIE) {
            chain.reserved_cookies.extend_from_slice(names);
        }
        let cookies = auth_response.get_all(header::SET_COOKIE).iter();
        let copied = cookies.filter(|line| sets_cookie(line.as_bytes(), names));
        chain.cookies.extend(copied.map(bytes_of));
    }
}

/// Passes the service's refusal to the client unchanged, since it may be a redirect to a login
/// page.
fn to_local_reply(auth_response: &reqwest::Response, body: Vec<u8>) -> Option<LocalReply> {
    let mut reply = LocalReply::new(auth_response.status());
    reply.cause = Some(if auth_response.status().is_server_error() {
        Cause::AuthServiceFailed
    } else {
        Cause::Denied
    });
    reply.head.headers = convert::from_header_map(auth_response.headers()).ok()?;
    reply.head.headers.remove_hop_by_hop();
    reply.body = body.into();
    Some(reply)
}

impl Filter for ForwardAuth {
    fn on_request_trailers(&self, trailers: &mut Headers) {
        trailers.retain(|name| {
            !self.copies_by_pattern(&String::from_utf8_lossy(name.as_bytes()).to_ascii_lowercase())
        });
    }

    fn asks_for_credentials(&self) -> bool {
        true
    }

    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        Ok(Next::Wait(Box::pin(self.authorize(context))))
    }
}
