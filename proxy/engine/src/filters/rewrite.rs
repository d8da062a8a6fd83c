//! The config file's `redirect` and `rewrite` filters, which match the path with a regular
//! expression.
//!
//! The two safety checks here are shared with the path filters that tags define.

use http::StatusCode;
use tagway_config::{Pattern, normalize_path};
use tagway_wire::RequestHead;

use super::{Filter, FilterContext, FilterResult, ForwardContext, Next};
use crate::reply::{LocalReply, ProxyError};
use crate::url::normalize_host;

pub struct Redirect {
    pub from: Pattern,
    pub to: String,
    pub code: StatusCode,
}

pub struct Rewrite {
    pub from: Pattern,
    pub to: String,
}

/// `to` with the groups filled in, if the path matches.
fn expand(from: &Pattern, to: &str, request: &RequestHead) -> Option<String> {
    let mut expanded = String::new();
    from.0.captures(request.path())?.expand(to, &mut expanded);
    Some(expanded)
}

/// Keeps a relative redirect on this host. A browser reads a second slash or a backslash as the
/// start of another host.
pub fn on_this_host(location: String) -> String {
    if location.starts_with('/') {
        format!("/{}", location.trim_start_matches(['/', '\\']))
    } else {
        location
    }
}

/// Refuses a path in which an edit has created a dot segment. For example, `/files..` rewritten by
/// `/static/$1` must not escape `/static`.
pub fn refuse_dot_segments(path: &str) -> Result<(), ProxyError> {
    match normalize_path(path, false) {
        Ok(normal) if normal == path => Ok(()),
        _ => Err(ProxyError::BAD_PATH),
    }
}

impl Redirect {
    /// `to` with the request's host in place of `$host`, unless that names a group of `from`.
    fn with_host(&self, request: &RequestHead) -> String {
        if self.from.0.capture_names().any(|name| name == Some("host")) {
            return self.to.clone();
        }
        let host = normalize_host(request.host()).replace('$', "$$");
        self.to.replace("${host}", "$host").replace("$host", &host)
    }
}

fn is_own_https_url(location: &str, request: &RequestHead) -> bool {
    let host = normalize_host(request.host());
    location == request.with_query(&format!("https://{host}{}", request.path()))
}

impl Filter for Redirect {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        let to = self.with_host(context.request);
        let Some(location) = expand(&self.from, &to, context.request) else {
            return Ok(Next::Pass);
        };
        let mut location = on_this_host(location);
        if !location.contains('?') {
            location = context.request.with_query(&location);
        }
        // A redirect to HTTPS may be on a route that the TLS listener serves too.
        if context.client.is_https && is_own_https_url(&location, context.request) {
            return Ok(Next::Pass);
        }
        Err(LocalReply::redirect(self.code, &location))
    }
}

impl Filter for Rewrite {
    fn on_forward(&self, context: &mut ForwardContext<'_>) -> Result<(), ProxyError> {
        let Some(target) = expand(&self.from, &self.to, context.request) else {
            return Ok(());
        };
        let mut path = &*target;
        if let Some((before, query)) = target.split_once('?') {
            path = before;
            context.request.set_query(query);
        }
        refuse_dot_segments(path)?;
        context.request.set_path(path);
        Ok(())
    }
}
