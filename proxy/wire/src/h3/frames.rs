//! Cuts what a client sends on a stream into pieces that are safe to give to the `h3` crate.
//!
//! `h3` buffers every frame but DATA whole, whatever length it states. It also reads ahead of small
//! frames without limit, and takes an empty or a truncated DATA frame for the end of the body. So
//! it gets one piece at a time, and never sees an oversized, unknown or empty frame.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::take_varint;
use crate::Error;

pub(super) const DATA: u64 = 0x0;
pub(super) const HEADERS: u64 = 0x1;
/// The other types that RFC 9114 defines or forbids. Any further type is to be ignored.
const OTHER_TYPES: [u64; 9] = [0x2, 0x3, 0x4, 0x5, 0x6, 0x7, 0x8, 0x9, 0xd];

/// What the next bytes of the stream are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Expecting {
    StreamType,
    FrameHeader,
    /// This much of a DATA frame, which is passed on as it arrives.
    Data(u64),
    /// This much of a frame that is passed on whole.
    Payload(u64),
    /// This much of a frame that is dropped.
    Ignored(u64),
}

/// Filters the frames of one stream.
#[derive(Debug)]
pub struct FrameFilter {
    expecting: Expecting,
    /// The piece that is being collected.
    piece: BytesMut,
    max_payload_size: u64,
}

impl FrameFilter {
    /// `max_payload_size` applies to every known frame but DATA.
    pub fn for_request(max_payload_size: u64) -> Self {
        Self {
            expecting: Expecting::FrameHeader,
            piece: BytesMut::new(),
            max_payload_size,
        }
    }

    /// A filter for a stream that begins with its type, such as the control stream.
    pub fn for_unidirectional(max_payload_size: u64) -> Self {
        Self {
            expecting: Expecting::StreamType,
            ..Self::for_request(max_payload_size)
        }
    }

    /// Takes the next piece from `input`: a stream's type, a DATA frame's header, some of its data,
    /// or another frame. Returns `None` once `input` is used up.
    pub fn next_piece(&mut self, input: &mut Bytes) -> Result<Option<Bytes>, Error> {
        while !input.is_empty() {
            let is_piece_complete = match self.expecting {
                Expecting::StreamType => self.read_stream_type(input.get_u8()),
                Expecting::FrameHeader => self.read_frame_header(input.get_u8())?,
                Expecting::Data(left) => {
                    return Ok(Some(self.take(input, left, Expecting::Data)));
                }
                Expecting::Payload(left) => {
                    let part = self.take(input, left, Expecting::Payload);
                    self.piece.extend_from_slice(&part);
                    self.expecting == Expecting::FrameHeader
                }
                Expecting::Ignored(left) => {
                    self.take(input, left, Expecting::Ignored);
                    false
                }
            };
            if is_piece_complete {
                return Ok(Some(std::mem::take(&mut self.piece).freeze()));
            }
        }
        Ok(None)
    }

    /// Whether the stream may end here.
    pub fn is_between_frames(&self) -> bool {
        self.expecting == Expecting::FrameHeader && self.piece.is_empty()
    }

    /// Returns whether the type is complete.
    fn read_stream_type(&mut self, byte: u8) -> bool {
        self.piece.put_u8(byte);
        let is_complete = take_varint(&mut &self.piece[..]).is_some();
        if is_complete {
            self.expecting = Expecting::FrameHeader;
        }
        is_complete
    }

    /// Returns whether the header is complete, and a piece by itself.
    fn read_frame_header(&mut self, byte: u8) -> Result<bool, Error> {
        self.piece.put_u8(byte);
        let mut header = &self.piece[..];
        let Some(kind) = take_varint(&mut header) else {
            return Ok(false);
        };
        let Some(length) = take_varint(&mut header) else {
            return Ok(false);
        };
        if kind == DATA && length > 0 {
            self.expecting = Expecting::Data(length);
            return Ok(true);
        }
        if kind != HEADERS && !OTHER_TYPES.contains(&kind) {
            self.piece.clear();
            self.expect(length, Expecting::Ignored);
            return Ok(false);
        }
        if length > self.max_payload_size {
            return Err(Error::HeadTooLarge);
        }
        self.expect(length, Expecting::Payload);
        Ok(length == 0)
    }

    /// Takes up to `left` bytes of a payload, and expects the rest as `rest`.
    fn take(&mut self, input: &mut Bytes, left: u64, rest: fn(u64) -> Expecting) -> Bytes {
        let count = left.min(input.len() as u64);
        self.expect(left - count, rest);
        input.split_to(count as usize)
    }

    fn expect(&mut self, left: u64, payload: fn(u64) -> Expecting) {
        self.expecting = match left {
            0 => Expecting::FrameHeader,
            _ => payload(left),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieces(filter: &mut FrameFilter, input: &[u8]) -> Result<Vec<Bytes>, Error> {
        let mut input = Bytes::copy_from_slice(input);
        std::iter::from_fn(|| filter.next_piece(&mut input).transpose()).collect()
    }

    #[test]
    fn unknown_and_empty_frames_are_dropped_wherever_the_input_is_split() {
        let sent = b"\x21\x09ignored..\x01\x03abc\x00\x00\x40\x40\x00\x00\x02de\x01\x00";
        for at in 0..sent.len() {
            let mut filter = FrameFilter::for_request(3);
            let mut passed = pieces(&mut filter, &sent[..at]).unwrap();
            passed.extend(pieces(&mut filter, &sent[at..]).unwrap());
            assert_eq!(passed[..2], [&b"\x01\x03abc"[..], b"\x00\x02"], "{at}");
            assert_eq!(passed[2..].concat(), b"de\x01\x00", "{at}");
            assert!(filter.is_between_frames());
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_by_its_header_and_a_cut_one_is_noticed() {
        let mut control = FrameFilter::for_unidirectional(3);
        assert_eq!(pieces(&mut control, b"\x00").unwrap(), [&b"\x00"[..]]);
        assert_eq!(pieces(&mut control, b"\x04\x04"), Err(Error::HeadTooLarge));
        for cut in [&b"\x00"[..], b"\x00\x02a", b"\x01\x02a", b"\x21\x02a"] {
            let mut filter = FrameFilter::for_request(3);
            pieces(&mut filter, cut).unwrap();
            assert!(!filter.is_between_frames(), "{cut:?}");
        }
    }
}
