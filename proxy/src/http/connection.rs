//! One client's connection: whether it is let in, and its protocol.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use pingora_core::apps::ServerApp;
use pingora_core::protocols::l4::stream::Stream as Socket;
use pingora_core::protocols::{ALPN, Stream};
use pingora_core::server::ShutdownWatch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::gate::{Gate, Reason};
use super::{GeneralPath, Proxy};
use crate::control::Published;
use crate::tcp::{Door, Passage};
use crate::tls::Tls;

/// When accepting stops, a client that has been idle for less may be about to send a request.
pub(super) const PARTING_GRACE: Duration = Duration::from_millis(500);

/// Serves the connections of one listener.
#[derive(Clone)]
pub struct Connection {
    pub proxy: Arc<Proxy>,
    pub general: GeneralPath,
    pub door: Door,
    pub published: Arc<Published>,
    pub gate: Arc<Gate>,
    pub tls: Option<Arc<Tls>>,
    /// Cancelled by the stop signal, which may come well before accepting stops.
    pub parting: CancellationToken,
    /// A connection's task shares this from the moment of `accept`, before it can count itself.
    /// So once every token is gone, so is every connection.
    pub _alive: TaskTrackerToken,
}

/// `cleanup` is not passed on to Pingora's proxy, which would drop requests that are just arriving.
#[async_trait]
impl ServerApp for Connection {
    async fn process_new(
        self: &Arc<Self>,
        stream: Stream,
        stopped: &ShutdownWatch,
    ) -> Option<Stream> {
        // The task that calls this is sized for a TLS handshake, and would last as long as the client.
        tokio::spawn(self.clone().admit(stream, stopped.clone()));
        None
    }
}

pub(super) async fn accepting_stopped(stopped: &ShutdownWatch) {
    let _ = stopped.clone().wait_for(|stopped| *stopped).await;
}

impl Connection {
    async fn admit(self: Arc<Self>, stream: Stream, stopped: ShutdownWatch) {
        let limit = self.published.load().config.limits.connections;
        match self.gate.admit(limit.get()) {
            Some(_admitted) => self.serve(stream, &stopped).await,
            // An answer would cost a handshake, just when there is no room for one.
            None if self.tls.is_some() || self.door.listener.tcp => {
                self.gate.count(Reason::Connections);
            }
            None => self.gate.refuse(stream, Reason::Connections).await,
        }
    }

    async fn serve(&self, mut stream: Stream, stopped: &ShutdownWatch) {
        if self.door.has_work() {
            let Ok(socket) = stream.into_any().downcast::<Socket>() else {
                return;
            };
            stream = match Box::pin(self.door.enter(socket)).await {
                Passage::Http(socket) => socket,
                Passage::Done => return,
                Passage::BadProxyHeader => return self.gate.count(Reason::ProxyProtocol),
            };
        }
        match &self.tls {
            Some(tls) => Box::pin(self.serve_tls(tls, stream, stopped)).await,
            None => self.serve_http1(stream, stopped).await,
        }
    }

    async fn serve_tls(&self, tls: &Tls, stream: Stream, stopped: &ShutdownWatch) {
        let deadline = self.published.load().config.limits.header_timeout;
        let Ok(Some(stream)) = timeout(deadline, Box::pin(tls.handshake(stream, true))).await
        else {
            return self.gate.count(Reason::TlsHandshake);
        };
        match stream.selected_alpn_proto() {
            Some(ALPN::H2) => Box::pin(self.serve_http2(stream, stopped)).await,
            _ => self.serve_http1(stream, stopped).await,
        }
    }
}
