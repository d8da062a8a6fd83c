//! Binds or inherits the listening sockets, and sets their options.
//!
//! The sockets are bound here and handed to the engine, because Pingora would not stop on a port
//! that is in use.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::time::Duration;

use anyhow::{Context, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tagway_config::{Config, Listener, StartupSettings};
use tagway_engine::listener::BACKLOG;
use tagway_engine::listener::descriptors::NamedSockets;
use tagway_engine::udp::Flows;

use super::udp_handover::NamedUdpSockets;
use super::udp_sockets;

/// The admin socket's name in a hand-over. No listener can have this name.
const ADMIN_SOCKET_NAME: &str = "(admin)";
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(15))
    .with_interval(Duration::from_secs(10));
/// File descriptors reserved for listeners, admin clients, probes, state files and clients that are
/// being refused.
const SPARE_FILES: usize = 256;
/// How many ports are tried for a listener on port 0 that needs the same port of TCP and of UDP.
const PORT_ATTEMPTS: usize = 16;

/// All the listening sockets of the process. Each `Listener` has the address that was really bound.
pub struct Sockets {
    /// The TCP sockets for client traffic.
    pub data: Vec<(Listener, TcpListener)>,
    /// The UDP sockets: one for each UDP listener and, with HTTP/3, one for each TLS listener.
    pub datagram: Vec<(Listener, UdpSocket)>,
    pub admin: TcpListener,
}

/// The sockets that pass from a process to its successor.
#[derive(Default)]
pub struct Inheritance {
    pub tcp: NamedSockets,
    /// Each name is a [`datagram_name`].
    pub udp: NamedUdpSockets,
}

impl Sockets {
    /// Takes what it can from `inherited`, binds the rest, and closes what is left over.
    pub fn open(settings: &StartupSettings, mut inherited: Inheritance) -> anyhow::Result<Self> {
        let reuse_port = settings.reuse_port;
        let (mut data, mut datagram) = (Vec::new(), Vec::new());
        for mut listener in settings.listeners.iter().cloned() {
            if listener.udp {
                let socket = inherited.open_udp(&listener, reuse_port)?;
                listener.address = socket.local_addr()?;
                datagram.push((listener, socket));
            } else if listener.tls && settings.http3 {
                let (tcp, udp) = inherited.open_tcp_and_udp(&listener, reuse_port)?;
                listener.address = tcp.local_addr()?;
                datagram.push((listener.clone(), udp));
                data.push((listener, tcp));
            } else {
                let socket = inherited.open_tcp(&listener, reuse_port)?;
                listener.address = socket.local_addr()?;
                data.push((listener, socket));
            }
        }
        ensure_distinct(&datagram)?;
        let address = settings.admin;
        let admin = inherited
            .take_tcp(ADMIN_SOCKET_NAME, address)
            .map_or_else(|| bind(address, reuse_port), Ok)
            .with_context(|| {
                format!("cannot listen on {address} for the admin API (see --admin)")
            })?;
        Ok(Self {
            data,
            datagram,
            admin,
        })
    }

    /// Returns each listener once.
    pub fn listeners(&self) -> impl Iterator<Item = &Listener> {
        let tcp = self.data.iter().map(|(listener, _)| listener);
        let udp = self.datagram.iter().map(|(listener, _)| listener);
        tcp.chain(udp.filter(|listener| listener.udp))
    }

    /// Returns a second descriptor for each socket, to send to a successor.
    pub fn duplicate(&self) -> io::Result<Inheritance> {
        let mut copy = Inheritance::default();
        for (listener, socket) in &self.data {
            copy.tcp.push((listener.name.clone(), socket.try_clone()?));
        }
        let admin = self.admin.try_clone()?;
        copy.tcp.push((ADMIN_SOCKET_NAME.to_owned(), admin));
        for (listener, socket) in &self.datagram {
            let name = datagram_name(listener);
            copy.udp.push((name, socket.try_clone()?));
        }
        Ok(copy)
    }
}

impl Inheritance {
    fn open_tcp(&mut self, listener: &Listener, reuse_port: bool) -> anyhow::Result<TcpListener> {
        let (name, address, flag) = (&listener.name, listener.address, listener.flag());
        self.take_tcp(name, address)
            .map_or_else(|| bind(address, reuse_port), Ok)
            .with_context(|| format!("cannot listen on {address} for `{name}` (see {flag})"))
    }

    fn open_udp(&mut self, listener: &Listener, reuse_port: bool) -> anyhow::Result<UdpSocket> {
        let (name, address) = (&listener.name, listener.address);
        let flag = if listener.udp {
            listener.flag()
        } else {
            "--http3"
        };
        self.take_udp(listener)
            .map_or_else(|| udp_sockets::bind(address, reuse_port), Ok)
            .with_context(|| format!("cannot listen on UDP {address} for `{name}` (see {flag})"))
    }

    /// Opens the same port of TCP and of UDP. For port 0, the kernel picks one that is free on TCP,
    /// so another is tried if that one is taken on UDP.
    fn open_tcp_and_udp(
        &mut self,
        listener: &Listener,
        reuse_port: bool,
    ) -> anyhow::Result<(TcpListener, UdpSocket)> {
        let address = listener.address;
        // An inherited socket has clients, so its port must stay.
        let port_is_open = address.port() == 0 && self.find_tcp(&listener.name, address).is_none();
        let mut attempts = if port_is_open { PORT_ATTEMPTS } else { 1 };
        loop {
            let tcp = self.open_tcp(listener, reuse_port)?;
            let mut bound = listener.clone();
            bound.address = tcp.local_addr()?;
            // The TCP port already decides who may serve here. The UDP port is always shared, so
            // that a process which is still draining its QUIC connections blocks no start.
            let udp = self.open_udp(&bound, true);
            attempts -= 1;
            if udp.is_ok() || attempts == 0 {
                return Ok((tcp, udp?));
            }
        }
    }

    fn find_tcp(&self, name: &str, address: SocketAddr) -> Option<usize> {
        self.tcp.iter().position(|(old_name, socket)| {
            let bound = socket.local_addr();
            bound.is_ok_and(|bound| is_wanted(bound, address, old_name == name))
        })
    }

    fn take_tcp(&mut self, name: &str, address: SocketAddr) -> Option<TcpListener> {
        let index = self.find_tcp(name, address)?;
        Some(self.tcp.swap_remove(index).1)
    }

    /// A socket never passes between HTTP/3 and UDP routes, since the old process goes on reading
    /// it for a while, and neither process would understand the other's datagrams.
    fn take_udp(&mut self, listener: &Listener) -> Option<UdpSocket> {
        let name = datagram_name(listener);
        let index = self.udp.iter().position(|(old_name, socket)| {
            let bound = socket.local_addr();
            old_name.starts_with(datagram_prefix(listener))
                && bound.is_ok_and(|bound| is_wanted(bound, listener.address, *old_name == name))
        })?;
        Some(self.udp.swap_remove(index).1)
    }
}

/// Whether an inherited socket is the one for `wanted`. Port 0 stands for any port, so the
/// listener's name picks the socket in that case.
fn is_wanted(bound: SocketAddr, wanted: SocketAddr, has_same_name: bool) -> bool {
    match wanted.port() {
        0 => has_same_name && bound.ip() == wanted.ip(),
        _ => bound == wanted,
    }
}

/// The name of a listener's UDP socket in a hand-over.
fn datagram_name(listener: &Listener) -> String {
    format!("{}{}", datagram_prefix(listener), listener.name)
}

fn datagram_prefix(listener: &Listener) -> &'static str {
    if listener.udp { "udp:" } else { "quic:" }
}

/// With `--reuse-port`, the kernel would accept two of our sockets on one address, and spread the
/// datagrams between them.
fn ensure_distinct(sockets: &[(Listener, UdpSocket)]) -> anyhow::Result<()> {
    let mut names = HashMap::new();
    for (Listener { name, address, .. }, _) in sockets {
        if let Some(other) = names.insert(address, name) {
            bail!("`{other}` and `{name}` both listen on UDP {address} (see --listen-udp)");
        }
    }
    Ok(())
}

/// Whether another socket listens on the listener's address. The trial socket never listens, so it
/// takes no client.
pub fn is_taken(listener: &Listener) -> bool {
    let address = listener.address;
    if listener.udp {
        return udp_sockets::is_taken(address);
    }
    let trial = Socket::new(Domain::for_address(address), Type::STREAM, None).and_then(|socket| {
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())
    });
    trial.is_err_and(|cause| cause.kind() == io::ErrorKind::AddrInUse)
}

fn bind(address: SocketAddr, reuse_port: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(reuse_port)?;
    socket.set_nonblocking(true)?;
    // Accepted connections inherit the keepalive, which detects clients that vanish.
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG.into())?;
    Ok(socket.into())
}

/// Makes the kernel close a connection whose client stops reading for `limit`. tagway's own write
/// timeout does not cover data that the kernel has buffered. Only new connections are affected.
#[cfg(target_os = "linux")]
pub fn limit_unread_time(socket: &TcpListener, limit: Duration) -> io::Result<()> {
    SockRef::from(socket).set_tcp_user_timeout(Some(limit))
}

/// Drops the SYN of new connections, and lets handshakes under way finish. The client sends its SYN
/// again, and then either reaches another process or is refused before it sends a request.
#[cfg(target_os = "linux")]
pub fn ignore_new_connections(socket: &TcpListener) -> io::Result<()> {
    use nix::libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};

    const TCP_FLAGS_OFFSET: u32 = 13;
    const SYN: u32 = 0x02;
    const ACK: u32 = 0x10;
    let instruction =
        |code: u32, skip_if_false, k| socket2::SockFilter::new(code as u16, 0, skip_if_false, k);
    SockRef::from(socket).attach_filter(&[
        instruction(BPF_LD | BPF_B | BPF_ABS, 0, TCP_FLAGS_OFFSET),
        instruction(BPF_ALU | BPF_AND, 0, SYN | ACK),
        instruction(BPF_JMP | BPF_JEQ, 1, SYN),
        // The result is the number of bytes to keep.
        instruction(BPF_RET, 0, 0),
        instruction(BPF_RET, 0, u32::MAX),
    ])
}

#[cfg(not(target_os = "linux"))]
pub fn limit_unread_time(_: &TcpListener, _: Duration) -> io::Result<()> {
    Ok(())
}

#[cfg(not(target_os = "linux"))]
pub fn ignore_new_connections(_: &TcpListener) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// How the limit on open files is shared out.
#[derive(Clone, Copy)]
pub struct FileBudget {
    /// How many clients fit, if each also has an upstream connection.
    pub connections: usize,
    /// The sockets for UDP flows, which connections never use.
    pub flow_sockets: usize,
}

/// Raises the limit on open files, and shares it out. With a UDP listener, a third is for flows.
pub fn raise_open_file_limit(config: &Config) -> io::Result<FileBudget> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let files = setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
    let files = usize::try_from(files).unwrap_or(usize::MAX);
    let spare = SPARE_FILES.saturating_add(config.startup.consul_connections);
    let usable = files - spare.min(files / 2);
    let has_udp = config.startup.listeners.iter().any(|it| it.udp);
    let flow_sockets = if has_udp { usable / 3 } else { 0 };
    let connections = (usable - flow_sockets) / 2;
    let flows = Flows::capacity_for(flow_sockets);
    if has_udp && flows < config.limits.udp_flows.get() {
        tracing::info!(files, flows, "the limit on open files caps UDP flows");
    }
    if connections < config.limits.connections.get() {
        tracing::info!(
            files,
            connections,
            "the limit on open files caps connections"
        );
    }
    Ok(FileBudget {
        connections,
        flow_sockets,
    })
}
