//! Tests that the simulation's model of Consul responds as a real agent does.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::models::consul::{Consul as Model, Rights, Settings};
use super::transcript::{Server, Transcript, project};
use crate::support::{Consul, ConsulOptions, eventually};

const PAIR: &[&str] = &["/Key", "/Value", "/Flags"];
const NAMES: &[&str] = &[""];
const SERVICES: &[&str] = &["/shop", "/cart"];
const CHECK: &[&str] = &[
    "/Node",
    "/CheckID",
    "/Status",
    "/ServiceName",
    "/ServiceTags",
];
const ENTRY: &[&str] = &[
    "/Node/Node",
    "/Node/Address",
    "/Node/Datacenter",
    "/Service/ID",
    "/Service/Service",
    "/Service/Tags",
    "/Service/Address",
    "/Service/Port",
    "/Service/Weights",
    "/Checks/0/CheckID",
    "/Checks/0/Status",
    "/Checks/0/Output",
    "/Checks/0/ServiceName",
];

fn model(settings: Settings) -> (Arc<Model>, Transcript) {
    let model = Arc::new(Model::new(settings));
    model.set_token("root", Some(Rights::ALL));
    let transcript = Transcript::new(Server::ConsulModel(model.clone()), "root");
    (model, transcript)
}

async fn real(options: ConsulOptions) -> (Consul, Transcript) {
    let consul = Consul::start_with(options).await;
    // The agent's first sync moves the catalog's indexes, at a time of its own choosing.
    let has_synced = async || consul.log().contains("Synced node info");
    eventually("the agent to sync", has_synced).await;
    let transcript = Transcript::new(Server::Real(consul.url()), "");
    (consul, transcript)
}

async fn compare(script: impl AsyncFn(&mut Transcript)) {
    let (_model, mut modelled) = model(Settings::default());
    let (_consul, mut real) = real(ConsulOptions::default()).await;
    tokio::join!(script(&mut modelled), script(&mut real));
    modelled.assert_matches(&real);
}

async fn put(consul: &Transcript, path: &str, body: Value) -> Value {
    let answer = consul.send(Method::PUT, path, &body).await;
    assert_eq!(answer.status, 200, "{path}: {}", answer.text);
    answer.json
}

async fn delete(consul: &Transcript, key: &str) {
    let path = format!("kv/{key}");
    consul.send(Method::DELETE, &path, &Value::Null).await;
}

/// An `id` such as `shop-1` names its service.
async fn register(consul: &Transcript, id: &str, tag: &str, status: Option<&str>) {
    let service = id.split('-').next();
    let mut body = json!({
        "Node": "n1",
        "Address": "127.0.0.1",
        "Service": {"ID": id, "Service": service, "Tags": [tag], "Port": 80},
    });
    if let Some(status) = status {
        let check = format!("service:{id}");
        body["Check"] = json!({"CheckID": check, "Name": id, "ServiceID": id, "Status": status});
    }
    put(consul, "catalog/register", body).await;
}

async fn deregister(consul: &Transcript, id: &str) {
    let body = json!({"Node": "n1", "ServiceID": id});
    put(consul, "catalog/deregister", body).await;
}

/// Each operation is a verb, a key, and an index or a session.
async fn transact(consul: &mut Transcript, operations: &[(&str, &str, Value)]) {
    let encode = |(verb, key, condition): &(&str, &str, Value)| {
        let field = if condition.is_string() {
            "Session"
        } else {
            "Index"
        };
        let value = BASE64_STANDARD.encode(verb);
        json!({"KV": {"Verb": verb, "Key": key, "Value": value, "Flags": 7, field: condition}})
    };
    let body = Value::from_iter(operations.iter().map(encode));
    let answer = consul.send(Method::PUT, "txn", &body).await;
    let results = project(&answer.json["Results"], &["/KV/Key", "/KV/Value"]);
    let (status, is_denied) = (answer.status, answer.text.contains("Permission denied"));
    let step = Vec::from_iter(operations.iter().take(3).map(|it| (it.0, it.1)));
    consul.note(
        format_args!("{step:?}"),
        format_args!("{status} {results}, denied: {is_denied}"),
    );
}

async fn read_keys(consul: &mut Transcript) {
    for path in [
        "kv/p/?recurse",
        "kv/empty/?recurse",
        "kv/p/a/x",
        "kv/missing",
        "kv/?recurse",
    ] {
        consul.read(path, PAIR).await;
    }
    for path in [
        "kv/p/?keys",
        "kv/p/?keys&separator=/",
        "kv/?keys&separator=/",
    ] {
        consul.read(path, NAMES).await;
    }
}

async fn read_catalog(consul: &mut Transcript) {
    consul.read("catalog/services", SERVICES).await;
    for path in ["health/service/shop", "health/service/CART?leader"] {
        consul.read(path, ENTRY).await;
    }
    let fields = ["/Node", "/ServiceID"];
    consul.read("catalog/service/shop?stale", &fields).await;
}

#[tokio::test]
async fn keys_and_their_indexes() {
    compare(async |consul| {
        read_keys(consul).await;
        for (key, value) in [("p/a/x", "1"), ("p/b", ""), ("p/a/x", "1"), ("other", "2")] {
            put(consul, &format!("kv/{key}"), json!(value)).await;
            read_keys(consul).await;
        }
        for key in ["p/b", "p/never", "other", "p/a/x"] {
            delete(consul, key).await;
            read_keys(consul).await;
        }
        put(consul, "kv/p/a/x", json!("1")).await;
        let paths = ["kv/p/?recurse", "kv/p/a/x", "kv/?keys&separator=/"];
        for (key, value) in [("p/a/x", "2"), ("p/a/x", "2"), ("p/b", "1"), ("other", "1")] {
            let path = format!("kv/{key}");
            let change = async |consul: &Transcript| drop(put(consul, &path, json!(value)).await);
            consul.watch(&path, &paths, change).await;
        }
        let change = async |consul: &Transcript| delete(consul, "p/b").await;
        consul.watch("a deletion", &paths, change).await;
    })
    .await;
}

#[tokio::test]
async fn transactions() {
    compare(async |consul| {
        let (zero, wrong) = (|| json!(0), || json!(999));
        transact(consul, &[("get-tree", "p/", zero())]).await;
        transact(consul, &[("cas", "p/a/x", zero()), ("set", "p/b", zero())]).await;
        let pairs = consul.read("kv/p/?recurse", PAIR).await.json;
        let index = || pairs[0]["ModifyIndex"].clone();
        consul.note("one index", pairs[1]["ModifyIndex"] == index());
        for operations in [
            &[("get-tree", "p/", zero())][..],
            &[("get", "p/missing", zero())],
            &[("cas", "p/b", zero())],
            &[("cas", "p/missing", wrong())],
            &[("set", "p/c", zero()), ("check-index", "p/b", wrong())],
            &[
                ("check-index", "p/b", index()),
                ("check-not-exists", "p/c", zero()),
            ],
            &[("check-index", "p/missing", index())],
            &[("check-not-exists", "p/b", zero())],
            &[("delete-cas", "p/b", wrong())],
            &[("delete-cas", "p/missing", wrong())],
            &[("delete-cas", "p/b", index()), ("cas", "p/a/x", index())],
            &vec![("set", "p/d", zero()); 65],
        ] {
            transact(consul, operations).await;
            read_keys(consul).await;
        }
    })
    .await;
}

#[tokio::test]
async fn sessions_and_locks() {
    compare(async |consul| {
        let terms = json!({"TTL": "60s", "LockDelay": "60s", "Checks": []});
        let first = put(consul, "session/create", terms.clone()).await["ID"].take();
        let second = put(consul, "session/create", terms).await["ID"].take();
        for (verb, session) in [
            ("lock", &first),
            ("lock", &first),
            ("lock", &second),
            ("unlock", &second),
            ("unlock", &first),
            ("lock", &second),
        ] {
            transact(consul, &[(verb, "leader", session.clone())]).await;
            let holder = consul.read("kv/leader", PAIR).await.json[0]["Session"].take();
            consul.note("held by it", holder == *session);
        }
        for verb in ["renew", "destroy", "renew"] {
            let path = format!("session/{verb}/{}", second.as_str().unwrap());
            consul.write(verb, Method::PUT, &path, Value::Null).await;
        }
        consul.read("kv/leader", &["/Key", "/Session"]).await;
        // The end of a session that held the lock has begun the lock delay.
        transact(consul, &[("lock", "leader", first)]).await;
        transact(consul, &[("lock", "another", second)]).await;
    })
    .await;
}

#[tokio::test]
async fn the_catalog_and_its_watches() {
    compare(async |consul| {
        register(consul, "shop-1", "blue", Some("passing")).await;
        register(consul, "cart-1", "blue", None).await;
        read_catalog(consul).await;
        let paths = [
            "catalog/services",
            "health/service/shop",
            "health/state/any",
        ];
        for (id, tag, status) in [
            ("shop-2", "blue", Some("critical")),
            ("shop-2", "blue", Some("passing")),
            ("shop-2", "blue", Some("passing")),
            ("cart-2", "blue", None),
        ] {
            let change = async |consul: &Transcript| register(consul, id, tag, status).await;
            consul
                .watch(&format!("{id} {status:?}"), &paths, change)
                .await;
            read_catalog(consul).await;
        }
        let mut checks = consul.get("health/state/any").await.json;
        let listed = checks.as_array_mut().unwrap();
        listed.retain(|check| check["CheckID"] != "serfHealth");
        consul.note("all checks", project(&checks, CHECK));
        for id in ["cart-2", "shop-1", "cart-1"] {
            let change = async |consul: &Transcript| deregister(consul, id).await;
            consul.watch(&format!("{id} leaves"), &paths, change).await;
            read_catalog(consul).await;
        }
        let change = async |it: &Transcript| register(it, "shop-2", "green", Some("passing")).await;
        consul.watch("new tags", &paths, change).await;
        read_catalog(consul).await;
    })
    .await;
}

#[tokio::test]
async fn what_acls_hide_and_refuse() {
    let (model, mut modelled) = model(Settings::default());
    let options = ConsulOptions {
        acl: true,
        ..ConsulOptions::default()
    };
    let (consul, mut real) = real(options).await;
    let (services, nodes) = (
        r#"service_prefix "" { policy = "read" }"#,
        r#"node_prefix "" { policy = "read" }"#,
    );
    let keys = r#"key_prefix "" { policy = "read" }"#;
    let writes =
        ["service", "node", "key"].map(|it| format!(r#"{it}_prefix "" {{ policy = "write" }}"#));
    real.token = consul.token(&writes.join("\n")).await;
    for consul in [&modelled, &real] {
        register(consul, "shop-1", "blue", Some("passing")).await;
        put(consul, "kv/p/a/x", json!("1")).await;
    }
    let script = async |consul: &mut Transcript| {
        read_catalog(consul).await;
        read_keys(consul).await;
        for verb in ["get-tree", "check-index", "check-not-exists", "cas"] {
            transact(consul, &[(verb, "p/a/x", json!(0))]).await;
        }
    };
    for (read_services, read_nodes, read_keys) in [
        (true, true, true),
        (true, false, true),
        (true, true, false),
        (false, true, false),
    ] {
        let rights = Rights {
            read_services,
            read_nodes,
            read_keys,
            write: false,
        };
        model.set_token("root", Some(rights));
        let rules = [
            (read_services, services),
            (read_nodes, nodes),
            (read_keys, keys),
        ];
        let granted = rules.into_iter().filter(|rule| rule.0).map(|rule| rule.1);
        real.token = consul.token(&Vec::from_iter(granted).join("\n")).await;
        tokio::join!(script(&mut modelled), script(&mut real));
    }
    for consul in [&mut modelled, &mut real] {
        consul.token = "0e0e0e0e-0000-0000-0000-000000000000".into();
        read_catalog(consul).await;
        read_keys(consul).await;
    }
    modelled.assert_matches(&real);
}

#[tokio::test]
async fn a_restore_and_a_rebuild() {
    let (model, mut modelled) = model(Settings::default());
    let options = ConsulOptions {
        persistent: true,
        ..ConsulOptions::default()
    };
    let (consul, mut real) = real(options).await;
    let fill = async |consul: &mut Transcript, id: &str| {
        register(consul, id, "blue", Some("passing")).await;
        put(consul, &format!("kv/p/{id}"), json!("1")).await;
        read_keys(consul).await;
        consul.read("health/service/shop", ENTRY).await;
    };
    tokio::join!(fill(&mut modelled, "shop-1"), fill(&mut real, "shop-1"));
    let copy = model.read(Clone::clone);
    let snapshot = consul.request(Method::GET, "/v1/snapshot").send().await;
    let snapshot = snapshot.unwrap().bytes().await.unwrap();
    tokio::join!(fill(&mut modelled, "shop-2"), fill(&mut real, "shop-2"));

    let paths = ["kv/p/?recurse"];
    let restore = async |_: &Transcript| model.restore(copy);
    modelled.watch("a restore", &paths, restore).await;
    let restore = async |_: &Transcript| {
        let sent = consul.request(Method::PUT, "/v1/snapshot").body(snapshot);
        sent.send().await.unwrap().error_for_status().unwrap();
    };
    real.watch("a restore", &paths, restore).await;
    for consul in [&mut modelled, &mut real] {
        let highest_before = consul.get("kv/missing").await.index.unwrap() + 2;
        read_keys(consul).await;
        consul.read("health/service/shop", ENTRY).await;
        fill(consul, "shop-3").await;
        let index = consul.get("kv/missing").await.index.unwrap();
        consul.note("raft's index went on", index > highest_before + 2);
    }
    modelled.assert_matches(&real);

    let (model, mut modelled) = self::model(Settings::default());
    let (mut consul, mut real) = self::real(ConsulOptions::default()).await;
    tokio::join!(fill(&mut modelled, "shop-1"), fill(&mut real, "shop-1"));
    let server =
        async |consul: &Transcript| consul.get("catalog/service/consul").await.json[0]["ID"].take();
    let servers_before = [server(&modelled).await, server(&real).await];
    model.rebuild();
    consul.restart().await;
    for (consul, before) in [&mut modelled, &mut real].into_iter().zip(servers_before) {
        read_keys(consul).await;
        let is_same = server(consul).await == before;
        consul.note("the same server", is_same);
    }
    modelled.assert_matches(&real);
}

#[tokio::test]
async fn abandoned_watches_count_against_the_connection_limit() {
    const LIMIT: usize = 10;
    let (_model, mut modelled) = model(Settings {
        connection_limit: LIMIT,
        ..Settings::default()
    });
    let options = ConsulOptions {
        hcl: format!("limits {{ http_max_conns_per_client = {LIMIT} }}"),
        ..ConsulOptions::default()
    };
    let (_consul, mut real) = real(options).await;
    let script = async |consul: &mut Transcript| {
        for _ in 0..2 {
            for _ in 0..LIMIT * 2 / 3 {
                let watch = consul.open(Method::GET, "kv/key?index=999&wait=60s", &Value::Null);
                timeout(Duration::from_millis(200), watch).await.ok();
            }
            // Consul 1.7 resets the connection, and later versions answer 429.
            let response = consul.open(Method::GET, "kv/key", &Value::Null).await;
            consul.note("refused", response.is_none_or(|it| it.status() == 429));
        }
    };
    tokio::join!(script(&mut modelled), script(&mut real));
    modelled.assert_matches(&real);
}
