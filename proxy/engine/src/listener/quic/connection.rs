//! Sets up a new QUIC connection: connection limit, TCP routes, and TLS. The connection then goes
//! to `http3.rs`.
//!
//! Whatever would turn a client away from HTTPS over TCP turns it away here.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use h3::error::Code;
use quinn::Incoming;
use rustls::server::ClientHello;
use tagway_config::Config;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{sleep, timeout};

use super::{QuicListener, config};
use crate::client::Peer;
use crate::http::ClientConnection;
use crate::listener::http3;
use crate::listener::limiter::RejectReason;
use crate::state::Engine;
use crate::tcp;
use crate::tls::{QuicSession, server_name};
use crate::transport::error_code;
use crate::upstream::PinnedConnections;

/// How long quinn remembers a failed handshake: three probe timeouts, with no measured round trip.
const FAILED_HANDSHAKE_LIFETIME: Duration = Duration::from_secs(3);

/// Serves one client connection until it closes. `unvalidated` is set if the client's address may
/// be forged.
pub async fn serve(
    listener: Arc<QuicListener>,
    incoming: Incoming,
    unvalidated: Option<OwnedSemaphorePermit>,
) {
    let context = &listener.context;
    let (engine, limiter) = (&context.engine, &context.limiter);
    let address = incoming.remote_address().ip().to_canonical();
    if sends_proxy_header(&engine.config(), &context.listener.name, address) {
        limiter.count_rejection(RejectReason::ProxyProtocol);
        return incoming.refuse();
    }
    let limit = engine.config().limits.connections.get();
    let Some(permit) = limiter.admit(limit) else {
        limiter.count_rejection(RejectReason::Connections);
        return incoming.refuse();
    };
    // Forged addresses must not use up the limit, so such a client counts only after its handshake.
    let permit = unvalidated.is_none().then_some(permit);
    let (quic, session) = match Box::pin(handshake(&listener, incoming, address)).await {
        Ok(established) => established,
        Err(cause) => {
            tracing::debug!(%cause, "a QUIC handshake failed");
            limiter.count_rejection(RejectReason::TlsHandshake);
            if let Some(unvalidated) = unvalidated {
                tokio::spawn(release_later(unvalidated));
            }
            return;
        }
    };
    drop(unvalidated);
    let Some(_permit) = permit.or_else(|| limiter.admit(limit)) else {
        limiter.count_rejection(RejectReason::Connections);
        return quic.close(error_code(Code::H3_EXCESSIVE_LOAD), b"too many connections");
    };
    let client = ClientConnection {
        engine,
        listener: &context.listener,
        peer: Peer {
            address,
            over_tls: true,
            tls: Some(Arc::new(session.tls)),
        },
        pinned: PinnedConnections::default(),
    };
    http3::serve(context, &client, &quic, session.client_idle_timeout).await;
}

/// Keeps a failed handshake counted for as long as it takes memory.
async fn release_later(_unvalidated: OwnedSemaphorePermit) {
    sleep(FAILED_HANDSHAKE_LIFETIME).await;
}

/// Whether `address` is a load balancer that names its clients in a PROXY header. QUIC has no such
/// header, so guards would take every client for the load balancer.
fn sends_proxy_header(config: &Config, listener: &str, address: IpAddr) -> bool {
    let of_entry_point = config.entry_point(listener);
    let of_entry_point = of_entry_point.and_then(|it| it.proxy_protocol.as_ref());
    let own = config.proxy_protocol.get(listener);
    let mut senders = own.into_iter().chain(of_entry_point);
    senders.any(|networks| networks.contains(address))
}

/// Does the handshake, with the limits and the TLS options that are in force now.
async fn handshake(
    listener: &QuicListener,
    incoming: Incoming,
    address: IpAddr,
) -> anyhow::Result<(quinn::Connection, QuicSession)> {
    let context = &listener.context;
    let limits = context.engine.config().limits.clone();
    let (engine, name) = (context.engine.clone(), context.listener.name.clone());
    let mut settings = listener.config.clone();
    settings.transport = Arc::new(config::transport(&limits));
    settings.crypto = listener
        .tls
        .for_client(move |hello| choose_options(&engine, &name, address, hello));
    let connecting = incoming.accept_with(Arc::new(settings))?;
    let quic = timeout(limits.header_timeout, connecting).await??;
    let session = QuicSession::of(&quic);
    let session = session.ok_or_else(|| anyhow::anyhow!("its results are missing"))?;
    Ok((quic, session))
}

fn choose_options(
    engine: &Engine,
    listener: &str,
    address: IpAddr,
    hello: &ClientHello<'_>,
) -> Result<String, &'static str> {
    let routes = engine.routes.load();
    match tcp::takes_hello(&routes.table, listener, address, hello) {
        Some(true) => Err("the host is served only over TCP"),
        // A TCP route or stricter options may be yet to come, and this handshake cannot wait.
        None if !routes.loaded => Err("the routes are not known yet"),
        _ => Ok(routes.tls_options(listener, server_name(hello)).to_owned()),
    }
}
