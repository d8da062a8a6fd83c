//! A client's end of an HTTP/3 stream.

use std::net::SocketAddr;

use bytes::Bytes;
use h3::error::StreamError;
use http::{HeaderMap, Request};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::HOST;
use super::convert::{to_head, to_map, to_request};
use super::message::{Cut, Head};
use crate::support::http3::{Client, Download, Upload, cancel, next_part};

/// Each request opens a new stream. The connection closes with its last client.
///
/// A failed send is ignored: it is tagway's reset, which the test sees when it reads.
pub struct Stream {
    client: Client,
    /// Dropping it cancels the request.
    request: Option<Box<OpenRequest>>,
    pub(super) trailers: Head,
}

struct OpenRequest {
    writes: UnboundedSender<Write>,
    /// Gives the download, once the head has been sent.
    opening: oneshot::Receiver<Download>,
    download: Option<Download>,
    /// Its drop reaches an upload that is waiting for flow control, which `writes` would not.
    _is_wanted: oneshot::Sender<()>,
}

enum Write {
    Part(Bytes),
    End { trailers: HeaderMap },
}

async fn send_request(
    client: Client,
    head: Request<()>,
    writes: UnboundedReceiver<Write>,
    opened: oneshot::Sender<Download>,
    cancelled: oneshot::Receiver<()>,
) {
    let Ok((mut upload, download)) = client.open(head).await else {
        return;
    };
    // This task must not keep the connection open.
    drop(client);
    opened.send(download).ok();
    let has_ended = tokio::select! {
        biased;
        _ = cancelled => false,
        sent = send_body(&mut upload, writes) => sent.unwrap_or(false),
    };
    if !has_ended {
        cancel(&mut upload);
    }
}

/// Returns whether the body was sent to its end.
async fn send_body(
    upload: &mut Upload,
    mut writes: UnboundedReceiver<Write>,
) -> Result<bool, StreamError> {
    while let Some(write) = writes.recv().await {
        match write {
            Write::Part(part) => upload.send_data(part).await?,
            Write::End { trailers } => {
                if !trailers.is_empty() {
                    upload.send_trailers(trailers).await?;
                }
                upload.finish().await?;
                return Ok(true);
            }
        }
    }
    Ok(false)
}

impl Stream {
    fn new(client: Client) -> Self {
        Self {
            client,
            request: None,
            trailers: Head::default(),
        }
    }

    pub(super) async fn connect(address: SocketAddr) -> Self {
        Self::new(Client::connect(address, HOST).await.unwrap())
    }

    pub(super) fn sibling(&self) -> Self {
        Self::new(self.client.clone())
    }

    pub(super) fn quic(&self) -> &quinn::Connection {
        self.client.quic()
    }

    pub(super) fn send_head(&mut self, head: &Head, has_body: bool) {
        let (writes, queue) = unbounded_channel();
        let (opened, opening) = oneshot::channel();
        let (_is_wanted, cancelled) = oneshot::channel();
        let (client, head) = (self.client.clone(), to_request("https", head));
        tokio::spawn(send_request(client, head, queue, opened, cancelled));
        self.request = Some(Box::new(OpenRequest {
            writes,
            opening,
            download: None,
            _is_wanted,
        }));
        if !has_body {
            self.end(&Head::default());
        }
    }

    pub(super) fn send_part(&mut self, part: &[u8]) {
        let part = Bytes::copy_from_slice(part);
        self.request().writes.send(Write::Part(part)).ok();
    }

    pub(super) fn end(&mut self, trailers: &Head) {
        let trailers = to_map(trailers);
        self.request().writes.send(Write::End { trailers }).ok();
    }

    pub(super) fn reset(&mut self) {
        self.request = None;
    }

    pub(super) async fn head(&mut self) -> Option<Head> {
        let request = self.request();
        if request.download.is_none() {
            request.download = Some((&mut request.opening).await.ok()?);
        }
        let reply = request.download.as_mut()?.recv_response().await.ok()?;
        Some(to_head(reply.status().as_str(), reply.headers()))
    }

    pub(super) async fn part(&mut self) -> Result<Option<Vec<u8>>, Cut> {
        let download = self.request().download.as_mut().expect("a reply's head");
        if let Some(part) = next_part(download).await.or(Err(Cut))? {
            return Ok(Some(part.to_vec()));
        }
        if let Some(trailers) = download.recv_trailers().await.or(Err(Cut))? {
            self.trailers = to_head("", &trailers);
        }
        Ok(None)
    }

    fn request(&mut self) -> &mut OpenRequest {
        self.request.as_mut().expect("a request that was sent")
    }
}
