//! Tests catalogs with more services than Consul allows connections.

use std::collections::BTreeSet;

use crate::support::*;

/// Reads the admin API, since a request to the service would count as using it.
async fn wait_until_shown(tagway: &Tagway, service: usize, text: &str) {
    let path = format!("/v1/services/{}", Fleet::name(service));
    let shown = async || tagway.read(&path).await.to_string().contains(text);
    eventually(&format!("{text} in {path}"), shown).await;
}

fn is_watched(relay: &Relay, service: usize) -> bool {
    let watch = format!("/{}?index=", Fleet::name(service));
    relay.gets().iter().any(|get| get.contains(&watch))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_services_are_followed_within_64_connections() {
    let consul = Consul::start().await;
    let (old, new) = (Backend::start("old"), Backend::start("new"));
    let fleet = Fleet {
        services: 1000,
        instances: 2,
        checked: |service| service >= 500,
    };
    fleet.register(&consul, &old).await;
    let relay = Relay::to(&consul.url()).await;
    let launch = Tagway::run().args(&["--consul", &relay.address.to_string()]);
    let tagway = launch.start().await;
    tagway.wait_for_problem(&["consul-slower", "40 s"]).await;

    // A service in use gets a watch, so a change to it makes tagway read no other service.
    assert_eq!(tagway.answerer(&Fleet::host(990)).await, "old");
    eventually("a watch", async || is_watched(&relay, 990)).await;
    let before = relay.gets().len();
    fleet.move_to(&consul, 990, &new).await;
    tagway.wait_for_answerer(&Fleet::host(990), "new").await;

    // An idle service's health is found in the list of all checks, long before the sweep gets there.
    fleet.set_health(&consul, 999, "critical").await;
    wait_until_shown(&tagway, 999, "critical").await;
    let gets = relay.gets().split_off(before);
    let number = |get: &String| get.split_once("/svc-")?.1[..4].parse().ok();
    let read: BTreeSet<usize> = gets.iter().filter_map(number).collect();
    assert!(read.range(900..).eq(&[990, 999]), "{read:?}");

    // Only the sweep finds a new port of an idle service with no check. The test picks a service
    // that the sweep is about to reach.
    let swept = read.range(..900).last().map_or(100, |last| last + 50);
    fleet.move_to(&consul, swept, &new).await;
    wait_until_shown(&tagway, swept, &new.address().to_string()).await;

    // Using every service asks for far more watches than there are; a busy one still gets its own.
    for service in 0..999 {
        tagway.get(&Fleet::host(service)).reply().await.success();
    }
    eventually("a watch for a busy service", async || {
        tagway.answerer(&Fleet::host(800)).await;
        is_watched(&relay, 800)
    })
    .await;
    for service in 0..100 {
        fleet.move_to(&consul, service, &new).await;
    }
    tagway.wait_for_answerer(&Fleet::host(0), "new").await;
    let most = relay.most_connections();
    assert!((40..=64).contains(&most), "{most} connections");
}

#[tokio::test(flavor = "multi_thread")]
async fn over_tls_every_service_is_watched() {
    let options = ConsulOptions {
        tls: true,
        ..ConsulOptions::default()
    };
    let consul = Consul::start_with(options).await;
    let (old, new) = (Backend::start("old"), Backend::start("new"));
    // There are more services than the 250 streams that Consul allows on a connection.
    let fleet = Fleet {
        services: 300,
        instances: 1,
        checked: |_| false,
    };
    fleet.register(&consul, &old).await;
    let relay = Relay::to(&consul.tls_url()).await;
    let launch = Tagway::run()
        .args(&["--consul", &format!("https://{}", relay.address)])
        .env("CONSUL_CACERT", consul.ca_file().to_str().unwrap());
    let tagway = launch.start().await;

    fleet.register(&consul, &new).await;
    for service in 0..fleet.services {
        wait_until_shown(&tagway, service, &new.address().to_string()).await;
    }
    // There is no sweep without this problem, so only watches can have found the new ports.
    assert!(!tagway.process.log().contains("consul-slower"));
    assert!(
        relay.most_connections() <= 16,
        "{}",
        relay.most_connections()
    );
}
