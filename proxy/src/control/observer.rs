//! Connects a service's requests to its sources, which the engine cannot see.

use std::time::Instant;

use futures::future::BoxFuture;
use tagway_discovery::{ListScope, UseMarker};
use tagway_engine::routing::ServiceObserver;

#[derive(Debug)]
pub struct Observer(pub UseMarker);

impl ServiceObserver for Observer {
    fn mark(&self) {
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
