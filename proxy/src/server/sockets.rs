//! Binds or inherits the listening sockets, and sets their options.
//!
//! The sockets are bound here and handed to the engine, because Pingora would not stop on a port
//! that is in use.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tagway_config::{Config, Listener, StartupSettings};
use tagway_engine::listener::BACKLOG;
use tagway_engine::listener::descriptors::NamedSockets;

/// The admin socket's name in a hand-over. No listener can have this name.
const ADMIN_SOCKET_NAME: &str = "(admin)";
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(15))
    .with_interval(Duration::from_secs(10));
/// File descriptors reserved for listeners, admin clients, probes, state files and clients that are
/// being refused.
const SPARE_FILES: usize = 256;

/// All the listening sockets of the process.
pub struct Sockets {
    /// The sockets for client traffic. Each `Listener` has the address that was really bound.
    pub data: Vec<(Listener, TcpListener)>,
    pub admin: TcpListener,
}

impl Sockets {
    /// Takes what it can from `inherited`, binds the rest, and closes what is left over.
    pub fn open(settings: &StartupSettings, mut inherited: NamedSockets) -> anyhow::Result<Self> {
        let mut open = |name: &str, address| match take_inherited(&mut inherited, name, address) {
            Some(socket) => Ok(socket),
            None => bind(address, settings.reuse_port),
        };
        let mut data = Vec::new();
        for mut listener in settings.listeners.iter().cloned() {
            let (name, address, flag) = (&listener.name, listener.address, listener.flag());
            let socket = open(name, address)
                .with_context(|| format!("cannot listen on {address} for `{name}` (see {flag})"))?;
            listener.address = socket.local_addr()?;
            data.push((listener, socket));
        }
        let admin = settings.admin;
        let admin = open(ADMIN_SOCKET_NAME, admin)
            .with_context(|| format!("cannot listen on {admin} for the admin API (see --admin)"))?;
        Ok(Self { data, admin })
    }

    /// Returns a second descriptor for each socket, to send to a successor.
    pub fn duplicate(&self) -> io::Result<NamedSockets> {
        let data = self.data.iter();
        data.map(|(listener, socket)| (listener.name.as_str(), socket))
            .chain([(ADMIN_SOCKET_NAME, &self.admin)])
            .map(|(name, socket)| Ok((name.to_owned(), socket.try_clone()?)))
            .collect()
    }
}

/// Takes the inherited socket that is bound to `address`. Port 0 stands for any port, so the
/// listener's name picks the socket in that case.
fn take_inherited(
    inherited: &mut NamedSockets,
    name: &str,
    address: SocketAddr,
) -> Option<TcpListener> {
    let index = inherited.iter().position(|(old_name, socket)| {
        socket.local_addr().is_ok_and(|bound| match address.port() {
            0 => old_name == name && bound.ip() == address.ip(),
            _ => bound == address,
        })
    })?;
    Some(inherited.swap_remove(index).1)
}

/// Whether another socket listens on `address`. The trial socket never listens, so it takes no client.
pub fn is_taken(address: SocketAddr) -> bool {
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

/// Raises the limit on open files, and returns how many clients fit in it if each also has an
/// upstream connection.
pub fn raise_open_file_limit(config: &Config) -> io::Result<usize> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let files = setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
    let files = usize::try_from(files).unwrap_or(usize::MAX);
    let spare = SPARE_FILES.saturating_add(config.startup.consul_connections);
    let connections = (files - spare.min(files / 2)) / 2;
    if connections < config.limits.connections.get() {
        tracing::info!(
            files,
            connections,
            "the limit on open files caps connections"
        );
    }
    Ok(connections)
}
