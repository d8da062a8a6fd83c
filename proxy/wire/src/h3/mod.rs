//! The parts of HTTP/3 that tagway does itself, around the `h3` crate.
//!
//! `h3` decodes requests. `frames.rs` bounds what it is given to decode, and `encode.rs` writes
//! responses. HTTP/3 has the same rules for headers as HTTP/2, so [`crate::h2`] converts them.

mod encode;
mod frames;
mod varint;

use http::Version;

pub use encode::{encode_data_header, encode_response, encode_trailers};
pub use frames::FrameFilter;
pub use varint::take_varint;

use crate::name::{Id, Name};
use crate::{Error, RequestHead, h2};

/// Converts a received request head. `max_size` is counted as HTTP/3 counts a field section.
pub fn request_head(request: http::request::Parts, max_size: usize) -> Result<RequestHead, Error> {
    let mut head = h2::request_head(request, max_size)?;
    // `h3` lets these through, though they make a request malformed (RFC 9114, section 4.2).
    let is_forbidden = |(name, value): (Name<'_>, &[u8])| {
        h2::is_forbidden(name.id) || (name.id == Id::TE && !value.eq_ignore_ascii_case(b"trailers"))
    };
    if head.headers.iter().any(is_forbidden) {
        return Err(Error::Header);
    }
    head.version = Version::HTTP_3;
    Ok(head)
}
