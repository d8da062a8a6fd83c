//! Tests settings with text such as `${TOKEN}` that nothing has replaced.

use crate::support::{Port, Tagway, run_tagway};

#[tokio::test]
async fn a_placeholder_in_a_secret_stops_the_start_and_is_not_shown() {
    const VALUE: &str = "${TOKEN:-hush}";
    let in_file = Tagway::run().config(&format!("admin_token = '{VALUE}'"));
    let mut launches = vec![(in_file, "TAGWAY_ADMIN_TOKEN")];
    let nobody = Port::reserve();
    let address = nobody.address().to_string();
    for (variable, source) in [
        ("TAGWAY_ADMIN_TOKEN", "--consul"),
        ("TAGWAY_TOKEN", "--consul"),
        ("TAGWAY_ADMIN_READ_TOKEN", "--consul"),
        ("TAGWAY_ROLLOUT_WEBHOOK", "--consul"),
        ("CONSUL_HTTP_TOKEN", "--consul"),
        ("CONSUL_HTTP_AUTH", "--consul"),
        ("CONSUL_NAMESPACE", "--consul"),
        ("NOMAD_TOKEN", "--nomad"),
    ] {
        let launch = Tagway::run().args(&[source, &address]).env(variable, VALUE);
        launches.push((launch, variable));
    }
    for (launch, variable) in launches {
        let outcome = launch.outcome().await;
        outcome.assert_failure(&["placeholder", variable]);
        assert!(!outcome.stderr.contains("hush"), "{outcome:?}");
    }
}

#[tokio::test]
async fn a_reload_keeps_the_old_token_and_any_other_placeholder_is_listed() {
    let launch = Tagway::run().env("TAGWAY_ADMIN_TOKEN", "$3cr$et");
    let tagway = launch.config("datacenter = '$DC'").start().await;
    tagway
        .wait_for_problem(&["placeholder", "datacenter"])
        .await;
    let checked = run_tagway(&["check", tagway.config_file().to_str().unwrap()]).await;
    assert!(
        checked
            .success()
            .contains("`datacenter` holds a placeholder")
    );

    tagway.replace_config("admin_read_token = '{{ env \"T\" }}'");
    tagway
        .wait_for_problem(&["bad-config", "TAGWAY_ADMIN_READ_TOKEN"])
        .await;
}
