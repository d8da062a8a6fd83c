//! Tests that pools, canaries, drains and failover go by the service, and not by its sidecar.

use serde_json::json;

use super::mesh::Mesh;
use super::{PATIENT, SHOP, problem_kinds};
use crate::support::{App, Backend, ConsulOptions, Load, eventually, eventually_eq};
use crate::upstream_tls::Authority;

/// As in a Nomad job whose `sidecar_service` has the route, and whose `canary_tags` reach only the
/// service.
#[tokio::test]
async fn colors_canaries_and_drains_lose_nothing_when_the_sidecar_has_other_tags() {
    let mesh = Mesh::start().await;
    let blue = App::start("blue", &[]).await;
    let green = App::start("green", &[]).await;
    let next = App::start("next", &[]).await;
    let of_blue = mesh.instance("shop", "blue", &["blue"]);
    let blue_sidecar = mesh.sidecar(&of_blue, &[SHOP], blue.address()).await;
    let mut tagway = mesh.tagway().config(PATIENT).start().await;
    assert_eq!(tagway.answerer("shop.test").await, "blue");
    let saved = tagway.state_dir().join("catalog-consul.json");
    eventually("the catalog to be saved", async || saved.exists()).await;
    tagway.restart().await;
    let load = Load::mixed(tagway.get("shop.test"));
    load.reaches("blue").await;

    let of_green = mesh.instance("shop", "green", &["green"]);
    let _green_sidecar = mesh
        .sidecar(&of_green, &[SHOP, "blue"], green.address())
        .await;
    let is_healthy = async |id: &str| {
        let instances = tagway.instances("shop").await;
        let mut found = instances.iter().filter(|it| it["id"] == id);
        found.any(|it| it["health"] == "passing" && it["address"] != json!(mesh.decoy.address()))
    };
    eventually_eq("green's health", async || is_healthy("green").await, true).await;
    assert_eq!(tagway.shares("shop").await, json!({"blue": 100.0}));
    tagway
        .command(&["colors", "shop", "--live", "green"])
        .await
        .success();
    load.reaches("green").await;
    mesh.consul.deregister("blue").await;
    tagway.wait_for_instances("shop", 1).await;
    let stopped = (blue_sidecar, blue);

    // This canary has no route of its own, and neither has its sidecar.
    let canary = mesh.instance("shop", "next", &["green", "canary", "tagway.canary=50"]);
    let next_sidecar = mesh.sidecar(&canary, &[], next.address()).await;
    load.reaches("next").await;
    let halves = json!({"green": 50.0, "green-canary": 50.0});
    assert_eq!(tagway.shares("shop").await, halves);
    drop(stopped);

    let promoted = mesh.instance("shop", "next", &["green"]);
    mesh.register(&promoted, &[SHOP], &next_sidecar.port, next.address())
        .await;
    let shares = async || tagway.shares("shop").await;
    eventually_eq("the shares", shares, json!({"green": 100.0})).await;
    tagway
        .command(&["drain", "green", "--wait"])
        .await
        .success();
    drop(green);
    load.advance(100).await;
    load.finish().await.assert_no_failures();
    assert_eq!(mesh.decoy.replies(), 0);
    assert!(tagway.instances("shop-sidecar-proxy").await.is_empty());
    assert_eq!(problem_kinds(&tagway).await, [""; 0]);
}

#[tokio::test]
async fn a_reload_moves_a_route_into_the_mesh() {
    let mesh = Mesh::start().await;
    let app = Backend::start("app");
    let untagged = mesh.instance("shop", "shop-1", &[]);
    let _sidecar = mesh.sidecar(&untagged, &[], app.address()).await;
    let route = "[[route]]\nmatch = 'shop.test'\nservice = 'shop'\n";
    let tagway = mesh.tagway().config(route).start().await;
    let load = Load::start(tagway.get("shop.test"));
    load.reaches("plain").await;

    // A new `[upstream]` replaces the TLS settings, and must leave the leaf in place.
    let upstream = Authority::new();
    tagway.replace_config(&format!("{route}connect = true\n{}", upstream.trusted()));
    load.reaches("app").await;
    load.finish().await.assert_no_failures();
    let tally = Load::sample(tagway.get("shop.test"), 40).await;
    tally.assert_share("app", 100.0);
}

#[tokio::test]
async fn a_pool_fails_over_to_a_sidecar_in_another_datacenter() {
    let start = async |datacenter| {
        Mesh::start_with(ConsulOptions {
            datacenter: Some(datacenter),
            hcl: "primary_datacenter = \"dc1\"".to_owned(),
            ..ConsulOptions::default()
        })
        .await
    };
    let (near, mut far) = (start("dc1").await, start("dc2").await);
    far.consul.join(&near.consul).await;
    far.leaf("shop").await;
    let [near_app, far_app] = ["near", "far"].map(Backend::start);
    let shop = near.instance("shop", "shop-1", &[SHOP]);
    let _near = near.sidecar(&shop, &[], near_app.address()).await;
    let _far = far.sidecar(&shop, &[], far_app.address()).await;
    let tagway = near
        .tagway()
        .config(PATIENT)
        .args(&["--failover", "dc2"])
        .start()
        .await;
    tagway.wait_for_instances("shop", 2).await;

    let load = Load::start(tagway.get("shop.test"));
    load.reaches("near").await;
    assert_eq!(far_app.replies(), 0);
    near.consul.deregister("shop-1").await;
    load.reaches("far").await;
    load.finish().await.assert_no_failures();
}
