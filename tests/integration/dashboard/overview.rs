//! Tests what the dashboard shows to someone on call: what fails, why, since when, and who
//! changed what.

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use serde_json::json;

use super::{INSTANCES, TITLE, url};
use crate::support::{
    Backend, Browser, Consul, Port, Request, Service, Tagway, client, eventually, key,
};

const ATTENTION: &str = "#overview [aria-label='Needs attention']";
const NOMAD_ID: &str = "_nomad-task-5f3a9c1e-77aa-4bd0-9c1e-0123456789ab-group-web-shop-http";

/// Returns once `shown` does, and until then sends a request to each of `paths` in turn.
async fn with_traffic(tagway: &Tagway, paths: &[&str], shown: impl Future<Output = ()>) {
    let send = eventually("the page to show the traffic", async || {
        for path in paths {
            tagway.get(path).reply().await;
        }
        false
    });
    tokio::select! {
        () = shown => {}
        () = send => {}
    }
}

/// Asserts that nothing has to be scrolled sideways, and that `selector` is within the window.
async fn assert_fits(browser: &Browser, selector: &str) {
    let too_wide = "[...document.querySelectorAll('html, main, aside, dialog, .card')]\
        .filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.innerText)";
    assert_eq!(browser.evaluate(too_wide).await, json!([]));
    let in_view = format!(
        "(box => box.width > 0 && box.left >= 0 && box.right <= innerWidth)\
         (document.querySelector({}).getBoundingClientRect())",
        json!(selector)
    );
    assert_eq!(browser.evaluate(&in_view).await, true, "{selector}");
}

#[tokio::test]
async fn it_opens_on_what_fails_with_each_cause() {
    let fail = Router::new().fallback(StatusCode::INTERNAL_SERVER_ERROR);
    let broken = Backend::with_routes("pay-1", Router::new().nest("/pay", fail));
    let (well, closed) = (Backend::start("api-1"), Port::reserve());
    let tagway = Tagway::run().start().await;
    tagway.publish("api", &well, &["tagway.route=/api"]).await;
    tagway.publish("pay", &broken, &["tagway.route=/pay"]).await;
    let refuses = Service::at("shop", "shop-1", closed.address()).tags(&["tagway.route=/shop"]);
    tagway.register(&refuses).await;
    tagway.wait_for_instances("shop", 1).await;
    let browser = Browser::open(&url(&tagway, "")).await;
    browser.wait_for_text("#status", "No problems").await;

    with_traffic(&tagway, &["/api", "/pay/now", "/shop"], async {
        browser.wait_for_count("#overview li.bad time", 2).await;
        browser.reload().await;
        for part in ["pay failing", "status 500", "connection refused", "since"] {
            browser.wait_for_text(ATTENTION, part).await;
        }
        browser.wait_for_text("#status", "2 services failing").await;
        assert_eq!(browser.text("#services b").await, "pay shop api");

        browser.visit(&url(&tagway, "#/services/shop")).await;
        for part in ["Errors: connection refused", "Ejected at"] {
            browser.wait_for_text(INSTANCES, part).await;
        }
        assert_eq!(browser.count("#service .state.good").await, 0);
    })
    .await;
    assert_eq!(json!(browser.errors().await), json!([]));
}

#[tokio::test]
async fn it_shows_failures_and_writes_from_before_it_was_opened() {
    let routes = Router::new().route("/fail", get(StatusCode::INTERNAL_SERVER_ERROR));
    let app = Backend::with_routes("blue-1", routes);
    let config = "[[token]]\nname = 'deploy-bot'\nsecret = 'a-long-enough-secret'\ncan = 'write'\n";
    let mut tagway = Tagway::run()
        .config(config)
        .env("TAGWAY_ADMIN_TOKEN", "to-write")
        .start()
        .await;
    let tags = ["tagway.route=/", "blue"];
    tagway.publish("shop", &app, &tags).await;
    for weight in [7, 9] {
        let split = url(&tagway, "v1/services/shop/split");
        let request = client().put(split);
        let request = request.bearer_auth("a-long-enough-secret");
        let body = json!({"blue": weight});
        request.json(&body).reply().await.success();
    }
    for _ in 0..3 {
        assert_eq!(tagway.get("/fail").reply().await.status, 500);
    }

    let browser = Browser::open(&url(&tagway, "#/services/shop")).await;
    browser.fill("dialog input", "to-write").await;
    browser.press(&[key::ENTER]).await;
    for part in ["deploy-bot", "blue=7", "blue=9"] {
        browser.wait_for_text("#events", part).await;
    }
    browser.wait_for_count("figure .failed[d*=Z]", 3).await;
    browser.wait_for_count("figure .changed[d*=V]", 3).await;

    tagway.deregister("shop", "blue-1").await;
    browser.wait_for_text("#service", "no instance in").await;
    let clear = client().delete(url(&tagway, "v1/services/shop/split"));
    clear.bearer_auth("to-write").reply().await.success();
    tagway.restart().await;
    browser.visit(&url(&tagway, "#/services/shop")).await;
    browser.fill("dialog input", "to-write").await;
    browser.press(&[key::ENTER]).await;
    browser.wait_for_text("#service", "gone from the").await;
    browser.wait_for_text(TITLE, "shop").await;
    let last_hour = "document.querySelector('[name=range][value=\"3600\"]').click()";
    browser.evaluate(last_hour).await;
    browser.wait_for_text("#service", "3 requests failed").await;
    browser.visit(&url(&tagway, "#/")).await;
    browser
        .wait_for_text("#overview", "last 60 min shop 3 requests failed")
        .await;

    // The record ends within the stream's second tick, and both have 10 requests a second.
    let joined = "import('./dashboard/history.js').then(({History, summarize}) => {
        const period = (end, seconds) => ({time: new Date(end * 1000).toISOString(), seconds,
            pools: [{service: 'a', pool: 'b', requests: 10 * seconds, errors: 0}]});
        const history = new History();
        history.setRecorded('a', [period(10, 10), period(20, 10)]);
        [19.5, 20.5, 21.5].forEach(end => history.add(period(end, 1)));
        return summarize(history.timeline('a', 60), 'a').requests;
    })";
    assert_eq!(browser.evaluate(joined).await, 215);
}

#[tokio::test]
async fn instances_say_why_they_are_out_at_any_width_and_a_stale_source_is_never_green() {
    let (mut consul, app) = (Consul::start().await, Backend::start("app"));
    for id in [NOMAD_ID, "shop-2"] {
        let instance = Service::at("shop", id, app.address()).tags(&["tagway.route=/"]);
        consul.register(&instance.check("passing")).await;
    }
    let tagway = Tagway::run().consul(&consul).start().await;
    let _other = Tagway::run().consul(&consul).start().await;
    let browser = Browser::open(&url(&tagway, "#/services/shop")).await;
    browser
        .wait_for_text(INSTANCES, "5f3a9c1e stable healthy")
        .await;
    assert!(!browser.text(INSTANCES).await.contains(NOMAD_ID));

    let output = format!("<i id=injected>no database at {}", "x".repeat(100));
    let check = format!("/v1/agent/check/update/service:{NOMAD_ID}");
    let failure = json!({"Status": "critical", "Output": output});
    consul.put(&check, &failure).await;
    browser.wait_for_text("#service tbody.bad", &output).await;
    assert_eq!(browser.count("#injected").await, 0);
    browser
        .evaluate("document.querySelector('summary').click()")
        .await;
    browser.wait_for_text(INSTANCES, NOMAD_ID).await;

    for width in [1280, 360] {
        browser.resize(width).await;
        assert_fits(&browser, "[aria-label=Pools] [data-label=Errors]").await;
        assert_fits(&browser, "[aria-label=Instances] [data-label=Errors]").await;
        assert_fits(&browser, "[aria-label^=Drain]").await;
        browser.click("Split").await;
        assert_fits(&browser, "dialog [data-label=After]").await;
        browser.click("Cancel").await;
    }

    browser.visit(&url(&tagway, "#/")).await;
    browser
        .wait_for_text(ATTENTION, "5f3a9c1e is critical")
        .await;
    browser
        .wait_for_count("[aria-label=Replicas] tbody", 2)
        .await;
    assert_fits(&browser, "[aria-label=Replicas] [data-label=Policy]").await;

    let green = "[...document.querySelectorAll('.state')].filter(e => \
        getComputedStyle(e, '::before').backgroundColor.match(/31, 133, 80|76, 192, 131/)).length";
    assert_ne!(browser.evaluate(green).await, 0);
    consul.stop();
    browser
        .wait_for_text("#overview", "has not reached consul")
        .await;
    assert_eq!(browser.evaluate(green).await, 0);
}
