//! The upstream side of one attempt: an HTTP/1 connection, or a stream of an HTTP/2 connection.
//!
//! [`Upstream`] gives both one interface, so the relay rarely needs to know the version.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::HeaderValue;
use tagway_wire::{BodyLength, Frame, RequestHead, ResponseHead};

use super::Endpoint;
use crate::transport::{BodyStream, ByteQueue, Error, Http1Upstream, Http2Upstream};

/// The settings with which a connection was opened. It is reused only for an equal key.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PoolKey {
    pub is_http2: bool,
    pub tls: Option<TlsKey>,
    /// Changes when the instance's host name loses an address, which must then get no more requests.
    pub address_removals: u32,
}

/// The TLS part of a [`PoolKey`].
#[derive(Debug, Clone, PartialEq)]
pub struct TlsKey {
    /// The route's `host=`, which the certificate must name.
    pub host: Option<HeaderValue>,
    pub verifies: bool,
    /// Changes with the CA and the client certificate.
    pub credentials: u64,
    /// The digest of the servers transport, if there is one.
    pub transport: Option<u64>,
}

/// An HTTP/1 connection. It is boxed, as it moves in and out of the idle pool.
pub struct Http1Connection {
    pub transport: Http1Upstream,
    pub key: PoolKey,
    /// The client connection that this connection is pinned to. No other client may use it.
    pub owner: Option<u64>,
}

/// The transport under an [`Upstream`].
pub enum UpstreamConn {
    Http1(Box<Http1Connection>),
    Http2 {
        stream: Box<Http2Upstream>,
        /// The clones of this count the connection's open streams.
        slot: Arc<()>,
    },
}

/// A connection or stream that carries one attempt.
pub struct Upstream {
    pub(super) conn: UpstreamConn,
    /// Whether the connection has carried a request before.
    pub is_reused: bool,
}

impl Upstream {
    /// Queues the request head. The body must follow as frames up to `Frame::End`, even if it is
    /// empty.
    pub fn queue_head(&mut self, request: RequestHead, length: BodyLength) -> Result<(), Error> {
        match &mut self.conn {
            UpstreamConn::Http1(connection) => connection.transport.queue_head(&request, length),
            UpstreamConn::Http2 { stream, .. } => stream.queue_head(request, length)?,
        }
        Ok(())
    }

    /// The next head, which may be an interim one.
    pub fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(ResponseHead, BodyLength), Error>> {
        match &mut self.conn {
            UpstreamConn::Http1(connection) => connection.transport.poll_head(cx),
            UpstreamConn::Http2 { stream, .. } => stream.poll_head(cx),
        }
    }

    pub fn body(&mut self) -> &mut dyn BodyStream {
        match &mut self.conn {
            UpstreamConn::Http1(connection) => &mut connection.transport,
            UpstreamConn::Http2 { stream, .. } => &mut **stream,
        }
    }

    pub fn is_http2(&self) -> bool {
        matches!(self.conn, UpstreamConn::Http2 { .. })
    }

    /// Takes this stream's HTTP/2 connection out of `endpoint`'s pool, so that it gets no new
    /// requests.
    pub fn stop_sharing(&self, endpoint: &Endpoint) {
        if let UpstreamConn::Http2 { slot, .. } = &self.conn {
            endpoint.idle.remove_http2(slot);
        }
    }

    /// Whether no byte of the request can have reached the instance.
    pub fn has_sent_nothing(&self) -> bool {
        match &self.conn {
            UpstreamConn::Http1(connection) => connection.transport.has_sent_nothing(),
            UpstreamConn::Http2 { stream, .. } => stream.has_sent_nothing(),
        }
    }

    /// Whether the response's body ended with the connection.
    pub fn has_closed(&self) -> bool {
        matches!(&self.conn, UpstreamConn::Http1(connection) if connection.transport.has_closed())
    }

    /// Pins the connection to the client connection `owner`.
    pub(super) fn set_owner(&mut self, owner: u64) {
        if let UpstreamConn::Http1(connection) = &mut self.conn {
            connection.owner = Some(owner);
        }
    }

    /// Sends a fully buffered request, and returns the final response head. Probes and mirrors use
    /// this.
    pub async fn fetch(
        &mut self,
        request: RequestHead,
        body: ByteQueue,
    ) -> Result<ResponseHead, Error> {
        Ok(self.begin_fetch(request, body).await?.0)
    }

    /// As `fetch`, with the length of the response's body.
    pub async fn begin_fetch(
        &mut self,
        request: RequestHead,
        body: ByteQueue,
    ) -> Result<(ResponseHead, BodyLength), Error> {
        let length = match body.len() {
            0 => BodyLength::Empty,
            length => BodyLength::Known(length as u64),
        };
        self.queue_head(request, length)?;
        self.body().queue_data(body)?;
        self.body().queue_frame(Frame::END)?;
        poll_fn(|cx| self.body().poll_flush(cx)).await?;
        loop {
            let (head, length) = poll_fn(|cx| self.poll_head(cx)).await?;
            if !head.is_interim() {
                return Ok((head, length));
            }
        }
    }

    /// The next piece of the response that `fetch` began.
    pub async fn next_frame(&mut self) -> Result<Frame, Error> {
        poll_fn(|cx| self.body().poll_frame(cx)).await
    }
}
