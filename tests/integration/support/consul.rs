//! Runs a real Consul agent on loopback for a test.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use reqwest::{Client, Method, RequestBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::certificates::write_certificates;
use super::{Port, Process, Reply, Request, Service, Signal, client, eventually, tool};

const MANAGEMENT_TOKEN: &str = "3f0c1a52-7d1e-4b0a-9a55-0c6e2f1d8b47";
const NODE: &str = "agent";

/// The settings with which a `Consul` starts.
#[derive(Debug, Clone, Default)]
pub struct ConsulOptions {
    /// Denies by default. The helpers use a management token; `Consul::token` makes others.
    pub acl: bool,
    /// Serves HTTPS as well, at `Consul::tls_url`.
    pub tls: bool,
    /// Keeps the agent's data over a restart, but takes seconds to start. Otherwise the agent comes
    /// back empty.
    pub persistent: bool,
    /// Names its datacenter, and opens the WAN port for `Consul::join`.
    pub datacenter: Option<&'static str>,
    /// The port of its DNS server, which is off by default.
    pub dns_port: Option<u16>,
    /// More agent configuration, as HCL.
    pub hcl: String,
}

/// A running Consul agent, with methods that call its API. Dropping it kills the agent.
pub struct Consul {
    process: Process,
    options: ConsulOptions,
    ports: Ports,
    client: Client,
    folder: TempDir,
}

/// The ports that are reserved for the agent, so that a restart can use the same ones.
struct Ports {
    http: Port,
    https: Port,
    server: Port,
    serf_lan: Port,
    serf_wan: Port,
}

impl Consul {
    pub async fn start() -> Self {
        Self::start_with(ConsulOptions::default()).await
    }

    pub async fn start_in(datacenter: &'static str) -> Self {
        Self::start_with(ConsulOptions {
            datacenter: Some(datacenter),
            ..ConsulOptions::default()
        })
        .await
    }

    /// Joins `other` over the WAN, and waits until requests reach it.
    pub async fn join(&mut self, other: &Self) {
        let path = format!("/v1/agent/join/{}?wan=1", other.ports.serf_wan.address());
        self.put(&path, &Value::Null).await;
        let datacenter = other.options.datacenter.expect("a datacenter");
        self.wait_for(&format!("/v1/catalog/service/consul?dc={datacenter}"), NODE)
            .await;
    }

    pub async fn start_with(options: ConsulOptions) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let ports = Ports {
            http: Port::reserve(),
            https: Port::reserve(),
            server: Port::reserve(),
            serf_lan: Port::reserve(),
            serf_wan: Port::reserve(),
        };
        configure(folder.path(), &ports, &options);
        let process = spawn(folder.path(), &options);
        let mut consul = Self {
            process,
            options,
            ports,
            client: client(),
            folder,
        };
        consul.wait_until_ready().await;
        consul
    }

    /// Kills the agent. Its ports stay reserved for `restart`.
    pub fn stop(&mut self) {
        self.process.kill();
    }

    pub async fn restart(&mut self) {
        self.stop();
        self.client = client();
        self.process = spawn(self.folder.path(), &self.options);
        self.wait_until_ready().await;
    }

    /// SIGSTOP makes a hung agent, and SIGCONT revives it.
    pub fn signal(&mut self, signal: Signal) {
        self.process.signal(signal);
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    pub fn port(&self) -> u16 {
        self.ports.http.number()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.ports.http.address())
    }

    pub fn tls_url(&self) -> String {
        format!("https://{}", self.ports.https.address())
    }

    /// The authority behind the certificate at `tls_url`.
    pub fn ca_file(&self) -> PathBuf {
        self.folder.path().join("ca.pem")
    }

    /// A request with every right, for a `path` such as `/v1/txn`.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.client.request(method, self.url() + path);
        if self.options.acl {
            request.header("x-consul-token", MANAGEMENT_TOKEN)
        } else {
            request
        }
    }

    pub async fn get(&self, path: &str) -> Value {
        self.request(Method::GET, path)
            .reply()
            .await
            .success()
            .json()
    }

    pub async fn put(&self, path: &str, body: &Value) -> Reply {
        self.request(Method::PUT, path)
            .json(body)
            .reply()
            .await
            .success()
    }

    pub async fn register(&self, service: &Service) {
        self.put("/v1/agent/service/register", &service.for_consul())
            .await;
    }

    pub async fn deregister(&self, id: &str) {
        self.put(&format!("/v1/agent/service/deregister/{id}"), &Value::Null)
            .await;
    }

    /// Sets the status of the check that `Service::check` gave an instance.
    pub async fn set_check(&self, id: &str, status: &str) {
        let path = format!("/v1/agent/check/update/service:{id}");
        self.put(&path, &json!({"Status": status})).await;
    }

    pub async fn kv_put(&self, key: &str, value: &str) {
        let request = self.request(Method::PUT, &format!("/v1/kv/{key}"));
        request.body(value.to_owned()).reply().await.success();
    }

    pub async fn kv_get(&self, key: &str) -> Option<String> {
        let reply = self
            .request(Method::GET, &format!("/v1/kv/{key}?raw"))
            .reply()
            .await;
        (reply.status != 404).then(|| reply.success().body)
    }

    pub async fn kv_delete(&self, key: &str) {
        self.request(Method::DELETE, &format!("/v1/kv/{key}"))
            .reply()
            .await
            .success();
    }

    /// The secret of a new token whose policy has these HCL `rules`.
    pub async fn token(&self, rules: &str) -> String {
        let name = format!("policy-{}", fastrand::u64(..));
        self.put("/v1/acl/policy", &json!({"Name": name, "Rules": rules}))
            .await;
        let token = self
            .put("/v1/acl/token", &json!({"Policies": [{"Name": name}]}))
            .await;
        token.json()["SecretID"].as_str().unwrap().to_owned()
    }

    /// The agent lists itself once it is the leader. The ACL system comes up separately.
    async fn wait_until_ready(&mut self) {
        self.wait_for("/v1/catalog/service/consul", NODE).await;
        if self.options.acl {
            self.wait_for("/v1/acl/tokens", "Anonymous").await;
        }
    }

    async fn wait_for(&mut self, path: &str, text: &str) {
        eventually("Consul to start", async || {
            self.process.assert_running();
            let reply = Reply::to(self.request(Method::GET, path)).await;
            reply.is_ok_and(|reply| reply.status == 200 && reply.body.contains(text))
        })
        .await;
    }
}

fn spawn(folder: &Path, options: &ConsulOptions) -> Process {
    let mut command = Command::new(tool("consul"));
    command.env_clear().current_dir(folder);
    command.args(["agent", "-config-file=agent.json", "-config-file=more.hcl"]);
    if options.persistent {
        command.args(["-server", "-bootstrap", "-data-dir=data"]);
    } else {
        command.arg("-dev");
    }
    Process::spawn(command)
}

/// Keeps the agent on loopback, and from calling home.
fn configure(folder: &Path, ports: &Ports, options: &ConsulOptions) {
    let mut config = json!({
        "node_name": NODE,
        "bind_addr": "127.0.0.1",
        "client_addr": "127.0.0.1",
        "disable_update_check": true,
        "log_level": "info",
        "connect": {"enabled": false},
        "performance": {"raft_multiplier": 1},
        "ports": {
            "http": ports.http.number(),
            "server": ports.server.number(),
            "serf_lan": ports.serf_lan.number(),
            "serf_wan": -1,
            "dns": options.dns_port.map_or(-1, i32::from),
            "grpc": -1,
        },
    });
    // Later versions listen on one more port by default, whose key earlier ones refuse.
    if version() >= (1, 14) {
        config["ports"]["grpc_tls"] = json!(-1);
    }
    if let Some(datacenter) = options.datacenter {
        config["datacenter"] = json!(datacenter);
        config["ports"]["serf_wan"] = json!(ports.serf_wan.number());
    }
    if options.acl {
        let tokens = json!({"master": MANAGEMENT_TOKEN, "agent": MANAGEMENT_TOKEN});
        config["primary_datacenter"] = json!("dc1");
        config["acl"] = json!({"enabled": true, "default_policy": "deny", "tokens": tokens});
    }
    if options.tls {
        write_certificates(folder);
        config["ports"]["https"] = json!(ports.https.number());
        config["cert_file"] = json!("agent.pem");
        config["key_file"] = json!("agent.key");
    }
    fs::write(folder.join("agent.json"), config.to_string()).unwrap();
    fs::write(folder.join("more.hcl"), &options.hcl).unwrap();
}

/// Major and minor, from a first line such as `Consul v1.7.3`.
fn version() -> (u32, u32) {
    let output = Command::new(tool("consul"))
        .arg("version")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    let mut numbers = text
        .split(['v', '.', ' '])
        .filter_map(|part| part.parse().ok());
    numbers.next().zip(numbers.next()).expect("a version")
}
