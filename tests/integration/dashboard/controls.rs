//! Tests the dashboard's controls: previews, refusals, slow writes, tokens and many tabs.

use serde_json::json;

use super::{POOLS, TITLE, url};
use crate::support::{Backend, Browser, Consul, Service, Tagway, eventually_eq, key};

const REFUSAL: &str = "dialog .refusal";
const ROLLOUT: &str = "#service [aria-label=Rollout]";

async fn run(tagway: &Tagway, line: &str) {
    let words = Vec::from_iter(line.split(' '));
    tagway.command(&words).await.success();
}

/// Publishes `shop` in blue, which is live, and in green, which is the stage.
async fn publish_shop(tagway: &Tagway) -> [Backend; 2] {
    let backends = ["blue", "green"].map(Backend::start);
    for backend in &backends {
        let tags = ["tagway.route=/", backend.name()];
        tagway.publish("shop", backend, &tags).await;
    }
    run(tagway, "colors shop --live blue --stage green").await;
    backends
}

async fn enter_token(browser: &Browser, token: &str) {
    browser.fill("dialog input", token).await;
    browser.press(&[key::ENTER]).await;
}

/// Delays the page's requests with this method, as a slow network would, until `release`.
async fn hold(browser: &Browser, method: &str) {
    let script = format!(
        "window.realFetch = fetch, window.held = [], window.fetch = async (url, options) => {{
            if (options.method === '{method}') await new Promise(resume => held.push(resume));
            return realFetch(url, options);
        }}, null"
    );
    browser.evaluate(&script).await;
}

async fn release(browser: &Browser) {
    let script = "window.fetch = realFetch, held.forEach(resume => resume())";
    browser.evaluate(script).await;
}

#[tokio::test]
async fn two_replicas_on_consul_show_each_others_writes_and_outlast_the_store() {
    let mut consul = Consul::start().await;
    let backends = ["blue", "green"].map(Backend::start);
    for backend in &backends {
        let tags = ["tagway.route=/", backend.name()];
        consul
            .register(&Service::on("shop", backend).tags(&tags))
            .await;
    }
    let replica = || Tagway::run().consul(&consul).start();
    let (one, other) = tokio::join!(replica(), replica());
    run(&one, "colors shop --live blue").await;
    let browser = Browser::open(&url(&other, "#/explain?url=/")).await;
    browser
        .wait_for_text("#answer", "100% goes to shop/blue")
        .await;
    let watching = browser.tab().await;
    let steering = browser.open_tab(&url(&one, "#/services/shop")).await;

    browser.click("Set stage").await;
    browser.fill("dialog [name=stage]", " Green").await;
    browser
        .wait_for_text("dialog", "stage none green 1 serving")
        .await;
    browser.click("Set stage color").await;
    browser.wait_for_text(POOLS, "green stage").await;

    run(&other, "rollout start shop 50 interval=1h").await;
    browser.wait_for_text(ROLLOUT, "running").await;
    browser.click("Split").await;
    browser.wait_for_text(REFUSAL, "Abort").await;
    browser.click("Apply split").await;
    browser
        .wait_for_text(REFUSAL, "Not done: a rollout is under way")
        .await;
    assert_eq!(browser.count("dialog .danger:not([hidden])").await, 0);
    browser.click("Cancel").await;
    browser.click("Promote rollout").await;
    browser.click("Promote it").await;
    browser.wait_for_text(ROLLOUT, "green was made live").await;
    browser.switch_to(&watching).await;
    browser
        .wait_for_text("#answer", "100% goes to shop/green")
        .await;

    browser.switch_to(&steering).await;
    run(&other, "rollback shop").await;
    browser.wait_for_text(ROLLOUT, "blue is live now").await;
    run(&other, "split shop blue=70 green=30").await;
    browser.wait_for_text(POOLS, "blue live 1 of 1 70%").await;
    browser.click("Drain blue").await;
    browser
        .wait_for_text("dialog", "green 1 serving 30% 100%")
        .await;
    browser.press(&[key::TAB, key::ENTER]).await;
    browser.wait_for_text(POOLS, "blue live 0 of 1 0%").await;
    browser.wait_for_text(POOLS, "1 of 1 100%").await;
    browser.click("Drain green").await;
    browser.wait_for_text(REFUSAL, "last instance").await;
    browser.click("Cancel").await;

    consul.stop();
    browser.reload().await;
    browser.wait_for_text("#status", "consul down").await;
    browser.click("Undrain blue").await;
    browser
        .wait_for_text("dialog", "blue 1 serving 0% 70%")
        .await;
    browser.press(&[key::TAB, key::ENTER]).await;
    browser
        .wait_for_text(REFUSAL, "The policy store did not confirm the change")
        .await;
    assert_eq!(one.answerer("/").await, "green");
}

#[tokio::test]
async fn cancelling_a_slow_write_stops_it_or_says_that_it_is_too_late() {
    let tagway = Tagway::run().start().await;
    let _backends = publish_shop(&tagway).await;
    let browser = Browser::open(&url(&tagway, "#/services/shop")).await;

    // The page reads the policy once more before it writes, and a cancel meanwhile is in time.
    browser.click("Promote").await;
    browser
        .wait_for_text("dialog", "green 1 serving 0% 100%")
        .await;
    hold(&browser, "GET").await;
    browser.click("Make green live").await;
    browser.click("Cancel").await;
    release(&browser).await;

    browser.click("Promote").await;
    browser
        .wait_for_text("dialog", "green 1 serving 0% 100%")
        .await;
    hold(&browser, "POST").await;
    browser.click("Make green live").await;
    browser.wait_for_text("dialog", "Waiting for tagway").await;
    assert_eq!(tagway.answerer("/").await, "blue");
    browser
        .press(&[key::ESCAPE, key::ESCAPE, key::ESCAPE])
        .await;
    browser.click("Cancel").await;
    browser
        .wait_for_text("dialog[open]", "It is too late to cancel")
        .await;
    release(&browser).await;
    browser
        .wait_for_text("dialog[open]", "the change was made")
        .await;
    assert_eq!(tagway.answerer("/").await, "green");
    browser.click("Close").await;
    browser.wait_for_count("dialog", 0).await;
}

#[tokio::test]
async fn more_tabs_than_connections_all_work_without_a_secure_context() {
    let tagway = Tagway::run()
        .env("TAGWAY_ADMIN_TOKEN", "secret")
        .start()
        .await;
    let _backends = publish_shop(&tagway).await;
    let page = url(&tagway, "#/services/shop").replace("127.0.0.1", Browser::REMOTE_HOST);
    let browser = Browser::open(&page).await;
    assert_eq!(browser.evaluate("isSecureContext").await, false);
    let mut tabs = vec![browser.tab().await];
    loop {
        enter_token(&browser, "secret").await;
        browser.wait_for_text(POOLS, "blue live").await;
        if tabs.len() == 8 {
            break;
        }
        tabs.push(browser.open_tab(&page).await);
    }

    browser.switch_to(&tabs.remove(0)).await;
    browser.close_tab().await;
    browser.switch_to(&tabs[0]).await;
    browser.click("Promote").await;
    browser.click("Make green live").await;
    for tab in &tabs {
        browser.switch_to(tab).await;
        browser.wait_for_text(POOLS, "green live").await;
        browser.wait_for_text("#events", "promote").await;
        assert_eq!(browser.text("#offline").await, "");
    }
}

#[tokio::test]
async fn a_wrong_token_keeps_the_old_one_and_a_confined_one_steers_only_its_own() {
    let config = "[[token]]\nname = 'team-blog'\nsecret = 'the-secret-of-team-blog'\ncan = 'write'\nservices = ['blog']\n";
    let launch = Tagway::run().env("TAGWAY_ADMIN_TOKEN", "secret");
    let tagway = launch.config(config).start().await;
    let [blue, _green] = publish_shop(&tagway).await;
    tagway.publish("blog", &blue, &["tagway.route=/blog"]).await;
    let browser = Browser::open(&url(&tagway, "#/services/shop")).await;
    enter_token(&browser, " the-secret-of-team-blog ").await;
    browser
        .wait_for_text("#status", "Signed in as team-blog")
        .await;
    browser
        .wait_for_text("#service button:disabled", "Split")
        .await;
    assert_eq!(browser.text("#service .buttons button:enabled").await, "");

    browser.click("Change token").await;
    for wrong in ["wrong", "pässword"] {
        enter_token(&browser, wrong).await;
        browser
            .wait_for_text(REFUSAL, "keeps the token that it had")
            .await;
        assert!(!browser.text("body").await.contains("Authorization"));
    }
    browser.visit(&url(&tagway, "#/services/blog")).await;
    browser.reload().await;
    browser.wait_for_text(TITLE, "blog").await;
    browser.click("Split").await;
    browser.click("Apply split").await;
    let split = async || tagway.read("/v1/services/blog").await["policy"]["split"].take();
    eventually_eq("the split", split, json!({"stable": 100.0})).await;

    browser.click("Sign out").await;
    browser.wait_for_text("dialog", "Enter a token").await;
    assert_eq!(browser.evaluate("sessionStorage.length").await, 0);
    assert_eq!(browser.text("#services").await, "");
}
