//! An ACME authority, with a name server that resolves every host to loopback.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use reqwest::tls::TlsInfo;
use reqwest::{Certificate, Client, ClientBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::support::{Port, Process, Tagway, client, eventually, eventually_some, tool};

pub struct Pebble {
    process: Process,
    _names: Option<Process>,
    /// The port to which the CA sends its HTTP challenges.
    http: Port,
    /// The port to which the CA sends its TLS-ALPN challenges.
    tls: Port,
    api: Port,
    _ports: [Port; 3],
    folder: TempDir,
    root: Certificate,
}

impl Pebble {
    /// Starts a CA whose certificates last for `lifetime` seconds.
    pub async fn start(lifetime: u32) -> Self {
        Self::start_with_dns(lifetime, None).await
    }

    /// Starts a CA that asks `server` for all names, if one is given.
    pub async fn start_with_dns(lifetime: u32, server: Option<SocketAddr>) -> Self {
        Self::launch(lifetime, server, json!({})).await
    }

    /// Starts a CA that requires one of these external accounts. Each is a key ID with its HMAC key.
    pub async fn start_with_keys(lifetime: u32, keys: Value) -> Self {
        Self::launch(lifetime, None, keys).await
    }

    async fn launch(lifetime: u32, server: Option<SocketAddr>, keys: Value) -> Self {
        let tls = Port::reserve();
        let [http, api, management, dns, dns_management] = [(); 5].map(|()| Port::reserve());
        let address = |port: &Port| port.address().to_string();
        let mut names = Command::new(tool("pebble-challtestsrv"));
        names.args(["-http01=", "-https01=", "-tlsalpn01=", "-defaultIPv6="]);
        names.args(["-dns01", &address(&dns)]);
        names.args(["-management", &address(&dns_management)]);
        let names = server.is_none().then(|| Process::spawn(names));
        let server = server.unwrap_or(dns.address());

        let folder = tempfile::tempdir().unwrap();
        let own = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let config = json!({"pebble": {
            "listenAddress": address(&api),
            "managementListenAddress": address(&management),
            "certificate": "api.pem",
            "privateKey": "api.key",
            "httpPort": http.number(),
            "tlsPort": tls.number(),
            "externalAccountBindingRequired": keys != json!({}),
            "externalAccountMACKeys": keys,
            "certificateValidityPeriod": lifetime,
        }});
        for (name, text) in [
            ("api.pem", own.cert.pem()),
            ("api.key", own.signing_key.serialize_pem()),
            ("config.json", config.to_string()),
        ] {
            fs::write(folder.path().join(name), text).unwrap();
        }
        let mut command = Command::new(tool("pebble"));
        command.env_clear().current_dir(folder.path());
        command.envs([("PEBBLE_VA_NOSLEEP", "1"), ("PEBBLE_WFE_NONCEREJECT", "0")]);
        command.args(["-config", "config.json", "-dnsserver", &server.to_string()]);
        let process = Process::spawn(command);

        for address in [server, api.address(), management.address()] {
            let listens = async || TcpStream::connect(address).await.is_ok();
            eventually("pebble to listen", listens).await;
        }
        let client = trusting(Certificate::from_der(own.cert.der()).unwrap());
        let url = format!("https://{}/roots/0", management.address());
        let root = client.build().unwrap().get(url).send().await.unwrap();
        Self {
            root: Certificate::from_pem(&root.bytes().await.unwrap()).unwrap(),
            process,
            _names: names,
            http,
            tls,
            api,
            _ports: [management, dns, dns_management],
            folder,
        }
    }

    /// The `[acme]` table, for the domain `shop.test`.
    pub fn table(&self) -> String {
        let (api, ca) = (self.api.address(), self.folder.path().join("api.pem"));
        format!(
            "[acme]\ndirectory = 'https://{api}/dir'\nca = {ca:?}\ndomains = ['shop.test']\n\
             email = 'ops@shop.test'\naccept_terms = true\n"
        )
    }

    /// One of Traefik's `certificatesResolvers`, in YAML.
    pub fn resolver(&self, storage: &Path) -> String {
        let (api, ca) = (self.api.address(), self.folder.path().join("api.pem"));
        format!(
            "{{acme: {{caServer: 'https://{api}/dir', caCertificates: [{ca:?}], keyType: RSA2048, \
             email: ops@shop.test, storage: {storage:?}, httpChallenge: {{entryPoint: web}}}}}}"
        )
    }

    pub fn challenge_address(&self) -> String {
        self.http.address().to_string()
    }

    pub fn tls_challenge_address(&self) -> String {
        self.tls.address().to_string()
    }

    pub fn api_address(&self) -> SocketAddr {
        self.api.address()
    }

    /// The folder with `api.pem` and `api.key`, which the CA's API serves with.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn orders(&self) -> usize {
        self.process.log().matches("orders in the").count()
    }

    pub fn accounts(&self) -> usize {
        self.process.log().matches("accounts in memory").count()
    }

    /// Waits until `host` shows a valid certificate of this authority's, and returns it.
    pub async fn certificate(&self, tagway: &Tagway, host: &str) -> Vec<u8> {
        self.certificate_at(tagway.listener("websecure"), host)
            .await
    }

    pub async fn certificate_at(&self, address: SocketAddr, host: &str) -> Vec<u8> {
        let client = trusting(self.root.clone()).resolve(host, address);
        let client = client.tls_info(true).build().unwrap();
        let url = format!("https://{host}:{}/", address.port());
        eventually_some(&format!("a certificate for {host}"), async || {
            let response = client.get(&url).send().await.ok()?;
            let tls = response.extensions().get::<TlsInfo>()?;
            Some(tls.peer_certificate()?.to_vec())
        })
        .await
    }
}

pub fn trusting(root: Certificate) -> ClientBuilder {
    // Building the shared client installs the crypto provider.
    client();
    Client::builder().no_proxy().tls_certs_only([root])
}
