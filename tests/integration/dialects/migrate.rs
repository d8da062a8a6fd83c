//! Tests `tagway migrate`, `tagway check --tags`, and the problem for a dialect that is off.

use std::fs;

use axum::routing::get;
use serde_json::{Value, json};

use crate::support::*;

const SHOP: [&str; 5] = [
    "traefik.enable=true",
    "traefik.http.routers.shop.rule=(Host(`a.test`) || Host(`b.test`)) && PathPrefix(`/api`)",
    "traefik.http.routers.shop.entrypoints=web",
    "traefik.http.routers.shop.middlewares=cut",
    "traefik.http.middlewares.cut.stripprefix.prefixes=/api",
];

async fn register(consul: &Consul, name: &str, backend: &Backend, tags: &[&str]) {
    let service = Service::at(name, name, backend.address());
    consul.register(&service.tags(tags).check("passing")).await;
}

async fn report(args: &[&str]) -> Value {
    let outcome = run_tagway(&[&["migrate", "--json"], args].concat()).await;
    serde_json::from_str(&outcome.success()).unwrap()
}

fn service<'a>(report: &'a Value, name: &str) -> &'a Value {
    let mut services = report["services"].as_array().unwrap().iter();
    services
        .find(|service| service["name"] == name)
        .unwrap_or_else(|| panic!("{report:#}"))
}

async fn wait_for_notices(tagway: &Tagway, expected: &[&str]) {
    let notices = async || {
        let problems = tagway.problems().await.into_iter();
        let notices = problems.filter(|problem| problem["kind"] == "dialect-off");
        Vec::from_iter(notices.map(|notice| notice["message"].as_str().unwrap().to_owned()))
    };
    eventually_eq("the notices", notices, expected).await;
}

#[tokio::test]
async fn the_report_has_routes_findings_and_listeners_and_touches_nothing() {
    let (consul, backend) = (Consul::start().await, Backend::start("app"));
    register(&consul, "shop", &backend, &SHOP).await;
    register(&consul, "db", &backend, &["urlprefix-:5432 proto=tcp"]).await;
    register(&consul, "typo", &backend, &["urlprefix-/x weight=abc"]).await;
    for name in ["first", "second"] {
        register(&consul, name, &backend, &["tagway.route=same.test"]).await;
    }
    let staff = [
        "traefik.enable=true",
        "traefik.http.routers.staff.entrypoints=office",
        "traefik.http.routers.staff.tls=true",
        "traefik.http.routers.staff.middlewares=key",
        "traefik.http.middlewares.key.headers.customrequestheaders.X-Key=SECRET",
        "traefik.udp.routers.dns.entrypoints=dns",
        "traefik.tls.stores.default.defaultcertificate.certfile=a.crt",
    ];
    register(&consul, "staff", &backend, &staff).await;
    let folder = tempfile::tempdir().unwrap();
    let (config, state) = (folder.path().join("t.toml"), folder.path().join("state"));
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let fixed = format!(
        "state_dir = {state:?}\nregister_as = 'edge'\n[[service]]\nname = 'old'\naddress = '{}'\n\
         tags = ['urlprefix-old.test/', 'tagway.check=/']\nchecks = [{{ http = '/' }}]",
        listener.local_addr().unwrap()
    );
    fs::write(&config, fixed).unwrap();
    let args = [
        "--consul",
        &consul.url(),
        "--config",
        config.to_str().unwrap(),
    ];

    let report = report(&args).await;
    let flags = json!([
        "--tags fabio,traefik",
        "--listen web=0.0.0.0:80",
        "--listen-tls office=0.0.0.0:8082",
        "--listen-tcp tcp-5432=0.0.0.0:5432",
        "--listen-udp dns=0.0.0.0:8081",
    ]);
    assert_eq!(report["flags"], flags);
    for (name, listener) in [
        ("shop", "web"),
        ("db", "tcp-5432"),
        ("staff", "office"),
        ("staff", "dns"),
        ("old", "web"),
    ] {
        let routes = service(&report, name)["routes"].as_array().unwrap();
        let is_on_it = |route: &&Value| {
            route["listeners"]
                .as_array()
                .unwrap()
                .contains(&json!(listener))
        };
        let route = routes.iter().find(is_on_it).expect(listener);
        assert_eq!(route["pools"][0]["percent"], 100.0, "{report:#}");
    }
    for (name, kind) in [
        ("typo", "bad-tag"),
        ("second", "route-clash"),
        ("staff", "unsupported-tag"),
    ] {
        let findings = service(&report, name)["findings"].to_string();
        assert!(findings.contains(kind), "{report:#}");
    }
    let text = run_tagway(&[&["migrate"], &args[..]].concat())
        .await
        .success();
    for words in ["[filter.staff-key]", "not /apix", "Summary", "--listen-tcp"] {
        assert!(text.contains(words), "{text}");
    }
    assert!(!format!("{text}{report}").contains("SECRET"), "{text}");

    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err() && !state.exists());
    let keys = consul
        .request(reqwest::Method::GET, "/v1/kv/?keys")
        .reply()
        .await;
    assert!(
        keys.status == 404 || keys.json() == json!([]),
        "{}",
        keys.body
    );
    assert_eq!(consul.get("/v1/catalog/service/edge").await, json!([]));
}

#[tokio::test]
async fn the_native_tags_route_alike() {
    let consul = Consul::start().await;
    let echo = |name: &'static str| {
        let path = async move |uri: axum::http::Uri| format!("{name} {uri}");
        let routes = axum::Router::new()
            .route("/x", get(path))
            .route("/v1/post", get(path));
        Backend::with_routes(name, routes)
    };
    let (shop, blog) = (echo("shop"), echo("blog"));
    register(&consul, "shop", &shop, &SHOP).await;
    let tags = [
        "urlprefix-*.c.test/blog strip=/blog prepend=/v1",
        "urlprefix-c.test/private deny=ip:127.0.0.0/8",
        "urlprefix-d.test/ redirect=301,https://c.test$path",
    ];
    register(&consul, "blog", &blog, &tags).await;
    let report = report(&["--consul", &consul.url()]).await;
    let foreign = Tagway::run()
        .consul(&consul)
        .args(&["--tags", "fabio,traefik"]);
    let (foreign, native) = tokio::join!(foreign.start(), Tagway::run().start());
    for (name, backend) in [("shop", &shop), ("blog", &blog)] {
        let tags = service(&report, name)["native"][0]["tags"]
            .as_array()
            .unwrap();
        let tags: Vec<_> = tags.iter().filter_map(Value::as_str).collect();
        native.publish(name, backend, &tags).await;
    }
    assert_eq!(native.problems().await, [] as [Value; 0]);
    for (url, status) in [
        ("a.test/api/x?y=1", 200),
        ("b.test/api/x", 200),
        ("a.test/other", 404),
        ("x.y.c.test/blog/post", 200),
        ("c.test/blog/post", 404),
        ("c.test/private/x", 403),
        ("d.test/moved", 301),
    ] {
        let answer = async |tagway: &Tagway| {
            let reply = Reply::to(tagway.get(url)).await.unwrap();
            let location = reply.header("location").map(String::from);
            (
                reply.status,
                location,
                (status == 200).then_some(reply.body),
            )
        };
        let expected = answer(&foreign).await;
        assert_eq!(expected.0, status, "{url}");
        assert_eq!(answer(&native).await, expected, "{url}");
    }
}

#[tokio::test]
async fn without_a_catalog_it_says_why() {
    run_tagway(&["migrate"])
        .await
        .assert_failure(&["--consul", "--nomad"]);
    let closed = Port::reserve();
    let url = format!("http://{}", closed.address());
    run_tagway(&["migrate", "--consul", &url])
        .await
        .assert_failure(&["cannot read consul"]);
}

#[tokio::test]
async fn a_dialect_that_is_off_is_listed_once_while_it_has_tags() {
    let (consul, backend) = (Consul::start().await, Backend::start("app"));
    register(&consul, "shop", &backend, &SHOP).await;
    register(&consul, "hidden", &backend, &["traefik.enable=false"]).await;
    let tagway = Tagway::run()
        .consul(&consul)
        .config("h2c = false")
        .start()
        .await;
    let shop = "the traefik tags of shop are not read: add --tags traefik";
    wait_for_notices(&tagway, &[shop]).await;
    assert_eq!(tagway.read("/v1/services").await, json!([]));

    register(&consul, "cart", &backend, &["Traefik.enable=true"]).await;
    tagway.publish("old", &backend, &["urlprefix-/old"]).await;
    let fabio = "the fabio tags of old are not read: add --tags fabio";
    let both = shop.replace("shop", "cart and shop");
    wait_for_notices(&tagway, &[fabio, &both]).await;
    tagway.wait_for_log("the fabio tags").await;
    assert_eq!(tagway.process.log().matches("the traefik tags").count(), 1);

    consul.deregister("shop").await;
    consul.deregister("cart").await;
    wait_for_notices(&tagway, &[fabio]).await;
    tagway.replace_config("tags = 'fabio'");
    wait_for_notices(&tagway, &[]).await;
}

#[tokio::test]
async fn nomad_is_reported_on_and_noticed() {
    let nomad = Nomad::start().await;
    let job = Job::new("shop").tags(&SHOP);
    nomad.deploy(&job).await;
    let report = report(&["--nomad", &nomad.url()]).await;
    let shop = service(&report, "shop");
    assert_eq!(shop["routes"][0]["pools"][0]["serving"], 1, "{report:#}");
    assert_eq!(
        shop["native"][0]["tags"][0],
        "tagway.route=a.test/api strip=/api"
    );

    let tagway = Tagway::run().nomad(&nomad).start().await;
    let notice = "the traefik tags of shop are not read: add --tags traefik";
    wait_for_notices(&tagway, &[notice]).await;
    nomad.stop_job(&job).await;
    wait_for_notices(&tagway, &[]).await;
}

#[tokio::test]
async fn check_reads_the_dialects_that_are_on() {
    let check = async |tags: &[&str]| {
        let tags = tags.iter().flat_map(|tag| ["--tag", tag]);
        let args = ["check", "--tags", "fabio,traefik"].into_iter().chain(tags);
        run_tagway(&args.collect::<Vec<_>>()).await
    };
    assert!(check(&SHOP).await.success().contains("PathPrefix(`/api`)"));
    check(&["urlprefix-/x weight=abc"])
        .await
        .assert_failure(&["weight"]);
    let store = check(&[SHOP[0], SHOP[1], "traefik.tls.stores.default=x"]).await;
    assert!(store.success().starts_with("warning:"));
    assert!(check(&SHOP[..4]).await.success().contains("another job"));
    let off = run_tagway(&["check", "--tag", "urlprefix-/x"]).await;
    assert!(off.success().contains("add --tags fabio"));

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("input");
    let path = file.to_str().unwrap();
    let services = json!([{"Name": "shop", "Tags": SHOP}]);
    fs::write(
        &file,
        json!({"TaskGroups": [{"Services": services}]}).to_string(),
    )
    .unwrap();
    let on = run_tagway(&["check", "--tags", "traefik", "--job", path]).await;
    assert!(on.success().contains("no shutdown_delay"));
    let off = run_tagway(&["check", "--job", path]).await;
    assert!(!off.success().contains("no shutdown_delay"));

    let fixed = "tags = 'fabio'\n[[service]]\nname = 'old'\naddress = '127.0.0.1:1'\ntags = ['urlprefix-/x weight=abc']";
    fs::write(&file, fixed).unwrap();
    run_tagway(&["check", path])
        .await
        .assert_failure(&["old", "weight"]);
}
