//! The CORS filter that tags define.
//!
//! Unlike `cors.rs`, it sends the same fixed lists to every client, and leaves the decision to the
//! browser.

use http::{StatusCode, header};
use tagway_config::CorsLists;
use tagway_wire::{RequestHead, ResponseHead};

use super::cors::is_preflight;
use super::{Filter, FilterContext, FilterResult, LocalReply, Next, ResponseContext};

/// The value for `Access-Control-Allow-Origin`, if the request's origin is allowed.
fn allowed_origin<'a>(lists: &'a CorsLists, request: &'a RequestHead) -> Option<&'a str> {
    let origin = request.headers.get_str(&header::ORIGIN).unwrap_or_default();
    if let Some(listed) = lists
        .origins
        .iter()
        .find(|ours| *ours == "*" || *ours == origin)
    {
        return Some(listed);
    }
    let mut patterns = lists.origin_patterns.iter();
    patterns
        .any(|pattern| pattern.0.is_match(origin))
        .then_some(origin)
}

fn vary_by_origin(response: &mut ResponseHead) {
    let mut lines: Vec<&[u8]> = response.headers.get_all("Vary").collect();
    if !lines.contains(&&b"Origin"[..]) {
        lines.push(b"Origin");
    }
    let joined = lines.join(&b',');
    response.headers.set("Vary", joined);
}

impl Filter for CorsLists {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        if is_preflight(context.request) {
            return Err(LocalReply::new(StatusCode::OK));
        }
        Ok(Next::Pass)
    }

    fn on_response(&self, context: &ResponseContext<'_>, response: &mut ResponseHead) {
        let request = context.request;
        let is_preflight = is_preflight(request);
        let stated = if is_preflight {
            &self.on_preflight
        } else {
            &self.on_response
        };
        for (name, value) in stated {
            response.headers.set(name, value);
        }
        if let Some(origin) = allowed_origin(self, request) {
            response
                .headers
                .set(&header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        }
        if self.varies && !is_preflight {
            vary_by_origin(response);
        }
    }
}
