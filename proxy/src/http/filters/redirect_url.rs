//! Redirects by a regular expression on the whole URL.

use http::Method;
use pingora_http::RequestHeader;
use tagway_config::UrlRedirect;

use super::rewrite::on_this_host;
use super::{Filter, Next, Reply, Ruling, Turn};
use crate::http::url;

/// The scheme and host that the client used, before any proxy.
fn public_origin(request: &RequestHeader, by_https: bool) -> (bool, &str) {
    let proto = request.headers.get("x-forwarded-proto");
    let by_https = match proto
        .map(|proto| proto.as_bytes().to_ascii_lowercase())
        .as_deref()
    {
        Some(b"https" | b"wss") => true,
        Some(b"http" | b"ws") => false,
        _ => by_https,
    };
    let (host, default_port) = (url::host(request), if by_https { ":443" } else { ":80" });
    (by_https, host.strip_suffix(default_port).unwrap_or(host))
}

impl Filter for UrlRedirect {
    fn on_request<'a>(&'a self, turn: Turn<'a>) -> Ruling<'a> {
        let request = turn.as_edited(turn.request().clone())?;
        let (by_https, host) = match self.public_origin {
            true => public_origin(&request, turn.exchange.by_https),
            false => (turn.proxy.listener.tls, url::host(&request)),
        };
        let scheme = if by_https { "https" } else { "http" };
        let asked = url::with_query(
            &format!("{scheme}://{host}{}", request.uri.path()),
            &request,
        );
        let location = self.from.0.replace_all(&asked, &self.to).into_owned();
        if location == asked {
            return Ok(Next::Pass);
        }
        let code = match request.method {
            Method::GET => self.code_for_get,
            _ => self.code_for_others,
        };
        Err(match self.to.starts_with("//") {
            true => Reply::Redirect(code, location),
            false => Reply::Redirect(code, on_this_host(location)),
        })
    }
}
