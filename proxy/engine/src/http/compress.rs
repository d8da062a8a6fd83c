//! Compresses responses on routes with a `compress` filter.
//!
//! Pingora's encoders cannot be flushed, and would hold a streamed response back until its end. So
//! this module uses the compression libraries directly.

use std::io::{self, Write};

use bytes::Bytes;
use http::{Method, StatusCode};
use tagway_config::CompressFilter;
use tagway_wire::{BodyLength, Headers, RequestHead, ResponseHead, name};

/// A good trade between speed and size for all three codings.
const COMPRESSION_LEVEL: u32 = 4;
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
        settings: &CompressFilter,
        request: &RequestHead,
        response: &mut ResponseHead,
        length: BodyLength,
    ) -> Option<Box<Self>> {
        let is_compressible = is_compressible(settings, request, response, length);
        let mut coding = negotiate(settings, &request.headers);
        let mut varies = is_compressible;
        if settings.decides_by_request {
            coding = coding.filter(|_| !is_excluded_request(settings, request));
            varies = coding.is_some();
        }
        let headers = &mut response.headers;
        if varies && !headers.lists("Vary", "accept-encoding") && !headers.lists("Vary", "*") {
            headers.append("Vary", "Accept-Encoding");
        }
        let coding = coding.filter(|_| is_compressible)?;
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

/// Whether `patterns` has this media type, which is in lower case, or has `*/*` or its `TYPE/*`.
fn lists_type(patterns: &[String], media_type: &str) -> bool {
    patterns
        .iter()
        .any(|pattern| match pattern.strip_suffix('*') {
            Some("*/") => true,
            Some(start) => media_type.starts_with(start),
            None => pattern == media_type,
        })
}

fn is_excluded_request(settings: &CompressFilter, request: &RequestHead) -> bool {
    let content_type = request.headers.get_str(name::CONTENT_TYPE);
    let media_type = content_type.and_then(|it| it.split(';').next());
    let media_type = media_type.unwrap_or_default().trim().to_ascii_lowercase();
    request.method == Method::HEAD
        || media_type == "application/grpc"
        || settings.exclude_types.contains(&media_type)
}

fn is_compressible(
    settings: &CompressFilter,
    request: &RequestHead,
    response: &ResponseHead,
    length: BodyLength,
) -> bool {
    let media_type = String::from_utf8_lossy(response.media_type()).to_ascii_lowercase();
    let is_any_of = |types: &[&str]| types.iter().any(|it| media_type.starts_with(it));
    let forbids_changes = |headers: &Headers| headers.lists("Cache-Control", "no-transform");
    let is_large_enough = match length {
        BodyLength::Empty => false,
        BodyLength::Known(length) => length >= settings.min_size,
        BodyLength::Unknown => true,
    };
    let is_included = if settings.types.is_empty() {
        is_any_of(&COMPRESSIBLE) && !media_type.contains("zip")
    } else {
        lists_type(&settings.types, &media_type)
    };
    is_large_enough
        && is_included
        && !lists_type(&settings.exclude_types, &media_type)
        && !is_any_of(&NEVER_COMPRESSED)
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

/// Chooses the coding with the highest weight (RFC 9110, section 12.5.3). Among equals, the filter's
/// order decides, or the client's if the filter has none.
fn negotiate(settings: &CompressFilter, request: &Headers) -> Option<Coding> {
    let default = settings.default_encoding.as_deref();
    let default = Coding::ALL
        .into_iter()
        .find(|it| Some(it.name()) == default);
    let offers: Vec<_> = request.list("Accept-Encoding").map(parse_offer).collect();
    let accepts_any = matches!(&offers[..], [only] if only.name == b"*" && only.weight > 0.0);
    if !request.contains("Accept-Encoding") || (accepts_any && default.is_some()) {
        return default;
    }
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
        let position = match settings.encodings.iter().position(|it| it == coding.name()) {
            Some(preference) => preference,
            None if settings.encodings.is_empty() => position,
            None => continue,
        };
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
            let coding = negotiate(&CompressFilter::default(), &headers);
            assert_eq!(coding.map(Coding::name), chosen, "{offer}");
        }
    }
}
