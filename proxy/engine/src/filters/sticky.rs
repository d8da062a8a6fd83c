//! Session affinity by cookie: keeps a client on one instance for as long as that instance gets
//! traffic.
//!
//! The cookie holds the endpoint's affinity token. `http/serve.rs` moves the pick to that endpoint.

use tagway_wire::{RequestHead, ResponseHead};

use super::{Filter, FilterContext, FilterResult, Next, ResponseContext};
use crate::headers::cookie;

pub struct Sticky {
    pub cookie: String,
    /// Cookie attributes that replace the safe defaults.
    pub attributes: Option<String>,
}

impl Sticky {
    /// The affinity token in the request's cookie.
    fn sent(&self, request: &RequestHead) -> Option<u64> {
        let text = std::str::from_utf8(cookie(&request.headers, &self.cookie)?).ok()?;
        u64::from_str_radix(text, 16).ok()
    }
}

impl Filter for Sticky {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        if let Some(token) = self.sent(context.request) {
            context.chain.directives.sticky_instance = Some(token);
        }
        Ok(Next::Pass)
    }

    fn on_response(&self, context: &ResponseContext<'_>, response: &mut ResponseHead) {
        let has_changed = |token: &u64| self.sent(context.request) != Some(*token);
        let Some(token) = context.instance.filter(has_changed) else {
            return;
        };
        let attributes = match &self.attributes {
            Some(attributes) => attributes,
            None if context.client.is_https => "; Path=/; HttpOnly; SameSite=Lax; Secure",
            None => "; Path=/; HttpOnly; SameSite=Lax",
        };
        let cookie = format!("{}={token:016x}{attributes}", self.cookie);
        response.headers.append("Set-Cookie", cookie);
    }
}
