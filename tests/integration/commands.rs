//! Tests the command line as people and scripts use it.

use std::process::Command;

use serde_json::Value;

use crate::support::{Outcome, Process, Signal, Tagway, eventually, run_tagway, tool};

const BINARY: &str = env!("CARGO_BIN_EXE_tagway");
const SHOP: &str = "service = [
    { name = 'shop', address = '127.0.0.1:1', tags = ['blue', 'tagway.route=shop.test'] },
    { name = 'shop', address = '127.0.0.1:2', tags = ['green', 'tagway.route=shop.test'] },
]";

async fn shop() -> Tagway {
    let tagway = Tagway::run().config(SHOP).start().await;
    tagway.wait_for_instances("shop", 2).await;
    tagway
}

fn aimed_at(tagway: &Tagway, mut command: Command) -> Command {
    let admin = tagway.admin_address().to_string();
    command.env_clear().env("TAGWAY_ADMIN", admin);
    command
}

async fn on_a_terminal(tagway: &Tagway, args: &str, no_color: &str) -> String {
    let mut script = aimed_at(tagway, Command::new(tool("script")));
    script.args(["-qec", &format!("'{BINARY}' {args}"), "/dev/null"]);
    script.env("TERM", "xterm").env("NO_COLOR", no_color);
    Outcome::of(script).await.success()
}

#[tokio::test]
async fn color_and_the_spinner_show_on_a_terminal_only() {
    let tagway = shop().await;
    let colored = on_a_terminal(&tagway, "pools shop", "").await;
    for cell in ["12mblue", "10mgreen", "10mpassing"] {
        assert!(
            colored.contains(&format!("\x1b[38;5;{cell}")),
            "{colored:?}"
        );
    }
    let plain = on_a_terminal(&tagway, "pools shop", "1").await;
    assert!(!plain.contains('\x1b'), "{plain:?}");
    let write = on_a_terminal(&tagway, "split shop blue=1", "").await;
    assert!(write.contains("Waiting for shop"), "{write:?}");

    let piped = tagway.command(&["split", "shop", "green=1"]).await;
    assert_eq!(piped.stderr, "");
    assert!(!piped.success().contains('\x1b'));
}

#[tokio::test]
async fn errors_say_what_to_do_next() {
    let tagway = shop().await;
    for command in ["pools", "promote"] {
        let slip = tagway.command(&[command, "shpo"]).await;
        slip.assert_failure(&["did you mean `shop`?"]);
    }
    let guarded = Tagway::run()
        .env("TAGWAY_ADMIN_TOKEN", "right")
        .start()
        .await;
    for (token, hint) in [
        ("", "set TAGWAY_TOKEN"),
        ("wrong", "in TAGWAY_TOKEN is not"),
    ] {
        let mut status = aimed_at(&guarded, Command::new(BINARY));
        status.arg("status").env("TAGWAY_TOKEN", token);
        Outcome::of(status).await.assert_failure(&[hint]);
    }
}

#[tokio::test]
async fn problems_change_the_exit_code_only_when_asked() {
    let tagway = Tagway::run().config("h2c = true").start().await;
    tagway.command(&["problems", "--check"]).await.success();
    tagway.replace_config("not TOML");
    tagway.wait_for_problem(&["bad-config"]).await;
    tagway.command(&["problems"]).await.success();
    assert_eq!(tagway.command(&["problems", "--check"]).await.code, Some(3));
    assert_eq!(tagway.command(&["problems", "--chekc"]).await.code, Some(2));
}

#[tokio::test]
async fn check_reports_in_json() {
    for (arg, code, list) in [
        ("--tag=tagway.route=a.test", 0, "passed"),
        ("--tag=tagway.weight=heavy", 1, "errors"),
        ("missing.toml", 1, "errors"),
    ] {
        let outcome = run_tagway(&["check", "--json", arg]).await;
        let found: Value = serde_json::from_str(&outcome.stdout).unwrap();
        assert_eq!(outcome.code, Some(code));
        assert_eq!(found[list].as_array().unwrap().len(), 1, "{found}");
    }
}

#[tokio::test]
async fn events_are_followed_until_the_proxy_stops() {
    let mut tagway = shop().await;
    let [mut text, json] = [&["events"][..], &["events", "--json"]].map(|args| {
        let mut events = aimed_at(&tagway, Command::new(BINARY));
        events.args(args);
        Process::spawn(events)
    });
    let both_show = async |word: &str| {
        eventually(word, async || {
            text.log().contains(word) && json.log().contains(word)
        })
        .await;
    };
    both_show("hello").await;
    tagway.command(&["split", "shop", "blue=1"]).await.success();
    both_show("write").await;
    assert!(text.log().contains("write    split shop"), "{}", text.log());
    let first: Value = serde_json::from_str(json.log().lines().next().unwrap()).unwrap();
    assert_eq!(first["event"], "hello");
    tagway.process.signal(Signal::SIGTERM);
    assert_eq!(text.exited().await.code(), Some(1));
}

#[tokio::test]
async fn every_command_has_an_example_completions_and_a_line_in_the_manual() {
    let help = run_tagway(&["--help"]).await.success();
    let completions = run_tagway(&["completions", "fish"]).await.success();
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names: Vec<_> = listed
        .take_while(|line| !line.starts_with("  help"))
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !name.is_empty())
        .collect();
    assert!(names.contains(&"rollback"), "{help}");
    for name in names {
        let help = run_tagway(&[name, "--help"]).await.success();
        let example = help.split_once("Example").map_or("", |(_, rest)| rest);
        assert!(example.contains(&format!("tagway {name}")), "{help}");
        assert!(completions.contains(&format!("-a \"{name}\"")), "{name}");
        let manual = include_str!("../../docs/commands.md");
        assert!(manual.contains(&format!("| `{name}")), "{name}");
    }
}

#[tokio::test]
async fn the_shipped_schema_is_current() {
    let shipped = include_str!("../../deploy/tagway.schema.json");
    let current = run_tagway(&["schema"]).await.success();
    assert!(current == shipped, "run `make schema`");
}

#[tokio::test]
async fn the_packaged_config_is_valid() {
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/systemd/tagway.toml");
    run_tagway(&["check", config]).await.success();
}
