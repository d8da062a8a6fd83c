//! Gets a connection to an instance, from the endpoint's pool or by opening one.
//!
//! Requests, TCP routes, probes and mirrors all connect through [`Connector`], which also keeps the
//! number of upstream sockets within its share of the limit on open files.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::client::SendRequest;
use http::uri::{Authority, Scheme};
use nix::errno::Errno;
use rustls::CertificateError;
use rustls::pki_types::ServerName;
use tagway_config::{Config, Forwarding, Protocol, ServersTransport};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::connection::{Http1Connection, PoolKey, TlsKey, Upstream, UpstreamConn};
use super::idle::{IdleEndpoints, MAX_STREAMS, SharedConnection};
use super::sockets::FileCount;
use super::{Endpoint, EndpointKey};
use crate::reply::ProxyError;
use crate::tls::UpstreamTls;
use crate::transport::{BufferedIo, CorkedIo, Http1Upstream, Http2Upstream, Io, MAX_QUEUED};

/// The flow-control window of a stream. A client that stops reading holds this much of the
/// connection's window.
const STREAM_WINDOW: u32 = 256 << 10;
/// The window has room for every stream, so that a stalled stream blocks no other.
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * MAX_STREAMS as u32;
/// `h2` charges up to 256 bytes for each small frame that it buffers, and closes the connection
/// past this total. The total must allow full windows of short gRPC messages, or one slow client
/// would break the streams of others.
const SMALL_FRAME_BUDGET: usize = CONNECTION_WINDOW as usize * 32;
/// If an instance allows fewer streams than this, requests open their connections in parallel.
const FEW_STREAMS: usize = 16;
const MAX_RESPONSE_HEADERS_SIZE: u32 = 1 << 20;
/// How long an HTTP/2 connection that has ended may take to send its last frames.
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Opens and reuses connections to all endpoints.
pub struct Connector {
    /// The share of the limit on open files that is for instances.
    max_files: usize,
    files: FileCount,
    /// How soon a caller gives up on a connect, if that may be before `connect_timeout`.
    caller_timeout: Duration,
    idle_endpoints: Arc<IdleEndpoints>,
}

/// The endpoint to connect to, and the settings for the connection.
pub struct ConnectParams<'a> {
    pub endpoint: &'a Arc<Endpoint>,
    pub protocol: Protocol,
    /// The route's options, which say what a TLS instance's certificate must name.
    pub forwarding: &'a Forwarding,
    pub config: &'a Config,
    pub tls: &'a UpstreamTls,
    /// The client connection's ID, if upstream connections are pinned to it.
    pub owner: Option<u64>,
    /// When a connection last broke for this request. Older connections may be just as stale, and
    /// are not reused.
    pub opened_after: Option<Instant>,
    pub now: Instant,
}

impl ConnectParams<'_> {
    fn transport(&self) -> Option<&ServersTransport> {
        self.forwarding.transport.as_deref()
    }

    fn verifies(&self) -> bool {
        let by_transport = self.transport().is_some_and(|it| it.trust_any_certificate);
        !self.forwarding.trust_any_certificate && !by_transport
    }

    fn connect_timeout(&self) -> Duration {
        let own = self.transport().and_then(|it| it.connect_timeout);
        own.unwrap_or(self.config.upstream.connect_timeout)
    }

    fn uses_mesh(&self) -> bool {
        self.forwarding.connect || self.endpoint.key.mesh_service.is_some()
    }

    fn pool_key(&self) -> PoolKey {
        PoolKey {
            is_http2: self.protocol.is_http2(),
            address_removals: self.endpoint.addresses.removals(),
            tls: self.tls_key(),
        }
    }

    fn tls_key(&self) -> Option<TlsKey> {
        if self.uses_mesh() {
            return Some(TlsKey {
                host: None,
                verifies: true,
                transport: None,
                credentials: self.tls.mesh.generation(),
            });
        }
        self.protocol.is_tls().then(|| TlsKey {
            host: self.forwarding.host.clone(),
            verifies: self.verifies(),
            transport: self.transport().map(|it| it.tls_digest),
            credentials: self.tls.id,
        })
    }

    /// Wraps a slot on an HTTP/2 connection as a new stream.
    fn stream(&self, (sender, slot): (SendRequest<Bytes>, Arc<()>), is_reused: bool) -> Upstream {
        let is_tls = self.protocol.is_tls();
        let scheme = if is_tls { Scheme::HTTPS } else { Scheme::HTTP };
        let conn = UpstreamConn::Http2 {
            stream: Box::new(Http2Upstream::new(sender, scheme)),
            slot,
        };
        Upstream { conn, is_reused }
    }
}

impl Connector {
    /// Idle connections are closed to make room once `max_files` sockets to instances are open.
    pub fn new(max_files: usize) -> Self {
        Self {
            max_files,
            files: FileCount::default(),
            caller_timeout: Duration::MAX,
            idle_endpoints: Arc::default(),
        }
    }

    /// A connector for one probe, whose caller gives up after `timeout`.
    pub(super) fn for_probe(timeout: Duration) -> Self {
        Self {
            caller_timeout: timeout,
            ..Self::new(usize::MAX)
        }
    }

    /// Reuses a pooled connection, or opens one within the connect timeout.
    pub(crate) async fn connect(&self, params: &ConnectParams<'_>) -> Result<Upstream, ProxyError> {
        if let Some(upstream) = self.reuse(params) {
            return Ok(upstream);
        }
        if params.uses_mesh() && !Box::pin(params.tls.mesh.has_leaf()).await {
            return Err(ProxyError::NOT_IN_MESH);
        }
        // Boxed, so that a request that reuses a connection does not carry a handshake's state.
        let opening = Box::pin(timeout(params.connect_timeout(), self.open(params)));
        opening.await.unwrap_or(Err(ProxyError::CONNECT_TIMEOUT))
    }

    /// Returns the connection to the endpoint's pool, if it can carry another request.
    pub(crate) fn release(
        &self,
        upstream: Upstream,
        endpoint: &Arc<Endpoint>,
        config: &Config,
        now: Instant,
    ) {
        if let UpstreamConn::Http1(connection) = upstream.conn
            && connection.transport.is_reusable()
            && self.files.get() <= self.max_files
        {
            // A pinned connection stays for as long as the client's own connection may be idle.
            let idle_timeout = match connection.owner {
                Some(_) => config.limits.idle_timeout,
                None => config.upstream.idle_timeout,
            };
            endpoint.put_http1(connection, idle_timeout, now, &self.idle_endpoints);
        }
    }

    fn reuse(&self, params: &ConnectParams<'_>) -> Option<Upstream> {
        let (pool, key) = (&params.endpoint.idle, params.pool_key());
        if key.is_http2 {
            let stream = pool.take_http2(&key, params.opened_after, params.now)?;
            return Some(params.stream(stream, true));
        }
        if params.protocol == Protocol::Tcp || params.opened_after.is_some() {
            return None;
        }
        Some(Upstream {
            conn: UpstreamConn::Http1(pool.take_http1(&key, params.owner, params.now)?),
            is_reused: true,
        })
    }

    async fn open(&self, params: &ConnectParams<'_>) -> Result<Upstream, ProxyError> {
        let key = params.pool_key();
        if !key.is_http2 {
            let connection = Http1Connection {
                transport: Http1Upstream::new(self.open_socket(params).await?),
                key,
                owner: None,
            };
            return Ok(Upstream {
                conn: UpstreamConn::Http1(Box::new(connection)),
                is_reused: false,
            });
        }
        self.open_http2(params, key).await
    }

    /// Opens an HTTP/2 connection, adds it to the pool, and returns its first stream.
    async fn open_http2(
        &self,
        params: &ConnectParams<'_>,
        key: PoolKey,
    ) -> Result<Upstream, ProxyError> {
        // Another request may open a connection while this one waits for the lock.
        let mut http2_connect_lock = Some(params.endpoint.idle.http2_connect_lock.lock().await);
        if let Some(upstream) = self.reuse(params) {
            return Ok(upstream);
        }
        // Release the lock early if a connection takes too few streams to be worth waiting for.
        http2_connect_lock.take_if(|streams| streams.is_some_and(|streams| streams < FEW_STREAMS));
        let sender = http2_handshake(self.open_socket(params).await?).await?;
        if let Some(streams) = &mut http2_connect_lock {
            **streams = Some(sender.current_max_send_streams());
        }
        let (slots, now) = (Arc::new(()), Instant::now());
        let upstream = params.stream((sender.clone(), slots.clone()), false);
        let shared = SharedConnection {
            key,
            sender,
            slots,
            opened: now,
            last_used: now,
            idle_timeout: params.config.upstream.idle_timeout,
        };
        params.endpoint.put_http2(shared, &self.idle_endpoints);
        Ok(upstream)
    }

    /// Opens a TCP connection, and does the TLS handshake if the protocol has one.
    async fn open_socket(&self, params: &ConnectParams<'_>) -> Result<BufferedIo, ProxyError> {
        let (endpoint, forwarding) = (params.endpoint, params.forwarding);
        if self.files.get() >= self.max_files {
            self.idle_endpoints.evict_one();
        }
        let file = self.files.add_one();
        let budget = self.caller_timeout.min(params.connect_timeout());
        let socket = endpoint
            .addresses
            .connect(budget)
            .await
            .map_err(connect_error)?;
        socket.set_nodelay(true).map_err(connect_error)?;
        let fd = socket.as_raw_fd();
        let io: Box<dyn Io> = if params.uses_mesh() {
            mesh_handshake(params, socket).await?
        } else if params.protocol.is_tls() || forwarding.starts_tls {
            let own = params.transport().map(|it| params.tls.with_transport(it));
            let tls = own.as_deref().unwrap_or(params.tls);
            let config = tls.client_config(params.verifies(), params.protocol);
            let connector = TlsConnector::from(config.ok_or(ProxyError::BAD_CERTIFICATE)?);
            let name = server_name(&endpoint.key, forwarding);
            Box::new(connector.connect(name, socket).await.map_err(tls_error)?)
        } else {
            Box::new(socket)
        };
        Ok(BufferedIo::new(io).with_guard(endpoint.sockets.register(fd, file)))
    }
}

/// Does the mesh's mutual TLS, which no option of the route can weaken.
async fn mesh_handshake(
    params: &ConnectParams<'_>,
    socket: TcpStream,
) -> Result<Box<dyn Io>, ProxyError> {
    let key = &params.endpoint.key;
    let (Some(service), Some(credentials)) = (&key.mesh_service, params.tls.mesh.credentials())
    else {
        return Err(ProxyError::NOT_IN_MESH);
    };
    let is_http2 = params.protocol.is_http2();
    let (config, name) = credentials.client_config(service, &key.datacenter, is_http2);
    let name = name.unwrap_or(key.address.ip().into());
    let cause = match TlsConnector::from(config).connect(name, socket).await {
        Ok(stream) => return Ok(Box::new(stream)),
        Err(cause) => cause,
    };
    match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::NotValidForName)) => {
            Err(ProxyError::WRONG_IDENTITY)
        }
        _ => Err(tls_error(cause)),
    }
}

pub(crate) fn connect_error(cause: io::Error) -> ProxyError {
    match (cause.kind(), cause.raw_os_error().map(Errno::from_raw)) {
        (ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset, _) => {
            ProxyError::CONNECTION_REFUSED
        }
        (_, Some(Errno::EMFILE | Errno::ENFILE | Errno::ENOBUFS | Errno::ENOMEM)) => {
            ProxyError::OUT_OF_SOCKETS
        }
        _ => ProxyError::UNREACHABLE,
    }
}

fn tls_error(cause: io::Error) -> ProxyError {
    tracing::debug!(%cause, "a TLS handshake with an instance failed");
    match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => ProxyError::BAD_CERTIFICATE,
        _ => ProxyError::TLS_FAILED,
    }
}

/// The name for SNI and verification: the transport's, the route's `host=`, or else the host that
/// the instance registered with.
fn server_name(key: &EndpointKey, forwarding: &Forwarding) -> ServerName<'static> {
    let authority = forwarding.host.as_ref();
    let authority = authority.and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let route_host = authority
        .as_ref()
        .map(|it| it.host().trim_matches(['[', ']']));
    let transport = forwarding.transport.as_deref();
    let name = transport
        .and_then(|it| it.server_name.as_deref())
        .or(route_host)
        .filter(|name| !name.is_empty())
        .unwrap_or(&key.host);
    ServerName::try_from(name.to_owned()).unwrap_or(key.address.ip().into())
}

/// Does the HTTP/2 handshake, and waits for the instance's SETTINGS, which give its stream limit.
/// The connection then runs in its own task until it has no stream and no sender left.
async fn http2_handshake(io: BufferedIo) -> Result<SendRequest<Bytes>, ProxyError> {
    let io = CorkedIo::new(io);
    let handshake = h2::client::Builder::new()
        .enable_push(false)
        .initial_max_send_streams(0)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .data_frame_budget(SMALL_FRAME_BUDGET)
        .max_header_list_size(MAX_RESPONSE_HEADERS_SIZE)
        .max_send_buffer_size(2 * MAX_QUEUED)
        .handshake(io.clone());
    let (sender, mut connection) = handshake.await.map_err(|_| ProxyError::BAD_RESPONSE)?;
    let cork = io.clone();
    let mut drive = move |cx: &mut Context<'_>| -> Poll<Result<(), ProxyError>> {
        let ended = Pin::new(&mut connection).poll(cx);
        // A write error can be ignored, because the next read fails too and tells the streams.
        let _ = cork.poll_uncork(cx);
        Poll::Ready(match ready!(ended) {
            Ok(()) => Ok(()),
            Err(cause) if cause.is_io() => Err(ProxyError::CONNECTION_CLOSED),
            Err(_) => Err(ProxyError::BAD_RESPONSE),
        })
    };
    poll_fn(|cx| match drive(cx)? {
        Poll::Ready(()) => Poll::Ready(Err(ProxyError::CONNECTION_CLOSED)),
        Poll::Pending if sender.current_max_send_streams() > 0 => Poll::Ready(Ok(())),
        Poll::Pending => Poll::Pending,
    })
    .await?;
    tokio::spawn(async move {
        // The connection's streams report any failure.
        let _ = poll_fn(drive).await;
        let _ = timeout(FINAL_FLUSH_TIMEOUT, poll_fn(|cx| io.poll_uncork(cx))).await;
    });
    Ok(sender)
}
