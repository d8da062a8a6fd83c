//! Accepts and serves the admin listener's HTTP/1 connections.
//!
//! The number of connections is limited. At the limit, a new connection evicts the one that has
//! been idle for longest, so that idle clients cannot lock out probes and operators.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::ConnectInfo;
use axum::http::{HeaderValue, Request, header};
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::events;

const MAX_CONNECTIONS: usize = 128;
const MAX_HEAD_LEN: usize = 64 << 10;
/// How long a request's head may take, and also how long a connection may be idle between requests.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client has to send its request before an eviction or a shutdown may close it.
const REQUEST_GRACE_PERIOD: Duration = Duration::from_millis(250);
const SLOT_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long a response that is under way gets to finish when the listener stops.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// An open connection's place among the `MAX_CONNECTIONS`.
struct ConnectionSlot {
    /// `None` during a request or an event stream.
    idle_since: Mutex<Option<Instant>>,
    /// Cancelled to evict the connection, and by the connection itself when it ends.
    closed: CancellationToken,
}

/// Accepts connections until `stop`, and then waits for the open ones to finish their responses.
pub async fn serve(mut socket: TcpListener, router: Router, stop: CancellationToken) {
    let mut slots = Vec::new();
    let connections = TaskTracker::new();
    while let Some((stream, peer)) = stop
        .run_until_cancelled(Listener::accept(&mut socket))
        .await
    {
        while !make_room(&mut slots) {
            sleep(SLOT_POLL_INTERVAL).await;
        }
        let slot = Arc::new(ConnectionSlot {
            idle_since: Mutex::new(Some(Instant::now())),
            closed: CancellationToken::new(),
        });
        slots.push(slot.clone());
        connections.spawn(serve_connection(
            stream,
            peer,
            router.clone(),
            slot,
            stop.clone(),
        ));
    }
    drop(socket);
    connections.close();
    connections.wait().await;
}

/// Returns true if a slot is free. If none is, this evicts the connection that has been idle for
/// longest, provided that its grace period has passed.
fn make_room(slots: &mut Vec<Arc<ConnectionSlot>>) -> bool {
    slots.retain(|slot| !slot.closed.is_cancelled());
    if slots.len() < MAX_CONNECTIONS {
        return true;
    }
    let idle = slots
        .iter()
        .filter_map(|slot| Some(((*slot.idle_since.lock())?, slot)));
    match idle.min_by_key(|(since, _)| *since) {
        Some((since, slot)) if since.elapsed() >= REQUEST_GRACE_PERIOD => {
            slot.closed.cancel();
            true
        }
        _ => false,
    }
}

async fn serve_connection(
    stream: TcpStream,
    peer: SocketAddr,
    router: Router,
    slot: Arc<ConnectionSlot>,
    stop: CancellationToken,
) {
    let _free_slot = slot.closed.clone().drop_guard();
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(ConnectInfo(peer));
        *slot.idle_since.lock() = None;
        let response = router.call(request);
        let slot = slot.clone();
        let stop = stop.clone();
        async move {
            response.await.map(|mut response| {
                let media_type = response.headers().get(header::CONTENT_TYPE);
                let is_event_stream =
                    media_type.is_some_and(|media_type| media_type == events::MEDIA_TYPE);
                *slot.idle_since.lock() = (!is_event_stream).then(Instant::now);
                if stop.is_cancelled() {
                    let close = HeaderValue::from_static("close");
                    response.headers_mut().insert(header::CONNECTION, close);
                }
                response
            })
        }
    });
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_HEAD_LEN)
            .serve_connection(TokioIo::new(stream), service)
    );
    tokio::select! {
        biased;
        _ = &mut connection => {}
        () = slot.closed.cancelled() => {}
        () = stop.cancelled() => {
            // Closing at once would cut off a request that is on its way.
            if timeout(REQUEST_GRACE_PERIOD, &mut connection).await.is_ok() {
                return;
            }
            connection.as_mut().graceful_shutdown();
            timeout(DRAIN_TIMEOUT, connection).await.ok();
        }
    }
}
