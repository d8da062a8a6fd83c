//! Loads an app with hashed assets in Chromium, while its versions change.

use std::time::Duration;

use serde_json::{Value, json};

use super::{ASSETS, ROUTE, run, site};
use crate::support::{Browser, Job, Nomad, Tagway, eventually, hashed_site};

/// Loads the page afresh, and returns its version if all its scripts have run.
async fn load(browser: &Browser) -> Option<String> {
    browser.reload().await;
    let is_whole = browser.evaluate("loaded").await == hashed_site::SCRIPTS;
    let version = browser.evaluate("version").await;
    is_whole.then(|| version.as_str().unwrap().to_owned())
}

/// Has the open page fetch one more of its own assets, and returns the status.
async fn load_chunk(browser: &Browser) -> u64 {
    let fetch = "fetch(`/assets/${version}.chunk.js`).then(reply => reply.status)";
    browser.evaluate(fetch).await.as_u64().unwrap()
}

#[tokio::test]
async fn a_page_survives_a_canary_and_a_switch_only_with_the_tag() {
    let browser = Browser::open("about:blank").await;
    for (tag, has_tag) in [(ASSETS, true), ("plain", false)] {
        let tagway = Tagway::run().start().await;
        let [v1, v2, v3] = ["v1", "v2", "v3"].map(site);
        tagway.publish("web", &v1, &[ROUTE, tag, "blue"]).await;
        let canary = [ROUTE, tag, "canary", "tagway.canary=50"];
        tagway.publish("web", &v2, &canary).await;
        browser
            .visit(&format!("http://{}/site", tagway.address()))
            .await;
        let mut whole = 0;
        for _ in 0..5 {
            whole += usize::from(load(&browser).await.is_some());
        }
        assert_eq!(whole == 5, has_tag, "{whole} of 5 pages were whole");

        tagway.deregister("web", "v2").await;
        tagway.wait_for_instances("web", 1).await;
        tagway.publish("web", &v3, &[ROUTE, tag, "green"]).await;
        assert_eq!(load(&browser).await.unwrap(), "v1");
        run(&tagway, "colors web --live green").await;
        assert_eq!(load_chunk(&browser).await, if has_tag { 200 } else { 404 });
        assert_eq!(load(&browser).await.unwrap(), "v3");
        assert_eq!(browser.errors().await.is_empty(), has_tag);
    }
}

#[tokio::test]
async fn a_page_survives_a_rolling_deploy_only_with_the_tag() {
    let nomad = Nomad::start().await;
    let tagway = Tagway::run().nomad(&nomad).start().await;
    let job = |version: &str, tag: &str| {
        let job = Job::new("web").count(2).tags(&[ROUTE, tag]);
        job.group_delay(Duration::from_secs(3))
            .env("APP_SITE", version)
    };
    nomad.deploy(&job("v1", "plain")).await;
    tagway.wait_for_instances("web", 2).await;
    let browser = Browser::open(&format!("http://{}/site", tagway.address())).await;

    // Without the tag, a deploy that is held halfway breaks pages.
    let halfway = json!(Duration::from_secs(120).as_nanos());
    nomad
        .run(&job("v2", "plain").update("MinHealthyTime", halfway))
        .await;
    eventually("a broken page", async || load(&browser).await.is_none()).await;
    nomad.deploy(&job("v1", "plain")).await;
    assert!(!browser.errors().await.is_empty());

    // This is also the deploy that adds the tag.
    let pause = json!(Duration::from_secs(3).as_nanos());
    let tagged = job("v3", ASSETS).update("MinHealthyTime", pause);
    let deployment = nomad.run(&tagged).await;
    let browse = async {
        loop {
            assert!(load(&browser).await.is_some(), "a page broke");
            assert_eq!(load_chunk(&browser).await, 200);
        }
    };
    tokio::select! {
        () = nomad.wait_for_deployment(&deployment, "successful") => {}
        () = browse => {}
    }
    assert_eq!(load(&browser).await.unwrap(), "v3");
    assert_eq!(browser.errors().await, Vec::<Value>::new());
}
