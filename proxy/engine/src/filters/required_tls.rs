//! The filter behind `tls-options=`. It turns away a request whose connection was made with laxer
//! options than its route's.

use std::net::IpAddr;

use tagway_config::RequiredTls;

use super::{Filter, FilterContext, FilterResult, Next};
use crate::reply::ProxyError;

impl Filter for RequiredTls {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        match &context.client.peer.tls {
            Some(session) if session.meets(&self.options) => Ok(Next::Pass),
            _ => Err(ProxyError::MISDIRECTED.into()),
        }
    }

    /// A TCP route is picked before its handshake, which then applies the options.
    fn admits(&self, _client: IpAddr) -> bool {
        true
    }
}
