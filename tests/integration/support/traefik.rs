//! Real Traefik, reading a Consul's catalog or a file. Its one entry point is `web`.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use tokio::net::TcpStream;

use super::{Consul, Port, Process, eventually, tool};

/// A running Traefik. Dropping it kills the process.
pub struct Traefik {
    _process: Process,
    port: Port,
}

impl Traefik {
    pub async fn start(consul: &Consul, args: &[&str]) -> Self {
        let catalog = "--providers.consulcatalog";
        let mut command = Command::new(tool("traefik"));
        command.args(args).args([
            format!("{catalog}.endpoint.address=127.0.0.1:{}", consul.port()),
            format!("{catalog}.exposedbydefault=false"),
            format!("{catalog}.refreshinterval=100ms"),
        ]);
        Self::spawn(command).await
    }

    /// Traefik listens before it has read the routes, and answers 404 until then.
    pub async fn with_routes_in(file: &Path) -> Self {
        Self::with_routes_and_args(file, &[]).await
    }

    pub async fn with_routes_and_args(file: &Path, args: &[&str]) -> Self {
        let mut command = Command::new(tool("traefik"));
        command.args(args);
        command.arg(format!("--providers.file.filename={}", file.display()));
        command.arg("--providers.file.watch=false");
        Self::spawn(command).await
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    async fn spawn(mut command: Command) -> Self {
        let port = Port::reserve();
        command.args([
            "--global.checknewversion=false",
            "--global.sendanonymoususage=false",
            "--providers.providersthrottleduration=10ms",
            &format!("--entrypoints.web.address={}", port.address()),
        ]);
        let _process = Process::spawn(command);
        let listens = async || TcpStream::connect(port.address()).await.is_ok();
        eventually("Traefik to listen", listens).await;
        Self { _process, port }
    }
}
