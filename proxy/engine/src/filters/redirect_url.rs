//! Redirects by a regular expression on the whole URL.

use http::Method;
use tagway_config::UrlRedirect;
use tagway_wire::{RequestHead, name};

use super::replace::replace_all;
use super::rewrite::on_this_host;
use super::{Filter, FilterContext, FilterResult, Next, Reply};

/// The scheme and host that the client used, before any proxy.
fn public_origin(request: &RequestHead, by_https: bool) -> (bool, &str) {
    let proto = request.headers.get(name::X_FORWARDED_PROTO);
    let by_https = match proto.map(<[u8]>::to_ascii_lowercase).as_deref() {
        Some(b"https" | b"wss") => true,
        Some(b"http" | b"ws") => false,
        _ => by_https,
    };
    let (host, default_port) = (request.host(), if by_https { ":443" } else { ":80" });
    (by_https, host.strip_suffix(default_port).unwrap_or(host))
}

impl Filter for UrlRedirect {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        let request = context.edited_request()?;
        let (by_https, host) = match self.public_origin {
            true => public_origin(&request, context.client.by_https),
            false => (context.client.peer.over_tls, request.host()),
        };
        let scheme = if by_https { "https" } else { "http" };
        let asked = request.with_query(&format!("{scheme}://{host}{}", request.path()));
        let location = replace_all(&self.from, &asked, &self.to)?;
        if location == asked {
            return Ok(Next::Pass);
        }
        let code = match request.method {
            Method::GET => self.code_for_get,
            _ => self.code_for_others,
        };
        Err(match self.to.starts_with("//") {
            true => Reply::redirect(code, &location),
            false => Reply::redirect(code, &on_this_host(location)),
        })
    }
}
