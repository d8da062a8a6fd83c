//! Tests named tokens: who may read and write, and that a confined token stays in its services.

use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::events::Stream;
use crate::support::{Backend, Request, Signal, Tagway, client, eventually_eq};

const TOKENS: &str = "
[[token]]
name = 'shop-ci'
secret = 'shop-writer'
can = 'write'
services = ['Shop']

[[token]]
name = 'shop-wall'
secret = 'shop-reader'
can = 'read'
services = ['shop']
";

fn request(tagway: &Tagway, secret: &str, method: &str, path: &str) -> RequestBuilder {
    let method = Method::from_bytes(method.to_uppercase().as_bytes()).unwrap();
    let url = format!("http://{}{path}", tagway.admin_address());
    client().request(method, url).bearer_auth(secret)
}

async fn status(tagway: &Tagway, secret: &str, method: &str, path: &str) -> u16 {
    let reply = request(tagway, secret, method, path).reply().await;
    reply.status
}

/// Starts a proxy with `shop` and `bank`. Each has an instance of its own, and both have `both`.
async fn two_teams() -> (Tagway, [Backend; 3]) {
    let launch = Tagway::run().config(TOKENS);
    let tagway = launch.env("TAGWAY_ADMIN_TOKEN", "root").start().await;
    let backends = ["shop-1", "bank-1", "both"].map(Backend::start);
    for (service, own) in [("shop", &backends[0]), ("bank", &backends[1])] {
        let route = format!("tagway.route={service}.test");
        for backend in [own, &backends[2]] {
            tagway.publish(service, backend, &[&route, "blue"]).await;
        }
    }
    (tagway, backends)
}

#[tokio::test]
async fn a_confined_token_writes_to_its_own_services_and_no_other_by_any_route() {
    let (tagway, backends) = two_teams().await;
    let description = tagway.read("/openapi.json").await;
    let mut writes = 0;
    for (template, methods) in description["paths"].as_object().unwrap() {
        // The registry's instances have no node, so `node_drain` tries a confined token on nodes.
        // `acme::renew` tries one on certificates.
        if template.contains("{node}") || template.contains("{host}") {
            continue;
        }
        let methods = methods.as_object().unwrap().keys();
        for method in methods.filter(|method| *method != "get") {
            let path = |service: &str, id: &str| {
                let path = template.replace("{name}", service).replace("{id}", id);
                path.replace("{service}", service)
            };
            // The registry would remove the instance that it is given.
            let is_registry = template.contains("registry");
            let own = path("SHOP", if is_registry { "new" } else { "shop-1" });
            let foreign = path("bank", "bank-1");
            for (secret, path, is_refused) in [
                ("shop-writer", &own, false),
                ("shop-writer", &foreign, true),
                ("shop-writer", &format!("{foreign}?service=bank"), true),
                ("shop-reader", &own, true),
            ] {
                let status = status(&tagway, secret, method, path).await;
                assert_eq!(status == 403, is_refused, "{secret} {method} {path}");
            }
            writes += 1;
        }
    }
    assert!(writes >= 11, "{writes}");

    let [_, foreign, shared] = backends.each_ref().map(Backend::address);
    for (target, expected) in [
        (format!("{foreign}/drain"), 403),
        ("bank-1/drain?service=shop".into(), 404),
        ("bank-1/drain?service=bank&service=shop".into(), 400),
        ("nobody/drain".into(), 404),
        (format!("{shared}/drain?force=true"), 200),
        ("both/drain?force=true".into(), 200),
    ] {
        let path = format!("/v1/instances/{target}");
        let status = status(&tagway, "shop-writer", "PUT", &path).await;
        assert_eq!(status, expected, "{target}");
    }
    for (service, is_drained) in [("shop", true), ("bank", false)] {
        let path = format!("/v1/instances/both/drain?service={service}");
        assert_eq!(tagway.read(&path).await["drained"], is_drained);
    }
}

#[tokio::test]
async fn a_confined_token_that_reads_sees_only_its_services() {
    let (tagway, backends) = two_teams().await;
    let events = request(&tagway, "shop-reader", "GET", "/v1/events");
    let mut stream = Stream::from_request(events).await;
    let hello = stream.expect("hello", "/by", json!("shop-wall")).await;
    assert_eq!(hello["services"], json!(["shop"]));
    tagway
        .publish("bank", &backends[1], &["tagway.wieght=1"])
        .await;
    for service in ["bank", "shop"] {
        let colors = ["colors", service, "--live", "blue"];
        tagway.command(&colors).await.success();
    }
    stream.expect("policy", "/service", json!("shop")).await;
    stream.expect("write", "/by", json!("admin_token")).await;
    for name in ["write", "policy", "change", "problem"] {
        let shown: String = stream.all(name).map(Value::to_string).collect();
        assert!(!shown.contains("bank"), "{shown}");
    }
    for path in ["/v1/services", "/v1/routes", "/v1/problems", "/v1/history"] {
        for (secret, sees_bank) in [("shop-reader", false), ("shop-writer", true)] {
            let reply = request(&tagway, secret, "GET", path).reply().await;
            let body = reply.success().body;
            assert_eq!(body.contains("bank"), sees_bank, "{secret} {path}: {body}");
        }
    }
    for (path, expected) in [
        ("/v1/status", 200),
        ("/v1/services/shop", 200),
        ("/v1/services/bank", 403),
        ("/v1/instances/bank-1/drain", 403),
        ("/v1/explain?url=bank.test", 403),
    ] {
        let status = status(&tagway, "shop-reader", "GET", path).await;
        assert_eq!(status, expected, "{path}");
    }
}

#[tokio::test]
async fn a_secret_file_is_read_again_at_a_reload() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("ci.token");
    std::fs::write(&file, "first\r\n").unwrap();
    let reader = "[[token]]\nname = 'wall'\nsecret = 'reader'\ncan = 'read'\n";
    let writer = format!("[[token]]\nname = 'ci'\nsecret_file = {file:?}\ncan = 'write'\n");
    let launch = Tagway::run().config(&format!("{reader}{writer}"));
    let mut tagway = launch.env("TAGWAY_ADMIN_TOKEN", "root").start().await;
    let access = async |tagway: &Tagway, secret| {
        let read = status(tagway, secret, "GET", "/v1/status").await;
        [
            read,
            status(tagway, secret, "DELETE", "/v1/registry/a/b").await,
        ]
    };
    assert_eq!(access(&tagway, "").await, [401, 401]);
    assert_eq!(access(&tagway, "reader").await, [200, 403]);
    assert_eq!(access(&tagway, "first").await, [200, 404]);

    let mut stream = Stream::from_request(request(&tagway, "first", "GET", "/v1/events")).await;
    std::fs::write(&file, "second\n").unwrap();
    tagway.process.signal(Signal::SIGHUP);
    let old = async || access(&tagway, "first").await;
    eventually_eq("the old secret's access", old, [401, 401]).await;
    assert_eq!(access(&tagway, "second").await, [200, 404]);
    while stream.read().await {}
}
