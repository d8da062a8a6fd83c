//! The client that plays a row over HTTP/2, without TLS.

use std::future::poll_fn;

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use super::Run;
use super::aspects::Seen;
use super::convert::{fields, header_map, labelled_head, message};
use super::message::Message;
use super::row::Step;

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
    let head = labelled_head(run, "http", &request);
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
