//! HTTP/1 on the wire (RFC 9112).
//!
//! To read a message, parse its head with [`HeadParser`], find its [`Framing`], and decode the body
//! with [`BodyDecoder`]. To write one, call [`encode_request`] or [`encode_response`].

mod decode;
mod encode;
mod framing;
mod parse;

pub use decode::BodyDecoder;
pub use encode::{BodyEncoder, encode_request, encode_response};
pub use framing::{Framing, keeps_alive};
pub use parse::HeadParser;
