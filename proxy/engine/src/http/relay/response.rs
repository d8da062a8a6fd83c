//! The relay's response direction, from the instance to the client.
//!
//! Heads lose their hop-by-hop headers and pass through the filters here. Body frames pass through
//! the compressor or the conversion to gRPC-Web, if there is one.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{StatusCode, Version};
use tagway_wire::{BodyLength, Frame, Headers, ResponseHead, name};

use super::{DownloadState, HeldResponse, Relay, StopReason};
use crate::http::compress::Compressor;
use crate::http::{assets, grpc, grpc_web, respond, sniff, upgrade};
use crate::telemetry::Cause;
use crate::telemetry::traces::SpanError;
use crate::transport::{self, MAX_QUEUED};

/// The limit on all interim responses to one request together. HTTP/2 has no flow control for them,
/// so a flood needs this bound.
const MAX_INTERIM_SIZE: usize = 256 << 10;
/// The size that each interim response counts for besides its headers. This allows a slow job about
/// two thousand 102s.
const INTERIM_OVERHEAD: usize = 128;

/// Classifies an error in writing to the client. Either the client has gone, or the instance sent
/// something that cannot be encoded.
fn downstream_error(error: transport::Error) -> StopReason {
    match error {
        transport::Error::Wire(_) => StopReason::BadResponse,
        _ => StopReason::ClientLeft,
    }
}

impl Relay<'_, '_> {
    /// Moves the response until the instance has nothing more to read or the client has no room.
    pub(super) fn pump_response(&mut self, cx: &mut Context<'_>) -> Result<(), StopReason> {
        loop {
            let mut is_input_pending = false;
            while !is_input_pending
                && self.download != DownloadState::Ended
                && self.downstream.queued() < MAX_QUEUED
            {
                is_input_pending = self.poll_next_part(cx)?.is_pending();
            }
            if is_input_pending && let Some(compressor) = &mut self.compressor {
                let rest = compressor.flush().map_err(|_| StopReason::BadResponse)?;
                self.queue_data(rest)?;
            }
            let queued = self.downstream.queued();
            self.is_client_blocked = self
                .downstream
                .poll_flush(cx)
                .map_err(downstream_error)?
                .is_pending();
            if self.downstream.queued() < queued {
                self.last_activity = self.now;
            }
            if is_input_pending || self.is_client_blocked || self.download == DownloadState::Ended {
                return Ok(());
            }
        }
    }

    /// Forwards one head or one body frame.
    fn poll_next_part(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StopReason>> {
        if self.download == DownloadState::AwaitingHead && self.untyped.is_none() {
            let (head, length) =
                ready!(self.upstream.poll_head(cx)).map_err(StopReason::UpstreamError)?;
            self.last_activity = self.now;
            if head.is_interim() {
                return Poll::Ready(self.forward_interim(head));
            }
            if self.holds_back(head.status) {
                // Nothing more is read. The main loop sees the held response, and ends.
                self.held = Some(Box::new(HeldResponse { head, length }));
                return Poll::Pending;
            }
            if self.exchange.chain.directives.sniffs_content_type
                && sniff::lacks_type(&self.request.method, &head, length)
            {
                self.untyped = Some(Box::new(HeldResponse { head, length }));
                return Poll::Ready(Ok(()));
            }
            return Poll::Ready(self.forward_head(head, length));
        }
        let frame =
            ready!(self.upstream.body().poll_frame(cx)).map_err(StopReason::UpstreamError)?;
        self.last_activity = self.now;
        if let Some(mut untyped) = self.untyped.take() {
            if let Frame::Data(data) = &frame {
                let headers = &mut untyped.head.headers;
                headers.set(name::CONTENT_TYPE, sniff::content_type(data));
            }
            let HeldResponse { head, length } = *untyped;
            self.forward_head(head, length)?;
        }
        Poll::Ready(match frame {
            Frame::Data(data) => self.forward_data(data),
            Frame::End { trailers } => self.forward_end(trailers),
        })
    }

    /// Forwards a 1xx response other than 101.
    pub(super) fn forward_interim(&mut self, mut head: ResponseHead) -> Result<(), StopReason> {
        self.interim_size += INTERIM_OVERHEAD + head.headers.size();
        if self.interim_size > MAX_INTERIM_SIZE {
            return Err(StopReason::BadResponse);
        }
        if head.status == StatusCode::PROCESSING {
            // The instance says that it is at work.
            self.may_become_overdue = false;
            self.overdue = None;
        }
        if head.status == StatusCode::CONTINUE {
            // A client that sent `Expect` gets only one 100, even after several attempts or after
            // tagway sent its own.
            if std::mem::replace(&mut self.body.was_continued, true)
                && self.request.headers.contains(name::EXPECT)
            {
                return Ok(());
            }
            self.body.awaits_continue = false;
        }
        head.headers.remove_hop_by_hop();
        self.exchange.chain.hide_from_client(&mut head.headers);
        self.downstream
            .queue_interim(head)
            .map_err(downstream_error)
    }

    /// Forwards the final response head, and decides how the body is framed and compressed.
    pub(super) fn forward_head(
        &mut self,
        mut head: ResponseHead,
        mut length: BodyLength,
    ) -> Result<(), StopReason> {
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            if !upgrade::is_acceptable(self.request, &head) {
                return Err(StopReason::BadResponse);
            }
            self.upgraded_to = Some(upgrade::Protocol::of(&head));
        } else {
            // `Content-Length` says nothing about a chunked body.
            if length == BodyLength::Unknown && head.headers.contains(name::TRANSFER_ENCODING) {
                head.headers.remove(name::CONTENT_LENGTH);
            }
            head.headers.remove_hop_by_hop();
        }
        self.exchange
            .record_response_head(head.status.as_u16(), self.now);
        self.record_answer(head.status);
        if self.is_asset {
            assets::remember(self.exchange, self.request, head.status);
        }
        self.record_grpc_status(&head.headers);
        self.body.release_replay_buffer();
        let is_event_stream = head.media_type().eq_ignore_ascii_case(b"text/event-stream");
        self.is_stream = is_event_stream || self.is_grpc_call;
        self.timeout = if is_event_stream {
            self.exchange.stream_timeout()
        } else {
            self.exchange.timeout()
        };
        if !head.may_have_body(&self.request.method) {
            length = BodyLength::Empty;
        }
        let directives = &self.exchange.chain.directives;
        self.grpc_web = directives
            .grpc_web
            .filter(|format| grpc_web::convert_head(*format, &mut head));
        if let Some(settings) = &directives.compression {
            self.compressor = Compressor::for_response(settings, self.request, &mut head, length);
        }
        // An HTTP/2 instance may send trailers after a body of a stated length. HTTP/1 needs chunks for them.
        let may_have_trailers =
            head.version == Version::HTTP_2 && self.request.headers.lists(name::TE, "trailers");
        let may_grow = may_have_trailers || self.grpc_web.is_some();
        if self.compressor.is_some() || (may_grow && length != BodyLength::Empty) {
            length = BodyLength::Unknown;
        }
        respond::prepare(self.exchange, self.downstream, self.request, &mut head);
        self.downstream
            .queue_head(head, length)
            .map_err(downstream_error)?;
        self.download = DownloadState::Body;
        if length == BodyLength::Empty {
            return self.forward_end(None);
        }
        Ok(())
    }

    fn forward_data(&mut self, mut data: Bytes) -> Result<(), StopReason> {
        if let Some(format) = self.grpc_web {
            data = grpc_web::encode(format, data);
        }
        if let Some(compressor) = &mut self.compressor {
            data = compressor
                .write(&data)
                .map_err(|_| StopReason::BadResponse)?;
        }
        self.queue_data(data)
    }

    fn queue_data(&mut self, data: Bytes) -> Result<(), StopReason> {
        if data.is_empty() {
            return Ok(());
        }
        self.exchange.summary.bytes_out += data.len() as u64;
        self.downstream
            .queue_frame(Frame::Data(data))
            .map_err(downstream_error)
    }

    /// Forwards the end of the body, with its trailers.
    fn forward_end(&mut self, mut trailers: Option<Box<Headers>>) -> Result<(), StopReason> {
        // If the body ends with its connection, a cut at the end of a drain looks like a normal
        // end. Report it as truncated.
        if self.upstream.has_closed()
            && self
                .exchange
                .endpoint()
                .is_some_and(|it| it.sockets.is_cut())
        {
            return Err(StopReason::UpstreamError(
                tagway_wire::Error::Truncated.into(),
            ));
        }
        if let Some(compressor) = self.compressor.take() {
            self.queue_data(compressor.finish().map_err(|_| StopReason::BadResponse)?)?;
        }
        if let Some(trailers) = &mut trailers {
            trailers.remove_hop_by_hop();
            trailers.remove(name::CONTENT_LENGTH);
            self.record_grpc_status(trailers);
            self.exchange.chain.hide_from_client(trailers);
        }
        if self.grpc_web.is_some()
            && let Some(trailers) = trailers.take()
        {
            self.forward_data(grpc_web::trailers_frame(&trailers))?;
        }
        self.downstream
            .queue_frame(Frame::End { trailers })
            .map_err(downstream_error)?;
        self.download = DownloadState::Ended;
        Ok(())
    }

    /// Counts a gRPC server error as a failure, also for the spans and the rollout of this attempt.
    /// Such an error ejects no instance.
    fn record_grpc_status(&mut self, headers: &Headers) {
        if !self.is_grpc_call && self.exchange.observation.is_none() {
            return;
        }
        let Some(status) = grpc::server_error(headers) else {
            return;
        };
        self.exchange.note_cause(Cause::GrpcStatus(status));
        if let Some(trace) = &mut self.exchange.client.trace
            && self.is_grpc_call
        {
            trace.fail_response(SpanError::GRPC_SERVER_ERROR);
        }
        if let Some(observation) = &mut self.exchange.observation {
            observation.record_failure();
        }
    }
}
