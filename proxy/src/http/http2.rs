//! One client's HTTP/2 connection. Pingora's loop for this has no deadlines, and is private.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::header::{COOKIE, HeaderValue};
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::http::v2::server::{self, H2Accept, HttpSession};
use pingora_core::protocols::{Digest, Stream};
use pingora_core::server::ShutdownWatch;
use pingora_http::RequestHeader;
use tagway_config::Limits;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::connection::{Connection, PARTING_GRACE, accepting_stopped};
use super::cork::Cork;
use super::fast::{self, Ending};
use super::grpc;
use crate::telemetry::Counters;

/// The part of the client's preface that looks like an HTTP/1 head (RFC 9113, section 3.4).
pub const PREFACE_HEAD: &[u8] = b"PRI * HTTP/2.0\r\n\r\n";
/// The protocol's 64 KiB would hold an upload to that much for each round trip.
const STREAM_WINDOW: u32 = 256 << 10;
const CONNECTION_WINDOW: u32 = 1 << 20;
const MAX_MALFORMED_REQUESTS: usize = 32;
/// A reset frees one of the client's 100 streams at once, but its request may be waiting for a guard
/// or a connection, and does not notice until then.
const MAX_UNFINISHED_REQUESTS: usize = 400;
/// For a client with no request under way to acknowledge a GOAWAY.
const GOAWAY_PATIENCE: Duration = Duration::from_secs(2);

impl Connection {
    pub(super) async fn serve_http2(&self, stream: Stream, stopped: &ShutdownWatch) {
        let digest = Arc::new(Digest {
            ssl_digest: stream.get_ssl_digest(),
            socket_digest: stream.get_socket_digest(),
            ..Digest::default()
        });
        let config = self.published.load().config.clone();
        let limits = &config.limits;
        let unflushed = Arc::<AtomicBool>::default();
        let stream = Box::new(Cork::for_http2(stream, unflushed.clone()));
        let handshake = server::handshake(stream, Some(options(limits)));
        let Ok(Ok(mut connection)) = timeout(limits.header_timeout, handshake).await else {
            return;
        };
        let mut requests = JoinSet::new();
        let (mut used, mut going_away, mut malformed) = (false, false, 0);
        let mut idle_since = Instant::now();
        let mut look_at = idle_since + limits.idle_timeout;
        let (mut parting, connected) = (pin!(self.parting.cancelled()), idle_since);
        // A client that has only just connected gets to send a request first.
        let mut dismissed = pin!(async {
            accepting_stopped(stopped).await;
            sleep_until(connected + PARTING_GRACE).await;
        });
        while malformed < MAX_MALFORMED_REQUESTS {
            tokio::select! {
                biased;
                () = &mut parting, if used && !going_away => {}
                () = &mut dismissed, if !used && !going_away => {}
                Some(_) = requests.join_next() => {
                    idle_since = Instant::now();
                    look_at = idle_since + if going_away { GOAWAY_PATIENCE } else { limits.idle_timeout };
                    continue;
                }
                accepted = HttpSession::from_h2_conn(&mut connection, digest.clone()) => {
                    match accepted {
                        // Dropping the session resets its stream.
                        Ok(Some(H2Accept::Session(_))) if requests.len() >= MAX_UNFINISHED_REQUESTS => {
                            malformed += 1;
                        }
                        Ok(Some(H2Accept::Session(session))) => {
                            used = true;
                            requests.spawn(self.serve_stream(session, stopped.clone()));
                        }
                        Ok(Some(H2Accept::Rejected)) => malformed += 1,
                        Ok(None) | Err(_) => break,
                    }
                    continue;
                }
                () = async { sleep_until(look_at).await }, if requests.is_empty() => {
                    // A response may still be queued after its request's task has ended.
                    let is_queued = connection.has_streams() || unflushed.load(Ordering::Relaxed);
                    let sending = is_queued && idle_since.elapsed() < limits.write_timeout;
                    if going_away && !sending {
                        break;
                    }
                }
            }
            connection.graceful_shutdown();
            going_away = true;
            look_at = Instant::now() + GOAWAY_PATIENCE;
        }
        // The requests that are left now fail, and are counted as any others are.
        drop(connection);
        while requests.join_next().await.is_some() {}
    }

    fn serve_stream(
        &self,
        mut session: HttpSession,
        stopped: ShutdownWatch,
    ) -> impl Future<Output = ()> + use<> {
        let config = &self.published.load().config;
        let limits = &config.limits;
        session.set_write_timeout(Some(limits.write_timeout));
        session.set_total_drain_timeout(Some(limits.read_timeout));
        join_cookies(session.req_header_mut());
        let silence = match grpc::is_call(session.req_header()) {
            true => limits.read_timeout.max(limits.stream_timeout),
            false => limits.read_timeout,
        };
        let upload = (!session.is_body_done()).then(|| {
            let (progress, body_ended) = watch::channel(false);
            (session.req_header_mut().extensions_mut()).insert(BodyProgress(progress));
            (body_ended, self.proxy.unrouted.clone())
        });
        let (proxy, general) = (self.proxy.clone(), self.general.clone());
        let is_fast = config.traffic.fast_path && fast::may_take(session.req_header());
        let mut session = ServerSession::new_http2(session);
        let serving = async move {
            let mut admitted = None;
            if is_fast {
                match fast::serve(&proxy, &mut session).await {
                    // The response has been ended, or its stream is reset by the drop.
                    Ending::Answered | Ending::Failed => return,
                    Ending::Unsuited(so_far) => admitted = Some(so_far),
                }
            }
            general.serve(session, admitted, &stopped).await;
        };
        // Boxed, since a task is copied several times on its way to the heap.
        let serving = Box::pin(serving);
        async move {
            tokio::select! {
                biased;
                () = serving => {}
                // Dropping the session resets its stream.
                () = stalled(upload, silence) => {}
            }
        }
    }
}

fn options(limits: &Limits) -> server::H2Options {
    let mut options = server::default_h2_options();
    options
        .max_header_list_size(limits.header_size.try_into().unwrap_or(u32::MAX))
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW);
    options
}

/// Stands in for the read timeout, which Pingora ignores on HTTP/2. True once the body has ended.
#[derive(Clone)]
struct BodyProgress(watch::Sender<bool>);

/// Call for each piece of a request's body.
pub fn note_body(request: &RequestHeader, ended: bool) {
    if let Some(BodyProgress(progress)) = request.extensions.get() {
        progress.send_replace(ended);
    }
}

/// Call for each piece of a gRPC reply. A client that watches for changes has nothing more to send.
pub fn note_message(request: &RequestHeader) {
    if let Some(BodyProgress(progress)) = request.extensions.get() {
        progress.send_modify(|_| {});
    }
}

/// Counts the request too, which is about to be dropped with all that is known of it.
async fn stalled(upload: Option<(watch::Receiver<bool>, Arc<Counters>)>, silence: Duration) {
    if let Some((mut body_ended, unrouted)) = upload {
        while !*body_ended.borrow_and_update() {
            match timeout(silence, body_ended.changed()).await {
                Ok(Ok(())) => {}
                Ok(Err(_)) => break,
                Err(_) => return unrouted.count(408),
            }
        }
    }
    std::future::pending().await
}

/// HTTP/2 lets clients split the header, and HTTP/1 does not (RFC 9113, section 8.2.3).
fn join_cookies(request: &mut RequestHeader) {
    let crumbs = request.headers.get_all(COOKIE);
    if crumbs.iter().nth(1).is_some() {
        let crumbs: Vec<_> = crumbs.iter().map(HeaderValue::as_bytes).collect();
        let joined = crumbs.join(&b"; "[..]);
        // Valid values stay valid when they are joined.
        let _ = request.insert_header(COOKIE, joined);
    }
}
