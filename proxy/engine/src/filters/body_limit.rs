//! A route's own limit on the size of a request body.
//!
//! A stated length is checked here. `http/body.rs` enforces the limit on other bodies as they
//! arrive.

use super::{Filter, FilterContext, FilterResult, Next};
use crate::reply::ProxyError;

pub struct BodyLimit(pub u64);

impl Filter for BodyLimit {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        let limit = &mut context.chain.directives.body_limit;
        *limit = Some(limit.unwrap_or(u64::MAX).min(self.0));
        match context.request.headers.content_length() {
            Ok(Some(length)) if length > self.0 => Err(ProxyError::BODY_TOO_LARGE.into()),
            _ => Ok(Next::Pass),
        }
    }
}
