//! The client that plays a row over HTTP/2, without TLS.

use std::future::poll_fn;

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Request};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use super::Run;
use super::aspects::Seen;
use super::message::{Fields, Message};
use super::row::{Row, Step};

/// RFC 9113 section 8.2.2 forbids these.
const CONNECTION_HEADERS: [&str; 4] = ["connection", "keep-alive", "proxy-connection", "upgrade"];

pub fn can_express(row: &Row) -> bool {
    !row.is_http1_only && row.steps.iter().all(|it| head(&it.request()).is_some())
}

/// `None` for a request that HTTP/2, or the `http` crate, cannot carry unchanged.
fn head(request: &Message) -> Option<Request<()>> {
    let has = |name: &&str| request.header(name).is_some();
    let is_plain = request.word(2) == b"HTTP/1.1" && request.flaws.is_empty();
    if !is_plain || CONNECTION_HEADERS.iter().any(has) {
        return None;
    }
    let url = [b"http://", request.header("host")?, request.word(1)].concat();
    let head = Request::builder().method(request.word(0)).uri(url);
    let mut head = head.body(()).ok()?;
    *head.headers_mut() = header_map(&request.headers)?;
    head.headers_mut().remove("host");
    head.headers_mut().remove("transfer-encoding");
    let target = head.uri().path_and_query()?.as_str();
    (target.as_bytes() == request.word(1)).then_some(head)
}

pub async fn play(run: &Run<'_>, seen: &mut Seen) {
    let stream = TcpStream::connect(run.address).await.unwrap();
    stream.set_nodelay(true).unwrap();
    let (sender, driver) = h2::client::handshake(stream).await.unwrap();
    let _driver = AbortOnDropHandle::new(tokio::spawn(driver));
    for step in &run.row.steps {
        // A stream that is reset before its head shows as a missing reply.
        exchange(run, sender.clone(), step, seen).await.ok();
    }
}

async fn exchange(
    run: &Run<'_>,
    sender: SendRequest<Bytes>,
    step: &Step,
    seen: &mut Seen,
) -> Result<(), h2::Error> {
    let request = step.request();
    let mut head = head(&request).unwrap();
    for (name, value) in &run.labels {
        head.headers_mut().insert(*name, value.parse().unwrap());
    }
    let has_body = !step.body.is_empty();
    let (mut reply, mut upload) = sender.ready().await?.send_request(head, !has_body)?;
    let mut is_body_held = run.row.client_awaits_continue;
    if has_body && !is_body_held {
        send_body(&mut upload, &request)?;
    }
    while let Some(interim) = poll_fn(|cx| reply.poll_informational(cx)).await {
        let interim = message(&interim?.into_parts().0);
        if is_body_held && interim.status() == 100 {
            is_body_held = false;
            send_body(&mut upload, &request)?;
        }
        seen.replies.push(interim);
    }
    let (parts, body) = reply.await?.into_parts();
    run.head_arrived.notify_one();
    let mut reply = message(&parts);
    reply.is_cut_short = read_body(body, &mut reply).await.is_err();
    seen.replies.push(reply);
    Ok(())
}

fn send_body(upload: &mut SendStream<Bytes>, request: &Message) -> Result<(), h2::Error> {
    upload.send_data(request.body.clone().into(), request.trailers.is_empty())?;
    if !request.trailers.is_empty() {
        upload.send_trailers(header_map(&request.trailers).unwrap())?;
    }
    Ok(())
}

async fn read_body(mut body: RecvStream, reply: &mut Message) -> Result<(), h2::Error> {
    // After an early reply, a reset may follow the end of the stream, to stop the upload.
    while !body.is_end_stream() {
        let Some(piece) = body.data().await.transpose()? else {
            reply.trailers = fields(&body.trailers().await?.unwrap_or_default());
            break;
        };
        body.flow_control().release_capacity(piece.len())?;
        reply.body.extend(piece);
    }
    Ok(())
}

fn message(parts: &Parts) -> Message {
    Message {
        start: vec!["HTTP/2".into(), parts.status.as_str().into()],
        headers: fields(&parts.headers),
        ..Message::default()
    }
}

fn fields(map: &HeaderMap) -> Fields {
    Fields::from_iter(
        map.iter()
            .map(|(name, value)| (name.to_string(), value.as_bytes().into())),
    )
}

fn header_map(fields: &Fields) -> Option<HeaderMap> {
    let mut map = HeaderMap::new();
    for (name, value) in fields {
        let name = HeaderName::try_from(name).ok()?;
        map.append(name, HeaderValue::from_bytes(value).ok()?);
    }
    Some(map)
}
