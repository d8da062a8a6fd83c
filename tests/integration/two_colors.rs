//! Tests that two colors alternate, and that a retried `promote --to` or `rollback --to` passes.

use serde_json::json;

use crate::support::{Backend, Consul, Service, Tagway, eventually_eq};

async fn run(tagway: &Tagway, line: &str) {
    let words = Vec::from_iter(line.split(' '));
    tagway.command(&words).await.success();
}

#[tokio::test]
async fn two_colors_alternate_and_a_retried_switch_is_made_once() {
    let consul = Consul::start().await;
    let apps = ["blue", "green"].map(Backend::start);
    for app in &apps {
        let tags = [
            app.name(),
            "tagway.route=/",
            "tagway.route=/stage pool=stage",
        ];
        consul.register(&Service::on("api", app).tags(&tags)).await;
    }
    let start = || Tagway::run().consul(&consul).start();
    let (one, other) = tokio::join!(start(), start());
    for (line, live, stage) in [
        ("colors api --live blue --stage green", "blue", "green"),
        ("promote api", "green", "blue"),
        ("colors api --stage blue", "green", "blue"),
        ("promote api", "blue", "green"),
        ("promote api", "green", "blue"),
        ("rollback api", "blue", "green"),
        ("colors api --live green", "green", "blue"),
    ] {
        run(&one, line).await;
        assert_eq!(
            [one.answerer("/").await, one.answerer("/stage").await],
            [live, stage],
            "{line}"
        );
        assert!(one.problems().await.is_empty(), "{line}");
    }

    let promotions = async || {
        let history = one.read("/v1/history?service=api").await;
        history.to_string().matches("promoted api").count()
    };
    let retry = "promote api --to blue";
    tokio::join!(run(&one, retry), run(&other, retry));
    assert_eq!(one.answerer("/").await, "blue");
    run(&one, "split api blue=1 green=1").await;
    run(&one, retry).await;
    assert_eq!(
        one.shares("api").await,
        json!({"blue": 50.0, "green": 50.0})
    );
    eventually_eq("each promotion to be recorded once", promotions, 4).await;
    run(&one, "rollback api --to blue").await;
    assert_eq!(one.shares("api").await, json!({"blue": 100.0}));

    run(&one, "rollout start api 50 interval=1h").await;
    run(&one, retry).await;
    let refused = one.command(&["rollback", "api", "--to", "blue"]).await;
    refused.assert_failure(&["tagway rollout abort api"]);
    run(&one, "rollout abort api").await;

    consul.kv_put("tagway/api/color-stage-pool", "blue").await;
    one.wait_for_problem(&["color-clash", "tagway colors api --stage"])
        .await;
    let refused = one.command(&["promote", "api"]).await;
    refused.assert_failure(&["live already"]);
    run(&one, "colors api --stage green").await;
    assert!(one.problems().await.is_empty());
}
