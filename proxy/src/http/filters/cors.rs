//! Cross-origin resource sharing. An origin that is allowed may use any method and header.

use std::time::Duration;

use http::header::*;
use http::{Method, StatusCode};
use pingora_http::{RequestHeader, ResponseHeader};

use super::{Exchange, Filter, Next, Reply, Ruling, Turn};

pub struct Cors {
    pub origins: Vec<String>,
    pub credentials: bool,
    pub expose: Vec<HeaderName>,
    pub max_age: Duration,
}

pub fn is_preflight(request: &RequestHeader) -> bool {
    let has = |name| request.headers.get(name).is_some_and(|it| !it.is_empty());
    request.method == Method::OPTIONS && has(ORIGIN) && has(ACCESS_CONTROL_REQUEST_METHOD)
}

impl Cors {
    fn allows(&self, origin: &HeaderValue) -> bool {
        let mut allowed = self
            .origins
            .iter()
            .map(|allowed| allowed.trim().trim_end_matches('/'));
        allowed.any(|allowed| {
            allowed == "*" || allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes())
        })
    }
}

impl Filter for Cors {
    fn on_request<'a>(&'a self, turn: Turn<'a>) -> Ruling<'a> {
        if is_preflight(turn.request()) {
            return Err(Reply::Fixed(StatusCode::NO_CONTENT));
        }
        Ok(Next::Pass)
    }

    fn on_response(
        &self,
        request: &RequestHeader,
        _: &Exchange,
        response: &mut ResponseHeader,
    ) -> pingora_core::Result<()> {
        response.append_header(VARY, "Origin")?;
        response.remove_header(&ACCESS_CONTROL_ALLOW_ORIGIN);
        response.remove_header(&ACCESS_CONTROL_ALLOW_CREDENTIALS);
        let Some(origin) = request
            .headers
            .get(ORIGIN)
            .filter(|origin| self.allows(origin))
        else {
            return Ok(());
        };
        response.insert_header(ACCESS_CONTROL_ALLOW_ORIGIN, origin)?;
        if self.credentials {
            response.insert_header(ACCESS_CONTROL_ALLOW_CREDENTIALS, "true")?;
        }
        for name in &self.expose {
            response.append_header(ACCESS_CONTROL_EXPOSE_HEADERS, name.as_str())?;
        }
        if is_preflight(request) {
            response.insert_header(ACCESS_CONTROL_MAX_AGE, self.max_age.as_secs())?;
            for (asked, granted) in [
                (ACCESS_CONTROL_REQUEST_METHOD, ACCESS_CONTROL_ALLOW_METHODS),
                (ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_ALLOW_HEADERS),
            ] {
                for value in request.headers.get_all(asked) {
                    response.append_header(&granted, value)?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_preflight_names_an_origin_and_a_method() {
        let asks = |method: &str, origin: &str, wanted: &str| {
            let mut request = RequestHeader::build(method, b"/", None).unwrap();
            request.insert_header(ORIGIN, origin).unwrap();
            request
                .insert_header(ACCESS_CONTROL_REQUEST_METHOD, wanted)
                .unwrap();
            is_preflight(&request)
        };
        assert!(asks("OPTIONS", "https://a.test", "PUT"));
        assert!(!asks("GET", "https://a.test", "PUT"));
        assert!(!asks("OPTIONS", "", "PUT"));
        assert!(!asks("OPTIONS", "https://a.test", ""));
    }
}
