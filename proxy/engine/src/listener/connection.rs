//! A new connection: whether it is let in, and which protocol it speaks.
//!
//! The steps that most connections skip or soon leave are boxed, so that an idle one does not carry them.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use pingora_core::protocols::l4::stream::Stream as Socket;
use pingora_core::protocols::{ALPN, Ssl};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::limiter::RejectReason;
use super::{ListenerContext, http1, http2};
use crate::client::Peer;
use crate::http::ClientConnection;
use crate::tcp::{self, proxy_protocol};
use crate::transport::{BufferedIo, Io};
use crate::upstream::PinnedConnections;

/// A connection that is ready for HTTP.
struct Opened {
    io: Box<dyn Io>,
    peer: Peer,
    is_http2: bool,
}

pub async fn serve(context: Arc<ListenerContext>, socket: Box<Socket>) {
    let (engine, listener) = (&context.engine, &context.listener);
    let Some(_admitted) = context
        .limiter
        .admit(engine.config().limits.connections.get())
    else {
        context.limiter.count(RejectReason::Connections);
        // An answer would cost a handshake, just when there is no room for one.
        if !listener.tls && !listener.tcp {
            Box::pin(context.limiter.answer_too_many(BufferedIo::new(socket))).await;
        }
        return;
    };
    let Some(Opened { io, peer, is_http2 }) = Box::pin(open(&context, socket)).await else {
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

/// Reads the PROXY header and shakes hands. `None` if the connection failed, or was for a TCP route.
async fn open(context: &ListenerContext, mut socket: Box<Socket>) -> Option<Opened> {
    let (engine, listener) = (&context.engine, &context.listener);
    let config = engine.config();
    let deadline = config.limits.header_timeout;
    let mut has_proxy_header = false;
    if let Some(senders) = config.proxy_protocol.get(&listener.name)
        && senders.contains(tcp::peer_address(&socket)?)
    {
        has_proxy_header =
            timeout(deadline, proxy_protocol::accept(&mut socket)).await == Ok(Some(()));
        if !has_proxy_header {
            context.limiter.count(RejectReason::ProxyProtocol);
            return None;
        }
    }
    if tcp::may_have_route(engine, listener) {
        socket = Box::pin(tcp::serve_if_routed(engine, listener, socket)).await?;
    }
    let mut peer = Peer {
        address: tcp::peer_address(&socket)?,
        over_tls: listener.tls,
        certificate: None,
    };
    if !listener.tls {
        // Pingora's stream holds what was read behind a PROXY header.
        let io = if has_proxy_header {
            socket
        } else {
            unwrap_socket(socket)
        };
        return Some(Opened {
            io,
            peer,
            is_http2: false,
        });
    }
    let Ok(Some(stream)) = Box::pin(timeout(deadline, engine.tls.handshake(*socket, true))).await
    else {
        context.limiter.count(RejectReason::TlsHandshake);
        return None;
    };
    if let Some(digest) = stream
        .get_ssl_digest()
        .filter(|it| !it.cert_digest.is_empty())
    {
        let hash: String = digest
            .cert_digest
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        peer.certificate = Some(format!("Hash={hash}").into());
    }
    let is_http2 = matches!(stream.selected_alpn_proto(), Some(ALPN::H2));
    Some(Opened {
        io: stream,
        peer,
        is_http2,
    })
}

/// Pingora's stream would double the memory of an idle connection, and reads the clock around each wait.
/// It cannot give its socket up, so this takes a duplicate, unless no descriptor is free.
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
