//! The HTTP side of serving HTTPS: the redirect from plain HTTP, HSTS, `Alt-Svc`, misdirected
//! requests, and ACME's HTTP-01 challenge. `serve.rs` and `respond.rs` call these.

use http::{Method, StatusCode};
use tagway_config::{TlsOptions, TlsSettings};
use tagway_wire::{RequestHead, ResponseHead};

use crate::exchange::Exchange;
use crate::reply::{LocalReply, ProxyError};
use crate::routing::Request;

const HSTS: &str = "Strict-Transport-Security";
const ALT_SVC: &str = "Alt-Svc";
/// How long a client may remember that HTTP/3 is served, in seconds.
const ALT_SVC_MAX_AGE: u32 = 24 * 60 * 60;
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
        let preload = if settings.hsts_preload {
            "; preload"
        } else {
            ""
        };
        response
            .headers
            .append(HSTS, format!("max-age={}{scope}{preload}", age.as_secs()));
    }
}

/// Tells the client where HTTP/3 is served. This replaces an instance's own `Alt-Svc`, which names
/// the instance's ports, unless that says `clear`.
pub fn advertise_http3(exchange: &Exchange<'_>, response: &mut ResponseHead) {
    let (config, listener) = (exchange.config(), exchange.listener);
    let session = exchange.client.peer.tls.as_ref();
    let is_served = config.startup.http3 && session.is_some_and(|it| it.allows_http3);
    if !is_served || response.headers.lists(ALT_SVC, "clear") {
        return;
    }
    let of_entry_point = || config.entry_point(&listener.name)?.http3_port;
    let port = config.traffic.http3_port.or_else(of_entry_point);
    let port = port.map_or(listener.address.port(), u16::from);
    let value = format!("h3=\":{port}\"; ma={ALT_SVC_MAX_AGE}");
    response.headers.set(ALT_SVC, value);
}

/// Whether the routed request came over a connection that was made for a host with other TLS
/// options. A route that names its options checks them again, in its own filter.
pub fn is_misdirected(exchange: &Exchange<'_>, host: &str) -> bool {
    let Some(session) = &exchange.client.peer.tls else {
        return false;
    };
    let settings = &exchange.config().tls;
    if settings.has_named_options() && host != session.server_name {
        let routes = exchange.engine.routes.load();
        if routes.tls_options(&exchange.listener.name, host) != session.options_name {
            return true;
        }
    }
    if session.options_name == TlsOptions::DEFAULT_NAME {
        return false;
    }
    // The default options may be the stricter ones, and they hold for a route that names none.
    let Some(dispatch) = &exchange.dispatch else {
        return false;
    };
    let default = settings.options.get(TlsOptions::DEFAULT_NAME);
    dispatch.filters().all(|it| it.required_tls().is_none())
        && default.is_some_and(|default| !session.meets(default))
}

/// The token, if the request is an HTTP-01 challenge (RFC 8555, section 8.3). The token may not be
/// tagway's, since an instance may run its own ACME client.
pub fn acme_token<'r>(exchange: &Exchange<'_>, request: &Request<'r>) -> Option<&'r str> {
    let settings = exchange.config().acme.as_ref()?;
    let token = request.path.strip_prefix(ACME_PATH)?;
    let is_challenge = !exchange.listener.tls
        && request.method == Method::GET
        && settings.authorities().any(|it| it.allows(request.host));
    is_challenge.then_some(token)
}

pub fn acme_reply(key_authorization: String) -> LocalReply {
    LocalReply::new(StatusCode::OK).with_body("application/octet-stream", key_authorization)
}
