//! Gets a connection to an instance: an idle one, or a new one. Requests, TCP routes, probes and
//! mirrors all come here.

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
use rustls::pki_types::ServerName;
use tagway_config::{Config, Forwarding, Protocol};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::connection::{Http1Connection, Link, PoolKey, TlsKey, Upstream};
use super::idle::{IdleEndpoints, MAX_STREAMS, SharedConnection};
use super::sockets::FileCount;
use super::{Endpoint, EndpointKey};
use crate::reply::ProxyError;
use crate::tls::UpstreamTls;
use crate::transport::{BufferedIo, CorkedIo, Http1Upstream, Http2Upstream, Io, MAX_QUEUED};

/// A client that stops reading holds this much of an HTTP/2 connection's window.
const STREAM_WINDOW: u32 = 256 << 10;
/// Room for every stream, so that one that stalls holds up no other.
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * MAX_STREAMS as u32;
/// The library charges up to 256 bytes for each small frame that it holds, and past this ends the
/// connection. It must allow full windows of short gRPC messages, or one slow client would break others.
const SMALL_FRAME_BUDGET: usize = CONNECTION_WINDOW as usize * 32;
const FEW_STREAMS: usize = 16;
const MAX_RESPONSE_HEADERS_SIZE: u32 = 1 << 20;
/// For the last frames of an HTTP/2 connection that has ended.
const LAST_FLUSH: Duration = Duration::from_secs(1);

pub struct Connector {
    /// The share of the limit on open files that is for instances.
    max_files: usize,
    files: FileCount,
    /// How soon a caller gives up on a connect, if that may be before `connect_timeout`.
    caller_timeout: Duration,
    idle_endpoints: Arc<IdleEndpoints>,
}

/// Whom to connect to, and on what terms.
pub struct Dial<'a> {
    pub endpoint: &'a Arc<Endpoint>,
    pub protocol: Protocol,
    /// Says what a TLS instance's certificate must name.
    pub forwarding: &'a Forwarding,
    pub config: &'a Config,
    pub tls: &'a UpstreamTls,
    /// The client connection, if it has logged in connections of its own.
    pub owner: Option<u64>,
    /// When a connection broke under this request. Those from before then may be just as stale.
    pub opened_after: Option<Instant>,
    pub now: Instant,
}

impl Dial<'_> {
    fn pool_key(&self) -> PoolKey {
        let protocol = self.protocol;
        PoolKey {
            is_http2: protocol.is_http2(),
            address_removals: self.endpoint.addresses.removals(),
            tls: protocol.is_tls().then(|| TlsKey {
                host: self.forwarding.host.clone(),
                verifies: !self.forwarding.trust_any_certificate,
                credentials: self.tls.id,
            }),
        }
    }

    fn stream(&self, (sender, slot): (SendRequest<Bytes>, Arc<()>), is_reused: bool) -> Upstream {
        let is_tls = self.protocol.is_tls();
        let scheme = if is_tls { Scheme::HTTPS } else { Scheme::HTTP };
        let link = Link::Http2 {
            stream: Box::new(Http2Upstream::new(sender, scheme)),
            slot,
        };
        Upstream { link, is_reused }
    }
}

impl Connector {
    /// Idle connections make way once `max_files` sockets to instances are open.
    pub fn new(max_files: usize) -> Self {
        Self {
            max_files,
            files: FileCount::default(),
            caller_timeout: Duration::MAX,
            idle_endpoints: Arc::default(),
        }
    }

    /// For one probe, which is given up after `timeout`.
    pub(super) fn for_probe(timeout: Duration) -> Self {
        Self {
            caller_timeout: timeout,
            ..Self::new(usize::MAX)
        }
    }

    pub(crate) async fn connect(&self, dial: &Dial<'_>) -> Result<Upstream, ProxyError> {
        if let Some(upstream) = self.reuse(dial) {
            return Ok(upstream);
        }
        // Boxed, so that a request that reuses a connection does not carry a handshake's state.
        let opening = Box::pin(timeout(
            dial.config.upstream.connect_timeout,
            self.open(dial),
        ));
        opening.await.unwrap_or(Err(ProxyError::CONNECT_TIMEOUT))
    }

    /// Keeps the connection for another request, if it is fit for one.
    pub(crate) fn release(
        &self,
        upstream: Upstream,
        endpoint: &Arc<Endpoint>,
        config: &Config,
        now: Instant,
    ) {
        if let Link::Http1(connection) = upstream.link
            && connection.transport.is_reusable()
            && self.files.get() <= self.max_files
        {
            // A login should last as long as the client's own connection may be idle.
            let idle_timeout = match connection.owner {
                Some(_) => config.limits.idle_timeout,
                None => config.upstream.idle_timeout,
            };
            endpoint.put_http1(connection, idle_timeout, now, &self.idle_endpoints);
        }
    }

    fn reuse(&self, dial: &Dial<'_>) -> Option<Upstream> {
        let (pool, key) = (&dial.endpoint.idle, dial.pool_key());
        if key.is_http2 {
            let stream = pool.take_http2(&key, dial.opened_after, dial.now)?;
            return Some(dial.stream(stream, true));
        }
        if dial.protocol == Protocol::Tcp || dial.opened_after.is_some() {
            return None;
        }
        Some(Upstream {
            link: Link::Http1(pool.take_http1(&key, dial.owner, dial.now)?),
            is_reused: true,
        })
    }

    async fn open(&self, dial: &Dial<'_>) -> Result<Upstream, ProxyError> {
        let key = dial.pool_key();
        if !key.is_http2 {
            let connection = Http1Connection {
                transport: Http1Upstream::new(self.open_socket(dial).await?),
                key,
                owner: None,
            };
            return Ok(Upstream {
                link: Link::Http1(Box::new(connection)),
                is_reused: false,
            });
        }
        let mut dialling = Some(dial.endpoint.idle.dialling.lock().await);
        if let Some(upstream) = self.reuse(dial) {
            return Ok(upstream);
        }
        // A connection that takes only a few streams is not worth waiting in line for.
        dialling.take_if(|streams| streams.is_some_and(|streams| streams < FEW_STREAMS));
        let sender = http2_handshake(self.open_socket(dial).await?).await?;
        if let Some(streams) = &mut dialling {
            **streams = Some(sender.current_max_send_streams());
        }
        let (slots, now) = (Arc::new(()), Instant::now());
        let upstream = dial.stream((sender.clone(), slots.clone()), false);
        let shared = SharedConnection {
            key,
            sender,
            slots,
            opened: now,
            last_used: now,
            idle_timeout: dial.config.upstream.idle_timeout,
        };
        dial.endpoint.put_http2(shared, &self.idle_endpoints);
        Ok(upstream)
    }

    async fn open_socket(&self, dial: &Dial<'_>) -> Result<BufferedIo, ProxyError> {
        let (endpoint, forwarding) = (dial.endpoint, dial.forwarding);
        if self.files.get() >= self.max_files {
            self.idle_endpoints.evict_one();
        }
        let file = self.files.add_one();
        let budget = self
            .caller_timeout
            .min(dial.config.upstream.connect_timeout);
        let socket = endpoint
            .addresses
            .connect(budget)
            .await
            .map_err(connect_error)?;
        socket.set_nodelay(true).map_err(connect_error)?;
        let fd = socket.as_raw_fd();
        let io: Box<dyn Io> = if dial.protocol.is_tls() {
            let verifies = !forwarding.trust_any_certificate;
            let config = dial.tls.client_config(verifies, dial.protocol.is_http2());
            let connector = TlsConnector::from(config.ok_or(ProxyError::BAD_CERTIFICATE)?);
            let name = server_name(&endpoint.key, forwarding);
            Box::new(connector.connect(name, socket).await.map_err(tls_error)?)
        } else {
            Box::new(socket)
        };
        Ok(BufferedIo::new(io).with_guard(endpoint.sockets.list(fd, file)))
    }
}

fn connect_error(cause: io::Error) -> ProxyError {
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

/// The name in the route's `host=`, or else what the instance registered with.
fn server_name(key: &EndpointKey, forwarding: &Forwarding) -> ServerName<'static> {
    let authority = forwarding.host.as_ref();
    let authority = authority.and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let of_route = authority
        .as_ref()
        .map(|it| it.host().trim_matches(['[', ']']));
    let name = of_route
        .filter(|name| !name.is_empty())
        .unwrap_or(&key.host);
    ServerName::try_from(name.to_owned()).unwrap_or(key.address.ip().into())
}

/// Waits for the instance's settings, which say how many streams it takes. The connection then runs in
/// a task of its own, until it has no stream and no sender left.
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
        // After a failed write the next read fails too, and tells the streams.
        let _ = cork.poll_uncork(cx);
        Poll::Ready(ready!(ended).map_err(|cause| match cause.is_io() {
            true => ProxyError::CONNECTION_CLOSED,
            false => ProxyError::BAD_RESPONSE,
        }))
    };
    poll_fn(|cx| match drive(cx)? {
        Poll::Ready(()) => Poll::Ready(Err(ProxyError::CONNECTION_CLOSED)),
        Poll::Pending if sender.current_max_send_streams() > 0 => Poll::Ready(Ok(())),
        Poll::Pending => Poll::Pending,
    })
    .await?;
    tokio::spawn(async move {
        // Its streams report the failure.
        let _ = poll_fn(drive).await;
        let _ = timeout(LAST_FLUSH, poll_fn(|cx| io.poll_uncork(cx))).await;
    });
    Ok(sender)
}
