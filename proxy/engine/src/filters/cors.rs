//! The config file's filter for cross-origin resource sharing (CORS).
//!
//! tagway responds to preflights itself. An origin that is allowed may use any method and header.

use std::time::Duration;

use http::header::*;
use http::{Method, StatusCode};
use tagway_wire::{RequestHead, ResponseHead};

use super::{Filter, FilterContext, FilterResult, LocalReply, Next, ResponseContext};

pub struct Cors {
    pub origins: Vec<String>,
    pub credentials: bool,
    pub expose: Vec<HeaderName>,
    pub max_age: Duration,
}

pub fn is_preflight(request: &RequestHead) -> bool {
    let has = |name| request.headers.get(&name).is_some_and(|it| !it.is_empty());
    request.method == Method::OPTIONS && has(ORIGIN) && has(ACCESS_CONTROL_REQUEST_METHOD)
}

impl Cors {
    fn allows(&self, origin: &[u8]) -> bool {
        let mut allowed = self
            .origins
            .iter()
            .map(|allowed| allowed.trim().trim_end_matches('/'));
        allowed.any(|allowed| allowed == "*" || allowed.as_bytes().eq_ignore_ascii_case(origin))
    }
}

impl Filter for Cors {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        if is_preflight(context.request) {
            return Err(LocalReply::new(StatusCode::NO_CONTENT));
        }
        Ok(Next::Pass)
    }

    fn on_response(&self, context: &ResponseContext<'_>, response: &mut ResponseHead) {
        let (request_headers, headers) = (&context.request.headers, &mut response.headers);
        headers.append(&VARY, "Origin");
        headers.remove(&ACCESS_CONTROL_ALLOW_ORIGIN);
        headers.remove(&ACCESS_CONTROL_ALLOW_CREDENTIALS);
        let Some(origin) = request_headers
            .get(&ORIGIN)
            .filter(|origin| self.allows(origin))
        else {
            return;
        };
        headers.set(&ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        if self.credentials {
            headers.set(&ACCESS_CONTROL_ALLOW_CREDENTIALS, "true");
        }
        for name in &self.expose {
            headers.append(&ACCESS_CONTROL_EXPOSE_HEADERS, name);
        }
        if is_preflight(context.request) {
            headers.set(&ACCESS_CONTROL_MAX_AGE, self.max_age.as_secs().to_string());
            for (wanted, granted) in [
                (ACCESS_CONTROL_REQUEST_METHOD, ACCESS_CONTROL_ALLOW_METHODS),
                (ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_ALLOW_HEADERS),
            ] {
                for value in request_headers.get_all(&wanted) {
                    headers.append(&granted, value);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_preflight_names_an_origin_and_a_method() {
        let asks = |method: &str, origin: &str, wanted: &str| {
            let headers = [(&ORIGIN, origin), (&ACCESS_CONTROL_REQUEST_METHOD, wanted)];
            let request =
                RequestHead::new(method.parse().unwrap(), b"/", headers.into_iter().collect());
            is_preflight(&request.unwrap())
        };
        assert!(asks("OPTIONS", "https://a.test", "PUT"));
        assert!(!asks("GET", "https://a.test", "PUT"));
        assert!(!asks("OPTIONS", "", "PUT"));
        assert!(!asks("OPTIONS", "https://a.test", ""));
    }
}
