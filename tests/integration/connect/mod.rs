//! Tests routes through Consul Connect's mesh, with real Consul and `consul connect proxy`.

mod certificates;
mod deploys;
mod mesh;

use std::fs;

use reqwest::Method;
use serde_json::json;

use crate::grpc::peers::{Channel, serve};
use crate::support::{
    App, Backend, Chat, ConsulOptions, Load, Reply, Request, Service, Tagway, eventually,
    eventually_eq, run_tagway,
};
use mesh::Mesh;

const SHOP: &str = "tagway.route=shop.test connect=true";
/// The config for tests under load. On a busy machine, a debug build may need seconds for a burst of
/// handshakes.
const PATIENT: &str = "[upstream]\nconnect_timeout = '20s'";

/// Leaves out `source-lagging`, which a busy machine can cause.
async fn problem_kinds(tagway: &Tagway) -> Vec<String> {
    let problems = tagway.problems().await;
    let kinds = problems.iter().map(|it| it["kind"].as_str().unwrap());
    let kinds = kinds.filter(|kind| *kind != "source-lagging");
    kinds.map(str::to_owned).collect()
}

async fn wait_until_cleared(tagway: &Tagway, kind: &str) {
    let has_gone = async || !problem_kinds(tagway).await.iter().any(|it| it == kind);
    eventually(&format!("{kind} to clear"), has_gone).await;
}

#[tokio::test]
async fn every_protocol_reaches_sidecars_and_native_instances() {
    let mesh = Mesh::start().await;
    let (app, (rpc, _)) = (App::start("app", &[]).await, serve("rpc", None).await);
    let tags = [
        SHOP,
        "tagway.route=/chat connect=true",
        "tagway.route=listener=tcp proto=tcp connect=true",
        "tagway.route=direct.test",
        "tagway.check=/",
    ];
    let shop = mesh.instance("shop", "shop-1", &tags);
    let shop_sidecar = mesh.sidecar(&shop, &[], app.address()).await;
    let grpc = mesh.instance(
        "rpc",
        "rpc-1",
        &["tagway.route=rpc.test proto=grpc connect=true"],
    );
    let _rpc_sidecar = mesh.sidecar(&grpc, &[], rpc).await;
    let native = Backend::start("native");
    mesh.native("Cart", &[], &native).await;
    let config = "h2c = true\n[[route]]\nmatch = 'cart.test'\nservice = 'cart'\nconnect = true";
    let launch = mesh.tagway().args(&["--listen-tcp", "127.0.0.1:0"]);
    let tagway = launch.config(config).start().await;

    // The first request after readiness is served: tagway has waited for its leaf.
    assert_eq!(tagway.answerer("cart.test").await, "native");
    assert_eq!(tagway.answerer("shop.test").await, "app");
    assert_eq!(tagway.answerer("direct.test").await, "plain");
    Chat::open(tagway.address()).await.assert_echo().await;
    let call = Channel::to(&tagway).await.call("/Split", &["a b"]).await;
    assert_eq!(call.rest().await, ["a", "b", "0", "done"]);
    let request = "GET / HTTP/1.1\r\nHost: any\r\nConnection: close\r\n\r\n";
    let by_tcp = Reply::to_raw(tagway.listener("tcp"), request).await;
    assert_eq!(by_tcp.answerer(), "app");

    assert_eq!(problem_kinds(&tagway).await, [""; 0]);
    let metrics = tagway.admin(Method::GET, "/metrics").reply().await.body;
    assert!(metrics.contains("service=\"shop\"") && !metrics.contains("sidecar"));
    assert!(metrics.contains("expiry_timestamp_seconds{name=\"connect/tagway\"}"));

    let certificates = tagway.command(&["certs"]).await.success();
    assert!(certificates.contains("connect/tagway"), "{certificates}");

    // A dead sidecar takes out the routes through the mesh, and no other.
    drop(shop_sidecar);
    tagway.wait_for_answerer("shop.test", "503").await;
    assert_eq!(tagway.answerer("direct.test").await, "plain");
}

#[tokio::test]
async fn another_member_of_the_mesh_on_a_reused_port_is_refused() {
    let mesh = Mesh::start().await;
    let [bank, shop] = ["bank", "shop"].map(Backend::start);
    let of_bank = mesh.instance("bank", "bank-1", &["tagway.route=bank.test connect=true"]);
    let of_bank = mesh.sidecar(&of_bank, &[], bank.address()).await;
    let tagway = mesh.tagway().start().await;
    // This leaves a pooled connection to the port, and a session that could be resumed.
    assert_eq!(tagway.answerer("bank.test").await, "bank");

    let stale = mesh.instance("shop", "stale", &[SHOP]);
    mesh.register(&stale, &[], &of_bank.port, shop.address())
        .await;
    tagway.wait_for_answerer("shop.test", "502").await;
    let refusal = tagway.get("shop.test").reply().await;
    assert!(refusal.body.contains("SPIFFE name"), "{refusal:?}");

    let real = mesh.instance("shop", "real", &[SHOP]);
    let _real = mesh.sidecar(&real, &[], shop.address()).await;
    tagway.wait_for_answerer("shop.test", "shop").await;
    let tally = Load::sample(tagway.request(Method::POST, "shop.test"), 100).await;
    tally.assert_share("shop", 100.0);
    assert_eq!((bank.replies(), mesh.decoy.replies()), (1, 0));
    tagway.wait_for_log("wrong SPIFFE name").await;
}

#[tokio::test]
async fn a_route_that_asks_for_the_mesh_is_never_served_in_plain_text() {
    let mesh = Mesh::start().await;
    let app = Backend::start("app");
    let shop = mesh.instance("shop", "shop-1", &["tagway.route=shop.test"]);
    let _sidecar = mesh.sidecar(&shop, &[SHOP], app.address()).await;
    for (service, tag) in [
        ("broad", "tagway.route=/"),
        ("typo", "tagway.route=typo.test connect=ture"),
        ("bare", "tagway.route=bare.test connect=true"),
    ] {
        let instance = mesh.instance(service, service, &[tag]);
        mesh.consul.register(&instance).await;
    }

    let outside = Tagway::run().consul(&mesh.consul).start().await;
    let reply = outside.get("shop.test").reply().await;
    assert!(
        reply.status == 503 && reply.body.contains("shut"),
        "{reply:?}"
    );
    let words = ["connect-unavailable", "shop", "--connect"];
    outside.wait_for_problem(&words).await;

    let tagway = mesh.tagway().start().await;
    assert_eq!(tagway.answerer("shop.test").await, "app");
    let local = ["tagway.route=local.test connect=true"];
    tagway.publish("local", &mesh.decoy, &local).await;
    for (host, words) in [
        ("typo.test", ["bad-tag", "true or false"]),
        ("bare.test", ["connect-no-sidecar", "bare"]),
        (
            "local.test",
            ["connect-unavailable", "not registered in Consul"],
        ),
    ] {
        assert_eq!(tagway.answerer(host).await, "503");
        tagway.wait_for_problem(&words).await;
    }
    // Only the sidecar asked for the mesh, and the request for it outlasts the sidecar.
    mesh.consul.deregister("shop-1-sidecar-proxy").await;
    tagway
        .wait_for_problem(&["connect-no-sidecar", "shop-1"])
        .await;
    assert_eq!(tagway.answerer("shop.test").await, "503");
    assert_eq!(mesh.decoy.replies(), 0);

    let without_consul = Tagway::run().args(&["--connect"]).outcome().await;
    without_consul.assert_failure(&["--connect needs --consul"]);
}

#[tokio::test]
async fn the_shipped_policy_suffices_and_a_denying_intention_is_named() {
    let mesh = Mesh::start_with(ConsulOptions {
        acl: true,
        ..ConsulOptions::default()
    })
    .await;
    let app = Backend::start("app");
    let shop = mesh.instance("shop", "shop-1", &[SHOP]);
    let _sidecar = mesh.sidecar(&shop, &[], app.address()).await;
    let read = include_str!("../../../deploy/acl/consul-read.hcl");
    let connect = include_str!("../../../deploy/acl/consul-connect.hcl");
    let start = async |rules: &str| {
        let token = mesh.consul.token(rules).await;
        mesh.tagway().env("CONSUL_HTTP_TOKEN", &token).start().await
    };

    let leafless = start(read).await;
    leafless
        .wait_for_problem(&["connect-leaf", "service:write"])
        .await;
    assert_eq!(leafless.answerer("shop.test").await, "503");

    let tagway = start(&format!("{read}{connect}")).await;
    tagway
        .wait_for_problem(&["connect-denied", "denies by default"])
        .await;
    let deny = mesh.intention("*", "shop", "deny").await;
    let named = "the intention * => shop denies tagway";
    tagway.wait_for_problem(&["connect-denied", named]).await;
    assert_eq!(tagway.answerer("shop.test").await, "502");
    let explained = tagway.command(&["explain", "shop.test"]).await.success();
    assert!(explained.contains(named), "{explained}");

    mesh.consul
        .request(Method::DELETE, &deny)
        .reply()
        .await
        .success();
    mesh.intention("tagway", "shop", "allow").await;
    wait_until_cleared(&tagway, "connect-denied").await;
    tagway.wait_for_answerer("shop.test", "app").await;
    assert_eq!(mesh.decoy.replies(), 0);
}

#[tokio::test]
async fn traefiks_settings_and_tags_work_under_its_service_name() {
    let mesh = Mesh::start().await;
    mesh.intention("*", "*", "deny").await;
    mesh.intention("traefik", "*", "allow").await;
    let [shop, pages] = ["shop", "pages"].map(Backend::start);
    let tags = [
        "traefik.enable=true",
        "traefik.consulcatalog.connect=true",
        "traefik.http.routers.shop.rule=Host(`shop.test`)",
        "traefik.http.services.shop.loadbalancer.server.port=1",
    ];
    let tagged = mesh.instance("shop", "shop-1", &tags);
    let _sidecar = mesh
        .sidecar(&tagged, &["traefik.enable=false"], shop.address())
        .await;
    mesh.native("pages", &["traefik.enable=true"], &pages).await;
    let broken = Backend::with_routes(
        "broken",
        axum::Router::new().route(
            "/",
            axum::routing::get(async || http::StatusCode::BAD_GATEWAY),
        ),
    );
    let opted_out = Service::on("broken", &broken).tags(&[
        "traefik.enable=true",
        "traefik.consulcatalog.connect=false",
        "traefik.http.routers.broken.middlewares=page",
        "traefik.http.middlewares.page.errors.status=502",
        "traefik.http.middlewares.page.errors.service=pages",
        "traefik.http.middlewares.page.errors.query=/sorry",
    ]);
    mesh.consul.register(&opted_out).await;

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("traefik.yml");
    let catalog = json!({
        "connectAware": true,
        "connectByDefault": true,
        "exposedByDefault": false,
        "endpoint": {"address": mesh.consul.url()},
    });
    let text = json!({"providers": {"consulCatalog": catalog}});
    fs::write(&file, text.to_string()).unwrap();
    let file = ["--traefik-config", file.to_str().unwrap()];
    let tagway = Tagway::run().args(&file).start().await;
    assert_eq!(tagway.answerer("shop.test").await, "shop");
    assert_eq!(tagway.answerer("pages").await, "pages");
    let page = tagway.get("broken").reply().await;
    assert!(
        page.status == 502 && page.body.contains("/sorry"),
        "{page:?}"
    );
    eventually_eq(
        "the problems",
        async || problem_kinds(&tagway).await,
        [""; 0],
    )
    .await;

    let printed = run_tagway(&["migrate", file[0], file[1], "--print-config"]).await;
    let printed = printed.success();
    for key in ["connect = \"traefik\"", "connect_by_default = true"] {
        assert!(printed.contains(key), "{printed}");
    }
    let report = run_tagway(&["migrate", file[0], file[1]]).await.success();
    assert!(report.contains("connect=true"), "{report}");
    assert!(!report.contains("not supported"), "{report}");
}
