//! The listening sockets. They are bound here, since Pingora would not stop on a port in use.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::IntoRawFd;
use std::sync::Arc;

use anyhow::Context;
use pingora_core::listeners::{L4BufferSettings, ListenerConfig};
use pingora_core::server::configuration::ServerConf;
use pingora_core::server::{Fds, ShutdownWatch};
use pingora_core::services::Service as _;
use pingora_core::services::listening::Service;
use socket2::{Domain, Socket, Type};
use tagway_config::{Listener, StartupSettings};

use crate::http::Proxy;

const BACKLOG: i32 = 65_535;
/// Over all backends. Pingora's 128 would make a large catalog reconnect all the time.
const IDLE_UPSTREAM_CONNECTIONS: usize = 16_384;

pub struct Sockets {
    /// Each listener has the address that was really bound.
    pub data: Vec<(Listener, TcpListener)>,
    pub admin: TcpListener,
}

impl Sockets {
    pub fn bind(settings: &StartupSettings) -> anyhow::Result<Self> {
        let mut data = Vec::new();
        for mut listener in settings.listeners.iter().cloned() {
            let (name, address) = (&listener.name, listener.address);
            let socket = bind(address).with_context(|| {
                format!("cannot listen on {address} for `{name}` (see --listen)")
            })?;
            listener.address = socket.local_addr()?;
            data.push((listener, socket));
        }
        let admin = settings.admin;
        let admin = bind(admin)
            .with_context(|| format!("cannot listen on {admin} for the admin API (see --admin)"))?;
        Ok(Self { data, admin })
    }
}

fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// Runs Pingora's accept loop on our socket, until `stop` says so.
pub async fn serve(socket: TcpListener, proxy: Proxy, stop: ShutdownWatch) {
    let (name, address) = (
        proxy.listener.name.clone(),
        proxy.listener.address.to_string(),
    );
    let settings = Arc::new(ServerConf {
        max_retries: Proxy::MAX_ATTEMPTS,
        upstream_keepalive_pool_size: IDLE_UPSTREAM_CONNECTIONS,
        ..ServerConf::default()
    });
    let mut service = Service::new(name, pingora_proxy::http_proxy(&settings, proxy));
    // The HTTP parser brings its own buffer; a second would cost 64 KiB for each idle client.
    service
        .add_listener(ListenerConfig::tcp(&address).l4_buffer(L4BufferSettings::default().read(0)));
    let mut sockets = Fds::new();
    sockets.add(address, socket.into_raw_fd());
    service
        .start_service(Some(Arc::new(sockets.into())), stop, 1)
        .await;
}
