//! Parses HTTP/1 request and response heads.
//!
//! A head is parsed once, when all of it has arrived, so the way it was split into reads cannot
//! matter.

use bytes::{Buf, BytesMut};
use http::{Method, StatusCode, Version};

use crate::headers::{Field, Span};
use crate::name::{Name, is_token_byte};
use crate::{Error, Headers, MAX_HEADERS, RequestHead, ResponseHead};

/// A head with up to this many headers is parsed on the stack.
const FEW_HEADERS: usize = 24;

/// Takes heads off the front of a connection's input. It remembers how far it has searched, so a
/// head that trickles in costs no more than one that comes whole.
#[derive(Debug, Default)]
pub struct HeadParser {
    /// The length of the empty lines that came before the head, and were dropped.
    skipped: usize,
    /// How many bytes have been searched for the end of the head.
    searched: usize,
    /// The number of whole lines within `searched`.
    lines: usize,
}

/// The extent of a head at the front of the input.
struct Extent {
    /// The length in bytes, including the empty line.
    length: usize,
    header_lines: usize,
}

impl HeadParser {
    /// Takes a request head off `input`. Returns `None` until the whole head has arrived.
    pub fn request(
        &mut self,
        input: &mut BytesMut,
        max_size: usize,
    ) -> Result<Option<RequestHead>, Error> {
        self.skip_empty_lines(input, max_size)?;
        // Refuse other protocols at once. This is most often TLS, whose bytes would never end a
        // head.
        if input.first().is_some_and(|byte| !is_token_byte(*byte)) {
            return Err(Error::NotHttp);
        }
        let Some(extent) = self.find_end(input, max_size)? else {
            return Ok(None);
        };
        let (line, block) = split_first_line(&input[..extent.length]);
        let (method, target, version) = parse_request_line(line)?;
        let mut head =
            RequestHead::new(method, target, parse_headers(block, extent.header_lines)?)?;
        head.version = version;
        input.advance(extent.length);
        Ok(Some(head))
    }

    /// Takes a response head off `input`. Returns `None` until the whole head has arrived.
    pub fn response(
        &mut self,
        input: &mut BytesMut,
        max_size: usize,
    ) -> Result<Option<ResponseHead>, Error> {
        self.skip_empty_lines(input, max_size)?;
        if input
            .iter()
            .zip(b"HTTP/")
            .any(|(got, wanted)| got != wanted)
        {
            return Err(Error::NotHttp);
        }
        let Some(extent) = self.find_end(input, max_size)? else {
            return Ok(None);
        };
        let (line, block) = split_first_line(&input[..extent.length]);
        let mut head = parse_status_line(line)?;
        head.headers = parse_headers(block, extent.header_lines)
            .or_else(|_| parse_headers(&repair_obsolete_syntax(block), extent.header_lines))?;
        input.advance(extent.length);
        Ok(Some(head))
    }

    /// Skips empty lines before a head, since some peers send a CRLF after a body (RFC 9112,
    /// section 2.2).
    fn skip_empty_lines(&mut self, input: &mut BytesMut, max_size: usize) -> Result<(), Error> {
        let empty = input
            .iter()
            .take_while(|byte| matches!(byte, b'\r' | b'\n'));
        let empty = empty.count();
        if empty > 0 {
            input.advance(empty);
            self.skipped += empty;
        }
        if self.skipped > max_size {
            return Err(Error::HeadTooLarge);
        }
        Ok(())
    }

    /// Searches for the empty line that ends the head. A bare LF also ends a line (RFC 9112,
    /// section 2.2).
    fn find_end(&mut self, input: &[u8], max_size: usize) -> Result<Option<Extent>, Error> {
        let allowed = &input[..input.len().min(max_size)];
        let from = self.searched.min(allowed.len());
        for offset in memchr::memchr_iter(b'\n', &allowed[from..]) {
            let length = from + offset + 1;
            if let [.., b'\n', b'\n'] | [.., b'\n', b'\r', b'\n'] = &allowed[..length] {
                let header_lines = std::mem::take(self).lines - 1;
                return Ok(Some(Extent {
                    length,
                    header_lines,
                }));
            }
            self.lines += 1;
        }
        self.searched = allowed.len();
        if input.len() >= max_size {
            return Err(Error::HeadTooLarge);
        }
        Ok(None)
    }
}

/// The first line without its end, and what follows it.
fn split_first_line(head: &[u8]) -> (&[u8], &[u8]) {
    let (line, rest) = split_at_byte(head, b'\n');
    (line.strip_suffix(b"\r").unwrap_or(line), rest)
}

/// The first word, and what follows the spaces after it.
fn split_first_word(line: &[u8]) -> (&[u8], &[u8]) {
    let (word, rest) = split_at_byte(line, b' ');
    let spaces = rest.iter().take_while(|byte| **byte == b' ').count();
    (word, &rest[spaces..])
}

fn split_at_byte(text: &[u8], separator: u8) -> (&[u8], &[u8]) {
    match memchr::memchr(separator, text) {
        Some(at) => (&text[..at], &text[at + 1..]),
        None => (text, &[]),
    }
}

/// Parses the request line by hand, because httparse refuses a target that is not UTF-8, which old
/// devices send.
fn parse_request_line(line: &[u8]) -> Result<(Method, &[u8], Version), Error> {
    let (method, rest) = split_first_word(line);
    let (target, rest) = split_first_word(rest);
    let (version, rest) = split_first_word(rest);
    if !rest.is_empty() {
        return Err(Error::StartLine);
    }
    let method = Method::from_bytes(method).map_err(|_| Error::StartLine)?;
    Ok((method, target, parse_version(version)?))
}

fn parse_status_line(line: &[u8]) -> Result<ResponseHead, Error> {
    let (version, rest) = split_first_word(line);
    let (status, reason) = split_first_word(rest);
    let status = StatusCode::from_bytes(status).map_err(|_| Error::StartLine)?;
    let mut head = ResponseHead::new(status);
    // Some gateways copy this version from their own upstream, and go on in HTTP/1.1.
    if version != b"HTTP/2.0" {
        head.version = parse_version(version)?;
    }
    if status.canonical_reason().map(str::as_bytes) != Some(reason) {
        if reason
            .iter()
            .any(|byte| byte.is_ascii_control() && *byte != b'\t')
        {
            return Err(Error::StartLine);
        }
        head.reason = Some(reason.into());
    }
    Ok(head)
}

/// A later minor version is read as the latest one known (RFC 9110, section 2.5).
fn parse_version(text: &[u8]) -> Result<Version, Error> {
    match text.strip_prefix(b"HTTP/") {
        Some(b"1.0") => Ok(Version::HTTP_10),
        Some([b'1', b'.', b'1'..=b'9']) => Ok(Version::HTTP_11),
        Some([b'0'..=b'9', b'.', b'0'..=b'9']) => Err(Error::Version),
        _ => Err(Error::StartLine),
    }
}

/// Parses `block`, which has up to `lines` headers and ends with the empty line.
pub(super) fn parse_headers(block: &[u8], lines: usize) -> Result<Headers, Error> {
    if lines > MAX_HEADERS {
        return Err(Error::TooManyHeaders);
    }
    let (mut on_stack, mut on_heap);
    let slots: &mut [_] = if lines <= FEW_HEADERS {
        on_stack = [httparse::EMPTY_HEADER; FEW_HEADERS];
        &mut on_stack
    } else {
        on_heap = vec![httparse::EMPTY_HEADER; lines];
        &mut on_heap
    };
    let parsed = match httparse::parse_headers(block, slots) {
        Ok(httparse::Status::Complete((length, parsed))) if length == block.len() => parsed,
        _ => return Err(Error::Header),
    };
    let span_of = |part: &[u8]| match part {
        [] => Span::new(0, 0),
        _ => Span::new(part.as_ptr().addr() - block.as_ptr().addr(), part.len()),
    };
    let mut headers = Headers::over(block, parsed.len());
    for header in parsed {
        headers.push(Field {
            name: span_of(header.name.as_bytes()),
            value: span_of(header.value),
            id: Name::new(header.name.as_bytes()).id,
        });
    }
    Ok(headers)
}

/// Joins folded lines and removes space before a colon, as a proxy must in a response (RFC 9112,
/// sections 5.1 and 5.2). A request with either is refused.
fn repair_obsolete_syntax(block: &[u8]) -> Vec<u8> {
    let mut repaired = Vec::with_capacity(block.len());
    for line in block.split_inclusive(|byte| *byte == b'\n') {
        let is_continuation = matches!(line, [b' ' | b'\t', ..]) && !repaired.is_empty();
        if is_continuation {
            repaired.truncate(repaired.trim_ascii_end().len());
            repaired.push(b' ');
            repaired.extend_from_slice(line.trim_ascii());
            repaired.push(b'\n');
        } else if let Some(colon) = memchr::memchr(b':', line) {
            repaired.extend_from_slice(line[..colon].trim_ascii_end());
            repaired.extend_from_slice(&line[colon..]);
        } else {
            repaired.extend_from_slice(line);
        }
    }
    repaired
}
