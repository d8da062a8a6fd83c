//! Tests filters, with the real binary.

mod errors;
mod guards;
mod native;
mod shaping;

use crate::support::{Backend, Tagway};

/// A proxy whose route `/` leads to one backend, with `options`.
async fn proxy(config: &str, options: &str) -> (Tagway, Backend) {
    let (tagway, backend) = (
        Tagway::run().config(config).start().await,
        Backend::start("app"),
    );
    tagway
        .publish("shop", &backend, &[&format!("tagway.route=/ {options}")])
        .await;
    (tagway, backend)
}
