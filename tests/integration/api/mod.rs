//! Tests the `/v1` API: its OpenAPI description, its events, its writes and who may use it.

mod access;
mod audit;
mod events;
mod openapi;
mod previews;
mod rollouts;
mod tokens;
mod writes;

use crate::support::{Backend, Tagway};

/// Publishes one instance of `shop` in blue and one in green, each named after its color.
async fn blue_and_green(tagway: &Tagway) -> [Backend; 2] {
    let backends = ["blue", "green"].map(Backend::start);
    for backend in &backends {
        tagway
            .publish("shop", backend, &["tagway.route=/", backend.name()])
            .await;
    }
    backends
}
