//! What TLS adds to requests and responses: the redirect, HSTS and the client's certificate.

use http::StatusCode;
use http::header::STRICT_TRANSPORT_SECURITY;
use pingora_core::Result;
use pingora_core::protocols::http::ServerSession;
use pingora_http::{RequestHeader, ResponseHeader};
use tagway_config::{Listener, TlsSettings};

use super::client::Client;
use super::draft::Draft;
use super::exchange::Exchange;
use super::reply::{Refusal, Reply};
use super::{Proxy, url};
use crate::routing::normalize_host;

/// The reply to a request that must come again over TLS.
pub fn redirect(proxy: &Proxy, exchange: &Exchange, request: &RequestHeader) -> Option<Reply> {
    let config = &exchange.config;
    let public = &config.routing.default_listeners;
    if !config.tls.redirect || proxy.listener.tls || !public.contains(&proxy.listener.name) {
        return None;
    }
    if exchange.by_https {
        return None;
    }
    let listener = proxy
        .tls_listeners
        .iter()
        .find(|l| public.contains(&l.name));
    let port = config.tls.redirect_port.map(u16::from);
    let port = port.or(listener.map(|listener| listener.address.port()))?;
    let host = normalize_host(url::host(request));
    let target = request
        .uri
        .path_and_query()
        .map_or("/", |target| target.as_str());
    let location = match port {
        _ if host.is_empty() => return Some(Refusal::BAD_HOST.into()),
        443 => format!("https://{host}{target}"),
        port => format!("https://{host}:{port}{target}"),
    };
    Some(Reply::Redirect(StatusCode::PERMANENT_REDIRECT, location))
}

/// A trusted proxy's word counts before the kind of listener.
pub fn was_used(listener: &Listener, client: &Client, request: &RequestHeader) -> bool {
    (client
        .via_trusted_proxy
        .then(|| request.headers.get("x-forwarded-proto")))
    .flatten()
    .and_then(|line| line.as_bytes().split(|byte| *byte == b',').next())
    .map_or(listener.tls, |first| {
        first.trim_ascii().eq_ignore_ascii_case(b"https")
    })
}

/// Leaves an instance's own policy alone.
pub fn add_hsts(response: &mut ResponseHeader, settings: &TlsSettings) -> Result<()> {
    match settings.hsts {
        Some(age) if !response.headers.contains_key(STRICT_TRANSPORT_SECURITY) => {
            let scope = if settings.hsts_subdomains {
                "; includeSubDomains"
            } else {
                ""
            };
            let policy = format!("max-age={}{scope}", age.as_secs());
            response.insert_header(STRICT_TRANSPORT_SECURITY, policy)
        }
        _ => Ok(()),
    }
}

/// Call after forged forwarding headers have been removed.
pub fn add_client_certificate(request: &mut Draft, session: &ServerSession) -> Result<()> {
    let tls = session
        .digest()
        .and_then(|digest| digest.ssl_digest.as_ref());
    let Some(tls) = tls.filter(|tls| !tls.cert_digest.is_empty()) else {
        return Ok(());
    };
    let hash: String = tls
        .cert_digest
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    request
        .edit()
        .insert_header("X-Forwarded-Client-Cert", format!("Hash={hash}"))
}
