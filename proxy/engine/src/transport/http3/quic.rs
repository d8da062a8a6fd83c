//! Lets the `h3` crate read a quinn connection, and write its control streams.
//!
//! This stands in for `h3-quinn`, for two reasons. What `h3` reads must pass a [`FrameFilter`]. And
//! tagway keeps the sending half of each request, to learn when the client cancels the response or
//! has acknowledged it.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures::stream::{self, BoxStream, StreamExt};
use h3::error::Code;
use h3::quic::{self, ConnectionErrorIncoming, StreamErrorIncoming, StreamId, WriteBuf};
use parking_lot::Mutex;
use quinn::{ConnectionError, ReadError, VarInt, WriteError};
use tagway_wire::h3::FrameFilter;

/// The largest frame on a client's control stream. Real ones have a few dozen bytes.
const MAX_CONTROL_FRAME_SIZE: u64 = 16 << 10;

/// An error code of HTTP/3, as quinn takes it.
pub fn error_code(code: impl Into<u64>) -> VarInt {
    VarInt::from_u64(code.into()).unwrap_or(VarInt::MAX)
}

fn stream_id(id: quinn::StreamId) -> StreamId {
    StreamId::try_from(u64::from(id)).expect("both crates take the IDs of RFC 9000")
}

fn connection_error(cause: ConnectionError) -> ConnectionErrorIncoming {
    ConnectionErrorIncoming::Undefined(Arc::new(cause))
}

fn connection_lost(cause: ConnectionError) -> StreamErrorIncoming {
    StreamErrorIncoming::ConnectionErrorIncoming {
        connection_error: connection_error(cause),
    }
}

fn terminated(code: VarInt) -> StreamErrorIncoming {
    StreamErrorIncoming::StreamTerminated {
        error_code: code.into_inner(),
    }
}

/// The request stream that `h3` is to accept next.
pub(super) type NextRequest = Arc<Mutex<Option<Receiver>>>;

/// A connection, as `h3` sees it.
pub(super) struct Adapter {
    quic: quinn::Connection,
    next_request: NextRequest,
    accepted: BoxStream<'static, Result<quinn::RecvStream, ConnectionError>>,
    opened: BoxStream<'static, Result<quinn::SendStream, ConnectionError>>,
}

impl Adapter {
    pub fn new(quic: quinn::Connection, next_request: NextRequest) -> Self {
        let accept = |quic: quinn::Connection| async { Some((quic.accept_uni().await, quic)) };
        let open = |quic: quinn::Connection| async { Some((quic.open_uni().await, quic)) };
        Self {
            accepted: stream::unfold(quic.clone(), accept).boxed(),
            opened: stream::unfold(quic.clone(), open).boxed(),
            quic,
            next_request,
        }
    }
}

/// The next item of a stream that ends only with its connection.
pub(super) fn poll_next<T>(
    streams: &mut BoxStream<'static, Result<T, ConnectionError>>,
    cx: &mut Context<'_>,
) -> Poll<Result<T, ConnectionError>> {
    let next = ready!(streams.poll_next_unpin(cx));
    Poll::Ready(next.unwrap_or(Err(ConnectionError::LocallyClosed)))
}

impl quic::Connection<Bytes> for Adapter {
    type RecvStream = Receiver;
    type OpenStreams = Self;

    fn poll_accept_recv(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Receiver, ConnectionErrorIncoming>> {
        let stream = ready!(poll_next(&mut self.accepted, cx)).map_err(connection_error)?;
        let filter = FrameFilter::for_unidirectional(MAX_CONTROL_FRAME_SIZE);
        Poll::Ready(Ok(Receiver::new(stream, filter)))
    }

    /// Needs no waker, because whoever sets the next request polls `h3` at once.
    fn poll_accept_bidi(
        &mut self,
        _: &mut Context<'_>,
    ) -> Poll<Result<Receiver, ConnectionErrorIncoming>> {
        match self.next_request.lock().take() {
            Some(request) => Poll::Ready(Ok(request)),
            None => Poll::Pending,
        }
    }

    fn opener(&self) -> Self {
        Self::new(self.quic.clone(), NextRequest::default())
    }
}

impl quic::OpenStreams<Bytes> for Adapter {
    type BidiStream = Receiver;
    type SendStream = ControlSender;

    fn poll_open_bidi(
        &mut self,
        _: &mut Context<'_>,
    ) -> Poll<Result<Receiver, StreamErrorIncoming>> {
        let cause = "only a client opens request streams";
        Poll::Ready(Err(StreamErrorIncoming::Unknown(cause.into())))
    }

    fn poll_open_send(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<ControlSender, StreamErrorIncoming>> {
        let stream = ready!(poll_next(&mut self.opened, cx)).map_err(connection_lost)?;
        // A GOAWAY must not wait behind responses. If the stream is closed, the first write fails.
        let _ = stream.set_priority(1);
        let unsent = BytesMut::new();
        Poll::Ready(Ok(ControlSender { stream, unsent }))
    }

    fn close(&mut self, code: Code, reason: &[u8]) {
        self.quic.close(error_code(code), reason);
    }
}

/// A stream that the client sends on.
pub(super) struct Receiver {
    stream: quinn::RecvStream,
    filter: FrameFilter,
    unfiltered: Bytes,
    has_ended: bool,
}

impl Receiver {
    pub fn new(stream: quinn::RecvStream, filter: FrameFilter) -> Self {
        Self {
            stream,
            filter,
            unfiltered: Bytes::new(),
            has_ended: false,
        }
    }
}

impl quic::RecvStream for Receiver {
    type Buf = Bytes;

    fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Bytes>, StreamErrorIncoming>> {
        let malformed = |cause: tagway_wire::Error| StreamErrorIncoming::Unknown(cause.into());
        while !self.has_ended {
            let piece = self.filter.next_piece(&mut self.unfiltered);
            if let Some(piece) = piece.map_err(malformed)? {
                return Poll::Ready(Ok(Some(piece)));
            }
            match ready!(pin!(self.stream.read_chunk(usize::MAX, true)).poll(cx)) {
                Ok(Some(chunk)) => self.unfiltered = chunk.bytes,
                Ok(None) => self.has_ended = true,
                Err(ReadError::Reset(code)) => return Poll::Ready(Err(terminated(code))),
                Err(ReadError::ConnectionLost(cause)) => {
                    return Poll::Ready(Err(connection_lost(cause)));
                }
                Err(cause) => return Poll::Ready(Err(StreamErrorIncoming::Unknown(cause.into()))),
            }
        }
        if !self.filter.is_between_frames() {
            return Poll::Ready(Err(malformed(tagway_wire::Error::WrongLength)));
        }
        Poll::Ready(Ok(None))
    }

    fn stop_sending(&mut self, code: u64) {
        // This fails only if the stream has already ended.
        let _ = self.stream.stop(error_code(code));
    }

    fn recv_id(&self) -> StreamId {
        stream_id(self.stream.id())
    }
}

impl Drop for Receiver {
    /// With this code, a client keeps the response to a request that was not read to its end
    /// (RFC 9114, section 4.1).
    fn drop(&mut self) {
        if !self.has_ended {
            let _ = self.stream.stop(error_code(Code::H3_NO_ERROR));
        }
    }
}

/// `h3` answers a request that it cannot read by itself. That answer is dropped here, because
/// tagway sends and records its own.
impl quic::SendStream<Bytes> for Receiver {
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), StreamErrorIncoming>> {
        Poll::Ready(Ok(()))
    }

    fn send_data<T: Into<WriteBuf<Bytes>>>(&mut self, _: T) -> Result<(), StreamErrorIncoming> {
        Ok(())
    }

    fn poll_finish(&mut self, _: &mut Context<'_>) -> Poll<Result<(), StreamErrorIncoming>> {
        Poll::Ready(Ok(()))
    }

    fn reset(&mut self, _: u64) {}

    fn send_id(&self) -> StreamId {
        stream_id(self.stream.id())
    }
}

/// The control stream or a QPACK stream, from tagway to the client.
pub(super) struct ControlSender {
    stream: quinn::SendStream,
    unsent: BytesMut,
}

impl quic::SendStream<Bytes> for ControlSender {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamErrorIncoming>> {
        while !self.unsent.is_empty() {
            let written = ready!(Pin::new(&mut self.stream).poll_write(cx, &self.unsent));
            let count = written.map_err(|cause| match cause {
                WriteError::Stopped(code) => terminated(code),
                WriteError::ConnectionLost(cause) => connection_lost(cause),
                _ => StreamErrorIncoming::Unknown(cause.into()),
            })?;
            self.unsent.advance(count);
        }
        Poll::Ready(Ok(()))
    }

    fn send_data<T: Into<WriteBuf<Bytes>>>(&mut self, data: T) -> Result<(), StreamErrorIncoming> {
        let data: WriteBuf<Bytes> = data.into();
        self.unsent.put(data);
        Ok(())
    }

    fn poll_finish(&mut self, _: &mut Context<'_>) -> Poll<Result<(), StreamErrorIncoming>> {
        let finished = self.stream.finish();
        Poll::Ready(finished.map_err(|cause| StreamErrorIncoming::Unknown(cause.into())))
    }

    fn reset(&mut self, code: u64) {
        // This fails only if the stream has already ended.
        let _ = self.stream.reset(error_code(code));
    }

    fn send_id(&self) -> StreamId {
        stream_id(self.stream.id())
    }
}
