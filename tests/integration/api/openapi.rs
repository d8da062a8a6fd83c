//! Tests that the OpenAPI description is whole, and that the admin API behaves as it says.

use std::fs;
use std::process::Command;

use serde_json::Value;

use super::blue_and_green;
use crate::support::{Backend, Tagway, tool};

const TOKEN: &str = "correct-horse";

/// Most generated names match no service. These settings make Schemathesis check the responses for
/// a real service too.
const SETTINGS: &str = r#"
[dictionaries.services]
values = ["shop"]

[parameters]
"path.name" = { dictionary = "services", probability = 0.7 }
"#;

#[tokio::test]
async fn schemathesis_finds_the_api_true_to_its_description() {
    let tagway = Tagway::run().env("TAGWAY_ADMIN_TOKEN", TOKEN).start().await;
    let _backends = blue_and_green(&tagway).await;
    let colors = ["colors", "shop", "--live", "blue", "--stage", "green"];
    tagway.command(&colors).await.success();
    let backend = Backend::start("typo");
    tagway.publish("typo", &backend, &["tagway.wieght=2"]).await;

    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("schemathesis.toml"), SETTINGS).unwrap();
    let mut command = Command::new(tool("schemathesis"));
    command.env_clear().current_dir(folder.path());
    command
        .arg("run")
        .arg(format!("http://{}/openapi.json", tagway.admin_address()));
    command.args(["--header", &format!("Authorization: Bearer {TOKEN}")]);
    command.args("--seed 1 --max-examples 10 --workers 1 --no-color --checks all".split(' '));
    command.args([
        "--phases",
        "examples,coverage,fuzzing",
        "--suppress-health-check",
        "all",
    ]);
    // A stream never ends, and tagway would probe whatever address a registration gives.
    command.args([
        "--exclude-operation-id",
        "events",
        "--exclude-operation-id",
        "register",
    ]);
    // Which colors exist depends on the config, so no schema can say which bodies are accepted.
    command.args(["--exclude-checks", "positive_data_acceptance"]);
    let mut command = tokio::process::Command::from(command);
    let run = command.kill_on_drop(true).output().await.unwrap();
    let report = String::from_utf8_lossy(&[run.stdout, run.stderr].concat()).into_owned();
    assert!(run.status.success(), "{report}");
    tagway.wait_for_log("action=\"promote\"").await;
}

/// Every `$ref` under `value`.
fn references(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().flat_map(references).collect(),
        Value::Object(fields) => {
            let own = fields.get("$ref").and_then(Value::as_str);
            fields.values().flat_map(references).chain(own).collect()
        }
        _ => Vec::new(),
    }
}

#[tokio::test]
async fn every_reference_in_the_description_resolves() {
    let document = Tagway::run().start().await.read("/openapi.json").await;
    let mut references = references(&document);
    assert!(references.contains(&"#/components/schemas/DrainedView"));
    references.retain(|it| document.pointer(it.trim_start_matches('#')).is_none());
    assert_eq!(references, [""; 0]);
}
