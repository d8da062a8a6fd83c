//! What HTTPS asks of plain requests and of responses: the redirect, HSTS and ACME's challenge.

use http::{Method, StatusCode};
use tagway_config::TlsSettings;
use tagway_wire::{RequestHead, ResponseHead};

use crate::exchange::Exchange;
use crate::reply::{ProxyError, Reply};
use crate::routing::Request;

const HSTS: &str = "Strict-Transport-Security";
const ACME_PATH: &str = "/.well-known/acme-challenge/";

/// The reply to a request that must come again over TLS. `host` has no port.
pub fn redirect(exchange: &Exchange<'_>, request: &RequestHead, host: &str) -> Option<Reply> {
    let (config, listener) = (exchange.config(), exchange.listener);
    let public = &config.routing.default_listeners;
    if !config.tls.redirect
        || listener.tls
        || exchange.client.by_https
        || !public.contains(&listener.name)
    {
        return None;
    }
    let mut listeners = exchange.engine.listeners.iter();
    let secure = listeners.find(|it| it.tls && public.contains(&it.name));
    let port = config.tls.redirect_port.map(u16::from);
    let port = port.or(secure.map(|listener| listener.address.port()))?;
    let target = request.with_query(request.path());
    let location = match port {
        _ if host.is_empty() => return Some(ProxyError::BAD_HOST.into()),
        443 => format!("https://{host}{target}"),
        port => format!("https://{host}:{port}{target}"),
    };
    Some(Reply::redirect(StatusCode::PERMANENT_REDIRECT, &location))
}

/// Leaves an instance's own policy alone.
pub fn add_hsts(response: &mut ResponseHead, settings: &TlsSettings) {
    if let Some(age) = settings.hsts
        && !response.headers.contains(HSTS)
    {
        let scope = if settings.hsts_subdomains {
            "; includeSubDomains"
        } else {
            ""
        };
        response
            .headers
            .append(HSTS, format!("max-age={}{scope}", age.as_secs()));
    }
}

/// The token of an HTTP-01 challenge (RFC 8555, section 8.3). It need not be ours: an instance may run
/// an ACME client of its own.
pub fn acme_token<'r>(exchange: &Exchange<'_>, request: &Request<'r>) -> Option<&'r str> {
    let settings = exchange.config().acme.as_ref()?;
    let token = request.path.strip_prefix(ACME_PATH)?;
    let is_challenge =
        !exchange.listener.tls && request.method == Method::GET && settings.allows(request.host);
    is_challenge.then_some(token)
}

pub fn acme_reply(answer: String) -> Reply {
    Reply::new(StatusCode::OK).with_body("application/octet-stream", answer)
}
