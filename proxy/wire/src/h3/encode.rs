//! Encodes the frames of a response.
//!
//! Fields are QPACK literals (RFC 9204, section 4.5), with the commonest names from the static
//! table. That needs no state and no header map, and it works for a request that `h3` could not
//! read, which leaves no `h3` stream to answer on.

use bytes::{BufMut, BytesMut};

use super::frames::{DATA, HEADERS};
use super::varint::put_varint;
use crate::name::Id;
use crate::{Headers, ResponseHead, h2};

// Indexes into QPACK's static table (RFC 9204, appendix A). Only the entries' names are used.
const CONTENT_LENGTH: usize = 4;
const DATE: usize = 6;
const STATUS: usize = 25;
const CONTENT_TYPE: usize = 44;

/// Writes an interim or a final head. Leaves out the headers that HTTP/3 forbids, and states the
/// length once.
pub fn encode_response(head: &ResponseHead, out: &mut BytesMut) {
    let mut section = new_section(&head.headers);
    put_with_static_name(STATUS, head.status.as_str().as_bytes(), &mut section);
    if head.may_state_length()
        && let Ok(Some(length)) = head.headers.content_length()
    {
        let mut digits = itoa::Buffer::new();
        put_with_static_name(
            CONTENT_LENGTH,
            digits.format(length).as_bytes(),
            &mut section,
        );
    }
    put_fields(&head.headers, &mut section);
    put_headers_frame(&section, out);
}

pub fn encode_trailers(trailers: &Headers, out: &mut BytesMut) {
    let mut section = new_section(trailers);
    put_fields(trailers, &mut section);
    put_headers_frame(&section, out);
}

/// Writes what precedes `length` bytes of a body.
pub fn encode_data_header(length: usize, out: &mut BytesMut) {
    put_varint(DATA, out);
    put_varint(length as u64, out);
}

fn put_headers_frame(section: &[u8], out: &mut BytesMut) {
    out.reserve(section.len() + 16);
    put_varint(HEADERS, out);
    put_varint(section.len() as u64, out);
    out.put_slice(section);
}

/// Begins a field section that does not refer to the dynamic table.
fn new_section(headers: &Headers) -> Vec<u8> {
    let mut section = Vec::with_capacity(headers.size() + 64);
    section.extend([0, 0]);
    section
}

fn put_fields(headers: &Headers, section: &mut Vec<u8>) {
    for (name, value) in headers.iter() {
        match name.id {
            Id::CONTENT_LENGTH => {}
            id if h2::is_forbidden(id) => {}
            Id::DATE => put_with_static_name(DATE, value, section),
            Id::CONTENT_TYPE => put_with_static_name(CONTENT_TYPE, value, section),
            _ => {
                put_integer(0b0010_0000, 3, name.text.len(), section);
                section.extend(name.text.iter().map(u8::to_ascii_lowercase));
                put_value(value, section);
            }
        }
    }
}

fn put_with_static_name(index: usize, value: &[u8], section: &mut Vec<u8>) {
    put_integer(0b0101_0000, 4, index, section);
    put_value(value, section);
}

fn put_value(value: &[u8], section: &mut Vec<u8>) {
    put_integer(0, 7, value.len(), section);
    section.extend_from_slice(value);
}

/// Writes an integer that begins in the low `bits` of a byte with `flags` (RFC 7541, section 5.1).
fn put_integer(flags: u8, bits: u32, value: usize, section: &mut Vec<u8>) {
    let largest = (1_usize << bits) - 1;
    section.push(flags | value.min(largest) as u8);
    let Some(mut rest) = value.checked_sub(largest) else {
        return;
    };
    while rest >= 0x80 {
        section.push(0x80 | rest as u8);
        rest >>= 7;
    }
    section.push(rest as u8);
}

#[cfg(test)]
mod tests {
    use http::StatusCode;

    use super::*;

    #[test]
    fn a_head_has_lower_case_names_and_nothing_of_the_connection() {
        let mut head = ResponseHead::new(StatusCode::OK);
        head.headers = Headers::from_iter([
            ("Connection", "close"),
            ("X-Seven", "b"),
            ("Content-Length", "12"),
        ]);
        let mut out = BytesMut::new();
        encode_response(&head, &mut out);
        let expected = b"\x01\x17\x00\x00\x5f\x0a\x03200\x54\x0212\x27\x00x-seven\x01b";
        assert_eq!(&out[..], expected);
    }

    #[test]
    fn a_large_integer_continues_in_further_bytes() {
        let mut section = Vec::new();
        put_integer(0, 5, 1337, &mut section);
        assert_eq!(section, [0x1f, 0x9a, 0x0a]);
    }
}
