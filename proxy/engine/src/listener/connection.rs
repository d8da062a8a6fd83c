//! Sets up a new client connection: connection limit, PROXY header, TCP routes, and TLS. The
//! connection then goes to `http1.rs` or `http2.rs`.
//!
//! The steps that are rare or brief are boxed, so that an idle connection's task stays small.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use pingora_core::protocols::l4::stream::Stream as Socket;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::limiter::RejectReason;
use super::{ListenerContext, http1, http2};
use crate::client::Peer;
use crate::http::ClientConnection;
use crate::tcp::{self, proxy_protocol};
use crate::tls::{Alpn, Handshake};
use crate::transport::{BufferedIo, Io};
use crate::upstream::PinnedConnections;

/// A connection that is ready for HTTP.
struct ReadyConnection {
    io: Box<dyn Io>,
    peer: Peer,
    is_http2: bool,
}

/// Serves one client connection until it closes.
pub async fn serve(context: Arc<ListenerContext>, socket: Box<Socket>) {
    let (engine, listener) = (&context.engine, &context.listener);
    let limit = engine.config().limits.connections.get();
    let Some(_permit) = context.limiter.admit(limit) else {
        context.limiter.count_rejection(RejectReason::Connections);
        // Only plain HTTP gets a 503. Over TLS it would cost a handshake, just when there is no
        // capacity for one.
        if !listener.tls && !listener.tcp {
            Box::pin(
                context
                    .limiter
                    .reply_too_many_connections(BufferedIo::new(socket)),
            )
            .await;
        }
        return;
    };
    let Some(ReadyConnection { io, peer, is_http2 }) = Box::pin(open(&context, socket)).await
    else {
        return;
    };
    let connection = ClientConnection {
        engine,
        listener,
        peer,
        pinned: PinnedConnections::default(),
    };
    if is_http2 {
        http2::serve(&context, &connection, BufferedIo::new(io)).await;
    } else {
        http1::serve(&context, &connection, io).await;
    }
}

/// Reads the PROXY header and does the TLS handshake. Returns `None` if either fails, or if a TCP
/// route has served the connection.
async fn open(context: &ListenerContext, mut socket: Box<Socket>) -> Option<ReadyConnection> {
    let (engine, listener) = (&context.engine, &context.listener);
    let config = engine.config();
    let header_timeout = config.limits.header_timeout;
    let mut has_proxy_header = false;
    if let Some(senders) = config.proxy_protocol.get(&listener.name)
        && senders.contains(tcp::peer_address(&socket)?)
    {
        has_proxy_header =
            timeout(header_timeout, proxy_protocol::accept(&mut socket)).await == Ok(Some(()));
        if !has_proxy_header {
            context.limiter.count_rejection(RejectReason::ProxyProtocol);
            return None;
        }
    } else if let Some(entry_point) = config.entry_point(&listener.name)
        && let Some(senders) = &entry_point.proxy_protocol
    {
        let is_trusted = senders.contains(tcp::peer_address(&socket)?);
        // In some protocols the server speaks first, so a stranger's header is not waited for.
        if is_trusted || !listener.tcp {
            has_proxy_header = true;
            let read = proxy_protocol::accept_if_sent(&mut socket, is_trusted);
            if timeout(header_timeout, read).await == Ok(None) {
                context.limiter.count_rejection(RejectReason::ProxyProtocol);
                return None;
            }
        }
    }
    let may_have_route = tcp::may_have_route(engine, listener);
    if may_have_route {
        socket = Box::pin(tcp::serve_if_routed(engine, listener, socket)).await?;
    }
    let peer = Peer {
        address: tcp::peer_address(&socket)?,
        over_tls: listener.tls,
        tls: None,
    };
    if !listener.tls {
        // Keep Pingora's stream if it may hold bytes that were read and put back.
        let io = if has_proxy_header || may_have_route {
            socket
        } else {
            unwrap_socket(socket)
        };
        return Some(ReadyConnection {
            io,
            peer,
            is_http2: false,
        });
    }
    accept_tls(context, socket, peer, header_timeout).await
}

/// Does the TLS handshake, and reads its results: the client's certificate and the HTTP version.
async fn accept_tls(
    context: &ListenerContext,
    socket: Box<Socket>,
    mut peer: Peer,
    header_timeout: Duration,
) -> Option<ReadyConnection> {
    let engine = &context.engine;
    let options_for = |host: &str| {
        let routes = engine.routes.load();
        routes.tls_options(&context.listener.name, host).to_owned()
    };
    let challenge_for = |host| engine.tls_challenge(host);
    let handshake = Box::pin(timeout(
        header_timeout,
        engine
            .tls
            .handshake(*socket, Alpn::Http, options_for, challenge_for),
    ));
    let (stream, session) = match handshake.await {
        Ok(Handshake::Done(stream, session)) => (stream, session),
        Ok(Handshake::Challenge) => return None,
        Ok(Handshake::Failed) | Err(_) => {
            context.limiter.count_rejection(RejectReason::TlsHandshake);
            return None;
        }
    };
    let is_http2 = session.is_http2;
    peer.tls = Some(Arc::new(session));
    Some(ReadyConnection {
        io: stream,
        peer,
        is_http2,
    })
}

/// Replaces Pingora's stream with a plain Tokio socket. Pingora's would double the memory of an
/// idle connection, and reads the clock around each wait.
///
/// Pingora cannot release its socket, so the descriptor is duplicated. If no descriptor is free,
/// Pingora's stream stays in use.
fn unwrap_socket(socket: Box<Socket>) -> Box<dyn Io> {
    #[expect(unsafe_code, reason = "Pingora gives the descriptor as a number")]
    // SAFETY: `socket` owns the descriptor, and outlives this borrow.
    let descriptor = unsafe { BorrowedFd::borrow_raw(socket.as_raw_fd()) };
    match descriptor
        .try_clone_to_owned()
        .and_then(|copy| TcpStream::from_std(copy.into()))
    {
        Ok(bare) => Box::new(bare),
        Err(_) => socket,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size_of_future<A, B, F: Future>(_: impl Fn(A, B) -> F) -> usize {
        size_of::<F>()
    }

    #[test]
    fn an_idle_connection_carries_no_request_or_handshake() {
        let size = size_of_future(serve);
        assert!(size <= 768, "{size}");
    }
}
