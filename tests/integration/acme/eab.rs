//! Tests external account binding, against a CA that requires it.

use std::fs;

use serde_json::json;

use super::pebble::Pebble;
use super::{DAY, route};
use crate::support::{Tagway, run_tagway};

const HMAC: &str = "-_-_c2VjcmV0IHNlY3JldCBzZWNyZXQgc2VjcmV0IHNlY3JldA";
const OTHER_HMAC: &str = "b3RoZXIgb3RoZXIgb3RoZXIgb3RoZXIgb3RoZXIgb3RoZXIh";

#[tokio::test]
async fn the_account_follows_the_binding_in_the_config() {
    let pebble = Pebble::start_with_keys(DAY, json!({"one": HMAC, "two": OTHER_HMAC})).await;
    // Each step has a host of its own, since a host that failed is in backoff.
    let config = |host: &str, eab: &str| format!("{}{}{eab}", route(host), pebble.table());
    let launch = Tagway::run().config(&config("a.shop.test/", ""));
    let launch = launch.listen(Some(&pebble.challenge_address()));
    let tagway = launch.args(&["--listen-tls", "127.0.0.1:0"]).start().await;
    let required = ["requires an external account binding", "[acme.eab]"];
    tagway.wait_for_problem(&required).await;

    let wrong = format!("[acme.eab]\nkid = 'one'\nhmac = '{OTHER_HMAC}'");
    tagway.replace_config(&config("b.shop.test/", &wrong));
    let refused = [
        "b.shop.test",
        "refuses it with the external account binding",
    ];
    let problem = tagway.wait_for_problem(&refused).await.to_string();

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), HMAC.replace("-_", "+/") + "==\n").unwrap();
    let right = format!("[acme.eab]\nkid = 'one'\nhmac_file = {:?}", file.path());
    for host in ["c.shop.test", "d.shop.test"] {
        tagway.replace_config(&config(&format!("{host}/"), &right));
        pebble.certificate(&tagway, host).await;
        assert_eq!(pebble.accounts(), 1);
    }

    tagway.replace_config(&config("e.shop.test/", &wrong.replace("one", "two")));
    pebble.certificate(&tagway, "e.shop.test").await;
    assert_eq!(pebble.accounts(), 2);
    let shown = problem + &tagway.process.log();
    assert!(!shown.contains(HMAC) && !shown.contains(OTHER_HMAC));
}

#[tokio::test]
async fn traefiks_binding_and_tls_challenge_carry_over_and_print_no_secret() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("traefik.yml");
    let text = format!(
        "entryPoints: {{websecure: {{address: '127.0.0.1:0', http: {{tls: {{}}}}}}}}\n\
         certificatesResolvers: {{zero: {{acme: {{tlsChallenge: {{}}, eab: {{kid: one, hmacEncoded: '{HMAC}'}}}}}}}}"
    );
    fs::write(&file, text).unwrap();
    let args = [
        "migrate",
        "--print-config",
        "--traefik-config",
        file.to_str().unwrap(),
    ];
    let printed = run_tagway(&args).await.success();
    for expected in [
        "challenge = \"tls-alpn-01\"",
        "[acme.resolver.zero.eab]",
        "kid = \"one\"",
        "hmac_file = \"/etc/tagway/acme.resolver.zero.hmac\"",
    ] {
        assert!(printed.contains(expected), "{printed}");
    }
    assert!(
        !printed.contains(HMAC) && !printed.contains("tlsChallenge"),
        "{printed}"
    );
}
