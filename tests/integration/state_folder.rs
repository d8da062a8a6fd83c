//! Tests that the registry and the local policy survive damage, crashes, a full disk and upgrades.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;

use reqwest::{Client, Method};
use serde_json::{Value, json};

use crate::support::{Backend, Reply, Request, Service, Signal, Tagway};
use crate::support::{client, eventually, eventually_eq};

/// Blue registers first, so it would get the traffic if the policy were lost.
async fn green_is_live() -> (Tagway, [Backend; 2]) {
    let tagway = Tagway::run().start().await;
    let backends = ["blue", "green"].map(Backend::start);
    for backend in &backends {
        let tags = ["tagway.route=/", backend.name()];
        tagway.publish("shop", backend, &tags).await;
    }
    tagway
        .command(&["colors", "shop", "--live", "green"])
        .await
        .success();
    (tagway, backends)
}

fn files(tagway: &Tagway) -> BTreeSet<String> {
    let entries = fs::read_dir(tagway.state_dir()).unwrap();
    entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect()
}

fn has_temporary_file(tagway: &Tagway) -> bool {
    files(tagway).iter().any(|name| name.starts_with(".tmp"))
}

async fn ids(tagway: &Tagway, service: &str) -> BTreeSet<String> {
    let instances = tagway.instances(service).await;
    instances
        .iter()
        .map(|it| it["id"].as_str().unwrap().to_owned())
        .collect()
}

/// Writes through an admin listener, whichever process is behind it.
struct Writer {
    client: Client,
    admin: SocketAddr,
    instance: SocketAddr,
}

impl Writer {
    fn new(tagway: &Tagway, instance: &Backend) -> Self {
        Self {
            client: client(),
            admin: tagway.admin_address(),
            instance: instance.address(),
        }
    }

    /// `None` if no reply came.
    async fn send(&self, method: Method, path: &str, body: Value) -> Option<Reply> {
        let url = format!("http://{}/v1/{path}", self.admin);
        Reply::to(self.client.request(method, url).json(&body))
            .await
            .ok()
    }

    async fn register(&self, id: &str) -> Option<Reply> {
        let body = json!({"address": self.instance, "tags": ["tagway.route=web.test"]});
        self.send(Method::PUT, &format!("registry/web/{id}"), body)
            .await
    }

    async fn deregister(&self, id: &str) -> Option<Reply> {
        self.send(Method::DELETE, &format!("registry/web/{id}"), Value::Null)
            .await
    }

    async fn split(&self, green: u32) -> Option<Reply> {
        let body = json!({"green": green});
        self.send(Method::PUT, "services/shop/split", body).await
    }
}

fn saved_split(tagway: &Tagway) -> u32 {
    let text = fs::read_to_string(tagway.state_dir().join("policy.toml")).unwrap();
    let (_, rest) = text.split_once("green=").unwrap();
    rest.split_once('"').unwrap().0.parse().unwrap()
}

#[tokio::test]
async fn a_bad_policy_file_keeps_the_live_color_across_restarts_and_upgrades() {
    let (mut tagway, _backends) = green_is_live().await;
    let file = tagway.state_dir().join("policy.toml");
    let good = fs::read_to_string(&file).unwrap();
    for (bad, cause) in [
        (format!("{good}split = \n").into_bytes(), "line 5"),
        (good.replace("green", "gren").into_bytes(), "bad-policy"),
        (Vec::new(), "missing field"),
        (vec![0xff; 64], "cannot be read"),
    ] {
        fs::write(&file, &bad).unwrap();
        tagway.wait_for_problem(&[cause]).await;
        assert_eq!(tagway.answerer("/").await, "green");
        tagway.upgrade(&[]).await.exited().await;
        assert_eq!(tagway.answerer("/").await, "green");
        tagway.restart().await;
        assert_eq!(tagway.answerer("/").await, "green");
        tagway.wait_for_problem(&[cause]).await;
        assert_eq!(fs::read(&file).unwrap(), bad);
    }
}

#[tokio::test]
async fn with_no_last_good_policy_no_color_is_guessed() {
    let (mut tagway, _backends) = green_is_live().await;
    let file = tagway.state_dir().join("policy.toml");
    let good = fs::read_to_string(&file).unwrap();
    tagway.process.kill();
    fs::write(&file, &good[..good.len() - 4]).unwrap();
    fs::remove_file(file.with_extension("toml.last-good")).unwrap();

    tagway.restart_unready().await;
    tagway
        .wait_for_problem(&["policy.toml", "no last good policy"])
        .await;
    assert_eq!(tagway.answerer("/").await, "503");
    assert_eq!(
        tagway.admin(Method::GET, "/readyz").reply().await.status,
        503
    );
    fs::write(&file, good).unwrap();
    tagway.wait_until_ready().await;
    assert_eq!(tagway.answerer("/").await, "green");
}

#[tokio::test]
async fn a_damaged_registry_file_loses_no_registration() {
    let (mut tagway, _backends) = green_is_live().await;
    let file = tagway.state_dir().join("registry.json");
    let good = fs::read_to_string(&file).unwrap();
    fs::write(&file, "").unwrap();
    eventually_eq(
        "the file",
        async || fs::read_to_string(&file).unwrap(),
        &*good,
    )
    .await;

    tagway.process.kill();
    fs::write(&file, &good[..good.len() / 2]).unwrap();
    tagway.restart().await;
    assert_eq!(tagway.answerer("/").await, "green");
    tagway
        .wait_for_problem(&["state-file", "registry.json"])
        .await;
}

#[tokio::test]
async fn kills_during_writes_lose_nothing_acknowledged_and_leave_nothing_behind() {
    let (mut tagway, backends) = green_is_live().await;
    let (registered, last_split) = (RefCell::new(BTreeSet::new()), Cell::new(0));
    let has_history = async || files(&tagway).contains("history");
    eventually("the history's folder", has_history).await;
    let clean = files(&tagway);
    for round in 1..=8 {
        let writer = Writer::new(&tagway, &backends[0]);
        let (splits_before, registered_before) = (last_split.get(), registered.borrow().len());
        let register = async {
            for number in 0.. {
                let id = format!("i{round}-{number}");
                let Some(reply) = writer.register(&id).await else {
                    break;
                };
                reply.success();
                registered.borrow_mut().insert(id);
            }
        };
        let split = async {
            while let Some(reply) = writer.split(last_split.get() + 1).await {
                reply.success();
                last_split.set(last_split.get() + 1);
            }
        };
        let kill = async {
            eventually("some writes", async || {
                last_split.get() > splits_before
                    && registered.borrow().len() > registered_before + round
            })
            .await;
            tagway.process.kill();
        };
        tokio::join!(register, split, kill);
        // The kill does not always fall between a temporary file's creation and its renaming.
        fs::write(tagway.state_dir().join(".tmpAb12Cd"), "{\"form").unwrap();

        tagway.restart().await;
        let found = ids(&tagway, "web").await;
        assert!(found.is_superset(&registered.borrow()));
        assert!(saved_split(&tagway) >= last_split.get());
        assert_eq!(tagway.answerer("/").await, "green");
        assert_eq!(tagway.problems().await, [] as [Value; 0]);
        eventually_eq("the files", async || files(&tagway), clean.clone()).await;
    }
}

/// Fills the disk, and then has `gone` deregistered and `new` registered.
async fn change_on_a_full_disk(tagway: &Tagway, instance: &Backend) {
    let writer = Writer::new(tagway, instance);
    let reply = writer.register("gone").await.unwrap().success();
    assert_eq!(reply.header("tagway-saved"), None);
    tagway.process.limit_file_size(Some(10));
    for reply in [
        writer.register("new").await,
        writer.deregister("gone").await,
    ] {
        assert_eq!(
            reply.unwrap().success().header("tagway-saved"),
            Some("false")
        );
    }
    tagway
        .wait_for_problem(&["state-file", "registry.json"])
        .await;
    assert_eq!(writer.split(5).await.unwrap().status, 503);
    eventually("no temporary file", async || !has_temporary_file(tagway)).await;
}

async fn assert_changes_survive_a_restart(tagway: &mut Tagway) {
    tagway.restart().await;
    assert_eq!(ids(tagway, "web").await, ["new".to_owned()].into());
    assert_eq!(tagway.answerer("/").await, "green");
}

#[tokio::test]
async fn what_a_full_disk_refused_is_saved_once_there_is_room() {
    let (mut tagway, backends) = green_is_live().await;
    change_on_a_full_disk(&tagway, &backends[0]).await;
    tagway.process.limit_file_size(None);
    eventually_eq("problems", async || tagway.problems().await.len(), 0).await;
    assert_changes_survive_a_restart(&mut tagway).await;
}

#[tokio::test]
async fn what_a_full_disk_refused_is_saved_at_a_clean_stop() {
    let (mut tagway, backends) = green_is_live().await;
    change_on_a_full_disk(&tagway, &backends[0]).await;
    tagway.process.limit_file_size(None);
    tagway.process.signal(Signal::SIGTERM);
    assert!(tagway.process.exited().await.success());
    assert_changes_survive_a_restart(&mut tagway).await;
}

#[tokio::test]
async fn what_a_full_disk_refused_passes_to_a_successor() {
    let (mut tagway, backends) = green_is_live().await;
    change_on_a_full_disk(&tagway, &backends[0]).await;
    tagway.upgrade(&[]).await.exited().await;
    let file = tagway.state_dir().join("registry.json");
    let is_saved = async || fs::read_to_string(&file).unwrap().contains("\"new\"");
    eventually("the successor to save", is_saved).await;
    assert_changes_survive_a_restart(&mut tagway).await;
}

#[tokio::test]
async fn upgrades_lose_no_write() {
    let (mut tagway, backends) = green_is_live().await;
    let writer = Writer::new(&tagway, &backends[0]);
    let upgraded = Cell::new(false);
    let write = async {
        let (mut number, mut expected) = (0, BTreeSet::new());
        while !upgraded.get() {
            number += 1;
            let id = format!("i{number}");
            assert_eq!(writer.register(&id).await.unwrap().status, 201);
            writer.split(number).await.unwrap().success();
            expected.insert(id);
            if number > 5 {
                let old = format!("i{}", number - 5);
                assert_eq!(writer.deregister(&old).await.unwrap().status, 204);
                expected.remove(&old);
            }
        }
        (number, expected)
    };
    let upgrade = async {
        for _ in 0..3 {
            assert!(tagway.upgrade(&[]).await.exited().await.success());
        }
        upgraded.set(true);
    };
    let ((last_split, expected), ()) = tokio::join!(write, upgrade);

    eventually_eq(
        "the instances",
        async || ids(&tagway, "web").await,
        expected.clone(),
    )
    .await;
    tagway.restart().await;
    assert_eq!(ids(&tagway, "web").await, expected);
    assert_eq!(saved_split(&tagway), last_split);
}

#[tokio::test]
async fn a_successor_that_fails_writes_nothing() {
    let (tagway, backends) = green_is_live().await;
    let body = json!({"address": backends[0].address(), "ttl": "1h"});
    let writer = Writer::new(&tagway, &backends[0]);
    writer
        .send(Method::PUT, "registry/web/a", body)
        .await
        .unwrap()
        .success();
    // Only the successor reads this TTL, which lapses long before the successor gives up.
    let file = tagway.state_dir().join("registry.json");
    let edited = fs::read_to_string(&file)
        .unwrap()
        .replace("\"1h\"", "\"50ms\"");
    assert!(edited.contains("50ms"));
    let draft = file.with_extension("draft");
    fs::write(&draft, &edited).unwrap();
    fs::rename(draft, &file).unwrap();

    let taken = backends[0].address().to_string();
    let mut successor = tagway.spawn_successor(&["--listen", &taken]);
    assert_eq!(successor.exited().await.code(), Some(1));
    assert_eq!(fs::read_to_string(&file).unwrap(), edited);
    tagway.register(&Service::on("web", &backends[1])).await;
    tagway.wait_for_log("has been written again").await;
}
