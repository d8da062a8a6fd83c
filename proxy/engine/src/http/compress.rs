//! Compresses responses on routes with a `compress` filter.
//!
//! Pingora's encoders cannot be flushed, and would hold a streamed response back until its end. So
//! this module uses the compression libraries directly.

use std::io::{self, Write};

use bytes::Bytes;
use http::StatusCode;
use tagway_wire::{BodyLength, Headers, RequestHead, ResponseHead, name};

/// A good trade between speed and size for all three codings.
const COMPRESSION_LEVEL: u32 = 4;
/// A smaller body would grow.
const MIN_LENGTH: u64 = 20;
const BROTLI_BUFFER: usize = 4 << 10;
const BROTLI_WINDOW_BITS: u32 = 19;
const COMPRESSIBLE: [&str; 7] = [
    "text/",
    "application/",
    "font/",
    "image/svg+xml",
    "image/x-icon",
    "image/vnd.microsoft.icon",
    "binary/octet-stream",
];
/// These types have their own compression, or clients that expect none.
const NEVER_COMPRESSED: [&str; 2] = ["text/event-stream", "application/grpc"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Coding {
    Gzip,
    Brotli,
    Zstd,
}

impl Coding {
    const ALL: [Self; 3] = [Self::Gzip, Self::Brotli, Self::Zstd];

    fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Brotli => "br",
            Self::Zstd => "zstd",
        }
    }
}

enum Encoder {
    Gzip(flate2::write::GzEncoder<Vec<u8>>),
    Brotli(Box<brotli::CompressorWriter<Vec<u8>>>),
    Zstd(zstd::stream::write::Encoder<'static, Vec<u8>>),
}

/// The streaming encoder for one response.
pub struct Compressor {
    encoder: Encoder,
    /// The encoder holds input that its output does not show yet.
    needs_flush: bool,
}

impl Compressor {
    /// Decides whether to compress the response, and edits its head to match.
    pub fn for_response(
        request: &RequestHead,
        response: &mut ResponseHead,
        length: BodyLength,
    ) -> Option<Box<Self>> {
        if !is_compressible(request, response, length) {
            return None;
        }
        let headers = &mut response.headers;
        if !headers.lists("Vary", "accept-encoding") && !headers.lists("Vary", "*") {
            headers.append("Vary", "Accept-Encoding");
        }
        let coding = negotiate(&request.headers)?;
        let encoder = match coding {
            Coding::Gzip => Encoder::Gzip(flate2::write::GzEncoder::new(
                Vec::new(),
                flate2::Compression::new(COMPRESSION_LEVEL),
            )),
            Coding::Brotli => Encoder::Brotli(Box::new(brotli::CompressorWriter::new(
                Vec::new(),
                BROTLI_BUFFER,
                COMPRESSION_LEVEL,
                BROTLI_WINDOW_BITS,
            ))),
            Coding::Zstd => Encoder::Zstd(
                zstd::stream::write::Encoder::new(Vec::new(), COMPRESSION_LEVEL.cast_signed())
                    .ok()?,
            ),
        };
        headers.set("Content-Encoding", coding.name());
        headers.remove(name::CONTENT_LENGTH);
        headers.remove("Accept-Ranges");
        // A strong ETag identifies the exact bytes, so it becomes weak (RFC 9110, section 8.8.1).
        if let Some(strong) = headers.get("ETag").filter(|tag| !tag.starts_with(b"W/")) {
            let weak = [b"W/", strong].concat();
            headers.set("ETag", weak);
        }
        Some(Box::new(Self {
            encoder,
            needs_flush: false,
        }))
    }

    /// Returns the output that is ready, which may be none.
    pub fn write(&mut self, data: &[u8]) -> io::Result<Bytes> {
        self.needs_flush = true;
        self.writer().write_all(data)?;
        Ok(self.take_output())
    }

    /// Returns output from which the client can decode all that was written.
    pub fn flush(&mut self) -> io::Result<Bytes> {
        if std::mem::take(&mut self.needs_flush) {
            self.writer().flush()?;
        }
        Ok(self.take_output())
    }

    pub fn finish(self) -> io::Result<Bytes> {
        Ok(Bytes::from(match self.encoder {
            Encoder::Gzip(encoder) => encoder.finish()?,
            Encoder::Brotli(encoder) => encoder.into_inner(),
            Encoder::Zstd(encoder) => encoder.finish()?,
        }))
    }

    fn writer(&mut self) -> &mut dyn Write {
        match &mut self.encoder {
            Encoder::Gzip(encoder) => encoder,
            Encoder::Brotli(encoder) => encoder,
            Encoder::Zstd(encoder) => encoder,
        }
    }

    fn take_output(&mut self) -> Bytes {
        Bytes::from(std::mem::take(match &mut self.encoder {
            Encoder::Gzip(encoder) => encoder.get_mut(),
            Encoder::Brotli(encoder) => encoder.get_mut(),
            Encoder::Zstd(encoder) => encoder.get_mut(),
        }))
    }
}

fn is_compressible(request: &RequestHead, response: &ResponseHead, length: BodyLength) -> bool {
    let media_type = String::from_utf8_lossy(response.media_type()).to_ascii_lowercase();
    let is_any_of = |types: &[&str]| types.iter().any(|it| media_type.starts_with(it));
    let forbids_changes = |headers: &Headers| headers.lists("Cache-Control", "no-transform");
    let is_large_enough = match length {
        BodyLength::Empty => false,
        BodyLength::Known(length) => length >= MIN_LENGTH,
        BodyLength::Unknown => true,
    };
    is_large_enough
        && is_any_of(&COMPRESSIBLE)
        && !is_any_of(&NEVER_COMPRESSED)
        && !media_type.contains("zip")
        && !response.headers.contains("Content-Encoding")
        && response.status != StatusCode::PARTIAL_CONTENT
        && !request.headers.contains("Range")
        && !forbids_changes(&request.headers)
        && !forbids_changes(&response.headers)
}

/// One entry of `Accept-Encoding`.
struct Offer<'h> {
    name: &'h [u8],
    weight: f32,
}

/// Chooses the coding with the highest weight, and among equals the one that the client lists first
/// (RFC 9110, section 12.5.3).
fn negotiate(request: &Headers) -> Option<Coding> {
    let offers: Vec<_> = request.list("Accept-Encoding").map(parse_offer).collect();
    let position_of = |name: &str| {
        offers
            .iter()
            .position(|offer| offer.name.eq_ignore_ascii_case(name.as_bytes()))
    };
    let mut best = None;
    let mut best_weight = 0.0;
    let mut best_position = 0;
    for coding in Coding::ALL {
        let Some(position) = position_of(coding.name()).or_else(|| position_of("*")) else {
            continue;
        };
        let weight = offers[position].weight;
        if weight > best_weight || (weight == best_weight && position < best_position) {
            best = Some(coding);
            best_weight = weight;
            best_position = position;
        }
    }
    if position_of("identity").is_some_and(|identity| offers[identity].weight > best_weight) {
        return None;
    }
    best
}

/// A weight that cannot be parsed counts as 0, which refuses the coding.
fn parse_offer(offer: &[u8]) -> Offer<'_> {
    let mut parts = offer.split(|byte| *byte == b';').map(<[u8]>::trim_ascii);
    let name = parts.next().unwrap_or_default();
    let weight = match parts.next() {
        None => Some(1.0),
        Some([b'q' | b'Q', b'=', number @ ..]) => std::str::from_utf8(number)
            .ok()
            .and_then(|it| it.parse().ok()),
        Some(_) => None,
    };
    Offer {
        name,
        weight: weight.unwrap_or(0.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_weight_wins_and_zero_refuses() {
        for (offer, chosen) in [
            ("", None),
            ("deflate, zstd, GZIP", Some("zstd")),
            ("gzip;q=0.5, br ; Q=0.8", Some("br")),
            ("gzip;q=0, identity", None),
            ("gzip;q=0.000, *", Some("br")),
            ("*;q=0", None),
            ("gzip;q=0.1, identity", None),
            ("gzip;q=high", None),
        ] {
            let headers = Headers::from_iter([("Accept-Encoding", offer)]);
            assert_eq!(negotiate(&headers).map(Coding::name), chosen, "{offer}");
        }
    }
}
