//! Tests the dashboard of the real binary, in a real browser.

mod controls;
mod maintenance;
mod overview;

use reqwest::Method;
use serde_json::json;

use crate::support::{
    Backend, Browser, Consul, Port, Request, Service, Tagway, eventually_eq, key,
};

const POOLS: &str = "#service [aria-label=Pools]";
const INSTANCES: &str = "#service [aria-label=Instances]";
const TITLE: &str = "#service h1";

fn url(tagway: &Tagway, hash: &str) -> String {
    format!("http://{}/{hash}", tagway.admin_address())
}

#[tokio::test]
async fn the_demo_is_alive_and_can_be_steered_without_leaving_the_origin() {
    let tagway = Tagway::demo().start().await;
    tagway.wait_for_log(&url(&tagway, "#/services/shop")).await;
    let browser = Browser::open(&url(&tagway, "#/services/shop")).await;
    browser
        .wait_for_text(POOLS, "blue live 2 of 2 100% 100%")
        .await;
    browser.wait_for_count("figure .line[d*=L]", 3).await;

    browser.click("Split").await;
    browser.fill("dialog [name=blue]", "3").await;
    browser.fill("dialog [name=green]", "1").await;
    browser
        .wait_for_text("dialog", "green 2 serving 0% 25%")
        .await;
    assert_eq!(tagway.shares("shop").await, json!({"blue": 100.0}));
    browser.click("Apply split").await;
    browser.wait_for_text(POOLS, "green stage 2 of 2 25%").await;
    assert_eq!(
        tagway.shares("shop").await,
        json!({"blue": 75.0, "green": 25.0})
    );
    browser.wait_for_text("#events", "blue=3 green=1").await;

    browser.click("Promote").await;
    browser
        .wait_for_text("dialog", "The split blue=3 green=1 is cleared")
        .await;
    browser.click("Make green live").await;
    browser.wait_for_text(POOLS, "green live 2 of 2 100%").await;

    browser.click("Drain green-1").await;
    browser
        .wait_for_text("dialog", "with 1 instance serving")
        .await;
    browser.press(&[key::TAB, key::ENTER]).await;
    browser
        .wait_for_text(INSTANCES, "green-1 green drained")
        .await;
    assert_eq!(tagway.get("/").reply().await.body, "Hello from green-2\n");
    browser.click("Undrain green-1").await;
    browser.press(&[key::TAB, key::ENTER]).await;
    browser
        .wait_for_text(INSTANCES, "green-1 green healthy")
        .await;

    browser.visit(&url(&tagway, "#/services/billing")).await;
    browser.wait_for_text(TITLE, "billing").await;
    browser.click("Roll out").await;
    browser
        .fill("dialog [name=plan]", "50,75 interval=1h min-requests=1")
        .await;
    browser.click("Start rollout").await;
    browser
        .wait_for_text("#services", "billing rollout 1/2")
        .await;
    browser
        .wait_for_count(".progress [style*='width: 100%']", 1)
        .await;
    browser.click("Pause rollout").await;
    browser.click("Pause it").await;
    browser
        .wait_for_text("#services", "billing paused 1/2")
        .await;
    browser.click("Abort rollout").await;
    browser.click("Abort it").await;
    browser
        .wait_for_text(
            "#service [aria-label=Rollout]",
            "failed it was aborted by hand",
        )
        .await;

    browser.wait_for_count("dialog", 0).await;
    browser.press(&["e", "localhost/canary", key::ENTER]).await;
    browser
        .wait_for_text("#answer", "tagway.route=/canary pool=canary")
        .await;

    let origins = "[...new Set(performance.getEntriesByType('resource').map(e => new URL('/', e.name).href))]";
    assert_eq!(browser.evaluate(origins).await, json!([url(&tagway, "")]));
    assert_eq!(json!(browser.errors().await), json!([]));
    let page = tagway.admin(Method::GET, "/").reply().await;
    let policy = page.header("content-security-policy").unwrap();
    assert!(policy.starts_with("default-src 'none'") && policy.contains("frame-ancestors 'none'"));
    assert_eq!(page.header("x-content-type-options"), Some("nosniff"));
}

#[tokio::test]
async fn a_refused_write_can_be_forced_and_an_outdated_one_is_not_sent() {
    let (tagway, blue) = (Tagway::run().start().await, Backend::start("blue-1"));
    tagway
        .publish("shop", &blue, &["tagway.route=/", "blue"])
        .await;
    tagway
        .command(&["colors", "shop", "--live", "blue", "--stage", "yellow"])
        .await
        .success();
    let browser = Browser::open(&url(&tagway, "")).await;

    browser.click("Promote").await;
    tagway
        .command(&["colors", "shop", "--stage", "green"])
        .await
        .success();
    browser.click("Make yellow live").await;
    browser
        .wait_for_text("dialog .refusal", "the policy has since changed")
        .await;
    browser.press(&[key::ESCAPE]).await;
    browser.wait_for_text(POOLS, "green stage").await;

    browser.click("Promote").await;
    browser.click("Make green live").await;
    browser
        .wait_for_text("dialog .refusal", "no healthy instance")
        .await;
    assert_eq!(tagway.answerer("/").await, "blue-1");
    browser.click("Force it").await;
    browser.wait_for_text(POOLS, "green live").await;
}

#[tokio::test]
async fn names_and_tags_stay_text_as_they_arrive() {
    const MARKUP: &str = "<img src=x onerror=alert(1)><i id=injected>";
    let (consul, app) = (Consul::start().await, Backend::start("app"));
    let tagway = Tagway::run().consul(&consul).start().await;
    let browser = Browser::open(&url(&tagway, "")).await;
    browser.wait_for_text("#status", "Ready").await;

    let tags = ["tagway.route=/", &format!("tagway.weight={MARKUP}")];
    consul
        .register(&Service::at(MARKUP, MARKUP, app.address()).tags(&tags))
        .await;
    browser.wait_for_text("#services", MARKUP).await;
    browser.press(&["/", "img", key::ENTER]).await;
    for place in [TITLE, INSTANCES, "#problems p", "#events"] {
        browser.wait_for_text(place, MARKUP).await;
    }
    browser.click(&format!("Drain {MARKUP}")).await;
    browser.wait_for_text("dialog", MARKUP).await;
    assert_eq!(browser.count("img, #injected").await, 0);
    assert_eq!(json!(browser.errors().await), json!([]));
}

#[tokio::test]
async fn it_asks_for_a_token_and_outlives_a_restart() {
    let (port, app) = (Port::reserve(), Backend::start("app"));
    let mut tagway = Tagway::run()
        .admin(&port.address().to_string())
        .env("TAGWAY_ADMIN_TOKEN", "to-write")
        .env("TAGWAY_ADMIN_READ_TOKEN", "to-read")
        .start()
        .await;
    tagway.publish("shop", &app, &["tagway.route=/"]).await;
    let browser = Browser::open(&url(&tagway, "")).await;
    let enter = async |token| {
        browser.fill("dialog input", token).await;
        browser.press(&[key::ENTER]).await;
    };

    enter("wrong").await;
    browser
        .wait_for_text("dialog", "The token was refused")
        .await;
    assert_eq!(browser.text("#services").await, "");
    enter("to-read").await;
    browser.wait_for_text(TITLE, "shop").await;
    assert_eq!(browser.count("#service button").await, 0);
    browser.click("Read-only").await;
    enter("to-write").await;
    browser.wait_for_text("#service button", "Split").await;

    tagway.process.kill();
    browser.wait_for_text("#offline", "No live updates").await;
    tagway.restart().await;
    tagway
        .publish("search", &app, &["tagway.route=/search"])
        .await;
    browser.wait_for_text("#services", "search").await;
    assert_eq!(browser.text("#offline").await, "");
}

#[tokio::test]
async fn a_thousand_services_work_by_keyboard_and_a_change_touches_one_row() {
    let app = Backend::start("app");
    let service = |n| {
        let address = app.address();
        format!(
            "[[service]]\nname = 'app-{n:03}'\naddress = '{address}'\ntags = ['tagway.route=/{n}']\n"
        )
    };
    let config: String = (0..1000).map(service).collect();
    let tagway = Tagway::run().config(&config).start().await;
    let browser = Browser::open(&url(&tagway, "")).await;
    browser.wait_for_count("#services a", 1000).await;

    browser.press(&["/", key::DOWN, key::END]).await;
    browser.wait_for_text(TITLE, "app-999").await;
    browser.press(&["/", "APP-42"]).await;
    browser
        .wait_for_text("#count", "10 of 1,000 services")
        .await;
    browser
        .press(&[key::DOWN, key::DOWN, key::DOWN, key::UP])
        .await;
    browser.wait_for_text(TITLE, "app-421").await;
    browser
        .wait_for_text("#services [aria-current]:focus", "app-421")
        .await;

    let watch = "performance.clearResourceTimings(), window.touched = new Set(), \
        new MutationObserver(all => all.forEach(m => touched.add(m.target.parentElement.closest('a')?.hash))) \
        .observe(document.getElementById('services'), {subtree: true, childList: true, characterData: true})";
    browser.evaluate(watch).await;
    tagway
        .publish("app-425", &app, &["tagway.route=/425"])
        .await;
    let touched = async || browser.evaluate("[...touched].filter(Boolean)").await;
    eventually_eq("the redrawn rows", touched, json!(["#/services/app-425"])).await;
    let whole_reads = "performance.getEntriesByType('resource').filter(e => /(services|routes)$/.test(e.name)).length";
    assert_eq!(browser.evaluate(whole_reads).await, 0);

    browser.reload().await;
    browser.wait_for_text(TITLE, "app-421").await;
}
