//! Tests traffic policy in Nomad Variables. The instances are in the built-in registry, so that
//! nothing in Nomad affects them.

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Backend, Nomad, NomadOptions, Request, Service, Tagway, eventually};

const VARIABLE: &str = "/v1/var/tagway/shop";

fn colors() -> [Backend; 2] {
    ["blue", "green"].map(Backend::start)
}

async fn with_shop(tagway: Tagway, service: &str, backends: &[Backend]) -> Tagway {
    for backend in backends {
        let instance = Service::at(service, backend.name(), backend.address());
        tagway
            .register(&instance.tags(&[backend.name(), "tagway.route=/"]))
            .await;
    }
    tagway
}

async fn put(nomad: &Nomad, items: Value) {
    let request = nomad.request(Method::PUT, VARIABLE);
    request
        .json(&json!({ "Items": items }))
        .reply()
        .await
        .success();
}

#[tokio::test]
async fn commands_and_edits_by_hand_reach_every_replica() {
    let (nomad, backends) = (Nomad::start().await, colors());
    put(
        &nomad,
        json!({"Color-Live-Pool": "Green\n", "owner": "team-a"}),
    )
    .await;
    let replica =
        async || with_shop(Tagway::run().nomad(&nomad).start().await, "shop", &backends).await;
    let (first, second) = (replica().await, replica().await);
    second.wait_for_answerer("/", "green").await;

    // Check-and-set keeps both of two writes that race.
    let (stage, last) = tokio::join!(
        first.command(&["colors", "shop", "--stage", "blue"]),
        second.command(&["colors", "shop", "--last", "yellow"]),
    );
    stage.success();
    last.success();
    first.command(&["promote", "shop"]).await.success();
    second.wait_for_answerer("/", "blue").await;
    let expected = json!({
        "color-live-pool": "blue", "color-last-pool": "green", "color-stage-pool": "yellow", "owner": "team-a",
    });
    assert_eq!(nomad.get(VARIABLE).await["Items"], expected);

    nomad
        .request(Method::DELETE, VARIABLE)
        .reply()
        .await
        .success();
    second.wait_for_problem(&["no-live-color"]).await;
}

#[tokio::test]
async fn a_service_keeps_its_variable_in_its_own_namespace_until_it_is_empty() {
    let (nomad, backends) = (Nomad::start().await, colors());
    nomad.create_namespace("prod").await;
    let tagway = Tagway::run()
        .nomad(&nomad)
        .args(&["--nomad-namespaces", "*"])
        .start()
        .await;
    let tagway = with_shop(tagway, "shop.prod", &backends).await;
    tagway.wait_for_answerer("/", "blue").await;
    tagway
        .command(&["split", "shop.prod", "green=1", "--force"])
        .await
        .success();
    tagway.wait_for_answerer("/", "green").await;
    let path = format!("{VARIABLE}?namespace=prod");
    assert_eq!(nomad.get(&path).await["Items"], json!({"split": "green=1"}));

    tagway
        .command(&["split", "shop.prod", "--clear"])
        .await
        .success();
    assert_eq!(nomad.request(Method::GET, &path).reply().await.status, 404);
}

#[tokio::test]
async fn policy_survives_a_start_with_nomad_down_and_nomad_coming_back_empty() {
    let (mut nomad, backends) = (Nomad::start().await, colors());
    put(
        &nomad,
        json!({"color-live-pool": "green", "password": "hunter2"}),
    )
    .await;
    let mut tagway = with_shop(Tagway::run().nomad(&nomad).start().await, "shop", &backends).await;
    tagway.wait_for_answerer("/", "green").await;
    let saved = || std::fs::read_to_string(tagway.state_dir().join("catalog-nomad.json"));
    eventually("the saved policy", async || {
        saved().is_ok_and(|text| text.contains("green"))
    })
    .await;
    assert!(!saved().unwrap().contains("hunter2"));

    nomad.stop();
    tagway.restart().await;
    assert_eq!(tagway.answerer("/").await, "green");
    nomad.restart().await;
    tagway.wait_for_problem(&["policy-held", "lost"]).await;
    assert_eq!(tagway.answerer("/").await, "green");

    tagway
        .command(&["colors", "shop", "--last", "blue"])
        .await
        .success();
    assert_eq!(
        nomad.get(VARIABLE).await["Items"]["color-live-pool"],
        "green"
    );
    eventually("the hold to end", async || {
        tagway.problems().await.is_empty()
    })
    .await;
}

async fn wait_until_saved(tagway: &Tagway, text: &str) {
    let file = tagway.state_dir().join("catalog-nomad.json");
    let saved = async || std::fs::read_to_string(&file).is_ok_and(|saved| saved.contains(text));
    eventually(&format!("{text} to be saved"), saved).await;
}

#[tokio::test]
async fn a_cleared_split_does_not_return_on_a_replica_that_was_away() {
    for lost_by_nomad in [false, true] {
        let mut nomad = Nomad::start().await;
        let backends = [Backend::start("blue")];
        let replica =
            async || with_shop(Tagway::run().nomad(&nomad).start().await, "shop", &backends).await;
        let (present, mut away) = (replica().await, replica().await);
        put(&nomad, json!({"split": "green=1"})).await;
        for tagway in [&present, &away] {
            tagway.wait_for_answerer("/", "503").await;
        }
        wait_until_saved(&away, "green=1").await;
        if lost_by_nomad {
            nomad.restart().await;
            present.wait_for_problem(&["policy-held"]).await;
            wait_until_saved(&away, "Lost").await;
        }
        away.process.kill();
        let cleared = present.command(&["split", "shop", "--clear"]).await;
        cleared.success();

        away.restart().await;
        for tagway in [&present, &away] {
            tagway.wait_for_answerer("/", "blue").await;
            eventually("no problems", async || tagway.problems().await.is_empty()).await;
        }
    }
}

#[tokio::test]
async fn policy_that_the_token_may_no_longer_read_stands() {
    let options = NomadOptions {
        acl: true,
        ..NomadOptions::default()
    };
    let (nomad, backends) = (Nomad::start_with(options).await, colors());
    put(&nomad, json!({"color-live-pool": "green"})).await;
    let rules = |variables| {
        format!(
            "namespace \"default\" {{\n policy = \"read\"\n variables {{\n path \"tagway/*\" {{ capabilities = [{variables}] }}\n}}\n}}"
        )
    };
    let token = nomad.token(&rules(r#""list", "read""#)).await;
    let tagway = Tagway::run()
        .nomad(&nomad)
        .env("NOMAD_TOKEN", &token)
        .start()
        .await;
    let tagway = with_shop(tagway, "shop", &backends).await;
    tagway.wait_for_answerer("/", "green").await;

    let name = nomad.get("/v1/acl/policies").await[0]["Name"].clone();
    let path = format!("/v1/acl/policy/{}", name.as_str().unwrap());
    nomad
        .post(&path, &json!({"Name": name, "Rules": rules(r#""deny""#)}))
        .await
        .success();
    put(&nomad, json!({"color-live-pool": "blue"})).await;
    tagway.wait_for_problem(&["policy-"]).await;
    assert_eq!(tagway.answerer("/").await, "green");
}
