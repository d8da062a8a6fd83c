//! Tests that guards run once, and that the instance is picked after them.

use std::time::{Duration, Instant};

use axum::Router;
use reqwest::RequestBuilder;

use super::rig::{Instance, Manner, Peer, Version, soon};
use crate::support::{Backend, Port, Request, Service, Tagway};

async fn register(tagway: &Tagway, id: &str, instance: &Instance, route: &str) {
    let count = tagway.instances("app").await.len();
    let service = Service::at("app", id, instance.address).tags(&[route]);
    tagway.register(&service).await;
    tagway.wait_for_instances("app", count + 1).await;
}

#[tokio::test]
async fn a_slow_guard_does_not_send_to_an_instance_that_left_meanwhile() {
    let auth = Instance::start(Version::Http1, Manner::Plain).await;
    let config = format!(
        "[filter.auth]\ntype = 'forward_auth'\nurl = 'http://{}/'\ntimeout = '1m'",
        auth.address
    );
    let tagway = Tagway::run().config(&config).start().await;
    let [old, new] = ["old", "new"].map(Backend::start);
    let route = ["tagway.route=/ use=auth"];
    tagway.publish("app", &old, &route).await;
    let mut client = Peer::connect(&tagway, Version::Http1).await;
    client.send("POST /", b"order");
    let question = auth.next().await;

    // The catalog's changes are applied in order, so `old` has left once `new` is listed.
    let other = Backend::start("other");
    tagway.publish("app", &other, &route).await;
    tagway.deregister("app", "old").await;
    tagway.publish("app", &new, &route).await;
    question.answer("200", "").await;
    assert_eq!(client.reply().await.status(), 200);
    assert_eq!(old.replies(), 0);
}

/// Ejects an instance and mends it. Only `usual` requests come until after its trial is due.
async fn assert_trial_is_left(tagway: &Tagway, route: &str, usual: RequestBuilder, answerer: &str) {
    const PAST_THE_FIRST_PAUSE: Duration = Duration::from_millis(1300);
    let port = Port::reserve();
    let late = Service::at("app", "late", port.address()).tags(&[route]);
    tagway.register(&late).await;
    let new_user = async || {
        let request = tagway.get("/").header("x-forwarded-for", "192.0.2.1");
        request.reply().await.answerer()
    };
    soon("an ejection", async {
        while tagway.metric_sum("ejections_total", &[]).await == 0.0 {
            assert_eq!(new_user().await, "steady");
        }
    })
    .await;
    let (ejected, late) = (
        Instant::now(),
        Backend::on(port.address(), "late", Router::new()),
    );
    while ejected.elapsed() < PAST_THE_FIRST_PAUSE {
        let reply = usual.try_clone().unwrap().reply().await;
        assert_eq!(reply.answerer(), answerer);
    }
    for _ in 0..50 {
        new_user().await;
    }
    assert!(late.replies() > 0, "the trial was used up");
}

async fn start_with_steady(filters: &str, route: &str) -> (Tagway, Backend) {
    let config = "trusted_proxies = ['127.0.0.1']\n[upstream]\nslow_start = '0s'";
    let launch = Tagway::run().config(&format!("{config}\n{filters}"));
    let (tagway, steady) = (launch.start().await, Backend::start("steady"));
    tagway.publish("app", &steady, &[route]).await;
    (tagway, steady)
}

#[tokio::test]
async fn refused_requests_do_not_use_up_an_ejected_instances_trial() {
    let route = "tagway.route=/ allow=192.0.2.0/24";
    let (tagway, _steady) = start_with_steady("", route).await;
    assert_trial_is_left(&tagway, route, tagway.get("/"), "403").await;
}

#[tokio::test]
async fn sticky_requests_do_not_use_up_an_ejected_instances_trial() {
    let route = "tagway.route=/ use=stick";
    let sticky = "[filter.stick]\ntype = 'sticky'\ncookie = 's'";
    let (tagway, _steady) = start_with_steady(sticky, route).await;
    let first = tagway.get("/").reply().await;
    let cookie = first.header("set-cookie").unwrap().split(';').next();
    let returning = tagway.get("/").header("cookie", cookie.unwrap());
    assert_trial_is_left(&tagway, route, returning, "steady").await;
}

#[tokio::test]
async fn a_retry_in_another_protocol_keeps_its_body_and_meets_no_guard_twice() {
    let once = "[filter.once]\ntype = 'rate_limit'\nrequests = 1\nper = '1h'";
    let tagway = Tagway::run().config(once).start().await;
    let plain = Instance::start(Version::Http1, Manner::Plain).await;
    register(&tagway, "plain", &plain, "tagway.route=/ use=once").await;
    let mut client = Peer::connect(&tagway, Version::Http1).await;
    client.send("PUT /a/../b\nconnection: close", b"body");
    let mut held = plain.next().await;
    assert_eq!(held.body().await.text(), "body");

    let h2c = Instance::start(Version::Http2, Manner::Plain).await;
    register(&tagway, "h2c", &h2c, "tagway.route=/ use=once proto=h2c").await;
    drop(held);
    let retry = h2c.next().await;
    assert_eq!(retry.head.start, "PUT /b");
    assert_eq!(retry.answer("200", "").await, "body");
    let head = client.reply().await;
    assert_eq!(
        (head.status(), head.get("connection")),
        (200, Some("close"))
    );
}
