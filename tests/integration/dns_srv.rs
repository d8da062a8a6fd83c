//! Instances from DNS SRV records, served by Knot and by Consul.

use std::net::SocketAddr;

use axum::Router;
use serde_json::Value;

use crate::support::{
    Backend, Consul, ConsulOptions, Knot, Load, Port, Service, Signal, Tagway, eventually,
    eventually_eq,
};

const ZONE: &str = "example.test";
const SHOP: &str = "_shop._tcp.example.test";

/// An SRV record of `service` that leads to `backend`, and the address of its target.
fn record(service: &str, priority: u16, weight: u16, backend: &Backend) -> String {
    let (host, address) = (backend.name(), backend.address());
    let (ip, port) = (address.ip(), address.port());
    format!("_{service}._tcp SRV {priority} {weight} {port} {host}\n{host} A {ip}\n")
}

/// The top of a config file.
fn settings(servers: &[SocketAddr]) -> String {
    let servers = Vec::from_iter(servers.iter().map(ToString::to_string));
    format!("dns_servers = {servers:?}\nupstream.slow_start = '0s'\n")
}

/// A table with a route for the host `NAME.test`.
fn table(name: &str, keys: &str) -> String {
    format!("[[service]]\nname = '{name}'\ntags = ['tagway.route={name}.test']\n{keys}\n")
}

fn srv_table(name: &str) -> String {
    table(name, &format!("srv = '_{name}._tcp.{ZONE}'"))
}

async fn knot(records: &str) -> Knot {
    Knot::start(Port::reserve(), &[(ZONE, records)], None).await
}

async fn source(tagway: &Tagway) -> Option<Value> {
    let status = tagway.read("/v1/status").await;
    let mut sources = status["sources"].as_array().unwrap().iter();
    sources.find(|source| source["name"] == "srv").cloned()
}

async fn wait_for_no_problems(tagway: &Tagway) {
    let problems = async || tagway.problems().await;
    eventually_eq("the problems", problems, Vec::<Value>::new()).await;
}

#[tokio::test]
async fn the_lowest_priority_that_works_shares_the_traffic_by_weight() {
    let ports = [Port::reserve(), Port::reserve()];
    let start = |at: usize, name: &str| Backend::on(ports[at].address(), name, Router::new());
    let (heavy, light) = (start(0, "heavy"), start(1, "light"));
    let [spare_a, spare_b, last] = ["spare-a", "spare-b", "last"].map(Backend::start);
    let records = [
        record("shop", 10, 65535, &heavy),
        record("shop", 10, 21845, &light),
        record("shop", 20, 0, &spare_a),
        record("shop", 20, 0, &spare_b),
        record("shop", 30, 100, &last),
        record("zero", 0, 0, &spare_a),
        record("zero", 0, 1, &spare_b),
    ];
    let knot = knot(&records.concat()).await;
    let config = settings(&[knot.address()])
        + &table("shop", "srv = ' _Shop._TCP.Example.Test. '")
        + &table(
            "checked",
            &format!("srv = '{SHOP}'\nchecks = [{{ http = '/', interval = '100ms' }}]"),
        )
        + &srv_table("zero");
    let tagway = Tagway::run().config(&config).start().await;
    assert_eq!(source(&tagway).await.unwrap()["healthy"], true);

    let tally = Load::sample(tagway.get("shop.test"), 400).await;
    assert_eq!(tally.backends(), ["heavy", "light"]);
    tally.assert_share("heavy", 75.0);
    let tally = Load::sample(tagway.get("zero.test"), 400).await;
    tally.assert_share("spare-a", 1.0);

    drop((heavy, light));
    let tally = Load::sample(tagway.get("shop.test"), 400).await;
    assert_eq!(tally.backends(), ["spare-a", "spare-b"]);
    tally.assert_share("spare-a", 50.0);
    let failing = async || {
        let instances = tagway.instances("checked").await.into_iter();
        let failing = instances.filter(|it| it["health"] == "critical");
        Vec::from_iter(failing.map(|it| it["priority"].as_u64().unwrap()))
    };
    eventually_eq("the priorities that fail", failing, vec![10_u64, 10]).await;
    assert!(tagway.answerer("checked.test").await.starts_with("spare"));

    let _light = start(1, "light");
    for url in ["shop.test", "checked.test"] {
        tagway.wait_for_answerer(url, "light").await;
        let tally = Load::sample(tagway.get(url), 50).await;
        assert_eq!(tally.backends(), ["light"]);
    }
}

#[tokio::test]
async fn records_are_followed_as_they_change_and_vanish() {
    let [a, b] = ["a", "b"].map(Backend::start);
    let mut knot = knot(&record("shop", 0, 1, &a)).await;
    let keys = format!("srv = '{SHOP}'\nchecks = [{{ tcp = true }}]");
    let config = settings(&[knot.address()]) + &table("shop", &keys);
    let tagway = Tagway::run().config(&config).start().await;
    let load = Load::start(tagway.get("shop.test"));
    load.reaches("a").await;

    // The only good target is an alias, and is listed twice.
    let port = b.address().port();
    let srv = format!(
        "_shop._tcp SRV 5 1 {port} b\n_shop._tcp SRV 9 1 {port} B\n\
         _shop._tcp SRV 0 1 0 ns\n_shop._tcp SRV 0 1 80 missing\n"
    );
    knot.replace_zone(ZONE, &format!("{srv}b CNAME ns")).await;
    load.reaches("b").await;
    tagway.wait_for_problem(&["bad-instance", ":0"]).await;
    let unresolved = ["unresolved-host", "missing.example.test", "no traffic"];
    tagway.wait_for_problem(&unresolved).await;
    let instances = tagway.instances("shop").await;
    assert_eq!(instances.len(), 2);
    assert_eq!(instances[0]["id"], format!("shop-b.{ZONE}:{port}"));
    assert_eq!(instances[0]["priority"], 5);

    knot.replace_zone(ZONE, &srv).await;
    let kept = ["unresolved-host", "b.example.test", "still used"];
    tagway.wait_for_problem(&kept).await;
    load.reaches("b").await;

    knot.replace_zone(ZONE, "").await;
    tagway.wait_for_problem(&["srv-empty", "NXDOMAIN"]).await;
    tagway.wait_for_problem(&["instance-held"]).await;
    load.reaches("b").await;

    // A failing server does not end the hold.
    knot.process.signal(Signal::SIGSTOP);
    tagway.wait_for_problem(&["srv-unreadable"]).await;
    assert_eq!(tagway.answerer("shop.test").await, "b");
    knot.process.signal(Signal::SIGCONT);

    // An answer with records ends the hold.
    knot.replace_zone(ZONE, &record("shop", 0, 1, &a)).await;
    wait_for_no_problems(&tagway).await;
    tagway.wait_for_instances("shop", 1).await;
    load.reaches("a").await;

    knot.replace_zone(ZONE, "_shop._tcp SRV 0 1 0 ns").await;
    tagway.wait_for_problem(&["none of its records"]).await;
    load.reaches("a").await;
    load.finish().await.assert_no_failures();

    knot.replace_zone(ZONE, "_shop._tcp SRV 0 0 0 .").await;
    tagway.wait_for_problem(&["srv-empty", "only"]).await;
    tagway.wait_for_instances("shop", 0).await;
}

#[tokio::test]
async fn the_ttl_of_an_address_counts_and_ipv6_is_reached() {
    let a = Backend::start("a");
    let port = a.address().port();
    let _b = Backend::on(([127, 0, 0, 2], port).into(), "b", Router::new());
    let srv = format!("_shop._tcp 3600 SRV 0 1 {port} host\n");
    let mut knot = knot(&format!("{srv}host 0 A 127.0.0.1")).await;
    let config = settings(&[knot.address()]) + &srv_table("shop");
    let tagway = Tagway::run().config(&config).start().await;
    assert_eq!(tagway.answerer("shop.test").await, "a");
    let moved = format!("{srv}host 0 AAAA ::ffff:127.0.0.2");
    knot.replace_zone(ZONE, &moved).await;
    tagway.wait_for_answerer("shop.test", "b").await;
}

#[tokio::test]
async fn large_answers_come_whole_up_to_the_limit() {
    let records = |count: u16| -> String {
        let record = |n| format!("_shop._tcp SRV 0 1 {} h{n}\nh{n} A 127.0.0.1\n", 2000 + n);
        (0..count).map(record).collect()
    };
    let mut knot = knot(&records(200)).await;
    let config = settings(&[knot.address()]) + &srv_table("shop");
    let tagway = Tagway::run().config(&config).start().await;
    let serving = async || {
        let instances = tagway.instances("shop").await;
        instances.iter().filter(|it| it["serving"] == true).count()
    };
    eventually_eq("the instances that serve", serving, 200).await;

    knot.replace_zone(ZONE, &records(1001)).await;
    let words = ["srv-unreadable", "1001 records", "limit is 1000"];
    tagway.wait_for_problem(&words).await;
    assert_eq!(serving().await, 200);
}

#[tokio::test]
async fn a_failing_server_costs_no_instance_even_across_a_restart() {
    let a = Backend::start("a");
    let mut good = knot(&record("shop", 0, 1, &a)).await;
    let refusing = Knot::start(Port::reserve(), &[("other.test", "")], None).await;
    let silent = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let servers = [
        silent.local_addr().unwrap(),
        refusing.address(),
        good.address(),
    ];
    let own_server = format!("srv = '{SHOP}'\ndns_servers = '{}'", refusing.address());
    let config = settings(&servers) + &srv_table("shop") + &table("cart", &own_server);
    let mut tagway = Tagway::run().config(&config).start().await;
    assert_eq!(tagway.answerer("shop.test").await, "a");
    let refused = ["srv-unreadable", "cart", SHOP, "REFUSED"];
    tagway.wait_for_problem(&refused).await;

    let config = settings(&[good.address()]) + &srv_table("shop");
    tagway.replace_config(&config);
    wait_for_no_problems(&tagway).await;
    let file = tagway.state_dir().join("catalog-srv.json");
    let is_saved = async || std::fs::read_to_string(&file).is_ok_and(|it| it.contains(SHOP));
    eventually("the catalog to be saved", is_saved).await;

    good.process.signal(Signal::SIGSTOP);
    let silence = ["srv-unreadable", SHOP, "does not answer", "still used"];
    tagway.wait_for_problem(&silence).await;
    let up = "tagway_source_up{source=\"srv\"}";
    eventually_eq(up, async || tagway.series(up).await, Some(0.0)).await;
    assert_eq!(tagway.answerer("shop.test").await, "a");

    // The saved instances take the tags that the config has now.
    tagway.process.kill();
    tagway.replace_config(&config.replace("route=shop.test", "route=store.test"));
    tagway.restart().await;
    assert_eq!(tagway.answerer("store.test").await, "a");
    assert_eq!(tagway.answerer("shop.test").await, "404");
    tagway.wait_for_problem(&silence).await;

    good.process.signal(Signal::SIGCONT);
    wait_for_no_problems(&tagway).await;
    eventually_eq(up, async || tagway.series(up).await, Some(1.0)).await;
}

#[tokio::test]
async fn a_reload_adds_changes_and_removes_a_name_with_no_lost_request() {
    let [fixed, a, b] = ["fixed", "a", "b"].map(Backend::start);
    let knot = knot(&(record("shop", 0, 1, &a) + &record("next", 0, 1, &b))).await;
    let config = |keys: &str| settings(&[knot.address()]) + &table("shop", keys);
    let address = format!("address = '{}'", fixed.address());
    let tagway = Tagway::run().config(&config(&address)).start().await;
    assert_eq!(source(&tagway).await, None);

    let load = Load::start(tagway.get("shop.test"));
    let first = format!("srv = '{SHOP}'");
    let next = format!("srv = '_next._tcp.{ZONE}'\nchecks = [{{ http = '/' }}]");
    for _ in 0..2 {
        for (keys, answerer) in [(&first, "a"), (&next, "b"), (&address, "fixed")] {
            tagway.replace_config(&config(keys));
            load.reaches(answerer).await;
            let is_listed = async || source(&tagway).await.is_some();
            eventually_eq("the source", is_listed, answerer != "fixed").await;
        }
    }
    load.finish().await.assert_no_failures();
}

#[tokio::test]
async fn colors_and_drains_apply_to_the_instances() {
    let [a, b, c] = ["a", "b", "c"].map(Backend::start);
    let records =
        record("blue", 0, 1, &a) + &record("green", 0, 1, &b) + &record("green", 1, 1, &c);
    let knot = knot(&(records + &record("yellow", 0, 1, &a))).await;
    let colored = |color: &str| {
        let table = table("shop", &format!("srv = '_{color}._tcp.{ZONE}'"));
        table.replace("tags = [", &format!("tags = ['{color}', "))
    };
    let config = settings(&[knot.address()]) + &colored("blue") + &colored("green");
    let tagway = Tagway::run().config(&config).start().await;
    let split = tagway.command(&["split", "shop", "green=100"]).await;
    split.success();
    assert_eq!(tagway.answerer("shop.test").await, "b");
    let id = format!("shop-b.{ZONE}:{}", b.address().port());
    tagway.command(&["drain", &id]).await.success();
    assert_eq!(tagway.answerer("shop.test").await, "c");

    tagway.replace_config(&(config + &colored("yellow")));
    tagway.wait_for_problem(&["bad-instance", "own `id`"]).await;
}

/// Over UDP, Consul gives only some of these records, and does not say so.
#[tokio::test]
async fn every_instance_is_read_from_consuls_dns() {
    let port = Port::reserve();
    let consul = Consul::start_with(ConsulOptions {
        dns_port: Some(port.number()),
        ..ConsulOptions::default()
    })
    .await;
    let backends = Vec::from_iter((0..40).map(|n| Backend::start(&format!("shop-{n}"))));
    for backend in &backends {
        consul.register(&Service::on("shop", backend)).await;
    }
    let config = settings(&[port.address()]) + &table("shop", "srv = 'shop.service.consul'");
    let tagway = Tagway::run().config(&config).start().await;
    tagway.wait_for_instances("shop", 40).await;
    assert!(tagway.answerer("shop.test").await.starts_with("shop-"));
    consul.deregister("shop-0").await;
    tagway.wait_for_instances("shop", 39).await;
}

#[tokio::test]
async fn a_bad_table_is_refused_with_its_cause() {
    for (keys, cause) in [
        ("", "exactly one of `address`, `url` and `srv`"),
        ("srv = 'a.test'\naddress = '127.0.0.1:80'", "exactly one"),
        ("srv = 'a.test:80'", "not a DNS name"),
        ("srv = '.'", "not a DNS name"),
        ("srv = 'a.test'\ndns_servers = ['ns.test']", "IP or IP:PORT"),
        ("address = '127.0.0.1:80'\ndns_servers = '::1'", "only"),
    ] {
        let outcome = Tagway::run().config(&table("shop", keys)).outcome().await;
        outcome.assert_failure(&[cause]);
    }
}
