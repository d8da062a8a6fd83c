//! Asks for responses to be compressed. `http/compress.rs` decides which are, and does it.

use super::{Filter, FilterContext, FilterResult, Next};

pub struct Compress;

impl Filter for Compress {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        context.chain.directives.compression = true;
        Ok(Next::Pass)
    }
}
