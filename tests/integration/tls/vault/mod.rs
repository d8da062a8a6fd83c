//! Tests certificates from a real Vault. Every token has only a policy that tagway ships.

mod kv;
mod pki;
mod token;

use std::net::SocketAddr;

use reqwest::tls::TlsInfo;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::json;

use super::Site;
use crate::support::{Launch, Tagway, Vault, client_builder, eventually};

const KV_POLICY: &str = include_str!("../../../../deploy/acl/vault-kv.hcl");
const PKI_POLICY: &str = include_str!("../../../../deploy/acl/vault-pki.hcl");
const KV_CONFIG: &str = "[vault]\nkv = '/secret/tagway/certs/'\nrefresh = '1s'";

fn launch(vault: &Vault, config: &str) -> Launch {
    let launch = Tagway::run().env("VAULT_ADDR", &vault.url());
    launch.config(config).args(&["--listen-tls", "127.0.0.1:0"])
}

/// The certificate that `host` gets, trusted or not.
async fn served(listener: SocketAddr, host: &str) -> Option<Vec<u8>> {
    let builder = client_builder().tls_danger_accept_invalid_certs(true);
    let client = builder.tls_info(true).resolve(host, listener).build();
    let url = format!("https://{host}:{}/", listener.port());
    let response = client.unwrap().get(url).send().await.ok()?;
    let info = response.extensions().get::<TlsInfo>()?;
    Some(info.peer_certificate()?.to_vec())
}

async fn serves(listener: SocketAddr, host: &str, chain: &str) -> bool {
    let leaf = CertificateDer::from_pem_slice(chain.as_bytes()).unwrap();
    served(listener, host).await == Some(leaf.to_vec())
}

async fn wait_until_served(listener: SocketAddr, host: &str, chain: &str) {
    let what = format!("the certificate for {host}");
    eventually(&what, async || serves(listener, host, chain).await).await;
}

async fn wait_for_no_problem(tagway: &Tagway) {
    eventually("no problem", async || tagway.problems().await.is_empty()).await;
}

/// Stores a new certificate for `host` in the KV store of version 2, and returns its chain.
async fn store(vault: &Vault, site: &Site, name: &str, host: &str) -> String {
    let [cert, key] = site.issue(name, host);
    let path = format!("secret/data/tagway/certs/{name}");
    let secret = json!({"data": {"cert": cert, "key": key}});
    vault.post(&path, secret).await;
    cert
}

/// Mounts a PKI engine whose role `tagway` allows the hosts under `shop.test` and `other.test`.
/// Returns its root.
async fn mount_pki(vault: &Vault) -> String {
    vault.post("sys/mounts/pki", json!({"type": "pki"})).await;
    let root = json!({"common_name": "root", "key_type": "ec", "ttl": "100h"});
    let root = vault.post("pki/root/generate/internal", root).await.json();
    let role = json!({
        "allowed_domains": ["shop.test", "other.test"],
        "allow_subdomains": true,
        "key_type": "ec",
        "ttl": "1h",
    });
    vault.post("pki/roles/tagway", role).await;
    root["data"]["certificate"].as_str().unwrap().to_owned()
}
