//! Asks another service whether a request may pass.

use http::{HeaderName, HeaderValue, Method, StatusCode, header};
use pingora_http::{RequestHeader, ResponseHeader};
use tagway_config::AuthService;

use super::{Chain, Filter, Next, Reply, Ruling, Turn, http_client};
use crate::http::draft::Draft;
use crate::http::reply::Refusal;
use crate::http::{headers, url};

const MAX_VERDICT_LEN: usize = 64 << 10;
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

pub struct ForwardAuth {
    /// `None` if TLS cannot be set up. Then nobody passes.
    client: Option<reqwest::Client>,
    service: AuthService,
}

impl ForwardAuth {
    pub fn new(service: AuthService) -> Self {
        let client =
            http_client(service.url.scheme_str() == Some("https") && service.verifies_certificate)
                .tls_danger_accept_invalid_certs(!service.verifies_certificate)
                .build()
                .inspect_err(|cause| tracing::error!(%cause, "forward_auth cannot set up TLS"));
        Self {
            client: client.ok(),
            service,
        }
    }

    async fn authorize(&self, turn: Turn<'_>) -> Result<(), Reply> {
        let no_verdict = Refusal::NO_VERDICT.with_status(self.service.failure);
        let subject = self.subject(&turn)?;
        let verdict = self.ask(&subject).await.ok_or(no_verdict)?;
        if !verdict.status().is_success() {
            return Err(self.refusal(verdict).await.ok_or(no_verdict)?);
        }
        let (request, chain) = (turn.session.req_header(), &mut turn.exchange.filters);
        self.copy(verdict.headers(), request, chain);
        Ok(())
    }

    /// The request that the verdict is on.
    fn subject(&self, turn: &Turn<'_>) -> Result<RequestHeader, Refusal> {
        let mut request = headers::without_hop_by_hop(turn.request());
        if self.service.sees_edits {
            return turn.as_edited(request);
        }
        let described = Draft::apply(&mut request, |draft| {
            turn.proxy.describe_client(draft, turn.exchange)
        });
        described.map_err(|_| Refusal::NO_VERDICT)?;
        Ok(request)
    }

    async fn ask(&self, subject: &RequestHeader) -> Option<reqwest::Response> {
        let service = &self.service;
        let is_sent = |name: &HeaderName| {
            let is_wanted = service.send_headers.is_empty()
                || service.send_headers.contains(name)
                || name.as_str().starts_with("x-forwarded-");
            is_wanted && name != header::HOST && !RIVAL_CLAIMS.contains(&name.as_str())
        };
        let sent = subject.headers.iter().filter(|(name, _)| is_sent(name));
        let mut question: http::HeaderMap = sent
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        // The verdict must be on what was routed, even if a trusted proxy passed on another claim.
        for (name, value) in [
            ("x-forwarded-method", subject.method.as_str().as_bytes()),
            ("x-forwarded-uri", subject.raw_path()),
            ("x-forwarded-host", url::host(subject).as_bytes()),
        ] {
            question.insert(name, HeaderValue::from_bytes(value).ok()?);
        }
        let method = if service.keeps_method {
            subject.method.clone()
        } else {
            Method::GET
        };
        let request = self
            .client
            .as_ref()?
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
            return Some(Reply::Redirect(StatusCode::FOUND, page.clone()));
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
        (self.service.copy_cookies.iter()).any(|ours| Some(ours.as_bytes()) == name)
    }

    /// One that the verdict lacks is removed, or the client could supply it.
    fn copy(&self, verdict: &http::HeaderMap, request: &RequestHeader, chain: &mut Chain) {
        let matches = |name: &&HeaderName| {
            (self.service.copy_matching.iter())
                .any(|pattern| pattern.0.is_match(&name.as_str().replace('_', "-")))
                && !NEVER_COPIED.contains(&name.as_str())
        };
        let matching = (request.headers.keys().chain(verdict.keys())).filter(matches);
        for name in self.service.copy_headers.iter().chain(matching) {
            let values = verdict.get_all(name).iter().cloned().collect();
            chain.identity.push((name.clone(), values));
        }
        let cookies = verdict.get_all(header::SET_COOKIE).iter();
        (chain.cookies).extend(cookies.filter(|line| self.copies_cookie(line)).cloned());
    }
}

/// A refusal goes to the client as it came, since it may be a redirect to a login page.
async fn relay(mut verdict: reqwest::Response) -> Option<Reply> {
    let mut head = ResponseHeader::build(verdict.status(), None).ok()?;
    for (name, value) in verdict.headers() {
        head.append_header(name, value).ok()?;
    }
    headers::remove_hop_by_hop(&mut head, http::Version::HTTP_10);
    let mut body = Vec::new();
    while let Some(chunk) = verdict.chunk().await.ok()? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_VERDICT_LEN {
            return None;
        }
    }
    Some(Reply::Whole(Box::new(head), body.into()))
}

impl Filter for ForwardAuth {
    fn asks_for_credentials(&self) -> bool {
        true
    }

    fn on_request<'a>(&'a self, turn: Turn<'a>) -> Ruling<'a> {
        Ok(Next::Wait(Box::pin(self.authorize(turn))))
    }
}
