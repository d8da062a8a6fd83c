//! A real Consul with Connect, and instances that are members of its mesh.
//!
//! Every instance registers the port of one decoy, which is named `plain`. So a request that goes
//! around the mesh shows in who answers it.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;

use reqwest::Method;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use serde_json::{Value, json};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::support::{
    Backend, Consul, ConsulOptions, Launch, Port, Process, Request, Service, Tagway, eventually,
    eventually_some, tool,
};

pub struct Mesh {
    pub consul: Consul,
    pub decoy: Backend,
    /// The token of the sidecars, if Consul has ACLs.
    token: Option<String>,
}

/// A running `consul connect proxy`.
pub struct Sidecar {
    pub port: Port,
    _process: Process,
}

impl Mesh {
    pub async fn start() -> Self {
        Self::start_with(ConsulOptions::default()).await
    }

    pub async fn start_with(mut options: ConsulOptions) -> Self {
        options.hcl += "\nconnect { enabled = true }";
        let has_acl = options.acl;
        let consul = Consul::start_with(options).await;
        let mut token = None;
        if has_acl {
            let rules = r#"service_prefix "" { policy = "write" }"#;
            token = Some(consul.token(rules).await);
        }
        Self {
            consul,
            decoy: Backend::start("plain"),
            token,
        }
    }

    pub fn tagway(&self) -> Launch {
        Tagway::run().consul(&self.consul).args(&["--connect"])
    }

    /// An instance of `service` whose registered port is the decoy's.
    pub fn instance(&self, service: &str, id: &str, tags: &[&str]) -> Service {
        Service::at(service, id, self.decoy.address()).tags(tags)
    }

    /// Registers `instance` with a sidecar on `port` that leads to `app`. The sidecar inherits the
    /// instance's tags, unless it has `own_tags`.
    pub async fn register(
        &self,
        instance: &Service,
        own_tags: &[&str],
        port: &Port,
        app: SocketAddr,
    ) {
        let mut body = instance.for_consul();
        body["Connect"] = json!({"SidecarService": {
            "Port": port.number(),
            "Tags": own_tags,
            "Proxy": {"LocalServicePort": app.port(), "Config": {"bind_address": "127.0.0.1"}},
            "Checks": [{"Name": "listening", "TCP": port.address(), "Interval": "1s"}],
        }});
        self.consul.put("/v1/agent/service/register", &body).await;
    }

    /// Registers `instance`, runs its sidecar, and waits until that passes its check.
    pub async fn sidecar(&self, instance: &Service, own_tags: &[&str], app: SocketAddr) -> Sidecar {
        let port = Port::reserve();
        self.register(instance, own_tags, &port, app).await;
        let mut command = Command::new(tool("consul"));
        command
            .env_clear()
            .args(["connect", "proxy", "-sidecar-for"]);
        command.args([&instance.id, "-http-addr", &self.consul.url()]);
        command.envs(self.token.iter().map(|token| ("CONSUL_HTTP_TOKEN", token)));
        let process = Process::spawn(command);
        let path = format!("/v1/health/connect/{}?passing", instance.name);
        let id = format!("\"{}-sidecar-proxy\"", instance.id);
        let passes = async || self.consul.get(&path).await.to_string().contains(&id);
        eventually("the sidecar to pass its check", passes).await;
        Sidecar {
            port,
            _process: process,
        }
    }

    /// Registers a Connect-native instance, which requires a client certificate from the mesh and
    /// passes its connections to `app`. Unlike a sidecar, it goes on working without Consul.
    pub async fn native(&self, service: &str, tags: &[&str], app: &Backend) {
        let acceptor = self.acceptor(service).await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let instance = Service::at(service, app.name(), listener.local_addr().unwrap());
        let app = app.address();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let handshake = acceptor.accept(socket);
                tokio::spawn(async move {
                    let mut client = handshake.await?;
                    copy_bidirectional(&mut client, &mut TcpStream::connect(app).await?).await
                });
            }
        });
        let mut body = instance.tags(tags).for_consul();
        body["Connect"] = json!({"Native": true});
        self.consul.put("/v1/agent/service/register", &body).await;
    }

    pub async fn leaf(&self, service: &str) -> Value {
        let path = format!("/v1/agent/connect/ca/leaf/{service}");
        eventually_some("the CA to issue a leaf", async || {
            let reply = self.consul.request(Method::GET, &path).reply().await;
            (reply.status == 200).then(|| reply.json())
        })
        .await
    }

    async fn acceptor(&self, service: &str) -> TlsAcceptor {
        let leaf = self.leaf(service).await;
        let pem = |value: &Value| value.as_str().unwrap().as_bytes().to_vec();
        let root = &self.consul.get("/v1/agent/connect/ca/roots").await["Roots"][0];
        let mut roots = RootCertStore::empty();
        let root = CertificateDer::from_pem_slice(&pem(&root["RootCert"])).unwrap();
        roots.add(root).unwrap();
        let chain = CertificateDer::from_pem_slice(&pem(&leaf["CertPEM"])).unwrap();
        let key = PrivateKeyDer::from_pem_slice(&pem(&leaf["PrivateKeyPEM"])).unwrap();
        #[allow(deprecated, reason = "ring is the provider that Pingora uses")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(clients.build().unwrap());
        TlsAcceptor::from(Arc::new(config.with_single_cert(vec![chain], key).unwrap()))
    }

    /// Creates an intention, and returns its path in the API.
    pub async fn intention(&self, source: &str, destination: &str, action: &str) -> String {
        let body = json!({"SourceName": source, "DestinationName": destination, "Action": action});
        let request = self.consul.request(Method::POST, "/v1/connect/intentions");
        let created = request.json(&body).reply().await.success().json();
        format!("/v1/connect/intentions/{}", created["ID"].as_str().unwrap())
    }
}
