//! Serves one connection on a TCP route.
//!
//! The route is chosen by listener and by its [`Opening`]. Picking an instance, retrying and
//! draining go through [`Exchange`], as they do for HTTP.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use pingora_core::protocols::l4::stream::Stream as Socket;
use rustls::server::ClientHello;
use tagway_config::{Dialect, Listener};
use tagway_wire::Headers;
use tokio::time::timeout;

use super::end_tls::end_tls;
use super::opening::Opening;
use super::{addresses, peer_address, postgres, proxy_protocol, tunnel};
use crate::client::Peer;
use crate::exchange::Exchange;
use crate::reply::ProxyError;
use crate::routing::{Request, Table};
use crate::state::{Engine, FIRST_TABLE_TIMEOUT};
use crate::telemetry::RequestRecord;
use crate::transport::{BufferedIo, Io};
use crate::upstream::{Outcome, Upstream};

/// Whether a connection on this listener may belong to a TCP route.
pub fn may_have_route(engine: &Engine, listener: &Listener) -> bool {
    let routes = engine.routes.load();
    // Only Traefik's TCP routers serve on a plain HTTP listener.
    let has_traefik = || engine.config().routing.dialects.contains(&Dialect::Traefik);
    listener.tcp
        || routes.table.has_tcp(&listener.name)
        || (!routes.loaded && (listener.tls || has_traefik()))
}

/// Whether a TCP route, and not HTTPS, would get a connection to a TLS listener that begins with
/// `hello`. Returns `None` if no route of either kind covers it.
pub fn takes_hello(
    table: &Table,
    listener: &str,
    client: IpAddr,
    hello: &ClientHello<'_>,
) -> Option<bool> {
    let (opening, no_headers) = (Opening::of_hello(hello), Headers::default());
    table.prefers_tcp(&opening.describe(Request::connection(listener, client, &no_headers)))
}

/// Relays the connection to its end, or closes it. Returns the socket if the connection is for
/// HTTP.
pub async fn serve_if_routed(
    engine: &Arc<Engine>,
    listener: &Listener,
    mut socket: Box<Socket>,
) -> Option<Box<Socket>> {
    let name = &listener.name;
    // Without TLS, a listener's routes decide whether the client's first bytes must be read.
    if !listener.tls {
        wait_for_table(engine, |table| table.has_tcp(name) || table.has_http(name)).await;
    }
    let no_headers = Headers::default();
    let unread = Request::connection(name, peer_address(&socket)?, &no_headers);
    // Read only if a route depends on it, since in some protocols the server speaks first.
    let mut opening = Opening::default();
    if listener.tls || engine.routes.load().table.needs_client_hello(name) {
        let answers = postgres::Answers::of(&engine.routes.load().table, &unread);
        let header_timeout = engine.config().limits.header_timeout;
        opening = Opening::read(&mut socket, answers, header_timeout).await;
    }
    if opening.is_postgres && !opening.is_tls {
        tracing::debug!("a PostgreSQL client asked for TLS, and did not begin it");
        return None;
    }
    // A challenge that is not tagway's is routed as usual, since an instance may run its own ACME client.
    if opening.is_acme_challenge
        && let Some(certificate) = engine.tls_challenge(opening.server_name.clone()).await
    {
        let header_timeout = engine.config().limits.header_timeout;
        let answered = Box::pin(timeout(header_timeout, certificate.answer(*socket))).await;
        if let Err(cause) = answered.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            tracing::debug!(%cause, "a TLS handshake failed");
        }
        return None;
    }
    let request = opening.describe(unread);
    let is_tcp = if listener.tcp || opening.is_postgres {
        true
    } else if listener.tls {
        wait_for_table(engine, |table| table.prefers_tcp(&request).is_some()).await;
        engine.routes.load().table.prefers_tcp(&request) == Some(true)
    } else {
        engine.routes.load().table.find(&request).is_some()
    };
    if !is_tcp {
        return Some(socket);
    }
    serve(engine, listener, socket, &request, opening.is_postgres).await;
    None
}

/// Waits briefly until the table is sufficient, or every source has reported.
async fn wait_for_table(engine: &Engine, is_sufficient: impl Fn(&Table) -> bool) {
    let deadline = Instant::now() + FIRST_TABLE_TIMEOUT;
    loop {
        let routes = engine.routes.load();
        if routes.loaded || is_sufficient(&routes.table) {
            return;
        }
        let generation = routes.generation;
        drop(routes);
        if !engine
            .routes
            .wait_for_newer_than(generation, deadline)
            .await
        {
            return;
        }
    }
}

/// Connects, relays, and records the connection.
async fn serve(
    engine: &Arc<Engine>,
    listener: &Listener,
    socket: Box<Socket>,
    request: &Request<'_>,
    is_postgres: bool,
) {
    let Some(addresses) = addresses(&socket) else {
        return;
    };
    let peer = Peer {
        address: addresses.0.ip().to_canonical(),
        over_tls: false,
        tls: None,
    };
    let mut exchange = Exchange::new(engine, listener, &peer, &Headers::default());
    match connect(&mut exchange, request).await {
        Ok(mut upstream) => {
            exchange.summary.status = 200;
            let now = Instant::now();
            exchange.record_outcome(Outcome::Served, now);
            exchange.record_end(now - exchange.started);
            exchange.counters().tcp_relayed.add(1);
            let relayed = relay(&mut exchange, socket, addresses, &mut upstream, is_postgres);
            if let Err(cause) = relayed.await {
                tracing::debug!(%cause, "a TCP connection broke");
            }
        }
        Err(error) => {
            exchange.summary.status = 503;
            exchange.summary.error = Some(error.text);
            exchange.summary.cause = Some(error.cause);
            exchange.record_end(exchange.started.elapsed());
            exchange.counters().tcp_refused.add(1);
        }
    }
    if let Some(log) = &engine.access_log {
        log.write(RequestRecord {
            host: request.host,
            protocol: "TCP",
            ..exchange.to_record()
        });
    }
}

/// Routes the connection, checks its guards, and connects to an instance.
async fn connect(
    exchange: &mut Exchange<'_>,
    request: &Request<'_>,
) -> Result<Upstream, ProxyError> {
    let listener = &exchange.listener.name;
    if !exchange.engine.routes.load().table.has_tcp(listener) {
        return Err(ProxyError::NO_ROUTE);
    }
    exchange.route(request, exchange.started).await?;
    if !exchange.admits_connection() {
        return Err(ProxyError::FORBIDDEN);
    }
    exchange.connect(request, None).await
}

/// Ends TLS and sends a PROXY header if the route asks for them, and then runs the tunnel.
async fn relay(
    exchange: &mut Exchange<'_>,
    socket: Box<Socket>,
    addresses: (SocketAddr, SocketAddr),
    upstream: &mut Upstream,
    is_postgres: bool,
) -> io::Result<()> {
    let (Some(forwarding), Some(instance)) = (exchange.forwarding(), upstream.body().raw_io())
    else {
        return Err(io::ErrorKind::Unsupported.into());
    };
    let limits = &exchange.config().limits;
    let client: Box<dyn Io> = if forwarding.ends_tls {
        timeout(limits.header_timeout, end_tls(exchange, *socket)).await??
    } else {
        socket
    };
    if let Some(version) = forwarding.proxy_protocol {
        instance
            .output
            .push(proxy_protocol::header(version, addresses)?.into());
    }
    if is_postgres && !forwarding.ends_tls {
        let asked = timeout(limits.header_timeout, postgres::ask_for_tls(instance)).await;
        if let Err(cause) = asked.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            let instance = exchange.endpoint().map(|it| it.key.id.as_str());
            tracing::warn!(%cause, instance, "cannot pass a PostgreSQL client's TLS through");
            return Err(cause);
        }
    }
    let idle_timeout = forwarding.timeout.unwrap_or(limits.stream_timeout);
    tunnel(
        exchange,
        &mut BufferedIo::new(client),
        instance,
        idle_timeout,
    )
    .await
}
