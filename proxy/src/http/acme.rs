//! Answers an ACME authority's HTTP-01 challenge (RFC 8555, section 8.3).

use http::header::CONTENT_TYPE;
use http::{Method, StatusCode};
use pingora_http::{RequestHeader, ResponseHeader};
use tagway_config::Config;

use super::reply::Reply;
use super::{Proxy, url};
use crate::routing::normalize_host;

const PATH: &str = "/.well-known/acme-challenge/";

/// `None` for a token that is not ours: an instance may run an ACME client of its own.
pub async fn answer(proxy: &Proxy, config: &Config, request: &RequestHeader) -> Option<Reply> {
    let settings = config.acme.as_ref()?;
    let token = request.uri.path().strip_prefix(PATH)?;
    let host = normalize_host(url::host(request));
    if proxy.listener.tls || request.method != Method::GET || !settings.allows(&host) {
        return None;
    }
    // Boxed, so that other requests do not carry its state.
    let answer = Box::pin(proxy.challenges.answer(&host, token)).await?;
    let mut head = ResponseHeader::build(StatusCode::OK, None).ok()?;
    (head.insert_header(CONTENT_TYPE, "application/octet-stream")).ok()?;
    Some(Reply::Whole(Box::new(head), answer.into()))
}
