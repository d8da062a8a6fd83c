//! The calls that the engine makes back into the control plane.
//!
//! The engine's crate knows neither discovery nor ACME. The engine reaches them through the
//! `ControlPlane` trait, which is implemented here.

use std::net::SocketAddr;
use std::sync::Arc;

use futures::future::BoxFuture;
use tagway_discovery::Feed;
use tagway_engine::state::ControlPlane;

use crate::certs::acme::Challenges;

/// Passes refused connections to discovery, and HTTP-01 challenge requests to ACME.
pub struct EngineHooks {
    pub feed: Feed,
    pub challenges: Arc<Challenges>,
}

impl ControlPlane for EngineHooks {
    fn connection_refused(&self, service: &str, address: SocketAddr) {
        self.feed.refused(service, address);
    }

    fn acme_key_authorization<'a>(
        &'a self,
        host: &'a str,
        token: &'a str,
    ) -> BoxFuture<'a, Option<String>> {
        Box::pin(self.challenges.key_authorization(host, token))
    }
}
