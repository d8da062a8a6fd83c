//! Tests policy writes through the admin API: refusals, force, and writers that race.

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Backend, Consul, Request, Service, Tagway};

/// `shop` has a healthy instance in blue and in green, and a failing one in yellow.
async fn register_shop(consul: &Consul) -> [Backend; 3] {
    let backends = ["blue", "green", "yellow"].map(Backend::start);
    for (backend, health) in backends.iter().zip(["passing", "passing", "critical"]) {
        let service = Service::on("shop", backend).tags(&["tagway.route=/", backend.name()]);
        consul.register(&service.check(health)).await;
    }
    backends
}

async fn write(tagway: &Tagway, action: &str, body: Value) -> u16 {
    let method = if body.is_null() {
        Method::POST
    } else {
        Method::PUT
    };
    let request = tagway.admin(method, &format!("/v1/services/shop/{action}"));
    request.json(&body).reply().await.status
}

#[tokio::test]
async fn a_pool_with_no_healthy_instance_gets_traffic_only_by_force() {
    let consul = Consul::start().await;
    let _backends = register_shop(&consul).await;
    let tagway = Tagway::run().consul(&consul).start().await;
    let policy = async || tagway.read("/v1/services/shop").await["policy"].clone();
    for (action, body, status) in [
        ("promote?force=true", Value::Null, 409),
        ("rollback?force=true", Value::Null, 409),
        ("colors", json!({"live": "yellow"}), 409),
        (
            "colors",
            json!({"live": "blue", "last": "yellow", "stage": "yellow"}),
            200,
        ),
        ("promote", Value::Null, 409),
        ("rollback", Value::Null, 409),
        ("split", json!({"blue": 9, "yellow": 1}), 409),
        ("split", json!({"green": 1, "yellow": 0}), 200),
        ("split?force=true", json!({"yellow": 1}), 200),
        ("rollback?force=true", Value::Null, 200),
        ("rollback", Value::Null, 200),
        ("promote?force=true", Value::Null, 200),
        ("colors", json!({"stage": "green"}), 200),
        (
            "colors?force=true",
            json!({"live": "yellow", "last": "green"}),
            200,
        ),
    ] {
        let before = policy().await;
        assert_eq!(write(&tagway, action, body).await, status, "{action}");
        assert_eq!(policy().await != before, status == 200, "{action}");
    }
}

#[tokio::test]
async fn writers_on_two_replicas_do_not_overwrite_each_other() {
    let consul = Consul::start().await;
    let _backends = register_shop(&consul).await;
    let replica = || Tagway::run().consul(&consul).start();
    let (one, other) = tokio::join!(replica(), replica());
    let colors = json!({"live": "blue", "last": "yellow", "stage": "green"});
    assert_eq!(write(&one, "colors", colors).await, 200);

    // A promotion rotates the three colors by one place, so a lost promotion would show.
    let promote = |replica| write(replica, "promote?force=true", Value::Null);
    for expected in [
        "yellow green blue",
        "green blue yellow",
        "blue yellow green",
    ] {
        assert_eq!(tokio::join!(promote(&one), promote(&other)), (200, 200));
        let mut stored = Vec::new();
        for role in ["live", "last", "stage"] {
            stored.extend(
                consul
                    .kv_get(&format!("tagway/shop/color-{role}-pool"))
                    .await,
            );
        }
        assert_eq!(stored.join(" "), expected);
    }
}
