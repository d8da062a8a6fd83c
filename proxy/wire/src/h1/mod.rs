//! HTTP/1 on the wire (RFC 9112).

mod decode;
mod encode;
mod framing;
mod parse;

pub use decode::BodyDecoder;
pub use encode::{BodyEncoder, encode_request, encode_response};
pub use framing::{Framing, keeps_alive};
pub use parse::HeadParser;
