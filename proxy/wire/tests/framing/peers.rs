//! Feeds a connection to hyper's and Pingora's parsers. Each stops at the first request that it
//! refuses.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Mutex;

use hyper::body::{Body, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use pingora_core::protocols::http::v1::server::HttpSession;
use tokio::io::{AsyncWriteExt, DuplexStream, duplex};

/// A request's method and body.
pub type Seen = (String, Vec<u8>);

/// Returns the server's end, which reads `bytes` and then a close, and the client's end.
async fn connection(bytes: &[u8]) -> (DuplexStream, DuplexStream) {
    let (server, mut client) = duplex(1 << 16);
    client.write_all(bytes).await.unwrap();
    client.shutdown().await.unwrap();
    (server, client)
}

pub async fn hyper_reads(bytes: &[u8]) -> Vec<Seen> {
    let ((server, _client), seen) = (connection(bytes).await, Mutex::new(Vec::new()));
    let service = service_fn(|mut request: http::Request<Incoming>| {
        let seen = &seen;
        async move {
            let mut body = Vec::new();
            while let Some(frame) = poll_fn(|cx| Pin::new(request.body_mut()).poll_frame(cx)).await
            {
                body.extend(frame?.into_data().unwrap_or_default());
            }
            seen.lock()
                .unwrap()
                .push((request.method().to_string(), body));
            Ok::<_, hyper::Error>(http::Response::new(String::new()))
        }
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    // A refusal shows in the requests that are missing.
    let _ = builder
        .half_close(true)
        .serve_connection(TokioIo::new(server), service)
        .await;
    seen.into_inner().unwrap()
}

/// Pingora reads no request that is pipelined behind the first.
pub async fn pingora_reads(bytes: &[u8]) -> Option<Seen> {
    let (server, _client) = connection(bytes).await;
    let mut session = HttpSession::new(Box::new(server));
    session.read_request().await.ok()??;
    let mut body = Vec::new();
    while let Some(piece) = session.read_body_bytes().await.ok()? {
        body.extend(piece);
    }
    Some((session.req_header().method.to_string(), body))
}
