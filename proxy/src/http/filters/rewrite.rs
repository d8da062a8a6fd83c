//! Redirects and path rewrites by regular expression.

use async_trait::async_trait;
use http::StatusCode;
use pingora_core::{Error, ErrorType};
use pingora_http::RequestHeader;
use pingora_proxy::Session;
use tagway_config::{Pattern, normalize_path};

use super::{Exchange, Filter, Proxy, Reply};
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

#[async_trait]
impl Filter for Redirect {
    async fn on_request(
        &self,
        _: &Proxy,
        session: &mut Session,
        _: &mut Exchange,
    ) -> Result<(), Reply> {
        let Some(mut location) = expand(&self.from, &self.to, session.req_header()) else {
            return Ok(());
        };
        // A browser reads a second slash or a backslash as the start of another host.
        if location.starts_with('/') {
            location = format!("/{}", location.trim_start_matches(['/', '\\']));
        }
        Err(Reply::Redirect(
            self.code,
            keeping_query(location, session.req_header()),
        ))
    }
}

impl Filter for Rewrite {
    fn on_forward(&self, request: &mut RequestHeader) -> pingora_core::Result<()> {
        let Some(target) = expand(&self.from, &self.to, request) else {
            return Ok(());
        };
        // A group can bring dots together: `/files..` with `/static/$1` must not climb out.
        let path = target.split('?').next().unwrap_or_default();
        if normalize_path(path, false)
            .ok()
            .as_deref()
            .is_none_or(|normal| normal != path)
        {
            return Err(Error::new_down(ErrorType::HTTPStatus(400)));
        }
        request.set_raw_path(keeping_query(target, request).as_bytes())
    }
}
