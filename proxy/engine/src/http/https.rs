//! The HTTP side of serving HTTPS: the redirect from plain HTTP, HSTS, and ACME's HTTP-01
//! challenge. `serve.rs` and `respond.rs` call these.

use http::{Method, StatusCode};
use tagway_config::TlsSettings;
use tagway_wire::{RequestHead, ResponseHead};

use crate::exchange::Exchange;
use crate::reply::{LocalReply, ProxyError};
use crate::routing::Request;

const HSTS: &str = "Strict-Transport-Security";
const ACME_PATH: &str = "/.well-known/acme-challenge/";

/// The redirect to HTTPS, if the request needs one. `host` has no port.
pub fn redirect(exchange: &Exchange<'_>, request: &RequestHead, host: &str) -> Option<LocalReply> {
    let (config, listener) = (exchange.config(), exchange.listener);
    let public = &config.routing.default_listeners;
    if !config.tls.redirect
        || listener.tls
        || exchange.client.is_https
        || !public.contains(&listener.name)
    {
        return None;
    }
    let mut listeners = exchange.engine.listeners.iter();
    let tls_listener = listeners.find(|it| it.tls && public.contains(&it.name));
    let port = config.tls.redirect_port.map(u16::from);
    let port = port.or(tls_listener.map(|listener| listener.address.port()))?;
    let target = request.with_query(request.path());
    if host.is_empty() {
        return Some(ProxyError::BAD_HOST.into());
    }
    let location = if port == 443 {
        format!("https://{host}{target}")
    } else {
        format!("https://{host}:{port}{target}")
    };
    Some(LocalReply::redirect(
        StatusCode::PERMANENT_REDIRECT,
        &location,
    ))
}

/// Adds the configured HSTS header, unless the instance has sent its own.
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

/// The token, if the request is an HTTP-01 challenge (RFC 8555, section 8.3). The token may not be
/// tagway's, since an instance may run its own ACME client.
pub fn acme_token<'r>(exchange: &Exchange<'_>, request: &Request<'r>) -> Option<&'r str> {
    let settings = exchange.config().acme.as_ref()?;
    let token = request.path.strip_prefix(ACME_PATH)?;
    let is_challenge =
        !exchange.listener.tls && request.method == Method::GET && settings.allows(request.host);
    is_challenge.then_some(token)
}

pub fn acme_reply(key_authorization: String) -> LocalReply {
    LocalReply::new(StatusCode::OK).with_body("application/octet-stream", key_authorization)
}
