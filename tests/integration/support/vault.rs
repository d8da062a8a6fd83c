//! A real Vault server in development mode. `secret/` is a KV store of version 2.

use std::process::Command;

use reqwest::{Client, Method, RequestBuilder};
use serde_json::{Value, json};

use super::{Port, Process, Reply, Request, client, eventually_some, tool};

const ROOT_TOKEN: &str = "root-of-the-tests";

/// A running Vault, with methods that call its API as root. Dropping it kills the server.
pub struct Vault {
    process: Process,
    port: Port,
    client: Client,
    unseal_key: String,
}

impl Vault {
    pub async fn start() -> Self {
        let port = Port::reserve();
        let mut command = Command::new(tool("vault"));
        command.env_clear().env("HOME", std::env::temp_dir());
        command.args(["server", "-dev", "-dev-no-store-token"]);
        command.arg(format!("-dev-root-token-id={ROOT_TOKEN}"));
        command.arg(format!("-dev-listen-address={}", port.address()));
        let process = Process::spawn(command);
        let unseal_key = eventually_some("Vault to start", async || {
            let log = process.log();
            let (key, _) = log.split_once("Unseal Key: ")?.1.split_once('\n')?;
            Some(key.to_owned())
        })
        .await;
        Self {
            process,
            port,
            client: client(),
            unseal_key,
        }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.port.address())
    }

    /// `path` is the part after `/v1/`.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("{}/v1/{path}", self.url());
        let request = self.client.request(method, url);
        request.header("X-Vault-Token", ROOT_TOKEN)
    }

    pub async fn get(&self, path: &str) -> Value {
        let request = self.request(Method::GET, path);
        request.reply().await.success().json()
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        let request = self.request(Method::POST, path).json(&body);
        request.reply().await.success()
    }

    pub async fn delete(&self, path: &str) {
        self.request(Method::DELETE, path).reply().await.success();
    }

    pub async fn set_policy(&self, name: &str, rules: &str) {
        let path = format!("sys/policies/acl/{name}");
        self.post(&path, json!({"policy": rules})).await;
    }

    /// Makes a token that has only `policy`. `options` are those of `auth/token/create`.
    pub async fn token(&self, policy: &str, mut options: Value) -> String {
        options["policies"] = json!([policy]);
        options["no_default_policy"] = json!(true);
        let created = self.post("auth/token/create", options).await.json();
        created["auth"]["client_token"].as_str().unwrap().to_owned()
    }

    pub async fn seal(&self) {
        self.post("sys/seal", json!({})).await;
    }

    pub async fn unseal(&self) {
        let key = json!({"key": self.unseal_key});
        self.post("sys/unseal", key).await;
    }

    pub fn stop(&mut self) {
        self.process.kill();
    }
}
