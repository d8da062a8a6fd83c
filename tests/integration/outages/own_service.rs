//! Tests tagway's own registration in Consul (`--register-as`).

use tagway_discovery::{ConsulSettings, Feed, Selector, Usage};
use tokio::sync::watch;

use super::*;

#[tokio::test]
async fn it_outlives_an_agent_restart_and_is_withdrawn() {
    let (mut consul, feed) = (Consul::start().await, Feed::default());
    let settings = ConsulSettings::from_env(Some(&consul.url())).unwrap();
    let (_, selector) = watch::channel(Selector::default());
    let source = tagway_discovery::Consul::start(settings, &feed, selector, Usage::default());
    let (source, address) = (source.unwrap(), "0.0.0.0:8080".parse().unwrap());
    let old = source.register_self("edge", address).await;
    let _new = source.register_self("edge", address).await;
    let passing = async |consul: &Consul| {
        let entries = consul.get("/v1/health/service/edge?passing").await;
        let at_node = |e: &&Value| e["Service"]["Address"] == "" && e["Service"]["Port"] == 8080;
        entries.as_array().unwrap().iter().filter(at_node).count()
    };
    eventually_eq("registrations", async || passing(&consul).await, 2).await;

    consul.stop();
    let listed = || {
        feed.problems()
            .iter()
            .any(|p| p.kind == "self-registration")
    };
    eventually("a problem", async || listed()).await;
    consul.restart().await;
    eventually_eq("registrations", async || passing(&consul).await, 2).await;
    eventually("no problem", async || !listed()).await;

    old.deregister().await;
    let services = consul.get("/v1/agent/services").await;
    assert_eq!(services.as_object().unwrap().len(), 1);
}
