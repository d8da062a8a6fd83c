//! Tests `tagway.assets`: which versions are asked for an asset after a 404, and at what cost.

mod browser;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Backend, Request, Tagway, eventually_some, hashed_site};

const ROUTE: &str = "tagway.route=/";
const ASSETS: &str = "tagway.assets=/assets";

fn site(version: &str) -> Backend {
    Backend::with_routes(version, hashed_site::routes(version))
}

async fn run(tagway: &Tagway, command: &str) {
    let outcome = tagway.command(&Vec::from_iter(command.split(' '))).await;
    outcome.success();
}

async fn status(tagway: &Tagway, url: &str) -> u16 {
    tagway.get(url).reply().await.status
}

async fn fallbacks(tagway: &Tagway, outcome: &str) -> f64 {
    let label = format!("outcome=\"{outcome}\"");
    tagway.metric_sum("asset_fallbacks_total", &[&label]).await
}

#[tokio::test]
async fn only_versions_that_have_had_traffic_are_asked() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("access.log");
    let config = format!(
        "access_log = {log:?}\npool_header_from = ['127.0.0.1']\nfilter.stay = {{ type = 'sticky', cookie = 'at' }}"
    );
    let tagway = Tagway::run().config(&config).start().await;
    let [v1, v2, v3, v4] = ["v1", "v2", "v3", "v4"].map(site);
    let routes = [
        "tagway.route=/ use=stay",
        "tagway.route=/shop strip=/shop",
        "tagway.route=stage.test pool=stage",
    ];
    let tags = |more: &[&'static str]| [&routes[..], more].concat();
    // Only the new version has the tag.
    tagway.publish("web", &v1, &tags(&["blue"])).await;
    run(&tagway, "colors web --live blue --stage green").await;
    tagway.publish("web", &v2, &tags(&["green", ASSETS])).await;
    tagway.publish("web", &v4, &tags(&["canary"])).await;

    // A preview of the staged color does not make it public.
    assert_eq!(status(&tagway, "stage.test/assets/v2.js").await, 200);
    let preview = tagway.get("/assets/v2.js").header("tagway-pool", "green");
    preview.reply().await.success();
    for hidden in ["/assets/v2.js", "/assets/v4.js"] {
        assert_eq!(tagway.get(hidden).reply().await.body, "v1 has no such file");
    }
    assert_eq!((v2.replies(), v4.replies()), (2, 0));

    run(&tagway, "promote web").await;
    let old = tagway.get("/assets/v1.js").reply().await.success();
    assert_eq!(
        (old.answerer(), old.header("set-cookie")),
        ("v1".into(), None)
    );
    assert_eq!(status(&tagway, "/shop/assets/v1.js").await, 200);
    for (method, expected) in [(Method::HEAD, 200), (Method::POST, 404)] {
        let reply = tagway.request(method, "/assets/v1.js").reply().await;
        assert_eq!(reply.status, expected);
    }
    tagway
        .get("/assets/v1.js")
        .body("x")
        .reply()
        .await
        .success();
    let pinned = tagway.get("/assets/v1.js").header("tagway-pool", "green");
    assert_eq!(pinned.reply().await.status, 404);
    let missing = tagway.get("/assets/none.js").reply().await;
    assert_eq!(
        (missing.status, &*missing.body),
        (404, "v2 has no such file")
    );
    assert_eq!(fallbacks(&tagway, "found").await, 4.0);

    let explained = tagway.read("/v1/explain?url=/shop/assets/a.js").await;
    let outcome = explained["outcome"].as_str().unwrap();
    assert!(
        outcome.ends_with("green, blue (which lately had traffic)."),
        "{outcome}"
    );
    let beside = tagway.read("/v1/explain?url=/assets-old/a.js").await;
    assert!(!beside["outcome"].to_string().contains("tagway.assets"));
    let line = eventually_some("the line of the old asset", async || {
        let text = std::fs::read_to_string(&log).unwrap();
        let mut lines = text
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        lines.find(|line| line["path"] == "/assets/v1.js")
    })
    .await;
    let fallback = json!({"outcome": "found", "first_instance": "v2", "attempts": 1});
    assert_eq!(
        (&line["pool"], &line["asset_fallback"]),
        (&json!("blue"), &fallback)
    );

    // The next release is staged on the old color.
    tagway.publish("web", &v3, &tags(&["blue", ASSETS])).await;
    assert_eq!(status(&tagway, "/assets/v3.js").await, 404);
    assert_eq!(status(&tagway, "/assets/v1.js").await, 200);
    run(&tagway, "drain v1").await;
    assert_eq!(status(&tagway, "/assets/v1.js").await, 404);
    assert_eq!((v3.replies(), v4.replies()), (0, 0));
}

#[tokio::test]
async fn a_guarded_or_failing_version_leaves_the_client_its_404() {
    let tagway = Tagway::run().start().await;
    let (v1, v2) = (site("v1"), site("v2"));
    let faults = Router::new()
        .route("/assets/error.js", get(StatusCode::INTERNAL_SERVER_ERROR))
        .route("/assets/hang.js", get(std::future::pending::<()>));
    let old = Backend::with_routes("old", faults);
    tagway.publish("web", &old, &[ROUTE, ASSETS, "blue"]).await;
    tagway.publish("web", &v1, &[ROUTE, "green"]).await;
    run(&tagway, "colors web --live green").await;
    for file in ["error"; 10].into_iter().chain(["hang"]) {
        let reply = tagway.get(&format!("/assets/{file}.js")).reply().await;
        assert_eq!((reply.status, &*reply.body), (404, "v1 has no such file"));
    }
    assert_eq!(fallbacks(&tagway, "failed").await, 11.0);
    for metric in ["ejections_total", "retries_total"] {
        assert_eq!(tagway.metric_sum(metric, &[]).await, 0.0);
    }

    tagway.deregister("web", "old").await;
    let guarded = [
        "tagway.route=/ allow=10.0.0.0/8",
        ASSETS,
        "canary",
        "tagway.canary=50",
    ];
    tagway.publish("web", &v2, &guarded).await;
    for _ in 0..20 {
        assert!(matches!(status(&tagway, "/assets/v2.js").await, 403 | 404));
    }
    assert_eq!(v2.replies(), 0);
}

#[tokio::test]
async fn a_flood_of_404s_is_cheap_and_real_assets_still_load() {
    let tagway = Tagway::run().start().await;
    let version = |number| if number == 0 { "v1" } else { "v2" };
    let instance =
        |number| Backend::with_routes(&format!("i{number}"), hashed_site::routes(version(number)));
    let instances: Vec<_> = (0..8).map(instance).collect();
    for instance in &instances {
        tagway.publish("web", instance, &[ROUTE, ASSETS]).await;
    }
    let replies = || instances.iter().map(Backend::replies).sum::<usize>();
    // Only the oldest of the eight has this file, and no version is known.
    assert_eq!(tagway.answerer("/assets/v1.js").await, "i0");

    for is_ever_new in [false, true] {
        let (before, began) = (replies(), std::time::Instant::now());
        for number in 0..500 {
            let file = if is_ever_new { number } else { 0 };
            assert_eq!(status(&tagway, &format!("/assets/no{file}.js")).await, 404);
        }
        // A client's budget is 50 attempts and 10 a second, and one search may overdraw it.
        let allowed = 54 + began.elapsed().as_millis() as usize / 100;
        let extra = replies() - before - 500;
        assert!(extra <= allowed, "{extra} extra requests");
        for _ in 0..20 {
            assert_eq!(tagway.answerer("/assets/v1.js").await, "i0");
        }
    }
    assert!(fallbacks(&tagway, "over_budget").await > 0.0);
}
