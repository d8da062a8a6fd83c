//! Tests running beside replicas of the release, through the keys that they share in Consul or
//! Nomad.

use std::fs;

use reqwest::Method;
use serde_json::{Value, json};

use super::acme::{self, AbsentAuthority};
use super::{assert_includes, fixture, fixtures_in, parse};
use super::{wait_for_service, wait_for_shop_and_cart};
use crate::support::{Consul, Nomad, Request, Service, Tagway, eventually, eventually_some};

/// Rollouts know instances by their addresses, so these are the recorded ones. They get no traffic.
async fn register_shop_and_cart(consul: &Consul) {
    for (name, id, port, pool) in [
        ("shop", "shop-blue", 19001, Some("blue")),
        ("shop", "shop-blue-2", 19002, Some("blue")),
        ("shop", "shop-green", 19003, Some("green")),
        ("shop", "shop-yellow", 19004, Some("yellow")),
        ("cart", "cart-old", 19005, None),
        ("cart", "cart-new", 19006, Some("canary")),
    ] {
        let service = Service::at(name, id, ([127, 0, 0, 1], port).into());
        let service = service.tags(&[&format!("tagway.route={name}.test/")]);
        consul.register(&service.tags(pool.as_slice())).await;
    }
}

#[tokio::test]
async fn consuls_keys_are_read() {
    let (authority, consul) = (AbsentAuthority::new(), Consul::start().await);
    register_shop_and_cart(&consul).await;
    for (key, value) in fixtures_in("consul/kv") {
        consul.kv_put(&authority.relocate(&key), &value).await;
    }
    let tagway = authority.launch().consul(&consul).start().await;

    wait_for_shop_and_cart(&tagway, "@agent").await;
    let counted = json!({"rollout": {
        "step_requests": 18,
        "candidate": {"requests": 25, "errors": 1, "p50_ms": 1.6, "p99_ms": 8.139},
        "baseline": {"requests": 98, "errors": 2, "p50_ms": 1.637, "p99_ms": 10.079},
    }});
    wait_for_service(&tagway, "cart", counted).await;
    let record = |key: &str| parse(&fixture(&format!("consul/kv/{key}")));
    acme::wait_for_certificate(&tagway, &record(&acme::host_key())).await;
    acme::wait_for_challenge(&tagway, &record(&acme::challenge_key())).await;
    eventually("the released lock to be taken", async || {
        consul.get("/v1/kv/tagway-rollouts/leader").await[0]["Session"].is_string()
    })
    .await;
    assert_eq!(tagway.problems().await, [] as [Value; 0]);
}

#[tokio::test]
async fn nomads_variables_are_read() {
    let (authority, nomad) = (AbsentAuthority::new(), Nomad::start().await);
    for (_, text) in fixtures_in("nomad/variables") {
        let variable = parse(&text);
        let path = authority.relocate(variable["Path"].as_str().unwrap());
        let request = nomad.request(Method::PUT, &format!("/v1/var/{path}"));
        let items = json!({"Items": variable["Items"]});
        request.json(&items).reply().await.success();
    }
    let launch = authority.launch().nomad(&nomad);
    let registrations = fixture("nomad/state/registry.json");
    fs::create_dir(launch.state_dir()).unwrap();
    fs::write(launch.state_dir().join("registry.json"), registrations).unwrap();
    let tagway = launch.start().await;

    wait_for_shop_and_cart(&tagway, "").await;
    let counted = json!({"rollout": {
        "step_requests": 20,
        "candidate": {"requests": 25, "errors": 0, "p50_ms": 3.437, "p99_ms": 4.958},
        "baseline": {"requests": 118, "errors": 3, "p50_ms": 2.065, "p99_ms": 4.989},
    }});
    wait_for_service(&tagway, "cart", counted).await;
    let record = |key: &str| {
        let variable = parse(&fixture(&format!("nomad/variables/{key}.json")));
        parse(variable["Items"]["record"].as_str().unwrap())
    };
    acme::wait_for_certificate(&tagway, &record(&acme::host_key())).await;
    acme::wait_for_challenge(&tagway, &record(&acme::challenge_key())).await;
    eventually("the released lock to be taken", async || {
        nomad.poll("/v1/var/tagway-rollouts/leader").await["Lock"]["ID"].is_string()
    })
    .await;
}

/// Replicas of the release read these keys until the last of them is upgraded.
#[tokio::test]
async fn the_same_commands_write_the_same_keys_and_rollout_members() {
    let consul = Consul::start().await;
    register_shop_and_cart(&consul).await;
    let tagway = Tagway::run().consul(&consul).start().await;
    tagway.wait_for_instances("shop", 4).await;
    tagway.wait_for_instances("cart", 2).await;
    for command in [
        "colors shop --live blue --last yellow --stage green",
        "split shop blue=87.5 green=12.5",
        "drain shop-blue-2",
        "drain shop-yellow",
        "rollout start cart 10,25,50 --interval 2s --min-requests 5 --confirm",
    ] {
        let words: Vec<_> = command.split(' ').collect();
        tagway.command(&words).await.success();
    }

    for (key, released) in fixtures_in("consul/kv/tagway/shop") {
        if key != "rollout" {
            let written = consul.kv_get(&format!("tagway/shop/{key}")).await;
            assert_eq!(written, Some(released), "{key}");
        }
    }
    let rollout = parse(&consul.kv_get("tagway/cart/rollout").await.unwrap());
    let released = parse(&fixture("consul/kv/tagway/cart/rollout"));
    let expected = json!({"format": 1, "plan": released["plan"], "members": ["5e35ef1c6d92cbfe"]});
    assert_includes(&rollout, &expected);

    let counts = eventually_some("the replica's counts", async || {
        let list = consul.request(Method::GET, "/v1/kv/tagway-rollouts/counts/?keys");
        let keys: Value = serde_json::from_str(&list.reply().await.body).ok()?;
        consul.kv_get(keys[0].as_str()?).await
    })
    .await;
    let released = parse(&fixture(
        "consul/kv/tagway-rollouts/counts/01530ae54f6dea87",
    ));
    // The recorded rollout never reached its third step, and this one has had no traffic.
    let idle = &released["value"]["runs"]["cart"][1][2];
    let runs = json!({"cart": [rollout["run"], [idle, idle, idle]]});
    let counts = parse(&counts);
    assert_includes(&counts, &json!({"format": 1, "value": {"runs": runs}}));
    assert!(counts["value"]["written"].is_u64(), "{counts}");
}
