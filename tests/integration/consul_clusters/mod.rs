//! Tests Consul as it behaves in production: current versions, Enterprise, ACLs, Connect and large
//! catalogs.

mod catalog;
mod interceptor;
mod policy;
mod watches;

use crate::support::*;

fn shop(backend: &Backend) -> Service {
    Service::on("shop", backend).tags(&["tagway.route=shop.test"])
}

/// Blue is registered first, so it is the one that serves when there is no policy.
async fn register_colors(consul: &Consul) -> [Backend; 2] {
    let colors = ["blue", "green"].map(Backend::start);
    for color in &colors {
        consul.register(&shop(color).tags(&[color.name()])).await;
    }
    colors
}

async fn wait_for_no_problems(tagway: &Tagway) {
    let problems = async || tagway.problems().await;
    eventually_eq(
        "the problems",
        problems,
        [(); 0].map(|()| serde_json::Value::Null),
    )
    .await;
}
