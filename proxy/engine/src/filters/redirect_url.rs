//! Redirects by a regular expression on the whole URL.
//!
//! `rewrite.rs` has the `redirect` filter, which matches only the path.

use http::Method;
use tagway_config::UrlRedirect;
use tagway_wire::{RequestHead, name};

use super::replace::replace_all;
use super::rewrite::on_this_host;
use super::{Filter, FilterContext, FilterResult, LocalReply, Next};

/// Whether the client used HTTPS, and the host without a default port, as they were before any
/// proxy.
fn public_origin(request: &RequestHead, is_https: bool) -> (bool, &str) {
    let proto = request.headers.get(name::X_FORWARDED_PROTO);
    let is_https = match proto.map(<[u8]>::to_ascii_lowercase).as_deref() {
        Some(b"https" | b"wss") => true,
        Some(b"http" | b"ws") => false,
        _ => is_https,
    };
    let (host, default_port) = (request.host(), if is_https { ":443" } else { ":80" });
    (is_https, host.strip_suffix(default_port).unwrap_or(host))
}

impl Filter for UrlRedirect {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        let request = context.edited_request()?;
        let (is_https, host) = if self.public_origin {
            public_origin(&request, context.client.is_https)
        } else {
            (context.client.peer.over_tls, request.host())
        };
        let scheme = if is_https { "https" } else { "http" };
        let url = request.with_query(&format!("{scheme}://{host}{}", request.path()));
        let location = replace_all(&self.from, &url, &self.to)?;
        if location == url {
            return Ok(Next::Pass);
        }
        let code = match request.method {
            Method::GET => self.code_for_get,
            _ => self.code_for_others,
        };
        let location = if self.to.starts_with("//") {
            location
        } else {
            on_this_host(location)
        };
        let mut reply = LocalReply::redirect(code, &location);
        reply.body = code.canonical_reason().unwrap_or_default().into();
        Err(reply)
    }
}
