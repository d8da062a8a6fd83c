//! Tests certificates from Vault's KV store, and Fabio's sources that lead to Vault.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, KeyPair};
use serde_json::json;

use super::{KV_CONFIG, KV_POLICY, PKI_POLICY, Site};
use super::{launch, mount_pki, serves, store, wait_for_no_problem, wait_until_served};
use crate::support::{Tagway, Vault, eventually, run_tagway};

#[tokio::test]
async fn secrets_are_followed_and_no_failure_costs_a_certificate() {
    let (site, mut vault) = (Site::new(), Vault::start().await);
    vault.set_policy("kv", KV_POLICY).await;
    let token = vault.token("kv", json!({})).await;
    let first = store(&vault, &site, "a", "a.test").await;
    let shop = store(&vault, &site, "team/shop", "*.shop.test").await;
    let launch = launch(&vault, KV_CONFIG).env("VAULT_TOKEN", &token);
    let mut tagway = launch.start().await;
    let listener = tagway.listener("websecure");
    wait_until_served(listener, "www.shop.test", &shop).await;
    assert!(serves(listener, "unknown.test", &first).await);
    let expiry = r#"tagway_certificate_expiry_timestamp_seconds{name="vault-kv/team/shop"}"#;
    assert_eq!(tagway.series(expiry).await, Some(4_102_444_800.0));
    wait_for_no_problem(&tagway).await;

    // A bad secret keeps its certificate, and holds up no other.
    let [cert, key] = site.issue("new", "*.shop.test");
    let path = "secret/data/tagway/certs/team/shop";
    let cut = json!({"data": {"cert": cert, "key": key[..120]}});
    vault.post(path, cut).await;
    let default = store(&vault, &site, "default", "default.test").await;
    tagway
        .wait_for_problem(&["team/shop", "stays in use"])
        .await;
    wait_until_served(listener, "unknown.test", &default).await;
    assert!(serves(listener, "www.shop.test", &shop).await);
    let [crlf_cert, crlf_key] = [&cert, &key].map(|pem| pem.replace('\n', "\r\n"));
    let untidy = json!({"data": {"Cert": format!("\u{feff}{crlf_cert}"), "key": crlf_key}});
    vault.post(path, untidy).await;
    wait_until_served(listener, "www.shop.test", &cert).await;

    // Neither a certificate that clients would refuse nor a mistyped folder costs a good one.
    let mut early = CertificateParams::new(["*.shop.test".to_owned()]).unwrap();
    let mut for_clients = early.clone();
    early.not_before = rcgen::date_time_ymd(2090, 1, 1);
    for_clients.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    for (params, cause) in [(early, "valid only from 2090"), (for_clients, "key usage")] {
        let key = KeyPair::generate().unwrap();
        let (bad, key) = (params.self_signed(&key).unwrap().pem(), key.serialize_pem());
        vault
            .post(path, json!({"data": {"cert": bad, "key": key}}))
            .await;
        tagway.wait_for_problem(&["stays in use", cause]).await;
        assert!(serves(listener, "www.shop.test", &cert).await);
    }
    vault
        .post(path, json!({"data": {"cert": cert, "key": key}}))
        .await;
    tagway.replace_config(&KV_CONFIG.replace("certs/", "certs/typo"));
    tagway.wait_for_problem(&["no secret under"]).await;
    assert!(serves(listener, "www.shop.test", &cert).await);
    tagway.replace_config(KV_CONFIG);

    // A deleted secret stays listed.
    vault.delete("secret/data/tagway/certs/a").await;
    wait_until_served(listener, "a.test", &default).await;
    wait_for_no_problem(&tagway).await;

    for denied in ["data/tagway/certs/team/shop", "metadata/tagway/certs/team/"] {
        let rule = format!("path \"secret/{denied}\" {{ capabilities = [\"deny\"] }}");
        vault.set_policy("kv", &format!("{KV_POLICY}{rule}")).await;
        tagway
            .wait_for_problem(&["team/", "permission denied"])
            .await;
        assert!(serves(listener, "www.shop.test", &cert).await, "{denied}");
        vault.set_policy("kv", KV_POLICY).await;
        wait_for_no_problem(&tagway).await;
    }

    vault.seal().await;
    tagway.wait_for_problem(&["is sealed, so"]).await;
    assert!(serves(listener, "www.shop.test", &cert).await);
    vault.unseal().await;
    wait_for_no_problem(&tagway).await;
    let log = tagway.process.log();
    assert!(!log.contains(&token) && !log.contains(key.lines().nth(1).unwrap()));

    vault.stop();
    tagway.restart().await;
    let listener = tagway.listener("websecure");
    assert!(serves(listener, "www.shop.test", &cert).await);
    assert!(serves(listener, "a.test", &default).await);
    tagway.wait_for_problem(&["Vault is unreachable"]).await;
    let folder = tagway.state_dir().join("shared/tagway-secrets/vault/kv");
    let files = fs::read_dir(folder).unwrap();
    let modes = files.map(|file| file.unwrap().metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(
        Vec::from_iter(modes),
        [0o600; 4],
        "two records and their backups"
    );
}

#[tokio::test]
async fn fabios_sources_lead_to_version_1_and_to_the_pki_engine() {
    let (site, vault) = (Site::new(), Vault::start().await);
    vault.delete("sys/mounts/secret").await;
    vault.post("sys/mounts/secret", json!({"type": "kv"})).await;
    site.write("ca.pem", &mount_pki(&vault).await);
    let [cert, key] = site.issue("kv", "kv.shop.test");
    let path = "secret/tagway/certs/kv.shop.test";
    vault.post(path, json!({"cert": cert, "key": key})).await;
    let rules = format!("{KV_POLICY}{PKI_POLICY}");
    vault.set_policy("both", &rules).await;
    let token = vault.token("both", json!({})).await;
    let app = site.backend.address();
    let properties = format!(
        "registry.backend = static
         registry.static.routes = route add app www.shop.test/ http://{app}/
         proxy.cs = cs=a;type=vault;cert=secret/tagway/certs;refresh=1s;vaultfetchtoken=env:EDGE_TOKEN, \\
           cs=b;type=vault-pki;cert=pki/issue/tagway;refresh=24h, \\
           cs=c;type=vault;cert=secret/tagway/certs;clientca=secret/cas
         proxy.addr = 127.0.0.1:0;cs=a, 127.0.0.1:0;cs=b, 127.0.0.1:0;cs=c"
    );
    site.write("fabio.properties", &properties);
    let file = site.path("fabio.properties");
    let flags = ["--fabio-config", file.to_str().unwrap()];
    let launch = Tagway::run().listen(None).args(&flags);
    let launch = launch.env("VAULT_ADDR", &vault.url());
    let tagway = launch.env("EDGE_TOKEN", &token).start().await;
    let listener = tagway.listener("websecure");
    wait_until_served(listener, "kv.shop.test", &cert).await;
    wait_until_served(listener, "unknown.test", &cert).await;
    let reply = async || site.curl(&tagway, "www.shop.test", &[]).await.stdout;
    eventually("a trusted reply", async || {
        reply().await.starts_with("HTTP/2 200")
    })
    .await;
    tagway.wait_for_problem(&["websecure3 are shut"]).await;

    let printed = run_tagway(&["migrate", "--print-config", flags[0], flags[1]]).await;
    for line in [
        "pki = \"pki/issue/tagway\"",
        "domains = \"*\"",
        "token_variable = \"EDGE_TOKEN\"",
        "never for a name that only a client asks for",
    ] {
        assert!(printed.stdout.contains(line), "{line}: {printed:?}");
    }

    // A mount that is gone says nothing about its secrets.
    vault.delete("sys/mounts/secret").await;
    tagway.wait_for_problem(&["cannot be read"]).await;
    assert!(serves(listener, "kv.shop.test", &cert).await);
    vault.post("sys/mounts/secret", json!({"type": "kv"})).await;
    tagway.wait_for_problem(&["no secret under"]).await;
    assert!(!serves(listener, "kv.shop.test", &cert).await);
}
