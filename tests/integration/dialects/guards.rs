//! Tests basic auth that tags define: beside other dialects' routes, with password files, and past
//! its limits.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::{Backend, Outcome, Request, Tagway, eventually_eq, run_tagway};

/// The hash of the password `right`.
const RIGHT: &str = "{SHA}0nofEXcSAJSXFLGvmfBIpBb11vQ=";

/// The tags of a router with a login. `users` follows `basicauth.`.
fn login(rule: &str, users: &str) -> [String; 4] {
    [
        "traefik.enable=true".into(),
        format!("traefik.http.routers.r.rule={rule}"),
        "traefik.http.routers.r.middlewares=m".into(),
        format!("traefik.http.middlewares.m.basicauth.{users}"),
    ]
}

async fn publish_with_file(tagway: &Tagway, app: &Backend, name: &str, file: &Path) {
    let users = format!("usersfile={}", file.display());
    let tags = login(&format!("Host(`{name}`)"), &users);
    let tags = tags.each_ref().map(String::as_str);
    tagway.publish(name, app, &tags).await;
}

async fn wait_for_login(tagway: &Tagway, url: &str, user: &str, expected: &str) {
    let answerer = async || {
        let request = tagway.get(url).basic_auth(user, Some("right"));
        request.reply().await.answerer()
    };
    eventually_eq(url, answerer, expected).await;
}

#[tokio::test]
async fn a_login_holds_beside_a_broader_open_route_and_explain_agrees() {
    let tagway = Tagway::run().args(&["--tags", "traefik"]).start().await;
    let [admin, api] = ["admin", "api"].map(Backend::start);
    let rule = "Host(`a.test`) && PathRegexp(`^/api/v[0-9]+/admin`)";
    let tags = login(rule, &format!("users=ann:{RIGHT}"));
    let tags = tags.each_ref().map(String::as_str);
    tagway.publish("admin", &admin, &tags).await;
    let open = [
        "tagway.route=a.test/api",
        "tagway.route=a.test/api/v1/admin/health",
    ];
    tagway.publish("api", &api, &open).await;

    assert_eq!(tagway.answerer("a.test/api/v1/admin").await, "401");
    wait_for_login(&tagway, "a.test/api/v1/admin", "ann", "admin").await;
    assert_eq!(tagway.answerer("a.test/api/v1/shop").await, "api");
    assert_eq!(tagway.answerer("a.test/api/v1/admin/health").await, "api");
    assert_eq!(tagway.answerer("a.test/api/v1%2fadmin").await, "400");

    let explain = ["explain", "--json", "http://a.test/api/v1/admin"];
    let answer: Value = serde_json::from_str(&tagway.command(&explain).await.success()).unwrap();
    assert_eq!(answer["outcome"], "100% goes to admin/stable.");
    let reason = answer["near_misses"][0]["reason"].as_str().unwrap();
    assert!(reason.contains("the winner has a guard"), "{answer}");
}

#[tokio::test]
async fn a_users_file_is_followed_and_never_leaves_its_route_open() {
    let dir = tempfile::tempdir().unwrap();
    let (file, pipe) = (dir.path().join("users"), dir.path().join("pipe"));
    let mut mkfifo = Command::new("mkfifo");
    mkfifo.arg(&pipe);
    Outcome::of(mkfifo).await.success();
    let tagway = Tagway::run().args(&["--tags", "traefik"]).start().await;
    let app = Backend::start("app");
    tagway.publish("open", &app, &["tagway.route=/"]).await;
    publish_with_file(&tagway, &app, "piped", &pipe).await;
    publish_with_file(&tagway, &app, "staff", &file).await;
    tagway.wait_for_problem(&["piped", "regular file"]).await;
    tagway.wait_for_problem(&["staff", "No such file"]).await;
    assert_eq!(tagway.answerer("piped").await, "503");
    assert_eq!(tagway.answerer("staff").await, "503");

    fs::write(&file, format!("ann:{RIGHT}\n")).unwrap();
    wait_for_login(&tagway, "staff", "ann", "app").await;
    fs::write(&file, format!("bob:{RIGHT}\nhunter2\n")).unwrap();
    wait_for_login(&tagway, "staff", "bob", "app").await;
    wait_for_login(&tagway, "staff", "ann", "401").await;
    tagway.wait_for_problem(&["cannot log in"]).await;
    let shown = format!("{:?} {}", tagway.problems().await, tagway.process.log());
    assert!(!shown.contains("hunter2"), "{shown}");

    fs::write(&file, "#".repeat(2 << 20)).unwrap();
    tagway.wait_for_problem(&["staff", "1 MiB"]).await;
    wait_for_login(&tagway, "staff", "bob", "503").await;
}

#[tokio::test]
async fn tag_file_dirs_confines_files_from_the_next_reload_on() {
    let [allowed, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (inside, link) = (allowed.path().join("users"), allowed.path().join("link"));
    let outside = other.path().join("users");
    for file in [&inside, &outside] {
        fs::write(file, format!("ann:{RIGHT}")).unwrap();
    }
    symlink(&outside, &link).unwrap();
    let tagway = Tagway::run().config("tags = 'traefik'").start().await;
    let app = Backend::start("app");
    publish_with_file(&tagway, &app, "inside", &inside).await;
    publish_with_file(&tagway, &app, "linked", &link).await;
    wait_for_login(&tagway, "linked", "ann", "app").await;

    let folders = format!("tag_file_dirs = [{:?}]", allowed.path());
    tagway.replace_config(&format!("tags = 'traefik'\n{folders}"));
    tagway.wait_for_problem(&["linked", "tag_file_dirs"]).await;
    wait_for_login(&tagway, "linked", "ann", "503").await;
    wait_for_login(&tagway, "inside", "ann", "app").await;
}

#[tokio::test]
async fn check_refuses_a_costly_hash_in_the_proxys_own_words() {
    let tagway = Tagway::run().args(&["--tags", "traefik"]).start().await;
    let tags = login("Host(`a`)", &format!("users=ann:$2y$31${}", ".".repeat(53)));
    let tags = tags.each_ref().map(String::as_str);
    tagway.publish("web", &Backend::start("app"), &tags).await;
    let refusal = "a bcrypt hash of cost 31, and the limit is 14";
    tagway.wait_for_problem(&["web", refusal]).await;
    wait_for_login(&tagway, "a", "ann", "503").await;

    let mut args = vec!["check", "--tags", "traefik"];
    args.extend(tags.iter().flat_map(|tag| ["--tag", tag]));
    run_tagway(&args).await.assert_failure(&[refusal]);
}
