//! Tests that a CA's `Retry-After` holds for the hosts that it is meant for, and for no others.

use std::time::{Duration, SystemTime};

use futures::future::join_all;
use serde_json::Value;

use super::front::Front;
use super::pebble::Pebble;
use super::{DAY, route};
use crate::support::{Consul, Launch, Tagway};

fn replica(pebble: &Pebble, front: &Front, hosts: &[&str]) -> Launch {
    let routes: String = hosts
        .iter()
        .map(|host| route(&format!("{host}/")))
        .collect();
    let launch = Tagway::run().config(&(routes + &front.table(pebble)));
    launch.args(&["--listen-tls", "127.0.0.1:0"])
}

/// Checks that the time in a problem is `seconds` from now, less the time that the test has taken.
fn assert_waits(problem: &Value, seconds: u64) {
    let mut words = problem["message"].as_str().unwrap().split(' ');
    let time = words.find_map(|it| humantime::parse_rfc3339(it.trim_end_matches(':')).ok());
    let wait = time.unwrap().duration_since(SystemTime::now()).unwrap();
    let expected = Duration::from_secs(seconds - 59)..Duration::from_secs(seconds + 2);
    assert!(expected.contains(&wait), "{wait:?}: {problem}");
}

#[tokio::test]
async fn a_hosts_limit_holds_on_every_replica_and_spares_the_other_hosts() {
    let (pebble, consul) = tokio::join!(Pebble::start(DAY), Consul::start());
    let front = Front::start(&pebble).await;
    front.refuse("a.shop.test", 429, "12120", usize::MAX);
    // A short wait costs no order.
    for step in ["/sign-me-up", "/finalize-order", "/my-order"] {
        front.refuse(step, 503, "1", 1);
    }
    let launch = replica(&pebble, &front, &["a.shop.test", "b.shop.test"]).consul(&consul);
    let mut first = launch
        .listen(Some(&pebble.challenge_address()))
        .start()
        .await;
    pebble.certificate(&first, "b.shop.test").await;
    let words = [
        "a.shop.test failed",
        "429",
        "12120 s",
        "the front says rateLimited",
    ];
    assert_waits(&first.wait_for_problem(&words).await, 12_120);

    first.restart().await;
    first.wait_for_problem(&words).await;
    let renewal = first.command(&["certs", "renew", "a.shop.test"]).await;
    renewal.assert_failure(&["Retry-After"]);
    let second = replica(&pebble, &front, &["a.shop.test", "c.shop.test"]);
    let second = second.consul(&consul).start().await;
    pebble.certificate(&second, "c.shop.test").await;
    for tagway in [&first, &second] {
        tagway.wait_for_problem(&words).await;
        assert_eq!(tagway.problems().await.len(), 1);
    }
    assert_eq!(
        (front.requests("a.shop.test").len(), pebble.orders()),
        (1, 2)
    );
}

#[tokio::test]
async fn a_limit_on_any_request_is_heeded_and_one_on_all_hosts_pauses_them() {
    let far = "Fri, 31 Dec 9999 23:59:59 GMT";
    let words = "all orders wait until";
    let cases = [
        ("/dir", 503, "7200", 7200, 1),
        ("/nonce-plz", 429, far, 7 * 86_400, 1),
        ("/sign-me-up", 429, "7200", 7200, 1),
        ("/order-plz", 503, "99999999999999999999", 7 * 86_400, 1),
        // It takes a second host to show that a 429 on an order is not the first one's alone.
        ("/order-plz", 429, "7200", 60, 2),
        ("/my-order", 503, "7200", 7200, 1),
    ];
    let pebble = Pebble::start(DAY).await;
    let pebble = &pebble;
    join_all(
        cases.map(async |(step, status, retry_after, seconds, requests)| {
            let front = Front::start(pebble).await;
            front.refuse(step, status, retry_after, usize::MAX);
            let hosts = ["a.shop.test", "b.shop.test", "c.shop.test"];
            let mut tagway = replica(pebble, &front, &hosts).start().await;
            assert_waits(&tagway.wait_for_problem(&[words]).await, seconds);
            tagway.restart().await;
            tagway.wait_for_problem(&[words]).await;
            let renewal = tagway.command(&["certs", "renew", "c.shop.test"]).await;
            renewal.assert_failure(&[words]);
            assert_eq!(front.requests(step).len(), requests, "{step}");
            assert!(
                front.requests("").last().unwrap().starts_with(step),
                "{step}"
            );
        }),
    )
    .await;
}
