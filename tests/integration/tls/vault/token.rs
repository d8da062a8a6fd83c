//! Tests how tagway obtains and keeps its token for Vault, and where it sends it.

use std::time::Duration;

use axum::response::Redirect;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::time::sleep;

use super::{KV_CONFIG, KV_POLICY, Site};
use super::{launch, served, serves, store, wait_for_no_problem, wait_until_served};
use crate::support::{Nomad, NomadOptions, Port, Request, Vault, eventually};

#[tokio::test]
async fn a_token_is_renewed_and_its_file_is_read_again() {
    let (site, vault) = (Site::new(), Vault::start().await);
    vault.set_policy("kv", KV_POLICY).await;
    let chain = store(&vault, &site, "a", "a.test").await;
    let file = site.path("token");
    let launch = launch(&vault, KV_CONFIG).env("VAULT_TOKEN_FILE", file.to_str().unwrap());
    let tagway = launch.start().await;
    let listener = tagway.listener("websecure");
    tagway.wait_for_problem(&["no token", "missing"]).await;

    let periodic = vault.token("kv", json!({"period": "5s"})).await;
    site.write("token", &format!("\u{feff}{periodic}\r\n"));
    wait_until_served(listener, "a.test", &chain).await;
    sleep(Duration::from_secs(6)).await;
    let chain = store(&vault, &site, "a", "a.test").await;
    wait_until_served(listener, "a.test", &chain).await;
    wait_for_no_problem(&tagway).await;

    let capped = json!({"ttl": "6s", "explicit_max_ttl": "7s"});
    let capped = vault.token("kv", capped).await;
    site.write("token", &capped);
    tagway.wait_for_problem(&["about to expire"]).await;
    tagway.wait_for_problem(&["has expired"]).await;
    tagway.wait_for_problem(&["permission denied"]).await;
    assert!(serves(listener, "a.test", &chain).await);

    let request = vault.request(Method::POST, "auth/token/create");
    let request = request.header("X-Vault-Wrap-TTL", "60s");
    let wrapped = request.json(&json!({"policies": ["kv"]})).reply().await;
    let wrapped = wrapped.json()["wrap_info"]["token"].clone();
    let wrapped = wrapped.as_str().unwrap();
    site.write("token", wrapped);
    wait_for_no_problem(&tagway).await;
    // A reload must not unwrap the token a second time.
    let slower = KV_CONFIG.replace("1s", "2s");
    tagway.replace_config(&format!("{slower}\n[[route]]\nmatch = '/'\nrespond = 204"));
    tagway.wait_for_answerer("/", "204").await;
    let chain = store(&vault, &site, "a", "a.test").await;
    wait_until_served(listener, "a.test", &chain).await;
    let log = tagway.process.log();
    for token in [&*periodic, &*capped, wrapped] {
        assert!(!log.contains(token));
    }
}

/// A standby that forwards no request needs a cluster, so a small server stands in for it.
#[tokio::test]
async fn a_standbys_redirect_is_followed_only_if_the_config_allows_it() {
    let (site, vault) = (Site::new(), Vault::start().await);
    vault.set_policy("kv", KV_POLICY).await;
    let token = vault.token("kv", json!({})).await;
    let chain = store(&vault, &site, "a", "a.test").await;
    let active = vault.url();
    let redirect =
        move |uri: http::Uri| async move { Redirect::temporary(&format!("{active}{uri}")) };
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = format!("{KV_CONFIG}\naddress = '{}'", socket.local_addr().unwrap());
    let standby = axum::Router::new().fallback(redirect);
    tokio::spawn(async move { axum::serve(socket, standby).await });

    let launch = launch(&vault, &config).env("VAULT_TOKEN", &token);
    let tagway = launch.start().await;
    let listener = tagway.listener("websecure");
    tagway
        .wait_for_problem(&[&vault.url(), "follow_redirects"])
        .await;
    assert_eq!(served(listener, "a.test").await, None);
    tagway.replace_config(&format!("{config}\nfollow_redirects = true"));
    wait_until_served(listener, "a.test", &chain).await;
    wait_for_no_problem(&tagway).await;
}

/// Starts a Nomad whose workload identities Vault accepts, for the roles `periodic` and `capped`.
async fn start_nomad(vault: &Vault) -> Nomad {
    let hcl = format!(
        r#"
vault {{
  enabled = true
  address = "{}"
  default_identity {{ aud = ["vault.io"], ttl = "1h" }}
}}
client {{
  options = {{ "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean" }}
}}"#,
        vault.url()
    );
    let options = NomadOptions {
        hcl,
        ..NomadOptions::default()
    };
    let nomad = Nomad::start_with(options).await;
    vault
        .post("sys/auth/jwt-nomad", json!({"type": "jwt"}))
        .await;
    let keys = json!({"jwks_url": format!("{}/.well-known/jwks.json", nomad.url())});
    eventually("Vault to read Nomad's keys", async || {
        let request = vault.request(Method::POST, "auth/jwt-nomad/config");
        request.json(&keys).reply().await.status < 300
    })
    .await;
    for (name, limit) in [
        ("periodic", "token_period"),
        ("capped", "token_explicit_max_ttl"),
    ] {
        let role = json!({
            "role_type": "jwt",
            "bound_audiences": ["vault.io"],
            "user_claim": "nomad_job_id",
            "token_policies": ["kv"],
            "token_no_default_policy": true,
            limit: "9s",
        });
        vault
            .post(&format!("auth/jwt-nomad/role/{name}"), role)
            .await;
    }
    nomad
}

/// A task that runs tagway, with `keys` in `[vault]`.
fn task(site: &Site, vault: &Vault, name: &str, port: &Port, keys: &str) -> Value {
    let (file, address) = (format!("{name}/tagway.toml"), port.address());
    let config = format!(
        "listen = '127.0.0.1:0'\nlisten_tls = '{address}'\nadmin = '127.0.0.1:0'
         state_dir = 'local/state'\n{KV_CONFIG}\n{keys}"
    );
    site.write(&file, &config);
    json!({
        "Name": name,
        "Driver": "raw_exec",
        "Config": {
            "command": env!("CARGO_BIN_EXE_tagway"),
            "args": ["run", "--config", site.path(&file)],
        },
        "Env": {"VAULT_ADDR": vault.url()},
        "Resources": {"CPU": 20, "MemoryMB": 512},
        "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1},
    })
}

#[tokio::test]
async fn a_nomad_task_keeps_its_access_by_a_vault_block_or_by_its_own_login() {
    let (site, vault) = (Site::new(), Vault::start().await);
    vault.set_policy("kv", KV_POLICY).await;
    let chain = store(&vault, &site, "a", "a.test").await;
    let nomad = start_nomad(&vault).await;
    let ports = [Port::reserve(), Port::reserve()];
    let mut by_block = task(&site, &vault, "block", &ports[0], "");
    by_block["Vault"] = json!({"Role": "periodic", "ChangeMode": "noop", "Env": true});
    let login = "role = 'capped'\nauth_path = 'jwt-nomad'\njwt_file = 'secrets/nomad_edge.jwt'";
    let mut by_login = task(&site, &vault, "login", &ports[1], login);
    by_login["Identities"] = json!([{"Name": "edge", "Audience": ["vault.io"], "File": true}]);
    let group = json!({
        "Name": "edge",
        "EphemeralDisk": {"SizeMB": 10},
        "Tasks": [by_block, by_login],
    });
    let job = json!({"ID": "edge", "Datacenters": ["*"], "TaskGroups": [group]});
    nomad.post("/v1/jobs", &json!({"Job": job})).await;
    for port in &ports {
        wait_until_served(port.address(), "a.test", &chain).await;
    }

    let allocation = nomad.get("/v1/job/edge/allocations").await[0]["ID"].clone();
    let allocation = allocation.as_str().unwrap();
    let path = format!("/v1/client/fs/logs/{allocation}?task=login&type=stderr&plain=true");
    let log = async || nomad.request(Method::GET, &path).reply().await.body;
    let logins = async || log().await.matches("logged in to Vault").count();
    eventually("a second login", async || logins().await > 1).await;
    assert!(!log().await.contains("permission denied"));

    let all_logins = "sys/leases/revoke-prefix/auth/jwt-nomad/login";
    vault.post(all_logins, json!({"sync": true})).await;
    let chain = store(&vault, &site, "a", "a.test").await;
    for port in &ports {
        wait_until_served(port.address(), "a.test", &chain).await;
    }
    let tasks = &nomad.get(&format!("/v1/allocation/{allocation}")).await["TaskStates"];
    assert_eq!(tasks["block"]["Restarts"], 0);
}
