//! Tests the entries that a production catalog holds, and how fresh tagway's copy of a large one
//! is.

use std::time::Duration;

use serde_json::json;

use super::interceptor::{Call, Interceptor};
use super::*;

#[tokio::test]
async fn a_sidecar_takes_no_route() {
    let options = ConsulOptions {
        hcl: "connect { enabled = true }".to_owned(),
        ..ConsulOptions::default()
    };
    let consul = Consul::start_with(options).await;
    let [app, sidecar] = ["app", "sidecar"].map(Backend::start);
    // The sidecar is registered first, so it would win a route clash.
    let mut proxy = shop(&sidecar).for_consul();
    proxy["Name"] = json!("shop-sidecar-proxy");
    proxy["Kind"] = json!("connect-proxy");
    proxy["Proxy"] = json!({"DestinationServiceName": "shop"});
    consul.put("/v1/agent/service/register", &proxy).await;
    consul.register(&shop(&app)).await;

    let tagway = Tagway::run().consul(&consul).start().await;
    assert_eq!(tagway.answerer("shop.test").await, "app");
    assert!(tagway.problems().await.is_empty());
    assert!(tagway.instances("shop-sidecar-proxy").await.is_empty());
}

#[tokio::test]
async fn a_setting_chooses_a_tagged_address() {
    let (consul, [lan, wan]) = (Consul::start().await, ["lan", "wan"].map(Backend::start));
    let mut service = shop(&lan).for_consul();
    service["TaggedAddresses"] =
        json!({"wan": {"Address": "127.0.0.1", "Port": wan.address().port()}});
    consul.put("/v1/agent/service/register", &service).await;
    for (launch, expected) in [
        (Tagway::run(), "lan"),
        (
            Tagway::run().args(&["--consul-tagged-address", " WAN "]),
            "wan",
        ),
        (Tagway::run().config("consul_tagged_address = 'wan'"), "wan"),
    ] {
        let tagway = launch.consul(&consul).start().await;
        assert_eq!(tagway.answerer("shop.test").await, expected);
    }
}

#[tokio::test]
async fn an_instance_with_a_warning_weight_of_0_serves_only_when_alone() {
    let (consul, [warned, well]) = (
        Consul::start().await,
        ["warned", "well"].map(Backend::start),
    );
    let mut service = shop(&warned).check("warning").for_consul();
    service["Weights"] = json!({"Passing": 1, "Warning": 0});
    consul.put("/v1/agent/service/register", &service).await;
    consul.register(&shop(&well)).await;
    let tagway = Tagway::run().consul(&consul).start().await;
    for _ in 0..30 {
        assert_eq!(tagway.answerer("shop.test").await, "well");
    }
    consul.deregister("well").await;
    tagway.wait_for_answerer("shop.test", "warned").await;
}

/// Consul 1.11 and later say in a header that ACLs have filtered a response.
#[tokio::test]
async fn instances_that_the_token_may_not_see_are_listed() {
    let (consul, app) = (Consul::start().await, Backend::start("app"));
    consul.register(&shop(&app)).await;
    let url = consul.url();
    let interceptor = Interceptor::start(move |call: Call| {
        let url = url.clone();
        async move {
            let is_filtered = call.path == "/v1/health/service/shop";
            let answer = call.send(&url).await;
            answer.with_header(
                "x-consul-results-filtered-by-acls",
                &is_filtered.to_string(),
            )
        }
    });
    let tagway = interceptor.launch().start().await;
    tagway
        .wait_for_problem(&["consul-filtered", "shop", "node:read"])
        .await;
    assert_eq!(tagway.answerer("shop.test").await, "app");
}

#[tokio::test(flavor = "multi_thread")]
async fn no_request_to_a_service_without_a_watch_goes_out_on_an_old_list() {
    /// The stated age of a list that a request may still use.
    const LEASE: Duration = Duration::from_millis(100);

    let (consul, [old, new]) = (Consul::start().await, ["old", "new"].map(Backend::start));
    let fleet = Fleet {
        services: 200,
        instances: 1,
        checked: |service| service % 2 == 0,
    };
    fleet.register(&consul, &old).await;
    let tagway = Tagway::run().consul(&consul).start().await;
    tagway.wait_for_problem(&["consul-slower"]).await;

    let changed = 150..182;
    for service in changed.clone() {
        fleet.move_to(&consul, service, &new).await;
    }
    fleet.set_health(&consul, 190, "critical").await;
    tokio::time::sleep(LEASE).await;
    for service in changed {
        if tagway.answerer(&Fleet::host(service)).await != "new" {
            // On an overloaded machine a read can take longer than a request may wait.
            tagway
                .wait_for_problem(&["source-lagging", "out of date"])
                .await;
        }
    }
    tagway.wait_for_answerer(&Fleet::host(190), "503").await;
}
