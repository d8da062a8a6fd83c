//! Decodes an HTTP/1 body into frames (RFC 9112, sections 6 and 7.1).
//!
//! Chunks are parsed strictly. Parsers differ on a bare LF or an empty size, and a proxy in front
//! that read one differently would disagree with tagway on where the request ends.

use bytes::{Buf, Bytes, BytesMut};

use super::Framing;
use super::parse::parse_headers;
use crate::{Error, Frame};

/// The limit on a chunk's size line, with its extensions and the CRLF.
const MAX_SIZE_LINE: usize = 4 << 10;
const MAX_TRAILERS_SIZE: usize = 32 << 10;

/// Decodes one body incrementally, as its bytes arrive.
#[derive(Debug)]
pub struct BodyDecoder(State);

#[derive(Debug, PartialEq, Eq)]
enum State {
    Length {
        left: u64,
    },
    UntilClose,
    ChunkSize,
    ChunkData {
        left: u64,
    },
    /// The CRLF after a chunk's data.
    ChunkEnd,
    /// The first `checked` bytes of the input are `lines` whole trailers.
    Trailers {
        checked: usize,
        lines: usize,
    },
}

impl Default for BodyDecoder {
    fn default() -> Self {
        Self::new(Framing::Length(0))
    }
}

impl BodyDecoder {
    pub fn new(framing: Framing) -> Self {
        Self(match framing {
            Framing::Length(left) => State::Length { left },
            Framing::Chunked => State::ChunkSize,
            Framing::UntilClose => State::UntilClose,
        })
    }

    /// How many bytes of the body are still to come, if that is known.
    pub fn left(&self) -> Option<u64> {
        match self.0 {
            State::Length { left } => Some(left),
            _ => None,
        }
    }

    /// Whether the next byte of the input belongs to the next message.
    pub fn is_done(&self) -> bool {
        self.left() == Some(0)
    }

    /// Takes the next frame off `input`. Returns `None` if more input is needed.
    pub fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Frame>, Error> {
        loop {
            match &mut self.0 {
                State::Length { left: 0 } => return Ok(Some(Frame::END)),
                State::ChunkData { left: 0 } => self.0 = State::ChunkEnd,
                _ if input.is_empty() => return Ok(None),
                State::Length { left } | State::ChunkData { left } => {
                    return Ok(Some(Frame::Data(take_data(input, left))));
                }
                State::UntilClose => return Ok(Some(Frame::Data(std::mem::take(input).freeze()))),
                State::ChunkEnd => match input[..] {
                    [b'\r'] => return Ok(None),
                    [b'\r', b'\n', ..] => {
                        input.advance(2);
                        self.0 = State::ChunkSize;
                    }
                    _ => return Err(Error::Chunk),
                },
                State::ChunkSize => {
                    let Some(line) = first_line(input, MAX_SIZE_LINE)? else {
                        return Ok(None);
                    };
                    self.0 = match parse_chunk_size(line).ok_or(Error::Chunk)? {
                        0 => State::Trailers {
                            checked: 0,
                            lines: 0,
                        },
                        left => State::ChunkData { left },
                    };
                    input.advance(line.len() + 2);
                }
                State::Trailers { checked, lines } => {
                    let room = MAX_TRAILERS_SIZE - *checked;
                    let Some(line) = first_line(&input[*checked..], room)? else {
                        return Ok(None);
                    };
                    *checked += line.len() + 2;
                    if line.is_empty() {
                        let end = take_trailers(input, *checked, *lines)?;
                        *self = Self::default();
                        return Ok(Some(end));
                    }
                    *lines += 1;
                }
            }
        }
    }

    /// Handles the end of the input after `decode` has asked for more. That is an error, unless the
    /// body ends with the connection.
    pub fn at_end_of_input(&mut self) -> Result<Frame, Error> {
        if self.0 != State::UntilClose {
            return Err(Error::Truncated);
        }
        *self = Self::default();
        Ok(Frame::END)
    }
}

fn take_data(input: &mut BytesMut, left: &mut u64) -> Bytes {
    let data = match usize::try_from(*left) {
        Ok(left) if left < input.len() => input.split_to(left),
        _ => std::mem::take(input),
    };
    *left -= data.len() as u64;
    data.freeze()
}

fn take_trailers(input: &mut BytesMut, length: usize, lines: usize) -> Result<Frame, Error> {
    let mut trailers = None;
    if lines > 0 {
        trailers = Some(Box::new(parse_headers(&input[..length], lines)?));
    }
    input.advance(length);
    Ok(Frame::End { trailers })
}

/// The first line without its CRLF, which must come within `max_size` bytes.
fn first_line(input: &[u8], max_size: usize) -> Result<Option<&[u8]>, Error> {
    match memchr::memchr(b'\n', &input[..input.len().min(max_size)]) {
        Some(end) => input[..end]
            .strip_suffix(b"\r")
            .map(Some)
            .ok_or(Error::Chunk),
        None if input.len() >= max_size => Err(Error::Chunk),
        None => Ok(None),
    }
}

/// Parses a chunk's size line. Extensions are checked for control characters, and then dropped.
fn parse_chunk_size(line: &[u8]) -> Option<u64> {
    let digits = line.iter().take_while(|byte| byte.is_ascii_hexdigit());
    let (digits, rest) = line.split_at(digits.count());
    if rest
        .iter()
        .any(|byte| byte.is_ascii_control() && *byte != b'\t')
    {
        return None;
    }
    if !matches!(rest.trim_ascii_start(), [] | [b';', ..]) {
        return None;
    }
    let size = i64::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()?;
    Some(size.cast_unsigned())
}
