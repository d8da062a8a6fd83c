//! Tests `tagway top`, in a pipe and on a terminal.

use std::process::Command;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::Value;

use crate::support::{Backend, Load, Port, Process, Service, Signal, Tagway};
use crate::support::{eventually, eventually_some, tool};

const BEGIN_FRAME: &str = "\x1b[H\x1b[?7l";

/// Waits until a row of the command's table has all of `words`, and returns the table.
async fn wait_for_row(tagway: &Tagway, args: &[&str], words: &[&str]) -> String {
    eventually_some(&format!("a row of {args:?} with {words:?}"), async || {
        let table = tagway.command(args).await.success();
        let has_words = |row: &str| words.iter().all(|word| row.contains(word));
        table.lines().any(has_words).then_some(table)
    })
    .await
}

#[tokio::test]
async fn a_pipe_gets_one_table_with_whatever_fails_first() {
    let (tagway, good, closed) = (
        Tagway::run().start().await,
        Backend::start("good"),
        Port::reserve(),
    );
    let fail = get(async || StatusCode::INTERNAL_SERVER_ERROR);
    let bad = Backend::with_routes("bad", Router::new().route("/", fail));
    tagway
        .publish("cart", &good, &["tagway.route=cart.test"])
        .await;
    let dead = Service::at("cart", "dead", closed.address());
    tagway
        .register(&dead.tags(&["tagway.route=cart.test"]))
        .await;
    tagway.wait_for_instances("cart", 2).await;
    tagway
        .publish("shop", &bad, &["tagway.route=shop.test"])
        .await;
    let _loads = ["cart.test", "shop.test"].map(|url| Load::start(tagway.get(url)));

    wait_for_row(&tagway, &["top"], &["cart", " 0% "]).await;
    let table = wait_for_row(&tagway, &["top"], &["shop", "100%", "status 500"]).await;
    assert!(table.lines().nth(1).unwrap().starts_with("shop"), "{table}");
    assert!(!table.contains('\x1b'), "{table:?}");
    let ejection = ["dead", "ejected", "s ago: connection refused"];
    let table = wait_for_row(&tagway, &["top", "Cart", "--once"], &ejection).await;
    assert!(table.lines().nth(1).unwrap().starts_with("dead"), "{table}");
    wait_for_row(&tagway, &["pools", "cart"], &ejection).await;
    wait_for_row(&tagway, &["pools"], &["cart", "1 of 2, 1 ejected"]).await;
    wait_for_row(&tagway, &["routes"], &["cart", "(1 serving, 1 ejected)"]).await;

    let sample = tagway.command(&["top", "shop", "--json"]).await.success();
    let sample: Value = serde_json::from_str(&sample).unwrap();
    assert!(sample["traffic"]["errors"].as_u64() > Some(0), "{sample}");
    let unknown = tagway.command(&["top", "shpo"]).await;
    unknown.assert_failure(&["no service \"shpo\"", "did you mean `shop`?"]);
}

#[tokio::test]
async fn a_terminal_is_redrawn_within_its_size_through_a_restart_and_left_clean() {
    let (admin, backend) = (Port::reserve(), Backend::start("app"));
    let address = admin.address().to_string();
    let mut tagway = Tagway::run().admin(&address).start().await;
    for number in 0..10 {
        let name = format!("service-with-a-long-name-{number}");
        tagway.publish(&name, &backend, &["tagway.weight=1"]).await;
    }
    let binary = env!("CARGO_BIN_EXE_tagway");
    let shell = format!("/bin/stty cols 50 rows 8; echo $$; exec '{binary}' top --admin {address}");
    let mut script = Command::new(tool("script"));
    script.env_clear().env("TERM", "xterm").env("NO_COLOR", "1");
    script.args(["-qefc", &shell, "/dev/null"]);
    let mut top = Process::spawn(script);
    let wait_for_frame = async |text: &str| {
        let shows = async || top.log().rsplit(BEGIN_FRAME).next().unwrap().contains(text);
        eventually(&format!("a frame with {text:?}"), shows).await;
    };
    wait_for_frame("7 more lines").await;
    tagway.process.kill();
    wait_for_frame("Trying again").await;
    tagway.restart().await;
    wait_for_frame("All services").await;

    let id = top.log().lines().next().unwrap().trim().parse().unwrap();
    kill(Pid::from_raw(id), Signal::SIGINT).unwrap();
    assert!(top.exited().await.success());
    let output = top.log();
    assert!(output.ends_with("\x1b[?7h\x1b[?1049l"), "{output:?}");
    for frame in output.split(BEGIN_FRAME).skip(1) {
        let text = frame.split("\x1b[J").next().unwrap().replace("\x1b[2K", "");
        assert!(text.lines().count() < 8, "{text}");
        assert!(text.lines().all(|it| it.chars().count() <= 50), "{text}");
    }
}
