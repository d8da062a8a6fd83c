//! The three proxies, each set up to pass everything on. `X-Row` picks the instance, which leaves
//! the host and the path for the rows to play with.

use std::fs;
use std::net::SocketAddr;

use tempfile::TempDir;

use super::Protocol;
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
}

impl Proxies {
    pub async fn start(protocol: Protocol, instances: &[SocketAddr]) -> Self {
        let (nginx, traefik, tagway) = tokio::join!(
            start_nginx(protocol, instances),
            start_traefik(instances),
            start_tagway(protocol, instances),
        );
        Self {
            nginx,
            traefik,
            tagway,
        }
    }

    pub fn address(&self, proxy: Proxy) -> SocketAddr {
        match proxy {
            Proxy::Nginx => self.nginx.address(),
            Proxy::Traefik => self.traefik.address(),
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
    let option = match protocol {
        Protocol::Http1 => "",
        Protocol::Http2 => "http2",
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

async fn start_traefik(instances: &[SocketAddr]) -> Traefik {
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
    let traefik = Traefik::with_routes_in(&file).await;
    let ask = async || Reply::to_raw(traefik.address(), "GET /ready HTTP/1.0\r\n\r\n").await;
    eventually("Traefik's routes", async || ask().await.status != 404).await;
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
    Tagway::run().config(&config).start().await
}
