//! Tests `tagway check --job`, on the output of the real `nomad job run -output`.

use std::fs;
use std::process::Command;

use crate::support::{Outcome, run_tagway, tool};

const DELAY: &str = r#"shutdown_delay = "5s""#;
const CHECK: &str = "check {\n type = \"tcp\"\n interval = \"1s\"\n timeout = \"1s\"\n}";
const DELAYED_SIDECAR: &str = r#"task "logs" {
    driver = "raw_exec"
    shutdown_delay = "5s"
    lifecycle {
        hook = "prestart"
        sidecar = true
    }
}"#;

fn service(tag: &str, more: &str) -> String {
    format!("service {{\n name = \"shop\"\n tags = [\"{tag}\"]\n {more}\n}}")
}

async fn check(in_group: &[&str], in_task: &[&str]) -> Outcome {
    check_with("", in_group, in_task).await
}

async fn check_with(in_job: &str, in_group: &[&str], in_task: &[&str]) -> Outcome {
    let (in_group, in_task) = (in_group.join("\n"), in_task.join("\n"));
    let job = format!(
        "job \"j\" {{\n {in_job}\n group \"g\" {{\n {in_group}\n task \"t\" {{\n driver = \"raw_exec\"\n {in_task}\n}}\n}}\n}}\n"
    );
    let folder = tempfile::tempdir().unwrap();
    let [hcl, json] = ["job.hcl", "job.json"].map(|name| folder.path().join(name));
    fs::write(&hcl, job).unwrap();
    let converted = Command::new(tool("nomad"))
        .args(["job", "run", "-output"])
        .arg(hcl)
        .output()
        .unwrap();
    assert!(converted.status.success(), "{converted:?}");
    fs::write(&json, converted.stdout).unwrap();
    run_tagway(&["check", "--job", json.to_str().unwrap()]).await
}

#[tokio::test]
async fn each_placement_of_the_delay_is_judged() {
    let shop = &*service("tagway.route=/", CHECK);
    for (in_group, in_task, warning) in [
        (&[shop, DELAY][..], &[][..], None),
        (&[shop], &[DELAY], None),
        (&[], &[shop, DELAY], None),
        (
            &[DELAY],
            &[shop],
            Some("on the group but the service is in a task"),
        ),
        (&[shop], &[], Some("no shutdown_delay")),
        (&[shop, DELAYED_SIDECAR], &[], Some("no shutdown_delay")),
        (&[], &[shop], Some("no shutdown_delay")),
    ] {
        let output = check(in_group, in_task).await.success();
        assert_eq!(
            output.matches("warning:").count(),
            warning.iter().count(),
            "{output}"
        );
        assert!(output.contains(warning.unwrap_or("ok")), "{output}");
    }
}

#[tokio::test]
async fn a_missing_check_warns_and_a_bad_tag_fails() {
    let unchecked = check(&[&service("tagway.route=/", ""), DELAY], &[]).await;
    assert!(unchecked.success().contains("no check"));
    let not_ours = check(&[&service("database", "")], &[]).await;
    assert!(!not_ours.success().contains("no check"));
    let typo = service("tagway.route=/", r#"canary_tags = ["tagway.canery=10"]"#);
    check(&[&typo], &[])
        .await
        .assert_failure(&["shop", "did you mean `canary`"]);
    let not_json = run_tagway(&["check", "--job", "Cargo.toml"]).await;
    not_json.assert_failure(&["nomad job run -output"]);
}

#[tokio::test]
async fn a_check_that_nomad_would_take_for_another_warns() {
    let checked = |name: &str, provider: &str, port: &str, check_name: &str| {
        let check = CHECK.replace("{", &format!("{{\n name = {check_name:?}"));
        let more = format!("provider = {provider:?}\n port = {port:?}\n {check}");
        service(&format!("tagway.route={name}.test"), &more).replace("shop", name)
    };
    for (provider, names, second, collides) in [
        ("nomad", ["alive", "alive"], ("cart", "admin"), true),
        ("nomad", ["", ""], ("shop", "admin"), true),
        ("nomad", ["alive", "ready"], ("cart", "admin"), false),
        ("nomad", ["", ""], ("cart", "admin"), false),
        ("nomad", ["alive", "alive"], ("cart", "http"), false),
        ("consul", ["alive", "alive"], ("cart", "admin"), false),
    ] {
        let first = checked("shop", provider, "http", names[0]);
        let second = checked(second.0, provider, second.1, names[1]);
        let output = check(&[&first, &second, DELAY], &[]).await.success();
        let warned = output.matches("Nomad runs only that one").count();
        assert_eq!(warned, usize::from(collides), "{second}: {output}");
    }
}

#[tokio::test]
async fn an_update_block_that_defeats_a_rollout_warns() {
    let shop = service("tagway.rollout=5,50", CHECK);
    let update = |keys: &str| format!("update {{\n{}\n}}", keys.replace(',', "\n"));
    let sound = "canary = 1, auto_revert = true";
    for (of_job, of_group, warning) in [
        (sound, "", None),
        ("canary = 1", "auto_revert = true", None),
        ("", "auto_revert = true", Some("no canaries")),
        (sound, "canary = 0", Some("no canaries")),
        (sound, "auto_promote = true", Some("remove auto_promote")),
        ("", "canary = 1", Some("no auto_revert")),
    ] {
        let in_group = [&shop, DELAY, &update(of_group)];
        let output = check_with(&update(of_job), &in_group, &[]).await.success();
        let warnings = output.matches("warning:").count();
        assert_eq!(warnings, warning.iter().count(), "{output}");
        assert!(output.contains(warning.unwrap_or("ok")), "{output}");
    }
}
