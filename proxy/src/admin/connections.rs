//! The admin listener's connections. Their number is bounded, and idle ones make room for new ones.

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
/// Also how long a connection may be idle between requests.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
/// A client has this long to send its request before a newer one may take its place.
const GRACE: Duration = Duration::from_millis(250);
const LOOK_FOR_ROOM: Duration = Duration::from_millis(10);
/// For an answer that is under way when the listener stops.
const LAST_ANSWER: Duration = Duration::from_secs(10);

struct Seat {
    /// `None` during a request or an event stream.
    idle_since: Mutex<Option<Instant>>,
    vacated: CancellationToken,
}

/// Serves until `stop`, and then until the open connections have had their answers.
pub async fn serve(mut socket: TcpListener, router: Router, stop: CancellationToken) {
    let (mut seats, connections) = (Vec::new(), TaskTracker::new());
    while let Some((stream, peer)) = stop
        .run_until_cancelled(Listener::accept(&mut socket))
        .await
    {
        while !make_room(&mut seats) {
            sleep(LOOK_FOR_ROOM).await;
        }
        let seat = Arc::new(Seat {
            idle_since: Mutex::new(Some(Instant::now())),
            vacated: CancellationToken::new(),
        });
        seats.push(seat.clone());
        connections.spawn(converse(stream, peer, router.clone(), seat, stop.clone()));
    }
    drop(socket);
    connections.close();
    connections.wait().await;
}

/// If every seat is taken, closes the connection that has been idle for longest.
fn make_room(seats: &mut Vec<Arc<Seat>>) -> bool {
    seats.retain(|seat| !seat.vacated.is_cancelled());
    if seats.len() < MAX_CONNECTIONS {
        return true;
    }
    let idle = seats
        .iter()
        .filter_map(|seat| Some(((*seat.idle_since.lock())?, seat)));
    match idle.min_by_key(|(since, _)| *since) {
        Some((since, seat)) if since.elapsed() >= GRACE => {
            seat.vacated.cancel();
            true
        }
        _ => false,
    }
}

async fn converse(
    stream: TcpStream,
    peer: SocketAddr,
    router: Router,
    seat: Arc<Seat>,
    stop: CancellationToken,
) {
    let _vacate = seat.vacated.clone().drop_guard();
    let router = TowerToHyperService::new(router);
    let answer = service_fn(|mut request: Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(ConnectInfo(peer));
        *seat.idle_since.lock() = None;
        let (answer, seat) = (router.call(request), seat.clone());
        let stop = stop.clone();
        async move {
            answer.await.map(|mut response| {
                let kind = response.headers().get(header::CONTENT_TYPE);
                let streams = kind.is_some_and(|kind| kind == events::MEDIA_TYPE);
                *seat.idle_since.lock() = (!streams).then(Instant::now);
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
            .serve_connection(TokioIo::new(stream), answer)
    );
    tokio::select! {
        biased;
        _ = &mut connection => {}
        () = seat.vacated.cancelled() => {}
        () = stop.cancelled() => {
            // Closing at once would cut off a request that is on its way.
            if timeout(GRACE, &mut connection).await.is_ok() {
                return;
            }
            connection.as_mut().graceful_shutdown();
            timeout(LAST_ANSWER, connection).await.ok();
        }
    }
}
