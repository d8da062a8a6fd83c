//! Tests Fabio's tags and route commands, from a real Consul.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

const KEY: &str = "fabio/config";

async fn start(consul: &Consul) -> Tagway {
    let launch = Tagway::run().consul(consul).config("");
    launch.args(&["--tags", "fabio"]).start().await
}

/// A service with one healthy instance, both called `name`.
async fn serve(consul: &Consul, name: &str, tags: &[&str]) -> Backend {
    let backend = Backend::start(name);
    let service = Service::on(name, &backend).tags(tags).check("passing");
    consul.register(&service).await;
    backend
}

/// Each service's whole percentage of a route, if it has any.
async fn shares(tagway: &Tagway, source: &str) -> Value {
    let routes = tagway.read("/v1/routes").await;
    let route = routes
        .as_array()
        .unwrap()
        .iter()
        .filter(|route| route["route"] == source);
    let mut shares = json!({});
    for pool in route.flat_map(|route| route["pools"].as_array().unwrap()) {
        let percent = pool["percent"].as_f64().unwrap().round() as u64;
        if percent > 0 {
            let share = &mut shares[pool["service"].as_str().unwrap()];
            *share = (share.as_u64().unwrap_or(0) + percent).into();
        }
    }
    shares
}

#[tokio::test]
async fn requests_are_matched_edited_redirected_and_guarded() {
    let consul = Consul::start().await;
    let mut backends = Vec::new();
    for (name, tag) in [
        ("any", "/"),
        ("foo", "/foo strip=/fo prepend=/in host=dst"),
        ("exact", "X.a.com"),
        ("wild", "*.a.com/w"),
        ("port", "x.a.com:9999/"),
        ("dc", "$DC.b.com/"),
        ("secure", "s.com/"),
        ("to-tls", "s.com:80/ redirect=301,https://s.com$path"),
        ("moved", "/old strip=/old redirect=302,http://new.com/$path"),
        (
            "bare",
            "/was strip=/was redirect=302,http://new.com/is$path",
        ),
        ("loop", "l.com/ redirect=302,http://l.com/here"),
        ("local", "/local allow=ip:127.0.0.0/8"),
        ("both", "/both allow=ip:127.0.0.1 deny=ip:::2"),
        ("auth", "/auth auth=nobody"),
        ("typo", "/typo weight=abc"),
        ("named", "/named register=edge"),
    ] {
        backends.push(serve(&consul, name, &[&format!("urlprefix-{tag}")]).await);
    }
    let tagway = start(&consul).await;
    for (url, expected) in [
        ("/foobar", "foo"),
        ("x.a.com/w", "exact"),
        ("x.a.com:80/foo", "exact"),
        ("x.a.com:9999/", "port"),
        ("x.a.com:1234/", "any"),
        ("y.z.a.com/w", "wild"),
        ("y.a.com/foo", "foo"),
        ("a.com/w", "any"),
        ("dc1.b.com/", "dc"),
        ("l.com/there", "302"),
        ("l.com/here", "any"),
        ("/local", "local"),
        ("/both", "503"),
        ("/auth", "503"),
        ("/typo", "any"),
        ("/named", "named"),
    ] {
        assert_eq!(tagway.answerer(url).await, expected, "{url}");
    }
    let echo = tagway.get("/foobar?q").reply().await.json();
    assert_eq!(echo["target"], "/in/obar?q");
    assert_eq!(echo["headers"]["x-forwarded-prefix"], "/fo");
    assert_eq!(echo["headers"]["host"], backends[1].address().to_string());
    let forged = tagway.get("/").header("forwarded", "for=192.0.2.1");
    assert_eq!(
        forged.reply().await.json()["headers"]["forwarded"],
        "for=127.0.0.1; proto=http; httpproto=http/1.1"
    );
    for (url, location) in [
        ("s.com/x?q", "https://s.com/x?q"),
        ("/old/x", "http://new.com/x"),
        ("/old", "http://new.com/"),
        ("/was", "http://new.com/is"),
        ("/was?q", "http://new.com/is?q"),
        ("/was/", "http://new.com/is/"),
    ] {
        let reply = tagway.get(url).reply().await;
        assert_eq!(reply.header("location"), Some(location));
    }
    let relayed = tagway.get("/local").header("x-forwarded-for", "192.0.2.1");
    assert_eq!(relayed.reply().await.answerer(), "403");
    for words in [["bad-tag", "not both"], ["unsupported-tag", "register="]] {
        tagway.wait_for_problem(&words).await;
    }
}

#[tokio::test]
async fn weights_follow_fabios_arithmetic() {
    let consul = Consul::start().await;
    let mut backends = Vec::new();
    for name in ["new-1", "new-2", "new-3"] {
        let backend = Backend::start(name);
        let service = Service::on("new", &backend).check("passing");
        consul
            .register(&service.tags(&["urlprefix-/a weight=0.1", "canary"]))
            .await;
        backends.push(backend);
    }
    let one = ["/a", "/b weight=0.1", "/c weight=5", "/d weight=0"];
    for (name, tags) in [("one", one), ("two", ["/a", "/b weight=0.3", "/c", "/d"])] {
        let tags = tags.map(|tag| format!("urlprefix-{tag}"));
        backends.push(serve(&consul, name, &tags.each_ref().map(String::as_str)).await);
    }
    let tagway = start(&consul).await;
    for (source, expected) in [
        ("/a", json!({"new": 30, "one": 35, "two": 35})),
        ("/b", json!({"one": 25, "two": 75})),
        ("/c", json!({"one": 100})),
        ("/d", json!({"one": 50, "two": 50})),
    ] {
        assert_eq!(shares(&tagway, source).await, expected, "{source}");
    }
    let mut to_one = 0;
    for _ in 0..400 {
        to_one += usize::from(tagway.answerer("/b").await == "one");
    }
    assert!((50..150).contains(&to_one), "{to_one}");

    let commands = "route weight new /a weight 0.1 tags \"canary\"\n\
                    route weight /d weight 1 tags \"green\"";
    consul.kv_put(KEY, commands).await;
    let expected = json!({"new": 10, "one": 45, "two": 45});
    eventually_eq("the shares", async || shares(&tagway, "/a").await, expected).await;
    assert_eq!(shares(&tagway, "/d").await, json!({"one": 50, "two": 50}));
}

#[tokio::test]
async fn one_passing_check_of_its_own_is_needed_and_enough() {
    let consul = Consul::start().await;
    let (bare, twice) = (Backend::start("bare"), Backend::start("twice"));
    consul
        .register(&Service::on("bare", &bare).tags(&["urlprefix-/bare"]))
        .await;
    let service = Service::on("twice", &twice).tags(&["urlprefix-/twice"]);
    consul.register(&service.check("passing")).await;
    for (name, service) in [("second", "twice"), ("disk", "")] {
        let check = json!({"Name": name, "ServiceID": service, "TTL": "1h", "Status": "critical"});
        consul
            .put("/v1/agent/check/register", &check)
            .await
            .success();
    }
    let _spare = serve(&consul, "spare", &["urlprefix-/twice weight=0.5"]).await;
    let tagway = start(&consul).await;
    assert_eq!(tagway.answerer("/bare").await, "404");
    tagway.wait_for_problem(&["no-check", "bare"]).await;

    let wait_for = async |expected| {
        eventually_eq(
            "the shares",
            async || shares(&tagway, "/twice").await,
            expected,
        )
        .await;
    };
    let (both, spare) = (json!({"twice": 50, "spare": 50}), json!({"spare": 100}));
    wait_for(both.clone()).await;
    // The instance's overall health is critical throughout.
    consul.set_check("twice", "warning").await;
    wait_for(spare.clone()).await;
    tagway.replace_config("[fabio]\ncheck_status = 'warning'");
    wait_for(both.clone()).await;
    tagway.replace_config("[fabio]\ncheck_status = 'warning'\nall_checks = true");
    wait_for(spare.clone()).await;
    tagway.replace_config("merge_slashes = false");
    consul.set_check("twice", "passing").await;
    wait_for(both).await;
    let maintenance = "/v1/agent/service/maintenance/twice?enable=true";
    consul.put(maintenance, &Value::Null).await.success();
    wait_for(spare).await;
}

#[tokio::test]
async fn a_port_route_carries_whole_connections() {
    let (consul, port) = (Consul::start().await, Port::reserve());
    let tag = format!("urlprefix-:{} proto=tcp", port.number());
    let _db = serve(&consul, "db", &[&tag]).await;
    let args = [
        "--tags",
        "fabio",
        "--listen-tcp",
        &port.address().to_string(),
    ];
    let _tagway = Tagway::run().consul(&consul).args(&args).start().await;
    let request = "GET / HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n";
    assert_eq!(
        Reply::to_raw(port.address(), request).await.answerer(),
        "db"
    );
}

#[tokio::test]
async fn commands_apply_live_and_a_bad_line_spoils_nothing_else() {
    let consul = Consul::start().await;
    let _shop = serve(&consul, "shop", &["urlprefix-/", "urlprefix-/shop"]).await;
    let (tagway, outside) = (start(&consul).await, Backend::start("outside"));
    let url = format!("http://localhost:{}/", outside.address().port());
    let commands = format!(
        "route del shop /shop\r\nroute ad x\r\nroute add outside /shop {url}\r\n\
         route add old /old https://$host/new opts \"redirect=301\"\r\n\
         route add admin /admin {url} opts \"auth=ann:hunter2\r\n"
    );
    consul.kv_put("fabio/config/a", &commands).await;
    tagway.wait_for_answerer("/shop", "outside").await;
    assert_eq!(shares(&tagway, "/shop").await, json!({"outside": 100}));
    assert_eq!(tagway.answerer("/old").await, "301");
    assert_eq!(tagway.answerer("/admin").await, "503");
    for line in ["fabio/config/a line 2", "fabio/config/a line 5"] {
        tagway.wait_for_problem(&["bad-command", line]).await;
    }
    let problems = tagway.problems().await;
    assert_eq!(problems.len(), 2, "{problems:?}");
    assert!(!format!("{problems:?}").contains("hunter2"));

    consul.kv_put("fabio/config/b", "route del outside").await;
    tagway.wait_for_instances("outside", 1).await;
    tagway.wait_for_answerer("/shop", "shop").await;
    consul.kv_delete("fabio/config/a").await;
    eventually("no problems", async || tagway.problems().await.is_empty()).await;

    consul
        .kv_put("other", &format!("route add moved /moved {url}"))
        .await;
    tagway.replace_config("[fabio]\nkv_path = '/other'");
    tagway.wait_for_answerer("/moved", "outside").await;
}

#[tokio::test]
async fn a_route_that_an_operator_removes_goes_at_once() {
    let consul = Consul::start().await;
    let _shop = serve(&consul, "shop", &["urlprefix-/"]).await;
    let (tagway, outside) = (start(&consul).await, Backend::start("outside"));
    let address = outside.address();
    let commands = format!(
        "route add pause /cart http://status.test/ opts \"redirect=302\"\n\
         route add temp /api http://{address}/"
    );
    consul.kv_put(KEY, &commands).await;
    tagway.replace_config(&format!(
        "[fabio]\nroutes = 'route add inline /inline http://{address}/'\n\
         [[service]]\nname = 'fixed'\naddress = '{address}'\ntags = ['urlprefix-/fixed']"
    ));
    for url in ["/api", "/inline", "/fixed"] {
        tagway.wait_for_answerer(url, "outside").await;
    }
    assert_eq!(tagway.answerer("/cart").await, "302");

    consul.kv_put(KEY, "").await;
    tagway.replace_config("merge_slashes = false");
    for url in ["/api", "/cart", "/inline", "/fixed"] {
        let is_back = async || {
            let answerer = tagway.answerer(url).await;
            assert_ne!(answerer, "503", "{url}");
            answerer == "shop"
        };
        eventually("the broader route to serve", is_back).await;
    }
}

#[tokio::test]
async fn a_canary_gets_the_share_of_the_nearest_setting_in_every_dialect() {
    let backend = Backend::start("app");
    let traefik = "'traefik.enable=true', 'traefik.http.routers.NAME.rule=Host(`NAME.test`)'";
    let fabio = "'urlprefix-NAME.test/'";
    let tagged = |tags: &str| format!("{tags}, 'tagway.canary=20'");
    // Each service's tags, its canary's, and the canary's share with no `canary_percent`, with 5
    // and with 0.
    let cases = [
        (fabio, fabio.to_owned(), [50, 5, 0]),
        (traefik, traefik.to_owned(), [50, 5, 0]),
        (fabio, tagged(fabio), [20; 3]),
        (traefik, tagged(traefik), [20; 3]),
        (fabio, "'urlprefix-NAME.test/ weight=0.3'".into(), [30; 3]),
    ];
    let mut services = String::new();
    for (number, (stable, canary, _)) in cases.iter().enumerate() {
        for (id, tags) in [
            ("a", stable.to_string()),
            ("b", format!("{canary}, 'canary'")),
        ] {
            let address = backend.address();
            let table = format!(
                "[[service]]\nname = 'NAME'\nid = '{id}'\naddress = '{address}'\ntags = [{tags}]\n"
            );
            services += &table.replace("NAME", &format!("s{number}"));
        }
    }
    let launch = Tagway::run().config(&services);
    let tagway = launch.args(&["--tags", "fabio,traefik"]).start().await;
    let settings = ["", "canary_percent = 5", "canary_percent = 0"];
    for (column, setting) in settings.into_iter().enumerate() {
        tagway.replace_config(&format!("{setting}\n{services}"));
        for (number, (.., expected)) in cases.iter().enumerate() {
            let service = format!("s{number}");
            let share = async || {
                let routes = tagway.read("/v1/routes").await;
                let routes = routes.as_array().unwrap().iter();
                let mut pools = routes.flat_map(|route| route["pools"].as_array().unwrap());
                let canary = pools.find(|it| it["service"] == service && it["name"] == "canary");
                canary.map_or(0, |it| it["percent"].as_f64().unwrap().round() as u64)
            };
            eventually_eq(
                &format!("{service} with {setting:?}"),
                share,
                expected[column],
            )
            .await;
        }
    }
}

#[tokio::test]
async fn commands_outlast_a_restart_with_consul_down_and_then_empty() {
    let mut consul = Consul::start().await;
    let _shop = serve(&consul, "shop", &["urlprefix-/shop", "urlprefix-/gone"]).await;
    let outside = Backend::start("outside");
    let commands = format!(
        "route del shop /gone\nroute add out /out http://{}",
        outside.address()
    );
    consul.kv_put(KEY, &commands).await;
    let mut tagway = start(&consul).await;
    let assert_served = async |tagway: &Tagway| {
        for (url, expected) in [("/gone", "404"), ("/shop", "shop"), ("/out", "outside")] {
            assert_eq!(tagway.answerer(url).await, expected, "{url}");
        }
    };
    assert_served(&tagway).await;
    let file = tagway.state_dir().join("catalog-consul.json");
    let saved = async || fs::read_to_string(&file).is_ok_and(|text| text.contains("route del"));
    eventually("the commands to be saved", saved).await;
    tagway.process.kill();
    consul.stop();
    tagway.restart().await;
    assert_served(&tagway).await;

    consul.restart().await;
    tagway.wait_for_problem(&["commands-held", KEY]).await;
    assert_served(&tagway).await;
    consul.kv_put(KEY, "").await;
    tagway.wait_for_answerer("/gone", "shop").await;
}

#[tokio::test]
async fn commands_that_the_token_may_not_read_are_a_problem_and_stop_nothing() {
    let consul = Consul::start_with(ConsulOptions {
        acl: true,
        ..ConsulOptions::default()
    })
    .await;
    let _shop = serve(&consul, "shop", &["urlprefix-/shop"]).await;
    consul.kv_put(KEY, "route del shop").await;
    let shipped = include_str!("../../../deploy/acl/consul-read.hcl");
    for (rules, expected) in [(&*shipped.replace(KEY, "other"), "shop"), (shipped, "404")] {
        let launch = Tagway::run().consul(&consul).args(&["--tags", "fabio"]);
        let token = consul.token(rules).await;
        let tagway = launch.env("CONSUL_HTTP_TOKEN", &token).start().await;
        assert_eq!(tagway.answerer("/shop").await, expected);
        let problems = format!("{:?}", tagway.problems().await);
        assert_eq!(problems.contains("commands-denied"), expected == "shop");
    }
}
