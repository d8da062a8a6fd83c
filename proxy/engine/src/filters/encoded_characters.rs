//! A guard that refuses a path with an escape that servers read in different ways, such as `%2F`.

use super::{Filter, FilterContext, FilterResult, Next};
use crate::reply::ProxyError;

/// The refused escapes, in upper case.
pub struct EncodedCharacters(pub Vec<String>);

impl Filter for EncodedCharacters {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        let path = context.edited_request()?.path().to_ascii_uppercase();
        if self.0.iter().any(|escape| path.contains(escape)) {
            return Err(ProxyError::REFUSED_ESCAPE.into());
        }
        Ok(Next::Pass)
    }
}
