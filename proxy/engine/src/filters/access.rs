//! Guards that allow or deny clients by IP network.
//!
//! The three filters differ in which address they check. All of them also work on TCP routes.

use std::net::IpAddr;

use http::StatusCode;
use tagway_config::{ClientKey, Networks};

use super::{Filter, FilterContext, FilterResult, Next, client_key};
use crate::client::forwarded_for_hops;
use crate::reply::ProxyError;

/// Checks the client's address.
pub enum Access {
    Allow(Networks),
    Deny(Networks),
}

impl Filter for Access {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        if !self.admits(context.client.address) {
            return Err(ProxyError::FORBIDDEN.into());
        }
        Ok(Next::Pass)
    }

    fn admits(&self, client: IpAddr) -> bool {
        match self {
            // A client whose address could not be read may be anyone.
            _ if client.is_unspecified() => false,
            Self::Allow(networks) => networks.contains(client),
            Self::Deny(networks) => !networks.contains(client),
        }
    }
}

/// Checks the peer and every address in `X-Forwarded-For`. A forged entry can only get its sender
/// refused.
pub struct EveryHop(pub Access);

impl Filter for EveryHop {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        let client = context.client;
        let named = forwarded_for_hops(&context.request.headers).flatten();
        let mut addresses = [client.peer.address, client.address]
            .into_iter()
            .chain(named);
        if !addresses.all(|address| self.admits(address)) {
            return Err(ProxyError::FORBIDDEN.into());
        }
        Ok(Next::Pass)
    }

    fn admits(&self, client: IpAddr) -> bool {
        self.0.admits(client)
    }
}

/// Checks the address that `key` selects, and refuses with the status `refusal`.
pub struct AllowBy {
    pub key: ClientKey,
    pub networks: Networks,
    pub refusal: StatusCode,
}

impl Filter for AllowBy {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        match client_key::address(&self.key, context.client, context.request) {
            Some(address) if self.networks.contains(address) => Ok(Next::Pass),
            _ => Err(ProxyError::FORBIDDEN.with_status(self.refusal).into()),
        }
    }

    fn admits(&self, client: IpAddr) -> bool {
        matches!(self.key, ClientKey::Peer | ClientKey::Address)
            && !client.is_unspecified()
            && self.networks.contains(client)
    }
}
