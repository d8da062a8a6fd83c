//! Allow and deny by network.

use std::net::IpAddr;

use async_trait::async_trait;
use http::StatusCode;
use pingora_proxy::Session;
use tagway_config::{ClientKey, Networks};

use super::{Exchange, Filter, Proxy, Reply, client_key};
use crate::http::client::hops;
use crate::http::reply::Refusal;

pub enum Access {
    Allow(Networks),
    Deny(Networks),
}

#[async_trait]
impl Filter for Access {
    async fn on_request(
        &self,
        _: &Proxy,
        _: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<(), Reply> {
        let admitted = self.admits(exchange.client.address);
        admitted.then_some(()).ok_or(Refusal::FORBIDDEN.into())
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

/// Judges the peer and every address in `X-Forwarded-For`. A forged one can only keep its sender out.
pub struct EveryHop(pub Access);

#[async_trait]
impl Filter for EveryHop {
    async fn on_request(
        &self,
        _: &Proxy,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<(), Reply> {
        let mut named = hops(&session.req_header().headers).flatten();
        let admitted = self.admits(exchange.client.peer)
            && self.admits(exchange.client.address)
            && named.all(|hop| self.admits(hop));
        admitted.then_some(()).ok_or(Refusal::FORBIDDEN.into())
    }

    fn admits(&self, client: IpAddr) -> bool {
        self.0.admits(client)
    }
}

/// Judges the address that `key` finds.
pub struct AllowBy {
    pub key: ClientKey,
    pub networks: Networks,
    pub refusal: StatusCode,
}

#[async_trait]
impl Filter for AllowBy {
    async fn on_request(
        &self,
        _: &Proxy,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<(), Reply> {
        match client_key::address(&self.key, &exchange.client, session.req_header()) {
            Some(address) if self.networks.contains(address) => Ok(()),
            _ => Err(Refusal::FORBIDDEN.with_status(self.refusal).into()),
        }
    }

    fn admits(&self, client: IpAddr) -> bool {
        self.key == ClientKey::Peer && !client.is_unspecified() && self.networks.contains(client)
    }
}
