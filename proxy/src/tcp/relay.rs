//! One connection on a TCP route. The choice of an instance, retries and draining are HTTP's own.

use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use http::{HeaderMap, Method, StatusCode};
use pingora_core::ErrorType;
use pingora_core::connectors::L4Connect;
use pingora_core::protocols::Stream;
use pingora_core::protocols::l4::stream::Stream as Socket;
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::io::InspectReader;

use super::account::Meter;
use super::{Door, addresses, proxy_protocol};
use crate::http::Exchange;
use crate::routing::Request;
use crate::upstream::{Failure, Outcome};

impl Door {
    pub(super) async fn relay(&self, client: Socket, host: &str) {
        let Some(addresses) = addresses(&client) else {
            return;
        };
        let mut exchange = self.exchange_with(&client);
        let instance = self.connect(&mut exchange, host).await;
        let counters = (exchange.dispatch.as_ref()).map_or(&self.unrouted, |d| &d.counters);
        let (counters, limits) = (counters.clone(), exchange.config.limits.clone());
        let Some((mut instance, picked)) = instance.zip(exchange.picked_mut()) else {
            return self.refuse(&exchange, host);
        };
        counters.tcp_relayed.add(1);
        let meter = Meter::new(&counters);
        let (forwarding, lease) = (&picked.spec.forwarding, &mut picked.lease);
        let relayed = async {
            let mut client: Stream = Box::new(client);
            if forwarding.ends_tls {
                let secured = timeout(limits.header_timeout, self.tls.handshake(client, false));
                client = secured.await?.ok_or(io::ErrorKind::InvalidData)?;
            }
            if let Some(version) = forwarding.proxy_protocol {
                let header = proxy_protocol::header(version, addresses)?;
                instance.write_all(&header).await?;
                instance.flush().await?;
            }
            let idle = (forwarding.timeout).unwrap_or(limits.stream_timeout);
            let fd = instance.as_raw_fd();
            let is_cut = || !lease.use_connection(fd, Duration::ZERO);
            copy_both_ways(client, instance, idle, &meter, is_cut).await
        };
        if let Err(cause) = relayed.await {
            tracing::debug!(%cause, "a TCP connection broke");
        }
        self.log(&exchange, host, StatusCode::OK, &meter);
    }

    /// `None` if there is no route, a guard refuses the client, or no instance can be reached.
    async fn connect(&self, exchange: &mut Exchange, host: &str) -> Option<Socket> {
        let client = exchange.client.address;
        let request = Request {
            listener: &self.listener.name,
            tcp: true,
            host,
            path: "",
            query: "",
            https: false,
            method: &Method::CONNECT,
            headers: &HeaderMap::new(),
            client,
        };
        let mut met = Vec::new();
        loop {
            exchange.seek(&self.published, &request, None).await.ok()?;
            let dispatch = exchange.dispatch.as_ref()?;
            let of_listener = exchange.config.listener_filters.get(request.listener);
            for guard in of_listener.into_iter().flatten().chain(dispatch.filters()) {
                if guard.is_guard() && !met.contains(guard) {
                    if !self.published.load().filters.admits(guard, client) {
                        return None;
                    }
                    met.push(guard.clone());
                }
            }
            let (service, counters) = (dispatch.target.service.clone(), dispatch.counters.clone());
            let endpoint = exchange.picked()?.lease.endpoint().clone();
            let address = endpoint.key.address.into();
            exchange.observe();
            if self.access_log.is_some() {
                exchange.note_attempt();
            }
            let connecting = endpoint.connections.connect(&address);
            let failure = match timeout(exchange.config.upstream.connect_timeout, connecting).await
            {
                Ok(Ok(mut socket)) => {
                    exchange.progress.connected();
                    socket.set_nodelay().ok()?;
                    let lease = &mut exchange.picked_mut()?.lease;
                    lease.use_connection(socket.as_raw_fd(), Duration::ZERO);
                    exchange.record(Outcome::Served);
                    return Some(socket);
                }
                Ok(Err(error)) => error.etype,
                Err(_) => ErrorType::ConnectTimedout,
            };
            // Our own shortage of descriptors is no fault of the instance.
            if failure == ErrorType::SocketError {
                return None;
            }
            if exchange.record(Outcome::Unreachable) && failure == ErrorType::ConnectRefused {
                self.feed.refused(&service, endpoint.key.address);
            }
            if !exchange.may_retry(Failure::Unreachable, true) {
                return None;
            }
            counters.retries.add(1);
            exchange.progress.retries += 1;
        }
    }
}

/// Passes a half-close on, and ends when both sides have closed or neither has spoken for `idle`.
/// The cut at the end of a drain reads like a half-close, and `is_cut` tells them apart.
async fn copy_both_ways(
    client: Stream,
    instance: Socket,
    idle: Duration,
    meter: &Meter<'_>,
    mut is_cut: impl FnMut() -> bool,
) -> io::Result<()> {
    let (activity, closing) = (Notify::new(), Notify::new());
    let on_read = |bytes: &[u8]| match bytes {
        [] => closing.notify_one(),
        _ => activity.notify_one(),
    };
    let mut client = InspectReader::new(client, |bytes| {
        meter.count_in(bytes);
        on_read(bytes);
    });
    let mut instance = InspectReader::new(instance, |bytes| {
        meter.count_out(bytes);
        on_read(bytes);
    });
    let silence = async { while timeout(idle, activity.notified()).await.is_ok() {} };
    let cut = async {
        while !is_cut() {
            closing.notified().await;
        }
    };
    tokio::select! {
        () = cut => Err(io::ErrorKind::ConnectionAborted.into()),
        copied = copy_bidirectional(&mut client, &mut instance) => copied.map(drop),
        () = silence => Err(io::ErrorKind::TimedOut.into()),
    }
}
