//! Tests that writes do what they say or are refused, and that a preview foretells which.

use reqwest::Method;
use serde_json::{Value, json};

use super::blue_and_green;
use crate::support::{Backend, Load, Port, Request, Service, Tagway, eventually, eventually_eq};

async fn run(tagway: &Tagway, line: &str) -> String {
    let words = Vec::from_iter(line.split(' '));
    tagway.command(&words).await.success()
}

/// Previews a write to `shop` and then makes it, by force if the preview allows that. Asserts that
/// the two agree, and returns the preview. `argument` is the write's body, or the instance to drain.
async fn write(tagway: &Tagway, action: &str, argument: &str) -> Value {
    let query = [
        ("action", action),
        ("body", argument),
        ("instance", argument),
    ];
    let before = tagway.shares("shop").await;
    let request = tagway.admin(Method::GET, "/v1/services/shop/preview");
    let preview = request.query(&query).reply().await.success().json();
    assert_eq!(tagway.shares("shop").await, before);

    let drain = format!("instances/{argument}/drain");
    let (method, path) = match action {
        "drain" => (Method::PUT, drain),
        "undrain" => (Method::DELETE, drain),
        "clear-split" => (Method::DELETE, "services/shop/split".into()),
        "split" | "colors" => (Method::PUT, format!("services/shop/{action}")),
        _ => (Method::POST, format!("services/shop/{action}")),
    };
    let send = async |force: bool| {
        let request = tagway.admin(method.clone(), &format!("/v1/{path}?force={force}"));
        request.body(argument.to_owned()).reply().await
    };
    let (reply, refusal) = (send(false).await, &preview["refusal"]);
    assert_eq!(reply.json()["detail"], refusal["message"], "{action}");
    if !refusal.is_null() {
        assert_eq!(reply.status, 409);
        let forced = if refusal["forcible"] == true {
            200
        } else {
            409
        };
        assert_eq!(send(true).await.status, forced, "{action}");
    }

    let service = tagway.read("/v1/services/shop").await;
    let rows = |view: &Value| -> Vec<Value> {
        let pools = view["pools"].as_array().unwrap().iter();
        pools
            .map(|it| json!([it["name"], it["percent"], it["serving"]]))
            .collect()
    };
    assert_eq!(rows(&preview), rows(&service), "{action} {argument}");
    assert_eq!(preview["policy"], service["policy"], "{action} {argument}");
    preview
}

#[track_caller]
fn assert_refused(preview: &Value, forcible: bool, words: &str) {
    let refusal = &preview["refusal"];
    assert_eq!(refusal["forcible"], forcible, "{preview}");
    assert!(refusal["message"].to_string().contains(words), "{preview}");
}

#[tokio::test]
async fn a_preview_has_the_shares_that_traffic_then_follows() {
    let tagway = Tagway::run().start().await;
    let _backends = blue_and_green(&tagway).await;
    let canary = Backend::start("new");
    let tags = ["canary", "tagway.canary=25"];
    tagway.publish("shop", &canary, &tags).await;
    let quarter = |base: &str| json!({base: 75.0, "canary": 25.0});
    let three_ways = json!({"blue": 52.5, "green": 22.5, "canary": 25.0});
    for (action, argument, shares) in [
        (
            "colors",
            r#"{"live": "blue", "stage": "green"}"#,
            quarter("blue"),
        ),
        ("split", r#"{"green": 100}"#, quarter("green")),
        ("split", r#"{"blue": 70, "green": 30}"#, three_ways),
        ("drain", "new", json!({"blue": 70.0, "green": 30.0})),
        ("drain", "blue", json!({"green": 100.0})),
        ("undrain", "blue", json!({"blue": 70.0, "green": 30.0})),
        (
            "split",
            r#"{"blue": 1, "yellow": 1}"#,
            json!({"blue": 100.0}),
        ),
        ("undrain", "new", quarter("blue")),
        ("promote", "", quarter("green")),
        ("rollback", "", quarter("blue")),
    ] {
        write(&tagway, action, argument).await;
        assert_eq!(tagway.shares("shop").await, shares, "{action} {argument}");
    }

    // A pool that declares no route that follows the split gets none of the traffic.
    let yellow = Backend::start("yellow");
    let tags = ["yellow", "tagway.route=/next pool=yellow"];
    tagway.publish("shop", &yellow, &tags).await;
    write(&tagway, "split", r#"{"blue": 1, "yellow": 1, "canary": 0}"#).await;
    assert_eq!(tagway.shares("shop").await, json!({"blue": 100.0}));
    let tally = Load::sample(tagway.get("/"), 40).await;
    assert_eq!(tally.backends(), ["blue"]);
}

#[tokio::test]
async fn a_write_that_a_rollout_would_override_is_refused_even_by_force() {
    let tagway = Tagway::run().start().await;
    let _backends = blue_and_green(&tagway).await;
    run(&tagway, "colors shop --live blue --stage green").await;
    run(&tagway, "rollout start shop 50 interval=1h").await;
    for (action, body) in [
        ("split", r#"{"blue": 1}"#),
        ("clear-split", ""),
        ("colors", r#"{"live": "blue"}"#),
    ] {
        let preview = write(&tagway, action, body).await;
        assert_refused(&preview, false, "tagway rollout abort shop");
    }
    let cleared = tagway.command(&["split", "shop", "--clear", "--force"]);
    cleared.await.assert_failure(&["tagway rollout abort shop"]);
    let harmless = write(&tagway, "colors", r#"{"last": "yellow"}"#).await;
    assert!(harmless["refusal"].is_null() && harmless["ends_rollout"] == false);

    run(&tagway, "rollout promote shop").await;
    run(&tagway, "rollout status shop --watch").await;
    run(&tagway, "rollback shop").await;
    for line in ["rollout status shop", "rollout status", "pools shop"] {
        let shown = run(&tagway, line).await;
        assert!(shown.contains("blue is live now"), "{shown}");
    }

    run(&tagway, "colors shop --stage green").await;
    run(&tagway, "rollout start shop 50 interval=1h").await;
    assert_eq!(write(&tagway, "promote", "").await["ends_rollout"], true);
    let phase = async || tagway.read("/v1/services/shop/rollout").await["phase"].take();
    eventually_eq("the phase", phase, "ended").await;

    let canary = Backend::start("new");
    tagway.publish("shop", &canary, &["canary"]).await;
    run(&tagway, "rollout start shop 50 interval=1h").await;
    assert_refused(
        &write(&tagway, "split", r#"{"green": 1}"#).await,
        false,
        "Abort",
    );
    assert_refused(&write(&tagway, "rollback", "").await, true, "Abort");
    write(&tagway, "drain", "new").await;
    assert_eq!(
        tagway.read("/v1/services/shop/rollout").await["percent"],
        0.0
    );
    write(&tagway, "undrain", "new").await;

    run(&tagway, "rollout abort shop").await;
    let revived = write(&tagway, "split", r#"{"blue": 1, "canary": 1}"#).await;
    assert_refused(&revived, false, "tagway rollout start shop");
    let spared = write(&tagway, "split", r#"{"blue": 1, "canary": 0}"#).await;
    assert!(spared["refusal"].is_null());
}

#[tokio::test]
async fn the_last_instance_is_kept_while_it_and_the_others_are_ejected() {
    let tagway = Tagway::run().start().await;
    let closed = [Port::reserve(), Port::reserve()];
    for (id, port) in ["a", "b"].into_iter().zip(&closed) {
        let instance = Service::at("shop", id, port.address()).tags(&["tagway.route=/"]);
        tagway.register(&instance).await;
    }
    tagway.wait_for_instances("shop", 2).await;
    eventually("both instances to be ejected", async || {
        tagway.answerer("/").await;
        let instances = tagway.instances("shop").await;
        instances.iter().all(|it| it["ejected"] == true)
    })
    .await;
    for id in ["a", "b"] {
        assert_refused(&write(&tagway, "drain", id).await, true, "last instance");
    }
    assert!(write(&tagway, "drain", "b").await["refusal"].is_null());
}
