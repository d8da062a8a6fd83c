//! Real Traefik, reading a Consul's catalog.

use std::net::SocketAddr;
use std::process::Command;

use tokio::net::TcpStream;

use super::{Consul, Port, Process, eventually, tool};

pub struct Traefik {
    _process: Process,
    port: Port,
}

impl Traefik {
    /// Its one entry point is `web`.
    pub async fn start(consul: &Consul, args: &[&str]) -> Self {
        let (port, catalog) = (Port::reserve(), "--providers.consulcatalog");
        let mut command = Command::new(tool("traefik"));
        command.args(args).args([
            "--global.checknewversion=false",
            "--global.sendanonymoususage=false",
            "--providers.providersthrottleduration=10ms",
            &format!("--entrypoints.web.address={}", port.address()),
            &format!("{catalog}.endpoint.address=127.0.0.1:{}", consul.port()),
            &format!("{catalog}.exposedbydefault=false"),
            &format!("{catalog}.refreshinterval=100ms"),
        ]);
        let _process = Process::spawn(command);
        let listens = async || TcpStream::connect(port.address()).await.is_ok();
        eventually("Traefik to listen", listens).await;
        Self { _process, port }
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }
}
