//! Tests maintenance mode in a real browser: the dashboard's control, and the page that visitors see.

use serde_json::json;

use super::url;
use crate::support::{Backend, Browser, Tagway};

#[tokio::test]
async fn maintenance_is_begun_seen_and_ended() {
    let (tagway, app) = (Tagway::run().start().await, Backend::start("app"));
    tagway.publish("shop", &app, &["tagway.route=/"]).await;
    let dashboard = url(&tagway, "#/services/shop");
    let browser = Browser::open(&dashboard).await;

    browser.click("Maintenance").await;
    browser.fill("dialog [name=allow]", "10.0.0.0/8, ::2").await;
    browser.click("Begin maintenance").await;
    browser.wait_for_text("#services", "maintenance").await;
    let notice = "retry after 300 s. Clients in 10.0.0.0/8, ::2/128 pass.";
    browser.wait_for_text("#service .notice", notice).await;
    assert_eq!(json!(browser.errors().await), json!([]));

    browser
        .visit(&format!("http://{}/", tagway.address()))
        .await;
    browser.wait_for_text("h1", "Down for maintenance").await;

    browser.visit(&dashboard).await;
    browser.click("End maintenance").await;
    browser.click("End it").await;
    browser.wait_for_text("#services", "1/1 up").await;
    assert_eq!(tagway.answerer("/").await, "app");
}
