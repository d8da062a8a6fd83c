//! The client that plays a row over HTTP/3.

use std::future::pending;

use h3::error::StreamError;
use tokio::sync::Notify;

use super::Run;
use super::aspects::Seen;
use super::convert::{fields, header_map, labelled_head, message};
use super::message::Message;
use super::row::Step;
use crate::support::http3::{Client, Download, Upload, cancel, next_part};

pub const SERVER_NAME: &str = "app.test";

pub async fn play(run: &Run<'_>, seen: &mut Seen) {
    let client = Client::connect(run.address, SERVER_NAME).await.unwrap();
    for step in &run.row.steps {
        exchange(run, &client, step, seen).await;
    }
}

/// A stream that is reset before its head shows as a missing reply.
async fn exchange(run: &Run<'_>, client: &Client, step: &Step, seen: &mut Seen) {
    let request = step.request();
    let head = labelled_head(run, "https", &request);
    let Ok((mut upload, download)) = client.open(head).await else {
        return;
    };
    let continue_arrived = Notify::new();
    let uploading = async {
        if run.row.client_awaits_continue {
            continue_arrived.notified().await;
        }
        // After an early reply, the proxy may stop the upload.
        send_body(&mut upload, &request).await.ok();
        pending::<()>().await;
    };
    tokio::select! {
        biased;
        () = uploading => {}
        _ = read_replies(run, download, &continue_arrived, seen) => {}
    }
    // A dropped upload would end as if it were whole.
    cancel(&mut upload);
}

async fn send_body(upload: &mut Upload, request: &Message) -> Result<(), StreamError> {
    if !request.body.is_empty() {
        upload.send_data(request.body.clone().into()).await?;
    }
    if !request.trailers.is_empty() {
        let trailers = header_map(&request.trailers).unwrap();
        upload.send_trailers(trailers).await?;
    }
    upload.finish().await
}

async fn read_replies(
    run: &Run<'_>,
    mut download: Download,
    continue_arrived: &Notify,
    seen: &mut Seen,
) -> Result<(), StreamError> {
    let mut reply = message(&download.recv_response().await?.into_parts().0);
    while reply.is_interim() {
        if reply.status() == 100 {
            continue_arrived.notify_one();
        }
        seen.replies.push(reply);
        reply = message(&download.recv_response().await?.into_parts().0);
    }
    run.head_arrived.notify_one();
    reply.is_cut_short = read_body(download, &mut reply).await.is_err();
    seen.replies.push(reply);
    Ok(())
}

async fn read_body(mut download: Download, reply: &mut Message) -> Result<(), StreamError> {
    while let Some(part) = next_part(&mut download).await? {
        reply.body.extend_from_slice(&part);
    }
    reply.trailers = fields(&download.recv_trailers().await?.unwrap_or_default());
    Ok(())
}
