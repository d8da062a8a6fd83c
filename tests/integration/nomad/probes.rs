//! Tests instances whose Nomad checks cannot be used, and that tagway probes itself.

use std::time::Duration;

use serde_json::{Value, json};

use super::source::{health, routed, submit, wait_for_health};
use crate::support::*;

#[tokio::test]
async fn a_check_that_collides_with_another_is_run_by_tagway() {
    let (nomad, job) = (Nomad::start().await, routed("shop"));
    let with_check_name = |name: &'static str| {
        move |group: &mut Value| {
            let service = |name, port| {
                let mut service = routed(name).json()["TaskGroups"][0]["Services"][0].take();
                service["PortLabel"] = json!(port);
                service
            };
            let mut cart = service("cart", "spare");
            cart["Checks"][0]["Name"] = json!(name);
            group["Services"] = json!([service("shop", "http"), service("alias", "http"), cart]);
            group["Networks"][0]["DynamicPorts"] = json!([{"Label": "http"}, {"Label": "spare"}]);
        }
    };
    submit(&nomad, &job, with_check_name("health")).await;
    let tagway = Tagway::run().nomad(&nomad).start().await;
    for service in ["shop", "alias"] {
        wait_for_health(&tagway, service, &["passing"]).await;
    }
    let words = ["nomad-check-collision", "cart", "shop", "health"];
    tagway.wait_for_problem(&words).await;
    assert_eq!(health(&tagway, "cart").await, ["critical"]);
    let mut problems = tagway.problems().await;
    // By now, cart may have been critical for long enough to be down.
    problems.retain(|problem| problem["kind"] != "service-down");
    assert_eq!(problems.len(), 1);

    let port = nomad.get("/v1/service/cart").await[0]["Port"].take();
    let address = format!("127.0.0.1:{port}").parse().unwrap();
    let cart = Backend::on(address, "cart", axum::Router::new());
    tagway.wait_for_answerer("cart.test", "cart").await;
    drop(cart);
    wait_for_health(&tagway, "cart", &["critical"]).await;

    submit(&nomad, &job, with_check_name("its-own")).await;
    eventually("no problems", async || tagway.problems().await.is_empty()).await;
}

#[tokio::test]
async fn a_disconnected_allocation_serves_while_it_answers() {
    let nomad = Nomad::start_with(NomadOptions {
        hcl: r#"server { min_heartbeat_ttl = "2s", heartbeat_grace = "4s" }"#.into(),
        ..NomadOptions::default()
    })
    .await;
    let mut node = nomad.add_client("remote").await;
    let job = routed("shop");
    let mut spec = job.json();
    spec["Datacenters"] = json!(["remote"]);
    let lost_after = Duration::from_secs(3600).as_nanos();
    spec["TaskGroups"][0]["Disconnect"] = json!({"LostAfter": lost_after, "Replace": false});
    nomad.post("/v1/jobs", &json!({"Job": spec})).await;
    let tagway = Tagway::run().nomad(&nomad).start().await;
    wait_for_health(&tagway, "shop", &["passing"]).await;
    let serving = ["nomad-disconnected", "it serves"];

    let load = Load::mixed(tagway.get("shop.test"));
    node.signal(Signal::SIGSTOP);
    tagway.wait_for_problem(&serving).await;
    assert_eq!(nomad.allocations(&job).await[0]["ClientStatus"], "unknown");
    assert_eq!(tagway.problems().await.len(), 1);
    let newcomer = Tagway::run().nomad(&nomad).start().await;
    wait_for_health(&newcomer, "shop", &["passing"]).await;
    node.signal(Signal::SIGCONT);
    eventually("no problems", async || tagway.problems().await.is_empty()).await;
    load.advance(20).await;
    load.finish().await.assert_no_failures();

    // The node dies with its tasks, which to Nomad looks the same.
    drop(node);
    let words = ["nomad-disconnected", "no requests"];
    tagway.wait_for_problem(&words).await;
    wait_for_health(&tagway, "shop", &["critical"]).await;
}
