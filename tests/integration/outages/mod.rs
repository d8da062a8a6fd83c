//! Tests that traffic goes on when Consul fails.

mod front;
mod holds;
mod new_checks;
mod own_service;
mod saved;
mod staleness;

use serde_json::Value;

use crate::support::*;

/// An instance of `service`, at `SERVICE.test`.
fn routed(service: &str, app: &App) -> Service {
    let id = format!("{service}-{}", app.name());
    Service::at(service, &id, app.address()).tags(&[&format!("tagway.route={service}.test")])
}

async fn app(name: &str) -> App {
    App::start(name, &[]).await
}

/// `shop` has one passing instance, `shop-a`.
async fn consul_with_shop(options: ConsulOptions) -> (Consul, App) {
    let (consul, a) = (Consul::start_with(options).await, app("a").await);
    consul.register(&routed("shop", &a).check("passing")).await;
    (consul, a)
}

async fn shop() -> (Consul, App, Tagway) {
    let (consul, a) = consul_with_shop(ConsulOptions::default()).await;
    let tagway = Tagway::run().consul(&consul).start().await;
    tagway.wait_for_answerer("shop.test", "a").await;
    (consul, a, tagway)
}

/// Waits for a service's instance ids, sorted, with a star on those that are held.
async fn wait_for_ids(tagway: &Tagway, service: &str, expected: &[&str]) {
    let ids = async || {
        let shown = |instance: &Value| {
            let star = if instance["held"] == true { "*" } else { "" };
            format!("{}{star}", instance["id"].as_str().unwrap())
        };
        let mut ids: Vec<_> = tagway.instances(service).await.iter().map(shown).collect();
        ids.sort();
        ids
    };
    eventually_eq(&format!("the instances of {service}"), ids, expected).await;
}

async fn consul_status(tagway: &Tagway) -> Value {
    let status = tagway.read("/v1/status").await;
    let mut sources = status["sources"].as_array().unwrap().iter();
    sources
        .find(|source| source["name"] == "consul")
        .unwrap()
        .clone()
}

async fn wait_until_current(tagway: &Tagway) {
    let status = async || consul_status(tagway).await["error"].clone();
    eventually_eq("Consul's error", status, Value::Null).await;
}
