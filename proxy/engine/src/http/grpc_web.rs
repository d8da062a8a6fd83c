//! Converts the bodies of a call between gRPC-Web and gRPC, on routes with a `grpc_web` filter.
//!
//! Both frame their messages alike. gRPC-Web has its trailers in one more frame at the end of the
//! response's body, and its text form puts both bodies in base64.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use tagway_wire::{Headers, ResponseHead, name};

use crate::filters::GrpcWebFormat;

/// The first byte of the frame that holds the trailers.
const TRAILERS_FLAG: u8 = 0x80;

/// Decodes a request's base64 as it arrives. Each message may be padded on its own.
#[derive(Default)]
pub struct TextDecoder {
    /// The characters that do not yet fill a group of four.
    pending: Vec<u8>,
}

impl TextDecoder {
    /// Returns `None` if the text is not base64.
    pub fn decode(&mut self, text: &[u8]) -> Option<Bytes> {
        let characters = text.iter().filter(|byte| !byte.is_ascii_whitespace());
        self.pending.extend(characters);
        let whole_groups = self.pending.len() / 4 * 4;
        let (mut decoded, mut start) = (Vec::new(), 0);
        for end in (4..=whole_groups).step_by(4) {
            if end == whole_groups || self.pending[end - 1] == b'=' {
                let run = &self.pending[start..end];
                BASE64_STANDARD.decode_vec(run, &mut decoded).ok()?;
                start = end;
            }
        }
        self.pending.drain(..whole_groups);
        Some(decoded.into())
    }

    /// Whether the text may end here.
    pub fn is_complete(&self) -> bool {
        self.pending.is_empty()
    }
}

/// Turns the head of a gRPC response into gRPC-Web's. Returns false for any other response, such as
/// an error page, which is then passed on as it is.
pub fn convert_head(format: GrpcWebFormat, head: &mut ResponseHead) -> bool {
    let media_type = String::from_utf8_lossy(head.media_type()).to_ascii_lowercase();
    let suffix = media_type.strip_prefix("application/grpc");
    let Some(suffix) = suffix.filter(|it| it.is_empty() || it.starts_with('+')) else {
        return false;
    };
    let content_type = format!("{}{suffix}", format.media_type());
    head.headers.set(name::CONTENT_TYPE, content_type);
    head.headers.remove(name::CONTENT_LENGTH);
    head.headers.remove(name::TRAILER);
    true
}

/// Encodes a piece of the response. Each piece of text is padded, so that the client can decode it
/// without waiting for the next.
pub fn encode(format: GrpcWebFormat, data: Bytes) -> Bytes {
    match format {
        GrpcWebFormat::Binary => data,
        GrpcWebFormat::Text => BASE64_STANDARD.encode(data).into(),
    }
}

/// The frame that carries `trailers` in the body.
pub fn trailers_frame(trailers: &Headers) -> Bytes {
    let mut lines = Vec::new();
    for (name, value) in trailers.iter() {
        lines.extend(name.as_bytes().to_ascii_lowercase());
        lines.extend_from_slice(b": ");
        lines.extend_from_slice(value);
        lines.extend_from_slice(b"\r\n");
    }
    let mut frame = vec![TRAILERS_FLAG];
    frame.extend((lines.len() as u32).to_be_bytes());
    frame.extend(lines);
    frame.into()
}
