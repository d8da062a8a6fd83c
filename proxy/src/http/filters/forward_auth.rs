//! Asks another service whether a request may pass.

use std::time::Duration;

use async_trait::async_trait;
use http::{HeaderName, Uri, header};
use pingora_http::ResponseHeader;
use pingora_proxy::Session;

use super::{Exchange, Filter, Proxy, Reply, http_client};
use crate::http::reply::Refusal;
use crate::http::{headers, url};

const MAX_VERDICT_LEN: usize = 64 << 10;
/// nginx's way to describe the request, which some authentication services read in place of ours.
const RIVAL_CLAIMS: [&str; 3] = ["x-original-url", "x-original-uri", "x-original-method"];

pub struct ForwardAuth {
    /// `None` if TLS cannot be set up. Then nobody passes.
    client: Option<reqwest::Client>,
    url: String,
    copy_headers: Vec<HeaderName>,
    timeout: Duration,
}

impl ForwardAuth {
    pub fn new(url: &Uri, copy_headers: Vec<HeaderName>, timeout: Duration) -> Self {
        let client = http_client(url.scheme_str() == Some("https"));
        let client =
            client.inspect_err(|cause| tracing::error!(%cause, "forward_auth cannot set up TLS"));
        Self {
            client: client.ok(),
            url: url.to_string(),
            copy_headers,
            timeout,
        }
    }

    async fn ask(
        &self,
        proxy: &Proxy,
        session: &Session,
        exchange: &Exchange,
    ) -> Option<reqwest::Response> {
        let original = session.req_header();
        let mut question = headers::without_hop_by_hop(original);
        proxy.describe_client(&mut question, exchange).ok()?;
        question
            .insert_header("X-Forwarded-Method", original.method.as_str())
            .ok()?;
        question
            .insert_header("X-Forwarded-Uri", original.raw_path())
            .ok()?;
        // The verdict must be on what was routed, even if a trusted proxy passed on another claim.
        question.remove_header(&header::HOST);
        question
            .insert_header("X-Forwarded-Host", url::host(original))
            .ok()?;
        for name in RIVAL_CLAIMS {
            question.remove_header(name);
        }
        let request = self
            .client
            .as_ref()?
            .get(&self.url)
            .headers(question.headers.clone());
        request.timeout(self.timeout).send().await.ok()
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

#[async_trait]
impl Filter for ForwardAuth {
    fn asks_for_credentials(&self) -> bool {
        true
    }

    async fn on_request(
        &self,
        proxy: &Proxy,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<(), Reply> {
        let verdict = self
            .ask(proxy, session, exchange)
            .await
            .ok_or(Refusal::NO_VERDICT)?;
        if !verdict.status().is_success() {
            return Err(relay(verdict).await.ok_or(Refusal::NO_VERDICT)?);
        }
        // One that the verdict lacks is removed, or the client could supply it.
        let values = |name| verdict.headers().get_all(name).iter().cloned().collect();
        let copied = (self.copy_headers.iter()).map(|name| (name.clone(), values(name)));
        exchange.filters.identity.extend(copied);
        Ok(())
    }
}
