//! Tests which of a pool's instances get traffic: ejection, active checks, slow start and
//! fail-open.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::sync::{mpsc, oneshot};

use crate::support::{App, Backend, Consul, Load, Port, Request, Service, Tagway};
use crate::support::{eventually, eventually_eq, in_time};

const ROUTE: &[&str] = &["tagway.route=/"];

async fn is(tagway: &Tagway, id: &str, state: &str) -> bool {
    let instances = tagway.instances("shop").await;
    let instance = instances.iter().find(|instance| instance["id"] == id);
    instance.unwrap()[state].as_bool().unwrap()
}

async fn ejections(tagway: &Tagway) -> f64 {
    let labels = [r#"service="shop""#, r#"pool="stable""#];
    tagway.metric_sum("ejections_total", &labels).await
}

fn failing(name: &str) -> Backend {
    let routes = Router::new().route("/", get(StatusCode::INTERNAL_SERVER_ERROR));
    Backend::with_routes(name, routes)
}

#[tokio::test]
async fn a_refusing_instance_is_ejected_for_ever_longer_and_returns_once_it_listens() {
    let (tagway, port) = (Tagway::run().start().await, Port::reserve());
    let steady = Backend::start("steady");
    tagway.publish("shop", &steady, ROUTE).await;
    let late = Service::at("shop", "late", port.address()).tags(ROUTE);
    tagway.register(&late).await;

    let (started, load) = (Instant::now(), Load::start(tagway.get("/")));
    eventually("an ejection", async || ejections(&tagway).await >= 1.0).await;
    eventually("it to show", async || is(&tagway, "late", "ejected").await).await;
    eventually("another", async || ejections(&tagway).await >= 2.0).await;
    let _late = Backend::on(port.address(), "late", Router::new());
    load.reaches("late").await;
    assert!(started.elapsed() >= Duration::from_secs(1 + 2));
    assert!(!is(&tagway, "late", "ejected").await);
    load.finish().await.assert_no_failures();
}

#[tokio::test]
async fn five_errors_in_a_row_eject_an_instance_and_fewer_do_not() {
    let count = Arc::new(AtomicUsize::new(0));
    // Four errors and a success, three times over, and then only errors.
    let flaky = async move || match count.fetch_add(1, Ordering::Relaxed) {
        4 | 9 | 14 => StatusCode::OK,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    let flaky = Backend::with_routes("flaky", Router::new().route("/", get(flaky)));
    let (tagway, steady) = (Tagway::run().start().await, Backend::start("steady"));
    tagway.publish("shop", &flaky, ROUTE).await;
    tagway.publish("shop", &steady, ROUTE).await;

    for (replies, expected) in [(19, 0.0), (20, 1.0)] {
        in_time("the flaky instance's turns", async {
            while flaky.replies() < replies {
                tagway.get("/").reply().await;
            }
        })
        .await;
        eventually_eq("ejections", async || ejections(&tagway).await, expected).await;
    }
    // Each ejection lasts a second or more, and at most five errors lead to the next.
    let started = Instant::now();
    let tally = Load::sample(tagway.get("/"), 200).await;
    let allowed = 8 * (1 + started.elapsed().as_secs() as usize);
    assert!(tally.failures.len() <= allowed, "{tally:?}");
}

#[tokio::test]
async fn instances_that_fail_alike_all_stay_in_service() {
    let (tagway, backends) = (Tagway::run().start().await, ["a", "b"].map(failing));
    for backend in &backends {
        tagway.publish("shop", backend, ROUTE).await;
    }
    Load::sample(tagway.get("/"), 100).await;
    assert_eq!(backends.iter().map(Backend::replies).sum::<usize>(), 100);
    // By chance, one instance may have five errors and be ejected before the other has any. Its
    // first trial request ends that ejection.
    eventually("both to be in service", async || {
        tagway.get("/").reply().await;
        !is(&tagway, "a", "ejected").await && !is(&tagway, "b", "ejected").await
    })
    .await;
    let before = ejections(&tagway).await;
    Load::sample(tagway.get("/"), 100).await;
    assert_eq!(ejections(&tagway).await, before);
}

#[tokio::test]
async fn a_client_that_picks_its_instances_ejects_at_most_half() {
    let sticky = "[filter.stick]\ntype = 'sticky'\ncookie = 's'";
    let tagway = Tagway::run().config(sticky).start().await;
    let backends = ["a", "b", "c", "d"].map(failing);
    for backend in &backends {
        let tags = ["tagway.route=/ use=stick"];
        tagway.publish("shop", backend, &tags).await;
    }
    let mut cookies = BTreeSet::new();
    eventually("a cookie for each instance", async || {
        let reply = tagway.get("/fine").reply().await;
        let cookie = reply.header("set-cookie").unwrap().split(';').next();
        cookies.insert(cookie.unwrap().to_owned());
        cookies.len() == backends.len()
    })
    .await;
    for cookie in &cookies {
        for _ in 0..5 {
            tagway.get("/").header("cookie", cookie).reply().await;
        }
    }
    assert_eq!(ejections(&tagway).await, 2.0);
}

#[tokio::test]
async fn an_active_check_takes_an_instance_out_after_two_failures_and_back_after_one_pass() {
    // Each probe asks the test what to answer.
    let (probes, mut arrived) = mpsc::unbounded_channel();
    let health = async move || {
        let (verdict, answer) = oneshot::channel();
        probes.send(verdict).ok();
        answer.await.unwrap_or(StatusCode::GONE)
    };
    let checked = Backend::with_routes("checked", Router::new().route("/up", get(health)));
    let (tagway, steady) = (Tagway::run().start().await, Backend::start("steady"));
    tagway.publish("shop", &steady, ROUTE).await;
    let tags = [ROUTE[0], "tagway.check=/up interval=500ms"];
    tagway.publish("shop", &checked, &tags).await;

    let mut probe = async || in_time("a probe", arrived.recv()).await.unwrap();
    let mut pending = probe().await;
    for (status, serving) in [(200, true), (500, true), (500, false), (200, true)] {
        pending.send(StatusCode::from_u16(status).unwrap()).unwrap();
        // Once the next probe has arrived, tagway has counted the previous one.
        pending = probe().await;
        assert_eq!(is(&tagway, "checked", "serving").await, serving);
    }
}

#[tokio::test]
async fn an_instance_that_fails_its_first_probe_gets_no_traffic() {
    let consul = Consul::start().await;
    let tagway = Tagway::run().consul(&consul).start().await;
    let well = App::start("well", &[]).await;
    let ill = App::start("ill", &[("APP_HEALTH_STATUS", "503")]).await;
    for app in [&well, &ill] {
        let tags = [ROUTE[0], "tagway.check=/health interval=1m"];
        consul.register(&app.instance_of("shop").tags(&tags)).await;
    }
    tagway.wait_for_instances("shop", 2).await;
    eventually("the first probes", async || {
        is(&tagway, "well", "serving").await && !is(&tagway, "ill", "serving").await
    })
    .await;
    let tally = Load::sample(tagway.get("/"), 100).await;
    tally.assert_share("well", 100.0);
}

#[tokio::test]
async fn a_new_instance_starts_with_a_small_share_and_grows_to_its_full_one() {
    let (old, new) = (Backend::start("old"), Backend::start("new"));
    let tagway = Tagway::run().config("[upstream]\nslow_start = '4s'");
    let tagway = tagway.start().await;
    tagway.publish("shop", &old, ROUTE).await;
    // Alone in its pool, a new instance takes everything.
    let alone = Load::sample(tagway.get("/"), 20).await;
    alone.assert_share("old", 100.0);
    tokio::time::sleep(Duration::from_secs(4)).await;

    tagway.publish("shop", &new, ROUTE).await;
    let share = async || Load::sample(tagway.get("/"), 200).await.count("new") as f64 / 200.0;
    let at_first = share().await;
    assert!(at_first < 0.38, "{at_first}");
    eventually("the full share", async || share().await >= 0.5).await;
}

#[tokio::test]
async fn fail_open_uses_critical_instances_only_when_there_are_no_others() {
    let consul = Consul::start().await;
    let backends = ["a", "b"].map(Backend::start);
    for (backend, status) in backends.iter().zip(["passing", "critical"]) {
        let instance = Service::on("shop", backend).tags(ROUTE).check(status);
        consul.register(&instance).await;
    }
    let strict = Tagway::run().consul(&consul).start().await;
    let open = Tagway::run().config("[upstream]\nfail_open = true");
    let open = open.consul(&consul).start().await;
    open.wait_for_instances("shop", 2).await;
    Load::sample(open.get("/"), 40)
        .await
        .assert_share("a", 100.0);

    let load = Load::start(open.get("/"));
    consul.set_check("a", "critical").await;
    load.reaches("b").await;
    load.finish().await.assert_no_failures();
    strict.wait_for_answerer("/", "503").await;
}
