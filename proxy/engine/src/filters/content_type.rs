//! The `content_type` filter. It only marks the request; `http/sniff.rs` finds the type.

use super::{Filter, FilterContext, FilterResult, Next};

pub struct ContentType;

impl Filter for ContentType {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        context.chain.directives.sniffs_content_type = true;
        Ok(Next::Pass)
    }
}
