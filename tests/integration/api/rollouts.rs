//! Tests how the commands, events, metrics and `explain` show a rollout.

use reqwest::Method;
use serde_json::{Value, json};

use super::blue_and_green;
use super::events::Stream;
use crate::support::{Outcome, Request, Tagway};

async fn run(tagway: &Tagway, line: &str) -> Outcome {
    tagway.command(&Vec::from_iter(line.split(' '))).await
}

async fn assert_shows(tagway: &Tagway, line: &str, part: &str) {
    let shown = run(tagway, line).await.success();
    assert!(shown.contains(part), "{line}: {shown}");
}

#[tokio::test]
async fn commands_steer_a_rollout_and_each_change_is_an_event() {
    let tagway = Tagway::run().start().await;
    let _backends = blue_and_green(&tagway).await;
    run(&tagway, "rollout status shop")
        .await
        .assert_failure(&["has had no rollout"]);
    run(&tagway, "rollout start shop")
        .await
        .assert_failure(&["nothing to try"]);
    run(&tagway, "colors shop --live blue --stage green")
        .await
        .success();
    for (order, status) in [
        (json!({"action": "start", "plan": "50,25"}), 400),
        (json!({"action": "abort", "plan": "5"}), 400),
        (json!({"action": "pause"}), 409),
    ] {
        let request = tagway.admin(Method::POST, "/v1/services/shop/rollout");
        assert_eq!(request.json(&order).reply().await.status, status, "{order}");
    }

    let mut stream = Stream::open(&tagway).await;
    let start = "rollout start shop --steps 20,50 --interval 1h --min-requests 7 --json";
    let started: Value = serde_json::from_str(&run(&tagway, start).await.success()).unwrap();
    let plan = started["plan"].as_str().unwrap();
    assert!(
        plan.starts_with("20,50 interval=1h min-requests=7"),
        "{plan}"
    );
    assert_eq!(
        tagway.shares("shop").await,
        json!({"blue": 80.0, "green": 20.0})
    );
    stream
        .expect("write", "/action", json!("rollout-start"))
        .await;
    stream.expect("rollout", "/phase", json!("running")).await;
    assert_shows(
        &tagway,
        "pools shop",
        "Rollout: running at step 1 of 2, green has 20%",
    )
    .await;
    assert_shows(
        &tagway,
        "explain /",
        "the rollout gives it 20% at step 1 of 2",
    )
    .await;
    assert_shows(&tagway, "rollout status", "1 of 2").await;
    let share = tagway.series(r#"tagway_rollout_share_ratio{service="shop"}"#);
    assert_eq!(share.await, Some(0.2));

    assert_shows(&tagway, "rollout pause shop", "paused by hand").await;
    stream.expect("rollout", "/phase", json!("paused")).await;
    assert_shows(&tagway, "rollout resume shop", "0 of 7").await;
    stream
        .expect("rollout", "/reason", json!("it was resumed by hand"))
        .await;
    assert_shows(&tagway, "rollout abort shop", "failed at step 1").await;
    stream.expect("rollout", "/phase", json!("failed")).await;
    assert_eq!(stream.all("rollout").count(), 4);
    assert_eq!(stream.all("policy").count(), 0);
    run(&tagway, "rollout status shop --watch")
        .await
        .assert_failure(&["aborted by hand"]);

    let start = "rollout start shop 50 interval=1ms min-requests=1 --confirm";
    run(&tagway, start).await.success();
    let waiting =
        "it waits for more traffic: it has served 0 of the 1 requests that this step needs";
    stream.expect("rollout", "/reason", json!(waiting)).await;
    for color in ["blue", "green"] {
        tagway.wait_for_answerer("/", color).await;
    }
    assert_shows(&tagway, "rollout status shop --watch", "waits for a person").await;
    run(&tagway, "rollout promote shop").await.success();
    assert_shows(&tagway, "rollout status shop --watch", "shop: promoted").await;
    stream
        .expect("policy", "/policy/live", json!("green"))
        .await;
}

#[tokio::test]
async fn the_demo_promotes_its_good_version_and_stops_its_bad_one() {
    let tagway = Tagway::demo().start().await;
    tagway.wait_for_log("Ctrl-C").await;
    for service in ["billing", "reviews"] {
        tagway.wait_for_instances(service, 2).await;
    }
    let tour = tagway.process.log();
    let as_printed = |service: &str| {
        let start = tour.find(&format!("rollout start {service}")).unwrap();
        tour[start..].lines().next().unwrap()
    };
    let (good, bad) = tokio::join!(
        run(&tagway, as_printed("billing")),
        run(&tagway, as_printed("reviews"))
    );

    let good = good.success();
    for part in ["running at step 2 of 3, green has 40%", "billing: promoted"] {
        assert!(good.contains(part), "{good}");
    }
    assert_eq!(tagway.shares("billing").await, json!({"green": 100.0}));
    bad.assert_failure(&["reviews: failed"]);
    assert_eq!(tagway.shares("reviews").await, json!({"stable": 100.0}));
    assert_shows(&tagway, "explain reviews.localhost", "its rollout failed").await;
    let labels = [r#"service="reviews""#, r#"side="candidate""#];
    assert!(tagway.metric_sum("rollout_errors", &labels).await > 0.0);
}
