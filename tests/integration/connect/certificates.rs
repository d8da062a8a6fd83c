//! Tests the life of tagway's leaf: a rotation of the root, an outage of Consul, and expiry.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use axum::Router;
use axum::routing::any;
use rcgen::{CertificateParams, KeyPair, SanType, date_time_ymd};
use serde_json::{Value, json};

use super::mesh::Mesh;
use super::{PATIENT, SHOP, wait_until_cleared};
use crate::support::{Backend, Kind, Load, eventually};

/// A backend that ends each connection, so that every request needs a handshake.
fn closing_backend() -> Backend {
    let close = any(async || [("connection", "close")]);
    Backend::with_routes("app", Router::new().route("/", close))
}

#[tokio::test]
async fn a_rotation_of_the_root_loses_no_request() {
    let mesh = Mesh::start().await;
    let app = closing_backend();
    let shop = mesh.instance("shop", "shop-1", &[SHOP]);
    let _sidecar = mesh.sidecar(&shop, &[], app.address()).await;
    // This instance keeps its first leaf and trusts only the first root, so it accepts tagway's new
    // leaf only with the cross-signed certificate that follows it in the chain.
    let tags = ["tagway.route=old.test connect=true"];
    mesh.native("old", &tags, &app).await;
    let tagway = mesh.tagway().config(PATIENT).start().await;
    let load = Load::of(tagway.get("shop.test"), &[Kind::Post, Kind::Plain]);
    load.advance(10).await;

    let first_leaf = mesh.leaf("shop").await["SerialNumber"].clone();
    let mut ca = mesh.consul.get("/v1/connect/ca/configuration").await;
    ca["Config"]["PrivateKey"] = json!(KeyPair::generate().unwrap().serialize_pem());
    mesh.consul.put("/v1/connect/ca/configuration", &ca).await;
    // The agent spreads the renewals over 30 s.
    eventually("both leaves to be renewed", async || {
        tagway
            .process
            .log()
            .matches("loaded a Connect leaf")
            .count()
            > 1
            && mesh.leaf("shop").await["SerialNumber"] != first_leaf
    })
    .await;
    load.advance(10).await;
    load.finish().await.assert_no_failures();
    assert_eq!(tagway.answerer("old.test").await, "app");
}

#[tokio::test]
async fn with_consul_down_it_serves_until_the_leaf_expires_even_after_a_restart() {
    let mut mesh = Mesh::start().await;
    let app = closing_backend();
    mesh.native("shop", &[SHOP], &app).await;
    let mut tagway = mesh.tagway().config(PATIENT).start().await;
    let leaf = mesh.leaf("tagway").await;
    let file = tagway.state_dir().join("connect.json");
    let catalog = tagway.state_dir().join("catalog-consul.json");
    eventually("the state to be saved", async || {
        file.exists() && catalog.exists()
    })
    .await;
    let mode = fs::metadata(&file).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);

    let load = Load::start(tagway.get("shop.test"));
    tagway.upgrade(&[]).await.exited().await;
    mesh.consul.stop();
    let words = ["connect-leaf", leaf["ValidBefore"].as_str().unwrap()];
    tagway.wait_for_problem(&words).await;
    load.advance(20).await;
    load.finish().await.assert_no_failures();

    tagway.restart().await;
    assert_eq!(tagway.answerer("shop.test").await, "app");
    tagway.wait_for_problem(&words).await;
    let key_line = leaf["PrivateKeyPEM"].as_str().unwrap().lines().nth(1);
    assert!(!tagway.process.log().contains(key_line.unwrap()));

    // Consul issues no leaf of under an hour, so the saved one is replaced by one that has expired.
    tagway.process.kill();
    let mut saved: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    assert_eq!(saved["format"], 1);
    saved["leaf"] = expired_leaf(leaf["ServiceURI"].as_str().unwrap());
    fs::write(&file, saved.to_string()).unwrap();
    tagway.restart().await;
    assert_eq!(tagway.answerer("shop.test").await, "503");
    tagway
        .wait_for_problem(&["connect-leaf", "expired at 2020-01-01"])
        .await;

    mesh.consul.restart().await;
    mesh.native("shop", &[SHOP], &app).await;
    tagway.wait_for_answerer("shop.test", "app").await;
    wait_until_cleared(&tagway, "connect-leaf").await;
}

fn expired_leaf(uri: &str) -> Value {
    let (key, mut params) = (KeyPair::generate().unwrap(), CertificateParams::default());
    params.subject_alt_names = vec![SanType::URI(uri.try_into().unwrap())];
    params.not_after = date_time_ymd(2020, 1, 1);
    let certificate = params.self_signed(&key).unwrap();
    json!({"CertPEM": certificate.pem(), "PrivateKeyPEM": key.serialize_pem()})
}
