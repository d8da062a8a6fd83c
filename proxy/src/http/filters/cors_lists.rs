//! CORS that states fixed lists to every client, and leaves the judging to the browser.

use http::{HeaderValue, StatusCode, header};
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};
use tagway_config::CorsLists;

use super::cors::is_preflight;
use super::{Exchange, Filter, Next, Reply, Ruling, Turn};

fn allowed_origin<'a>(lists: &'a CorsLists, request: &'a RequestHeader) -> Option<&'a str> {
    let origin = request.headers.get(header::ORIGIN);
    let origin = (origin.and_then(|origin| origin.to_str().ok())).unwrap_or_default();
    let listed = (lists.origins.iter()).find(|ours| *ours == "*" || *ours == origin);
    let matches = || (lists.origin_patterns.iter()).any(|pattern| pattern.0.is_match(origin));
    (listed.map(String::as_str)).or_else(|| matches().then_some(origin))
}

fn vary_by_origin(response: &mut ResponseHeader) -> Result<()> {
    let lines = response.headers.get_all(header::VARY).iter();
    let mut lines: Vec<&[u8]> = lines.map(HeaderValue::as_bytes).collect();
    if !lines.contains(&&b"Origin"[..]) {
        lines.push(b"Origin");
    }
    let joined = lines.join(&b',');
    response.insert_header(header::VARY, joined)
}

impl Filter for CorsLists {
    fn on_request<'a>(&'a self, turn: Turn<'a>) -> Ruling<'a> {
        if is_preflight(turn.request()) {
            return Err(Reply::Fixed(StatusCode::OK));
        }
        Ok(Next::Pass)
    }

    fn on_response(
        &self,
        request: &RequestHeader,
        _: &Exchange,
        response: &mut ResponseHeader,
    ) -> Result<()> {
        let is_preflight = is_preflight(request);
        let stated = if is_preflight {
            &self.on_preflight
        } else {
            &self.on_response
        };
        for (name, value) in stated {
            response.insert_header(name, value)?;
        }
        if let Some(origin) = allowed_origin(self, request) {
            response.insert_header(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)?;
        }
        if self.varies && !is_preflight {
            vary_by_origin(response)?;
        }
        Ok(())
    }
}
