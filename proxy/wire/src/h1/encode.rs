//! Encodes messages as HTTP/1.1.
//!
//! The framing headers are never copied from the head. They are written from the same `Framing`
//! that encodes the body, so the two cannot disagree.

use bytes::BytesMut;
use http::Method;

use super::Framing;
use crate::name::Id;
use crate::{Error, Headers, RequestHead, ResponseHead, name};

const SEPARATOR: &[u8] = b": ";
const CRLF: &[u8] = b"\r\n";
/// Room for a head's first line and framing, without the target or the reason.
const FIXED_SIZE: usize = 96;

/// Writes a request head, and returns the encoder for its body. `framing` must not be `UntilClose`.
pub fn encode_request(head: &RequestHead, framing: Framing, out: &mut BytesMut) -> BodyEncoder {
    let query = head.query();
    out.reserve(size_of_head(&head.headers) + head.path().len() + query.map_or(0, <[u8]>::len));
    out.extend_from_slice(head.method.as_str().as_bytes());
    out.extend_from_slice(b" ");
    out.extend_from_slice(head.path().as_bytes());
    if let Some(query) = query {
        out.extend_from_slice(b"?");
        out.extend_from_slice(query);
    }
    out.extend_from_slice(b" HTTP/1.1\r\n");
    encode_headers(&head.headers, out);
    // Some servers respond with 411 to a POST that states no length.
    let usually_has_body = matches!(head.method, Method::POST | Method::PUT | Method::PATCH);
    if framing != Framing::Length(0)
        || usually_has_body
        || head.headers.contains(name::CONTENT_LENGTH)
    {
        encode_framing(framing, out);
    }
    out.extend_from_slice(CRLF);
    BodyEncoder(framing)
}

/// Writes a response head, and returns the encoder for its body.
pub fn encode_response(
    head: &ResponseHead,
    request_method: &Method,
    mut framing: Framing,
    out: &mut BytesMut,
) -> BodyEncoder {
    let usual_reason = head.status.canonical_reason().unwrap_or_default();
    let reason = head.reason.as_deref().unwrap_or(usual_reason.as_bytes());
    out.reserve(size_of_head(&head.headers) + reason.len());
    out.extend_from_slice(b"HTTP/1.1 ");
    out.extend_from_slice(head.status.as_str().as_bytes());
    out.extend_from_slice(b" ");
    out.extend_from_slice(reason);
    out.extend_from_slice(CRLF);
    encode_headers(&head.headers, out);
    if head.may_have_body(request_method) {
        encode_framing(framing, out);
    } else {
        framing = Framing::Length(0);
        if head.may_state_length()
            && let Ok(Some(length)) = head.headers.content_length()
        {
            encode_framing(Framing::Length(length), out);
        }
    }
    out.extend_from_slice(CRLF);
    BodyEncoder(framing)
}

fn size_of_head(headers: &Headers) -> usize {
    FIXED_SIZE + headers.text.len()
}

/// Writes `Name: value` and CRLF for each header. Most lines are stored in exactly that form, one
/// after another, so they are copied in runs.
fn encode_headers(headers: &Headers, out: &mut BytesMut) {
    let (text, mut run) = (&headers.text[..], 0..0);
    for field in &headers.fields {
        if matches!(field.id, Id::CONTENT_LENGTH | Id::TRANSFER_ENCODING) {
            continue;
        }
        let (name, value) = (field.name.range(), field.value.range());
        let is_in_form = text.get(name.end..value.start) == Some(SEPARATOR)
            && text[value.end..].starts_with(CRLF);
        if !is_in_form || name.start != run.end {
            out.extend_from_slice(&text[run]);
            run = name.start..name.start;
        }
        if is_in_form {
            run.end = value.end + CRLF.len();
        } else {
            for part in [&text[name], SEPARATOR, &text[value], CRLF] {
                out.extend_from_slice(part);
            }
        }
    }
    out.extend_from_slice(&text[run]);
}

fn encode_framing(framing: Framing, out: &mut BytesMut) {
    match framing {
        Framing::Length(length) => {
            out.extend_from_slice(b"Content-Length: ");
            out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
            out.extend_from_slice(CRLF);
        }
        Framing::Chunked => out.extend_from_slice(b"Transfer-Encoding: chunked\r\n"),
        Framing::UntilClose => {}
    }
}

/// Writes the framing around a body's data, and holds the body to the length that its head stated.
/// The data itself is left to the caller, who may not want it copied.
#[derive(Debug)]
pub struct BodyEncoder(Framing);

impl Default for BodyEncoder {
    fn default() -> Self {
        Self(Framing::Length(0))
    }
}

impl BodyEncoder {
    /// Writes what goes before `length` bytes of data. A length of 0 is an error, since an empty
    /// chunk would end the body.
    pub fn begin_data(&mut self, length: usize, out: &mut BytesMut) -> Result<(), Error> {
        match &mut self.0 {
            _ if length == 0 => return Err(Error::WrongLength),
            Framing::Length(left) => {
                *left = left.checked_sub(length as u64).ok_or(Error::WrongLength)?
            }
            Framing::Chunked => {
                let digits = (0..=length.ilog(16)).rev();
                out.extend(digits.map(|place| b"0123456789abcdef"[(length >> (place * 4)) & 15]));
                out.extend_from_slice(CRLF);
            }
            Framing::UntilClose => {}
        }
        Ok(())
    }

    pub fn end_data(&self, out: &mut BytesMut) {
        if self.0 == Framing::Chunked {
            out.extend_from_slice(CRLF);
        }
    }

    /// Ends the body. Trailers are dropped unless the body is chunked.
    pub fn end_body(
        &mut self,
        trailers: Option<&Headers>,
        out: &mut BytesMut,
    ) -> Result<(), Error> {
        match std::mem::take(self).0 {
            Framing::Length(0) | Framing::UntilClose => {}
            Framing::Length(_) => return Err(Error::WrongLength),
            Framing::Chunked => {
                out.extend_from_slice(b"0\r\n");
                if let Some(trailers) = trailers {
                    encode_headers(trailers, out);
                }
                out.extend_from_slice(CRLF);
            }
        }
        Ok(())
    }
}
