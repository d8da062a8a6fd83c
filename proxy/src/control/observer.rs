//! Connects a service's requests to its sources, which the engine cannot see.

use std::time::Instant;

use futures::future::BoxFuture;
use tagway_discovery::UseMarker;
use tagway_engine::routing::ServiceObserver;

#[derive(Debug)]
pub struct Observer(pub UseMarker);

impl ServiceObserver for Observer {
    fn mark(&self) {
        self.0.mark();
    }

    fn is_fresh(&self, arrival: Instant) -> bool {
        self.0.is_fresh(arrival)
    }

    fn wait_until_fresh(&self, arrival: Instant) -> BoxFuture<'_, ()> {
        Box::pin(self.0.wait_until_fresh(arrival))
    }

    fn expire(&self) {
        self.0.expire();
    }
}
