//! Lets requests reach the discovery sources, which the engine does not depend on.
//!
//! Each target holds its service's observer. Through it, a request marks the service as in use, and
//! can wait until the service's list of instances is fresh.

use std::time::Instant;

use futures::future::BoxFuture;
use tagway_discovery::{ListScope, UseMarker};
use tagway_engine::routing::ServiceObserver;

/// Implements the engine's trait with discovery's marker for one service.
#[derive(Debug)]
pub struct Observer(pub UseMarker);

impl ServiceObserver for Observer {
    fn mark_used(&self) {
        self.0.mark();
    }

    fn is_fresh(&self, arrival: Instant, source: Option<&str>) -> bool {
        self.0.is_fresh(arrival, ListScope::of_request(source))
    }

    fn wait_until_fresh(&self, arrival: Instant, source: Option<&str>) -> BoxFuture<'_, ()> {
        Box::pin(
            self.0
                .wait_until_fresh(arrival, ListScope::of_request(source)),
        )
    }

    fn expire(&self) {
        self.0.expire();
    }
}
