//! What Fabio adds to an exchange: `Forwarded`, the request headers that `[fabio]` names, and its
//! reply to a request that no route matches.

use http::Version;
use tagway_config::{FabioSettings, Forwarding};
use tagway_wire::{Headers, RequestHead, name};

use crate::client::Client;
use crate::reply::{LocalReply, ProxyError};

/// Adds the headers to a request whose forwarding headers have been made trustworthy.
pub fn add_headers(
    outgoing: &mut Headers,
    request: &RequestHead,
    client: &Client,
    forwarding: &Forwarding,
    settings: &FabioSettings,
) {
    if forwarding.sends_forwarded {
        let value = forwarded(outgoing, request, client, settings);
        outgoing.set(name::FORWARDED, value);
    }
    // `X-Forwarded-For` has the client's address already, and must keep the other hops.
    if let Some(header) = &settings.client_ip_header
        && header != "x-forwarded-for"
    {
        outgoing.set(header, client.address.to_string());
    }
    if let Some(header) = &settings.request_id_header {
        outgoing.set(header, &client.request_id);
    }
    if let Some(header) = &settings.tls_header {
        if client.is_https {
            let value = settings.tls_header_value.as_ref();
            outgoing.set(header, value.map_or(&b""[..], |it| it.as_bytes()));
        } else {
            outgoing.remove(header);
        }
    }
}

/// The value of `Forwarded`. It has Fabio's form, and not quite that of RFC 7239, since its readers
/// were written for Fabio. A trusted proxy's value is extended.
fn forwarded(
    outgoing: &Headers,
    request: &RequestHead,
    client: &Client,
    settings: &FabioSettings,
) -> Vec<u8> {
    let earlier: Vec<_> = outgoing.get_all(name::FORWARDED).collect();
    let mut value = earlier.join(&b", "[..]);
    if value.is_empty() {
        let is_websocket = request.headers.lists(name::UPGRADE, "websocket");
        let scheme = if is_websocket { "ws" } else { "http" };
        let secure = if client.is_https { "s" } else { "" };
        value.extend(format!("for={}; proto={scheme}{secure}", client.address).bytes());
    }
    if let Some(address) = settings.local_ip {
        value.extend(format!("; by={address}").bytes());
    }
    value.extend_from_slice(match request.version {
        Version::HTTP_10 => b"; httpproto=http/1.0",
        Version::HTTP_3 => b"; httpproto=http/3.0",
        Version::HTTP_2 => b"; httpproto=http/2.0",
        _ => b"; httpproto=http/1.1",
    });
    value
}

/// The reply to a request that no route matches.
pub fn no_route_reply(settings: &FabioSettings) -> LocalReply {
    let error = ProxyError::NO_ROUTE;
    let status = settings.no_route_status;
    let reply = LocalReply::from(status.map_or(error, |status| error.with_status(status)));
    match &settings.no_route_html {
        Some(page) => reply.with_body("text/html; charset=utf-8", page.clone()),
        None => reply,
    }
}
