//! Allow and deny by network.

use std::net::IpAddr;

use async_trait::async_trait;
use pingora_proxy::Session;
use tagway_config::Networks;

use super::{Exchange, Filter, Proxy, Reply};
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
