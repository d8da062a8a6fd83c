//! The three proxies, each set up to pass everything on. `X-Row` picks the instance, which leaves
//! the host and the path for the rows to play with.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;

use tempfile::TempDir;

use super::Protocol;
use super::http3::SERVER_NAME;
use crate::support::http3::Client;
use crate::support::{Nginx, Reply, Tagway, Traefik, eventually};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Proxy {
    Nginx,
    Traefik,
    Tagway,
}

impl Proxy {
    pub fn labels(self, row: usize) -> [(&'static str, String); 2] {
        let proxy = format!("{self:?}");
        [("x-row", row.to_string()), ("x-through", proxy)]
    }
}

pub struct Proxies {
    nginx: Nginx,
    traefik: Traefik,
    tagway: Tagway,
    protocol: Protocol,
}

impl Proxies {
    pub async fn start(protocol: Protocol, instances: &[SocketAddr]) -> Self {
        let (nginx, traefik, tagway) = tokio::join!(
            start_nginx(protocol.towards(Proxy::Nginx), instances),
            start_traefik(protocol.towards(Proxy::Traefik), instances),
            start_tagway(protocol, instances),
        );
        Self {
            nginx,
            traefik,
            tagway,
            protocol,
        }
    }

    pub fn address(&self, proxy: Proxy) -> SocketAddr {
        match proxy {
            Proxy::Nginx => self.nginx.address(),
            Proxy::Traefik => self.traefik.address(),
            Proxy::Tagway if self.protocol == Protocol::Http3 => self.tagway.listener("websecure"),
            Proxy::Tagway => self.tagway.address(),
        }
    }
}

/// The buffers are raised, as people do once they meet a large cookie. `listen ... http2` is the
/// one spelling that old and new versions both take.
async fn start_nginx(protocol: Protocol, instances: &[SocketAddr]) -> Nginx {
    let mut upstreams = String::new();
    for (row, instance) in instances.iter().enumerate() {
        upstreams += &format!("upstream row{row} {{ server {instance}; keepalive 4; }}\n");
    }
    let option = if protocol == Protocol::Http2 {
        "http2"
    } else {
        ""
    };
    let config = |address| {
        format!(
            "{upstreams}
            map $http_upgrade $connection_upgrade {{ default upgrade; '' ''; }}
            server {{
                listen {address} {option};
                client_max_body_size 0;
                large_client_header_buffers 4 64k;
                underscores_in_headers on;
                location / {{
                    proxy_pass http://row$http_x_row;
                    proxy_http_version 1.1;
                    proxy_set_header Host $http_host;
                    proxy_set_header Upgrade $http_upgrade;
                    proxy_set_header Connection $connection_upgrade;
                    proxy_buffering off;
                    proxy_request_buffering off;
                    proxy_buffer_size 64k;
                    proxy_buffers 4 64k;
                }}
            }}"
        )
    };
    Nginx::start(config).await
}

async fn start_traefik(protocol: Protocol, instances: &[SocketAddr]) -> Traefik {
    let mut config = String::from(
        "[http.routers.ready]
        rule = 'Path(`/ready`)'
        service = 'noop@internal'
        ",
    );
    for (row, instance) in instances.iter().enumerate() {
        config += &format!(
            "[http.routers.row{row}]
            rule = 'Header(`X-Row`, `{row}`)'
            service = 'row{row}'
            [[http.services.row{row}.loadBalancer.servers]]
            url = 'http://{instance}'
            "
        );
    }
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("routes.toml");
    fs::write(&file, config).unwrap();
    if protocol == Protocol::Http3 {
        return start_traefik_with_http3(&file).await;
    }
    let traefik = Traefik::with_routes_in(&file).await;
    let ask = async || Reply::to_raw(traefik.address(), "GET /ready HTTP/1.0\r\n\r\n").await;
    eventually("Traefik's routes", async || ask().await.status != 404).await;
    traefik
}

async fn start_traefik_with_http3(routes: &Path) -> Traefik {
    let args = [
        "--entrypoints.web.http3=true",
        "--entrypoints.web.http.tls=true",
    ];
    let traefik = Traefik::with_routes_and_args(routes, &args).await;
    let has_routes = async || {
        let Ok(client) = Client::connect(traefik.address(), SERVER_NAME).await else {
            return false;
        };
        let reply = client.get("https://app.test/ready").await;
        reply.is_ok_and(|reply| reply.status != 404)
    };
    eventually("Traefik's routes", has_routes).await;
    traefik
}

async fn start_tagway(protocol: Protocol, instances: &[SocketAddr]) -> Tagway {
    let mut config = format!("h2c = {}\n", protocol == Protocol::Http2);
    for (row, instance) in instances.iter().enumerate() {
        config += &format!(
            "[[service]]
            name = 'row{row}'
            address = '{instance}'
            tags = ['tagway.route=/ if-header=X-Row:{row}']
            "
        );
    }
    let mut launch = Tagway::run().config(&config);
    if protocol == Protocol::Http3 {
        launch = launch.http3_for(SERVER_NAME);
    }
    launch.start().await
}
