//! Tests maintenance mode, in each of the three stores of policy.

use std::fs;

use reqwest::Method;
use serde_json::json;

use crate::error_pages::browse;
use crate::support::*;

const CLOSED: &str = "tagway: down for maintenance\n";
const TRUSTING: &str = "trusted_proxies = ['127.0.0.1']";

async fn run(tagway: &Tagway, line: &str) -> String {
    let words = Vec::from_iter(line.split(' '));
    tagway.command(&words).await.success()
}

async fn wait_until_closed(tagway: &Tagway, url: &str) {
    eventually_eq(url, async || tagway.get(url).reply().await.body, CLOSED).await;
}

#[tokio::test]
async fn replicas_on_consul_share_the_mode_even_with_no_instance_left() {
    for prefix in ["tagway/", ""] {
        let (consul, app) = (Consul::start().await, Backend::start("app"));
        let shop = Service::on("shop", &app).tags(&["tagway.route=shop.test"]);
        consul.register(&shop).await;
        let replica = || {
            let launch = Tagway::run().config(TRUSTING).consul(&consul);
            launch.args(&["--kv-prefix", prefix]).start()
        };
        let (one, mut other) = tokio::join!(replica(), replica());
        let key = format!("{prefix}shop/maintenance");

        consul.kv_put(&key, "On\r\n").await;
        wait_until_closed(&other, "shop.test").await;
        consul.kv_put(&key, "of").await;
        other.wait_for_problem(&["bad-policy", "maintenance"]).await;
        assert_eq!(other.answerer("shop.test").await, "503");
        consul.kv_put(&key, "off").await;
        other.wait_for_answerer("shop.test", "app").await;

        run(
            &one,
            "maintenance shop on --allow 10.1.0.0/16 --retry-after 90",
        )
        .await;
        assert_eq!(
            consul.kv_get(&key).await.unwrap(),
            "on retry-after=1m30s allow=10.1.0.0/16 route=shop.test/"
        );
        wait_until_closed(&other, "shop.test").await;
        for (client, expected) in [("10.1.2.3", "app"), ("10.1.2.3, 10.2.0.1", "503")] {
            let request = other.get("shop.test").header("x-forwarded-for", client);
            assert_eq!(request.reply().await.answerer(), expected);
        }

        consul.deregister("app").await;
        other.wait_for_instances("shop", 0).await;
        let page = browse(&other, "shop.test").await;
        assert_eq!((page.status, page.header("retry-after")), (503, Some("90")));
        assert!(page.body.contains("Down for maintenance"));
        if !prefix.is_empty() {
            other.restart().await;
            wait_until_closed(&other, "shop.test").await;
            wait_until_closed(&replica().await, "shop.test").await;
        }

        assert!(
            run(&other, "maintenance shop off")
                .await
                .contains("no instance")
        );
        assert_eq!(consul.kv_get(&key).await, None);
        consul.register(&shop).await;
        one.wait_for_answerer("shop.test", "app").await;
    }
}

#[tokio::test]
async fn a_nomad_variable_holds_the_mode() {
    let (nomad, app) = (Nomad::start().await, Backend::start("app"));
    let replica = || Tagway::run().nomad(&nomad).start();
    let (one, other) = tokio::join!(replica(), replica());
    one.publish("shop", &app, &["tagway.route=/"]).await;
    run(&one, "maintenance shop on").await;
    let items = &nomad.get("/v1/var/tagway/shop").await["Items"];
    assert_eq!(*items, json!({"maintenance": "on retry-after=5m route=/"}));
    wait_until_closed(&other, "/").await;
    run(&other, "maintenance shop off").await;
    one.wait_for_answerer("/", "app").await;
}

#[tokio::test]
async fn maintenance_is_shown_and_recorded_and_is_no_failure() {
    let pages = tempfile::tempdir().unwrap();
    fs::write(pages.path().join("maintenance.html"), "back soon").unwrap();
    fs::write(pages.path().join("503.html"), "broken").unwrap();
    let config = "[[route]]\nmatch = 'both.test'\nservices = { shop = 1, blog = 1 }";
    let launch = Tagway::run()
        .config(config)
        .args(&["--listen-tcp", "127.0.0.1:0"]);
    let launch = launch.env("TAGWAY_ERROR_PAGES", pages.path().to_str().unwrap());
    let mut tagway = launch.start().await;
    let [shop, blog] = ["shop", "blog"].map(Backend::start);
    let tags = [
        "tagway.route=shop.test",
        "tagway.route=inside.test allow=10.0.0.0/8",
        "tagway.route=listener=tcp proto=tcp",
    ];
    tagway.publish("shop", &shop, &tags).await;
    tagway.publish("blog", &blog, &["tagway.route=/"]).await;

    let refused = tagway.command(&["maintenance", "shop", "on", "--allow", "office"]);
    refused.await.assert_failure(&["office", "not a network"]);
    let path = "/v1/services/shop/maintenance";
    tagway.admin(Method::PUT, path).reply().await.success();
    for _ in 0..20 {
        assert_eq!(browse(&tagway, "shop.test").await.body, "back soon");
        assert_eq!(tagway.answerer("both.test").await, "blog");
    }
    assert_eq!(tagway.answerer("inside.test").await, "403");
    let challenge = "shop.test/.well-known/acme-challenge/a-b_c";
    assert_eq!(tagway.answerer(challenge).await, "shop");
    assert_eq!(tagway.answerer(&format!("{challenge}%2Fd")).await, "503");
    let over_tcp = client().get(format!("http://{}/", tagway.listener("tcp")));
    assert!(over_tcp.send().await.is_err());

    let turned_away = async || {
        tagway
            .metric_sum("errors_total", &["cause=\"maintenance\""])
            .await
    };
    eventually_eq("the count of requests", turned_away, 22.0).await;
    let traffic = eventually_some("the traffic", async || {
        let traffic = tagway.read("/v1/services/shop").await["traffic"].take();
        (traffic["requests"].as_u64()? >= 22).then_some(traffic)
    });
    assert_eq!(traffic.await["errors"], 0);
    for line in [
        "pools",
        "pools shop",
        "routes",
        "explain shop.test",
        "explain both.test",
    ] {
        assert!(
            run(&tagway, line).await.contains("in maintenance"),
            "{line}"
        );
    }
    let history = run(&tagway, "history shop").await;
    assert!(
        history.contains("set the maintenance mode of shop: now on"),
        "{history}"
    );

    run(&tagway, "maintenance blog on").await;
    assert_eq!(tagway.get("both.test").reply().await.body, CLOSED);
    run(&tagway, "maintenance blog off").await;

    // The broader route of `blog` must not get the requests of a service that has gone.
    tagway.deregister("shop", "shop").await;
    tagway.restart().await;
    assert_eq!(browse(&tagway, "shop.test").await.body, "back soon");
    assert_eq!(json!(tagway.problems().await), json!([]));
}
