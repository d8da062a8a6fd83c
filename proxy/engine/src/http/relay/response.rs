//! The relay's direction from the instance to the client.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{StatusCode, Version};
use tagway_wire::{BodyLength, Frame, Headers, ResponseHead, name};

use super::{Download, Relay, Stop};
use crate::http::compress::Compressor;
use crate::http::{grpc, respond, upgrade};
use crate::transport::{self, MAX_QUEUED};

/// All interim responses to one request. HTTP/2 has no flow control for them, so a flood must end.
const MAX_INTERIM_SIZE: usize = 256 << 10;
/// The size that an interim response counts for besides its headers. That allows a slow job two thousand 102s.
const INTERIM_OVERHEAD: usize = 128;

/// The client's side fails only if it has gone, or if the instance gave us what cannot be sent.
fn cannot_send(error: transport::Error) -> Stop {
    match error {
        transport::Error::Wire(_) => Stop::BadResponse,
        _ => Stop::ClientLeft,
    }
}

impl Relay<'_, '_> {
    /// Moves the response until the instance has no more or the client no room.
    pub(super) fn pump_response(&mut self, cx: &mut Context<'_>) -> Result<(), Stop> {
        loop {
            let mut is_starved = false;
            while !is_starved
                && self.download != Download::Ended
                && self.client.queued() < MAX_QUEUED
            {
                is_starved = self.poll_next_part(cx)?.is_pending();
            }
            if is_starved && let Some(compressor) = &mut self.compressor {
                let rest = compressor.flush().map_err(|_| Stop::BadResponse)?;
                self.queue_data(rest)?;
            }
            let queued = self.client.queued();
            self.is_client_blocked = self
                .client
                .poll_flush(cx)
                .map_err(cannot_send)?
                .is_pending();
            if self.client.queued() < queued {
                self.last_moved = self.now;
            }
            if is_starved || self.is_client_blocked || self.download == Download::Ended {
                return Ok(());
            }
        }
    }

    /// Passes on one head or frame.
    fn poll_next_part(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        if self.download == Download::AwaitingHead {
            let (head, length) =
                ready!(self.instance.poll_head(cx)).map_err(Stop::InstanceBroke)?;
            self.last_moved = self.now;
            if head.is_interim() {
                return Poll::Ready(self.pass_interim(head));
            }
            return Poll::Ready(self.pass_head(head, length));
        }
        let frame = ready!(self.instance.body().poll_frame(cx)).map_err(Stop::InstanceBroke)?;
        self.last_moved = self.now;
        Poll::Ready(match frame {
            Frame::Data(data) => self.pass_data(data),
            Frame::End { trailers } => self.pass_end(trailers),
        })
    }

    pub(super) fn pass_interim(&mut self, mut head: ResponseHead) -> Result<(), Stop> {
        self.interim_size += INTERIM_OVERHEAD + head.headers.size();
        if self.interim_size > MAX_INTERIM_SIZE {
            return Err(Stop::BadResponse);
        }
        if head.status == StatusCode::CONTINUE {
            // A client that asks gets one 100, also if it took several attempts, or we sent our own.
            if std::mem::replace(&mut self.body.was_continued, true)
                && self.request.headers.contains(name::EXPECT)
            {
                return Ok(());
            }
            self.body.awaits_continue = false;
        }
        head.headers.remove_hop_by_hop();
        self.exchange.chain.hide_from_client(&mut head.headers);
        self.client.queue_interim(head).map_err(cannot_send)
    }

    fn pass_head(&mut self, mut head: ResponseHead, mut length: BodyLength) -> Result<(), Stop> {
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            if !upgrade::is_acceptable(self.request, &head) {
                return Err(Stop::BadResponse);
            }
            self.is_upgraded = true;
        } else {
            // A length beside chunks says nothing about the body.
            if length == BodyLength::Unknown && head.headers.contains(name::TRANSFER_ENCODING) {
                head.headers.remove(name::CONTENT_LENGTH);
            }
            head.headers.remove_hop_by_hop();
        }
        self.exchange.note_response(head.status.as_u16(), self.now);
        self.note_grpc_status(&head.headers);
        self.body.rule_out_retry();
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
        if self.exchange.chain.directives.compression {
            self.compressor = Compressor::for_response(self.request, &mut head, length);
        }
        // An HTTP/2 instance may send trailers after a body of a stated length. HTTP/1 needs chunks for them.
        let may_have_trailers =
            head.version == Version::HTTP_2 && self.request.headers.lists(name::TE, "trailers");
        if self.compressor.is_some() || (may_have_trailers && length != BodyLength::Empty) {
            length = BodyLength::Unknown;
        }
        respond::prepare(self.exchange, self.client, self.request, &mut head);
        self.client.queue_head(head, length).map_err(cannot_send)?;
        self.download = Download::Body;
        if length == BodyLength::Empty {
            return self.pass_end(None);
        }
        Ok(())
    }

    fn pass_data(&mut self, mut data: Bytes) -> Result<(), Stop> {
        if let Some(compressor) = &mut self.compressor {
            data = compressor.write(&data).map_err(|_| Stop::BadResponse)?;
        }
        self.queue_data(data)
    }

    fn queue_data(&mut self, data: Bytes) -> Result<(), Stop> {
        if data.is_empty() {
            return Ok(());
        }
        self.exchange.summary.bytes_out += data.len() as u64;
        self.client
            .queue_frame(Frame::Data(data))
            .map_err(cannot_send)
    }

    fn pass_end(&mut self, mut trailers: Option<Box<Headers>>) -> Result<(), Stop> {
        // To a body that ends with its connection, the cut at the end of a drain looks like its end.
        if self.instance.has_closed()
            && self
                .exchange
                .instance()
                .is_some_and(|it| it.sockets.is_cut())
        {
            return Err(Stop::InstanceBroke(tagway_wire::Error::Truncated.into()));
        }
        if let Some(compressor) = self.compressor.take() {
            self.queue_data(compressor.finish().map_err(|_| Stop::BadResponse)?)?;
        }
        if let Some(trailers) = &mut trailers {
            trailers.remove_hop_by_hop();
            trailers.remove(name::CONTENT_LENGTH);
            self.note_grpc_status(trailers);
            self.exchange.chain.hide_from_client(trailers);
        }
        self.client
            .queue_frame(Frame::End { trailers })
            .map_err(cannot_send)?;
        self.download = Download::Ended;
        Ok(())
    }

    fn note_grpc_status(&mut self, headers: &Headers) {
        if let Some(observation) = &mut self.exchange.observation
            && grpc::blames_the_server(headers)
        {
            observation.failed();
        }
    }
}
