//! Asks another service whether a request may pass.

use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, StatusCode, header};
use tagway_config::AuthService;
use tagway_wire::{Headers, RequestHead, h2 as convert, name};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::{Chain, Filter, FilterContext, FilterResult, Next, Reply, http_client};
use crate::headers::forwarded_copy;
use crate::reply::ProxyError;

const MAX_VERDICT_LEN: usize = 64 << 10;
/// The client divides this among a name's addresses, so one that hangs leaves time for the others.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// nginx's way to describe the request, which some authentication services read in place of ours.
const RIVAL_CLAIMS: [&str; 3] = ["x-original-url", "x-original-uri", "x-original-method"];
/// They frame the request, whatever a pattern matches.
const NEVER_COPIED: [&str; 5] = [
    "host",
    "content-length",
    "transfer-encoding",
    "connection",
    "upgrade",
];

#[derive(Clone, Copy, PartialEq)]
enum Tls {
    None,
    Verified,
    Unverified,
}

/// One client for each kind of [`Tls`], built at its first use, since that reads the system's roots.
static CLIENTS: [OnceCell<Option<reqwest::Client>>; 3] = [const { OnceCell::const_new() }; 3];

/// `None` if TLS cannot be set up. Then nobody passes.
async fn client(tls: Tls) -> Option<&'static reqwest::Client> {
    let build = move || {
        http_client(tls == Tls::Verified)
            .tls_danger_accept_invalid_certs(tls == Tls::Unverified)
            .connect_timeout(CONNECT_TIMEOUT)
            .build()
            .inspect_err(|cause| tracing::error!(%cause, "forward_auth cannot set up TLS"))
            .ok()
    };
    let built = move || async move { spawn_blocking(build).await.ok().flatten() };
    CLIENTS[tls as usize].get_or_init(built).await.as_ref()
}

pub struct ForwardAuth {
    tls: Tls,
    service: AuthService,
}

impl ForwardAuth {
    pub fn new(service: AuthService) -> Self {
        let tls = if service.url.scheme_str() != Some("https") {
            Tls::None
        } else if service.verifies_certificate {
            Tls::Verified
        } else {
            Tls::Unverified
        };
        Self { tls, service }
    }

    async fn authorize(&self, context: FilterContext<'_>) -> Result<(), Reply> {
        let no_verdict = ProxyError::NO_VERDICT.with_status(self.service.failure);
        let subject = if self.service.sees_edits {
            context.edited_request()?
        } else {
            forwarded_copy(context.request, context.client)
        };
        let verdict = self.ask(subject).await.ok_or(no_verdict)?;
        if !verdict.status().is_success() {
            return Err(self.refusal(verdict).await.ok_or(no_verdict)?);
        }
        self.copy(verdict.headers(), context.request, context.chain);
        Ok(())
    }

    /// `subject` is the request that the verdict is on.
    async fn ask(&self, mut subject: RequestHead) -> Option<reqwest::Response> {
        let service = &self.service;
        let (target, host) = (subject.target().into_owned(), subject.host().to_owned());
        let headers = &mut subject.headers;
        // The question has no body, and a host of its own.
        for name in [
            name::HOST,
            name::CONTENT_LENGTH,
            name::EXPECT,
            name::TRAILER,
        ] {
            headers.remove(name);
        }
        for claim in RIVAL_CLAIMS {
            headers.remove(claim);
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
        // The verdict must be on what was routed, even if a trusted proxy passed on another claim.
        headers.set("X-Forwarded-Method", subject.method.as_str());
        headers.set("X-Forwarded-Uri", target);
        headers.set(name::X_FORWARDED_HOST, host);
        let question = convert::to_header_map(subject.headers).ok()?;
        let method = if service.keeps_method {
            subject.method.clone()
        } else {
            Method::GET
        };
        let request = client(self.tls)
            .await?
            .request(method, service.url.to_string());
        request
            .headers(question)
            .timeout(service.timeout)
            .send()
            .await
            .ok()
    }

    async fn refusal(&self, mut verdict: reqwest::Response) -> Option<Reply> {
        if let (Some(page), StatusCode::UNAUTHORIZED) = (&self.service.sign_in, verdict.status()) {
            return Some(Reply::redirect(StatusCode::FOUND, page));
        }
        if self.service.resolves_location
            && let Some(location) = verdict.headers().get(header::LOCATION)
            && let Ok(relative) = location.to_str()
            && reqwest::Url::parse(relative).is_err()
        {
            let location = verdict.url().join(relative).ok()?.as_str().parse().ok()?;
            verdict.headers_mut().insert(header::LOCATION, location);
        }
        relay(verdict).await
    }

    fn copies_cookie(&self, line: &HeaderValue) -> bool {
        let name = line.as_bytes().split(|byte| *byte == b'=').next();
        self.service
            .copy_cookies
            .iter()
            .any(|ours| Some(ours.as_bytes()) == name)
    }

    /// `name` is in lower case.
    fn copies_by_pattern(&self, name: &str) -> bool {
        let mut patterns = self.service.copy_matching.iter();
        patterns.any(|pattern| pattern.0.is_match(&name.replace('_', "-")))
            && !NEVER_COPIED.contains(&name)
    }

    /// A header that the verdict lacks is removed, or the client could supply it.
    fn copy(&self, verdict: &http::HeaderMap, request: &RequestHead, chain: &mut Chain) {
        let sent = request.headers.iter();
        let sent: Vec<_> = sent
            .flat_map(|(name, _)| HeaderName::from_bytes(name.as_bytes()))
            .collect();
        let matching = sent
            .iter()
            .chain(verdict.keys())
            .filter(|name| self.copies_by_pattern(name.as_str()));
        let bytes_of = |value: &HeaderValue| value.as_bytes().to_vec();
        for name in self.service.copy_headers.iter().chain(matching) {
            let values = verdict.get_all(name).iter().map(bytes_of).collect();
            chain.identity.push((name.clone(), values));
        }
        let cookies = verdict.get_all(header::SET_COOKIE).iter();
        let copied = cookies.filter(|line| self.copies_cookie(line));
        chain.cookies.extend(copied.map(bytes_of));
    }
}

/// A refusal goes to the client as it came, since it may be a redirect to a login page.
async fn relay(mut verdict: reqwest::Response) -> Option<Reply> {
    let mut reply = Reply::new(verdict.status());
    reply.head.headers = convert::from_header_map(verdict.headers()).ok()?;
    reply.head.headers.remove_hop_by_hop();
    let mut body = Vec::new();
    while let Some(chunk) = verdict.chunk().await.ok()? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_VERDICT_LEN {
            return None;
        }
    }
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
