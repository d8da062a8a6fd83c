//! Tests a released setting and metric that have no effect, and stay so that deployments keep
//! working.

use reqwest::Method;

use crate::support::{Backend, Request, Tagway};

#[tokio::test]
async fn it_is_accepted_in_every_form_and_its_metric_stays_zero() {
    let backend = Backend::start("app");
    for launch in [
        Tagway::run(),
        Tagway::run().args(&["--fast-path=false"]),
        Tagway::run().config("fast_path = false"),
        Tagway::run().config("fast-path = false"),
        Tagway::run().env("TAGWAY_FAST_PATH", "false"),
    ] {
        let tagway = launch.start().await;
        tagway.publish("app", &backend, &["tagway.route=/"]).await;
        let upload = tagway.request(Method::POST, "/").body("x".repeat(200_000));
        assert_eq!(upload.reply().await.answerer(), "app");
        let attempts = tagway.series("tagway_general_path_attempts_total").await;
        assert_eq!(attempts, Some(0.0));
    }
}
