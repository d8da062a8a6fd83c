//! The `compress` filter. It only marks the request; `http/compress.rs` decides which responses to
//! compress, and compresses them.

use super::{Filter, FilterContext, FilterResult, Next};

pub struct Compress;

impl Filter for Compress {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        context.chain.directives.compression = true;
        Ok(Next::Pass)
    }
}
