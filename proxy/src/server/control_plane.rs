//! The engine's way back to discovery and to ACME.

use std::net::SocketAddr;
use std::sync::Arc;

use futures::future::BoxFuture;
use tagway_discovery::Feed;
use tagway_engine::state::ControlPlane;

use crate::certs::acme::Challenges;

pub struct Hooks {
    pub feed: Feed,
    pub challenges: Arc<Challenges>,
}

impl ControlPlane for Hooks {
    fn connection_refused(&self, service: &str, address: SocketAddr) {
        self.feed.refused(service, address);
    }

    fn acme_answer<'a>(&'a self, host: &'a str, token: &'a str) -> BoxFuture<'a, Option<String>> {
        Box::pin(self.challenges.answer(host, token))
    }
}
