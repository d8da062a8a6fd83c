//! Tests that tagway still accepts everything that version 0.1.0 stored, sent and exported.
//!
//! A failure here is a broken upgrade. Fix the code, and leave the fixtures and expected values
//! alone.

mod acme;
mod handover;
mod rust_api;
mod state_folder;
mod sticky;
mod stores;

use std::fs;
use std::path::{Path, PathBuf};

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Request, Tagway, eventually_eq};

fn fixture_path(name: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    root.join("tests/fixtures/format-1").join(name)
}

fn fixture(name: &str) -> String {
    fs::read_to_string(fixture_path(name)).unwrap()
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// Every file under a folder of fixtures: its path from there, and its text.
fn fixtures_in(folder: &str) -> Vec<(String, String)> {
    let mut files = Vec::new();
    for entry in fs::read_dir(fixture_path(folder)).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let path = format!("{folder}/{name}");
        if fixture_path(&path).is_dir() {
            for (below, text) in fixtures_in(&path) {
                files.push((format!("{name}/{below}"), text));
            }
        } else {
            files.push((name, fixture(&path)));
        }
    }
    files
}

/// Equality, except that objects in `actual` may have more fields: adding one breaks nobody.
fn includes(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => expected
            .iter()
            .all(|(key, value)| actual.get(key).is_some_and(|it| includes(it, value))),
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len()
                && actual.iter().zip(expected).all(|(a, e)| includes(a, e))
        }
        _ => actual == expected,
    }
}

#[track_caller]
fn assert_includes(actual: &Value, expected: &Value) {
    assert!(
        includes(actual, expected),
        "{actual}\nlacks part of\n{expected}"
    );
}

/// Waits until the admin API's view of a service includes `expected`.
async fn wait_for_service(tagway: &Tagway, name: &str, expected: Value) {
    let path = format!("/v1/services/{name}");
    let mismatch = async || {
        let view = tagway.admin(Method::GET, &path).reply().await.json();
        (!includes(&view, &expected)).then(|| view.to_string())
    };
    let what = format!("what keeps {name} from {expected}");
    eventually_eq(&what, mismatch, None).await;
}

/// The instances and the policy that were recorded with each store.
///
/// `at_node` follows the id of a drained instance: `@agent` in Consul, nothing in the registry.
async fn wait_for_shop_and_cart(tagway: &Tagway, at_node: &str) {
    let instance = |id: &str, port: u16, serving: bool| json!({"id": id, "address": format!("127.0.0.1:{port}"), "serving": serving});
    let tolerances = "error-tolerance=0.2 latency-tolerance=25 latency-floor=5ms";
    let shop = json!({
        "policy": {
            "live": "blue",
            "last": "yellow",
            "stage": "green",
            "split": {"blue": 87.5, "green": 12.5},
            "drained": [format!("shop-blue-2{at_node}"), format!("shop-yellow{at_node}")],
        },
        "pools": [
            {"name": "blue", "percent": 87.5, "instances": [
                instance("shop-blue", 19001, true),
                instance("shop-blue-2", 19002, false),
            ]},
            {"name": "green", "percent": 12.5, "instances": [instance("shop-green", 19003, true)]},
            {"name": "yellow", "percent": 0.0, "instances": [instance("shop-yellow", 19004, false)]},
        ],
        "rollout": {
            "phase": "failed",
            "reason": "it was aborted by hand",
            "plan": format!("20,50 interval=1h min-requests=100 confirm=false {tolerances}"),
            "candidate": {"name": "green"},
            "baseline": {"name": "blue"},
        },
    });
    wait_for_service(tagway, "shop", shop).await;

    // The canary gets its share only if its hash is among the rollout's stored members.
    let cart = json!({
        "pools": [
            {"name": "stable", "percent": 75.0, "instances": [instance("cart-old", 19005, true)]},
            {"name": "canary", "percent": 25.0, "instances": [instance("cart-new", 19006, true)]},
        ],
        "rollout": {
            "phase": "paused",
            "reason": "it was paused by hand",
            "step": 2,
            "plan": format!("10,25,50 interval=2s min-requests=5 confirm=true {tolerances}"),
        },
    });
    wait_for_service(tagway, "cart", cart).await;
}
