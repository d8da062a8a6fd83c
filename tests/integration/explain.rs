//! Tests `tagway explain`, which says how a request would be routed.

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Backend, Request, Tagway, eventually};

async fn explain(tagway: &Tagway, args: &[&str]) -> Value {
    let outcome = tagway
        .command(&[&["explain", "--json"], args].concat())
        .await;
    serde_json::from_str(&outcome.success()).unwrap()
}

/// The `field` of each item in `list`, by the item's `key`.
fn by(list: &Value, key: &str, field: &str) -> Value {
    let pair = |item: &Value| (item[key].as_str().unwrap().to_owned(), item[field].clone());
    list.as_array().unwrap().iter().map(pair).collect()
}

#[tokio::test]
async fn it_names_the_winner_the_shares_and_why_each_instance_is_in_or_out() {
    let config = "pool_header_from = ['10.0.0.1']\nlistener_filters = { web = ['zip'] }\n[filter.zip]\ntype = 'compress'";
    let tagway = Tagway::run().config(config).start().await;
    let route = "tagway.route=shop.test/api allow=10.0.0.0/8";
    let apps = ["b1", "b2", "g1", "c1", "other"].map(Backend::start);
    let tags = [
        [route, "blue"],
        [route, "tagway.weight=0"],
        [route, "green"],
        ["canary", "tagway.canary=10"],
        ["blue", "tagway.route=shop.test/other"],
    ];
    for (app, tags) in apps.iter().zip(tags) {
        tagway.publish("shop", app, &tags).await;
    }
    tagway
        .command(&["colors", "shop", "--live", "blue"])
        .await
        .success();

    let answer = explain(&tagway, &["http://Shop.test/x/../api/1?token=hush"]).await;
    assert_eq!(answer["url"], "http://shop.test/api/1");
    assert_eq!(answer["route"]["origin"], route);
    assert_eq!(
        by(&answer["pools"], "name", "percent"),
        json!({"blue": 90.0, "canary": 10.0})
    );
    assert_eq!(
        by(&answer["filters"], "name", "kind"),
        json!({"zip": "compress", "10.0.0.0/8": "allow"})
    );
    let taking = json!({"b1": true, "b2": false, "g1": false, "c1": true, "other": false});
    assert_eq!(by(&answer["instances"], "id", "in"), taking);
    let reasons = by(&answer["instances"], "id", "reason");
    for (id, reason) in [
        ("b2", "weight is 0"),
        ("g1", "blue is live"),
        ("other", "does not declare"),
    ] {
        assert!(reasons[id].as_str().unwrap().contains(reason), "{reasons}");
    }

    let pinned = [
        "shop.test/api",
        "-H",
        "Tagway-Pool: green",
        "--client",
        "10.0.0.1",
    ];
    assert_eq!(
        by(&explain(&tagway, &pinned).await["pools"], "name", "percent"),
        json!({"green": 100.0})
    );
    let untrusted = explain(&tagway, &pinned[..3]).await;
    assert_eq!(untrusted["pools"], answer["pools"]);
    let outcome = untrusted["outcome"].as_str().unwrap();
    assert!(
        outcome.ends_with("127.0.0.1 is not in pool_header_from."),
        "{outcome}"
    );
    let text = tagway
        .command(&["explain", "shop.test/api"])
        .await
        .success();
    assert!(
        text.contains("90% goes to shop/blue") && text.contains(route),
        "{text}"
    );
}

#[tokio::test]
async fn it_says_why_the_near_misses_lost() {
    let launch = Tagway::run().args(&["--listen", "inner=127.0.0.1:0", "--tags", "traefik"]);
    let (tagway, app) = (launch.start().await, Backend::start("app"));
    let tags = [
        "tagway.route=a.test/apix",
        "tagway.route=a.test/api",
        "tagway.route=*.test/apix/1",
        "tagway.route=a.test/apix/1 if-method=POST",
        "tagway.route=a.test/apix/1/2 listener=inner",
        "tagway.route=far.example/apix",
        "traefik.enable=true",
        "traefik.http.routers.r.rule=Host(`a.test`) && Header(`X-Beta`, `1`)",
    ];
    tagway.publish("app", &app, &tags).await;
    let answer = explain(&tagway, &["a.test/apix/1/2"]).await;
    assert_eq!(answer["route"]["route"], "a.test/apix");
    let expected = json!({
        "*.test/apix/1": "it matches, but the winner names the host more closely",
        "a.test/api": "/api matches only whole segments",
        "a.test/apix/1 if-method=POST": "the request does not meet if-method=POST",
        "a.test/apix/1/2": "it is on the listener inner",
        "Host(`a.test`) && Header(`X-Beta`, `1`)": "the header x-beta does not meet its rule",
    });
    assert_eq!(by(&answer["near_misses"], "route", "reason"), expected);
    for (args, route) in [
        (["-X", "post"], "a.test/apix/1 if-method=POST"),
        (["--listener", "inner"], "a.test/apix/1/2"),
    ] {
        let answer = explain(&tagway, &["a.test/apix/1/2", args[0], args[1]]).await;
        assert_eq!(answer["route"]["route"], route);
    }

    let unrouted = explain(&tagway, &["www.far.example/apix"]).await;
    assert_eq!(
        (&unrouted["route"], &unrouted["pools"]),
        (&Value::Null, &json!([]))
    );
    assert_eq!(
        unrouted["near_misses"][0]["reason"],
        "its host is far.example"
    );
    for query in [
        "",
        "url=a%20b",
        "url=/&listener=none",
        "url=/&header=x",
        "url=/%25zz",
    ] {
        let asked = tagway.admin(Method::GET, &format!("/v1/explain?{query}"));
        assert_eq!(asked.reply().await.status, 400, "{query}");
    }
}

#[tokio::test]
async fn a_sticky_user_is_told_the_pool_that_really_answers() {
    let tagway = Tagway::run().start().await;
    let apps = ["blue", "green"].map(Backend::start);
    for app in &apps {
        let tags = [app.name(), "tagway.route=/", "tagway.sticky=header:x-user"];
        tagway.publish("shop", app, &tags).await;
    }
    tagway
        .command(&["split", "shop", "blue=1", "green=1"])
        .await
        .success();
    assert_eq!(explain(&tagway, &["/"]).await["sticky_pool"], Value::Null);
    for user in ["ann", "bob", "cy", "di"] {
        let told = explain(&tagway, &["/", "-H", &format!("x-user:{user}")]).await;
        let reply = tagway.get("/").header("x-user", user).reply().await;
        assert_eq!(told["sticky_pool"], reply.answerer());
    }
}

#[tokio::test]
async fn it_names_the_tag_that_was_meant_to_route_a_url() {
    let tagway = Tagway::run().args(&["--tags", "traefik"]).start().await;
    let app = Backend::start("app");
    let rule = |rule: &str| format!("traefik.http.routers.r.rule={rule}");
    let broken_rule = rule("Host(`docs.test`) && Pth(`/`)");
    let two_hosts = rule("(Host(`one.test`) || Host(`two.test`)) && PathPrefix(`/x`)");
    let services: [(&str, &[&str]); 7] = [
        ("cart", &["tagway.route=Cart.test strp=/api"]),
        ("admin", &["tagway.rout=shop.test/admin"]),
        ("shop", &["tagway.route=shop.test", "tagway.wieght=2"]),
        ("any", &["tagway.route=/any timeout=soon"]),
        ("old", &["urlprefix-old.test/ strip=/x"]),
        ("docs", &["traefik.enable=true", &broken_rule]),
        ("pair", &["traefik.enable=true", &two_hosts]),
    ];
    for (service, tags) in services {
        tagway.publish(service, &app, tags).await;
    }
    for (url, words) in [
        ("cart.test/", "did you mean `strip`"),
        ("shop.test/admin/1", "did you mean `route`"),
        ("else.test/any/1", "soon"),
        ("old.test/a", "--tags fabio,traefik"),
        ("docs.test/", "Pth"),
    ] {
        let causes = &explain(&tagway, &[url]).await["causes"];
        assert_eq!(causes.as_array().unwrap().len(), 1, "{url}: {causes}");
        let text = tagway.command(&["explain", url]).await.success();
        assert!(text.contains(words), "{url}: {text}");
    }
    for url in ["shop.test/", "else.test/api", "else.test/x", "else.test/"] {
        let answer = explain(&tagway, &[url]).await;
        assert_eq!(answer["causes"], json!([]), "{url}");
        assert_eq!(answer["near_misses"], json!([]), "{url}");
    }
}

#[tokio::test]
async fn a_service_that_left_is_a_cause_and_a_problem_until_it_is_back() {
    let (tagway, app) = (Tagway::run().start().await, Backend::start("app"));
    let services = [
        ("shop", "shop.test"),
        ("unused", "unused.test"),
        ("renamed", "renamed.test"),
    ];
    for (service, host) in services {
        let route = format!("tagway.route={host}");
        tagway.publish(service, &app, &[&route]).await;
    }
    for url in ["shop.test/", "renamed.test/"] {
        tagway.wait_for_answerer(url, "app").await;
    }
    for (service, _) in services {
        tagway.deregister(service, "app").await;
    }
    let successor = ["tagway.route=renamed.test"];
    tagway.publish("successor", &app, &successor).await;

    let gone = async || {
        let mut problems = tagway.problems().await;
        problems.retain(|problem| problem["kind"] == "service-gone");
        Vec::from_iter(problems.iter().map(|problem| problem["service"].clone()))
    };
    eventually("a service to be missed", async || {
        for url in ["unused.test/", "renamed.test/", "shop.test/"] {
            tagway.get(url).reply().await;
        }
        !gone().await.is_empty()
    })
    .await;
    assert_eq!(gone().await, ["shop"]);
    let cause = explain(&tagway, &["shop.test/cart"]).await["causes"][0].to_string();
    assert!(cause.contains("shop had this route"), "{cause}");
    assert!(cause.contains("left the catalog at 2"), "{cause}");
    let answer = explain(&tagway, &["renamed.test/"]).await;
    assert_eq!(answer["causes"], json!([]));

    let route = ["tagway.route=shop.test"];
    tagway.publish("shop", &app, &route).await;
    eventually("the problem to clear", async || gone().await.is_empty()).await;
}
