//! Tests certificates from Vault's PKI engine.

use serde_json::json;

use super::{PKI_POLICY, Site, launch, mount_pki, served, wait_for_no_problem};
use crate::support::{Port, Tagway, Vault, eventually, eventually_eq, eventually_some};

/// A config with a route for each host. `keys` go into `[vault]`.
fn config(site: &Site, keys: &str, hosts: &[&str]) -> String {
    let tags = Vec::from_iter(hosts.iter().map(|host| format!("tagway.route={host}")));
    let app = site.backend.address();
    format!(
        "[vault]\npki = 'pki/issue/tagway'\ndomains = ['Shop.test', 'refused.test']\n{keys}
         [[service]]\nname = 'app'\naddress = '{app}'\ntags = {tags:?}"
    )
}

/// The number of certificates that Vault has issued, apart from its root.
async fn issued(vault: &Vault) -> usize {
    let listed = vault.get("pki/certs?list=true").await;
    listed["data"]["keys"].as_array().unwrap().len() - 1
}

async fn is_trusted(site: &Site, tagway: &Tagway, host: &str) -> bool {
    let reply = site.curl(tagway, host, &[]).await;
    reply.stdout.starts_with("HTTP/2 200")
}

async fn wait_for_another(tagway: &Tagway, host: &str, old: &[u8]) -> Vec<u8> {
    eventually_some("a new certificate", async || {
        let served = served(tagway.listener("websecure"), host).await;
        served.filter(|new| new != old)
    })
    .await
}

async fn start(site: &Site, config: &str) -> (Vault, Tagway) {
    let vault = Vault::start().await;
    site.write("ca.pem", &mount_pki(&vault).await);
    vault.set_policy("pki", PKI_POLICY).await;
    let token = vault.token("pki", json!({})).await;
    let launch = launch(&vault, config).env("VAULT_TOKEN", &token);
    (vault, launch.start().await)
}

#[tokio::test]
async fn only_exact_hosts_of_routes_within_the_domains_are_issued_and_only_once() {
    let site = Site::new();
    let hosts = [
        "a.refused.test",
        "www.shop.test",
        "*.any.shop.test",
        "www.other.test",
    ];
    let (vault, mut tagway) = start(&site, &config(&site, "", &hosts)).await;
    let host = "www.shop.test";
    eventually("trust", async || is_trusted(&site, &tagway, host).await).await;
    tagway
        .wait_for_problem(&["a.refused.test", "not allowed"])
        .await;
    tagway
        .wait_for_log("*.any.shop.test needs a wildcard")
        .await;
    let listener = tagway.listener("websecure");
    for stranger in ["sni.shop.test", "x.any.shop.test", "www.other.test"] {
        assert_eq!(served(listener, stranger).await, None, "{stranger}");
    }
    for route in ["*.any.shop.test", "www.other.test"] {
        tagway
            .wait_for_problem(&[route, "fail their TLS handshakes"])
            .await;
    }
    let first = served(listener, host).await.unwrap();

    vault.seal().await;
    tagway.replace_config(&config(&site, "", &[host, "new.shop.test"]));
    tagway.restart().await;
    let listener = tagway.listener("websecure");
    assert_eq!(served(listener, host).await.unwrap(), first);
    tagway.wait_for_problem(&["is sealed, so"]).await;
    tagway.wait_for_problem(&["new.shop.test", "sealed"]).await;
    vault.unseal().await;
    let is_new_trusted = async || is_trusted(&site, &tagway, "new.shop.test").await;
    eventually("trust", is_new_trusted).await;
    wait_for_no_problem(&tagway).await;
    assert_eq!(served(listener, host).await.unwrap(), first);
    assert_eq!(issued(&vault).await, 2);

    tagway.command(&["certs", "renew", host]).await.success();
    let second = wait_for_another(&tagway, host, &first).await;

    // ACME is left with the hosts that are not Vault's. Its CA is a port where nothing listens.
    let no_ca = Port::reserve();
    let acme = format!(
        "[acme]\naccept_terms = true\ndomains = 'test'\ndirectory = 'https://{}/'",
        no_ca.address()
    );
    tagway.replace_config(&config(&site, &acme, &[host, "www.other.test"]));
    let names = async || {
        let all = tagway.read("/v1/certificates").await;
        let names = all.as_array().unwrap().iter().map(|it| it["name"].clone());
        Vec::from_iter(names)
    };
    let expected = [
        "acme/www.other.test",
        "vault-pki/new.shop.test",
        "vault-pki/www.shop.test",
    ];
    eventually_eq("the certificates", names, expected).await;

    tagway.replace_config("[tls]\nself_signed = true");
    wait_for_another(&tagway, host, &second).await;
    assert_eq!(issued(&vault).await, 3);
}

#[tokio::test]
async fn a_short_certificate_is_renewed_and_stays_while_that_fails() {
    let (site, host) = (Site::new(), "www.shop.test");
    let (vault, tagway) = start(&site, &config(&site, "ttl = '6s'", &[host])).await;
    let expiry = r#"tagway_certificate_expiry_timestamp_seconds{name="vault-pki/www.shop.test"}"#;
    let first = wait_for_another(&tagway, host, &[]).await;
    let first_expiry = tagway.series(expiry).await.unwrap();
    wait_for_another(&tagway, host, &first).await;
    assert!(is_trusted(&site, &tagway, host).await);
    // Counted from the backdated start, the first would have been due at once.
    assert!(tagway.series(expiry).await.unwrap() >= first_expiry + 3.0);

    let rules = PKI_POLICY.replace("pki/issue/tagway\" {", "pki/issue/other\" {");
    vault.set_policy("pki", &rules).await;
    tagway.wait_for_problem(&[host, "permission denied"]).await;
    let kept = served(tagway.listener("websecure"), host).await.unwrap();
    vault.set_policy("pki", PKI_POLICY).await;
    wait_for_another(&tagway, host, &kept).await;
    wait_for_no_problem(&tagway).await;
}

#[tokio::test]
async fn an_expired_file_holds_up_no_order_and_a_revoked_token_is_listed_between_orders() {
    let (site, host) = (Site::new(), "www.shop.test");
    let mut expired = rcgen::CertificateParams::new([host.to_owned()]).unwrap();
    expired.not_after = rcgen::date_time_ymd(2020, 1, 1);
    let key = rcgen::KeyPair::generate().unwrap();
    site.write("old.crt", &expired.self_signed(&key).unwrap().pem());
    site.write("old.key", &key.serialize_pem());
    let (cert, key) = (site.path("old.crt"), site.path("old.key"));
    let file = format!("[[tls.certificate]]\ncert = {cert:?}\nkey = {key:?}");
    let (vault, tagway) = start(&site, &config(&site, &file, &[host])).await;
    eventually("trust", async || is_trusted(&site, &tagway, host).await).await;
    tagway.command(&["certs", "renew", host]).await.success();

    vault
        .post("sys/leases/revoke-prefix/auth/token/create", json!({}))
        .await;
    tagway
        .wait_for_problem(&["token", "cannot be checked"])
        .await;
}
