//! Redirects and path rewrites by regular expression.

use http::StatusCode;
use pingora_core::{Error, ErrorType};
use pingora_http::RequestHeader;
use tagway_config::{Pattern, normalize_path};

use super::{Filter, Next, Reply, Ruling, Turn};
use crate::http::url::with_query;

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
fn expand(from: &Pattern, to: &str, request: &RequestHeader) -> Option<String> {
    let mut expanded = String::new();
    from.0
        .captures(request.uri.path())?
        .expand(to, &mut expanded);
    Some(expanded)
}

/// The request's query follows, unless the target has its own.
fn keeping_query(target: String, request: &RequestHeader) -> String {
    if target.contains('?') {
        target
    } else {
        with_query(&target, request)
    }
}

/// A browser reads a second slash or a backslash as the start of another host.
pub fn on_this_host(location: String) -> String {
    match location.starts_with('/') {
        true => format!("/{}", location.trim_start_matches(['/', '\\'])),
        false => location,
    }
}

/// An edit can bring dots together: `/files..` with `/static/$1` must not climb out.
pub fn refuse_dot_segments(path: &str) -> pingora_core::Result<()> {
    match normalize_path(path, false) {
        Ok(normal) if normal == path => Ok(()),
        _ => Err(Error::new_down(ErrorType::HTTPStatus(400))),
    }
}

impl Filter for Redirect {
    fn on_request<'a>(&'a self, turn: Turn<'a>) -> Ruling<'a> {
        let Some(location) = expand(&self.from, &self.to, turn.request()) else {
            return Ok(Next::Pass);
        };
        let location = keeping_query(on_this_host(location), turn.request());
        Err(Reply::Redirect(self.code, location))
    }
}

impl Filter for Rewrite {
    fn on_forward(&self, request: &mut RequestHeader) -> pingora_core::Result<()> {
        let Some(target) = expand(&self.from, &self.to, request) else {
            return Ok(());
        };
        refuse_dot_segments(target.split('?').next().unwrap_or_default())?;
        request.set_raw_path(keeping_query(target, request).as_bytes())
    }
}
