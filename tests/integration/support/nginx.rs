//! Real nginx, with all its files in a folder of its own.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use tempfile::TempDir;
use tokio::net::TcpStream;

use super::{Port, Process, eventually, tool};

/// With no master, nginx is one process, so killing it leaves no worker behind.
/// Run by root, it looks up a group for its workers even so, and Debian lacks the default one.
const MAIN: &str = "
    daemon off;
    user daemon;
    master_process off;
    pid nginx.pid;
    error_log stderr;
    events {}
";

/// The paths that are built in may not exist, or not be writable.
const FILES: &str = "
    access_log off;
    client_body_temp_path body;
    fastcgi_temp_path fastcgi;
    proxy_temp_path proxy;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
";

/// A running nginx. Dropping it kills the process and removes its folder.
pub struct Nginx {
    _process: Process,
    _folder: TempDir,
    port: Port,
}

impl Nginx {
    /// `http` writes the inside of the `http` block, given the address to listen on.
    pub async fn start(http: impl FnOnce(SocketAddr) -> String) -> Self {
        let (port, folder) = (Port::reserve(), tempfile::tempdir().unwrap());
        let file = folder.path().join("nginx.conf");
        let config = format!("{MAIN} http {{ {FILES} {} }}", http(port.address()));
        fs::write(&file, config).unwrap();
        let mut command = Command::new(tool("nginx"));
        command.args(["-e", "stderr", "-p"]).arg(folder.path());
        command.arg("-c").arg(file);
        let mut process = Process::spawn(command);
        eventually("nginx to listen", async || {
            process.assert_running();
            TcpStream::connect(port.address()).await.is_ok()
        })
        .await;
        Self {
            _process: process,
            _folder: folder,
            port,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }
}
