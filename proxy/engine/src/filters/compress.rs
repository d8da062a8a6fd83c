//! The `compress` filter. It only marks the request; `http/compress.rs` decides which responses to
//! compress, and compresses them.

use std::sync::Arc;

use tagway_config::CompressFilter;

use super::{Filter, FilterContext, FilterResult, Next};

#[derive(Default)]
pub struct Compress(pub Arc<CompressFilter>);

impl Filter for Compress {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        context.chain.directives.compression = Some(self.0.clone());
        Ok(Next::Pass)
    }
}
