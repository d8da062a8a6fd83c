//! Reads and writes the headers of W3C Trace Context.
//!
//! The SDK's propagator is not used. It accepts IDs of the wrong length, and allocates several
//! times for each request.

use opentelemetry::trace::{SpanId, TraceId, TraceState};
use tagway_wire::Headers;

const TRACEPARENT: &str = "traceparent";
pub const TRACESTATE: &str = "tracestate";
const SAMPLED_FLAG: u128 = 1;
/// A longer `tracestate` is passed on, but is not copied into spans.
const MAX_TRACESTATE_LEN: usize = 512;

/// The value of a `traceparent` header.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TraceParent {
    pub trace_id: TraceId,
    pub span_id: SpanId,
    pub is_sampled: bool,
}

impl TraceParent {
    /// Returns `None` unless there is exactly one such header, and it is valid.
    pub fn read(headers: &Headers) -> Option<Self> {
        let mut lines = headers.get_all(TRACEPARENT);
        let (Some(line), None) = (lines.next(), lines.next()) else {
            return None;
        };
        let mut fields = line.trim_ascii().split(|byte| *byte == b'-');
        let version = parse_hex(fields.next()?, 2)?;
        let trace_id = parse_hex(fields.next()?, 32)?;
        let span_id = u64::try_from(parse_hex(fields.next()?, 16)?).ok()?;
        let flags = parse_hex(fields.next()?, 2)?;
        // Later versions may add fields, and version ff is reserved.
        let is_readable = version != 0xff && (version > 0 || fields.next().is_none());
        (is_readable && trace_id != 0 && span_id != 0).then(|| Self {
            trace_id: trace_id.into(),
            span_id: span_id.into(),
            is_sampled: flags & SAMPLED_FLAG != 0,
        })
    }

    /// Replaces every `traceparent` in `headers`.
    pub fn write(self, headers: &mut Headers) {
        let mut line = *b"00-00000000000000000000000000000000-0000000000000000-00";
        write_hex(&self.trace_id.to_bytes(), &mut line[3..35]);
        write_hex(&self.span_id.to_bytes(), &mut line[36..52]);
        write_hex(&[self.is_sampled.into()], &mut line[53..]);
        headers.set(TRACEPARENT, line);
    }
}

/// The request's `tracestate`, or an empty one if it is invalid or too long.
pub fn read_state(headers: &Headers) -> TraceState {
    let lines: Vec<_> = headers.get_all(TRACESTATE).collect();
    let state = lines.join(&b',');
    if state.len() > MAX_TRACESTATE_LEN {
        return TraceState::NONE;
    }
    String::from_utf8_lossy(&state).parse().unwrap_or_default()
}

/// Reads exactly `digits` hexadecimal digits. The standard allows only lower case.
fn parse_hex(field: &[u8], digits: usize) -> Option<u128> {
    if field.len() != digits {
        return None;
    }
    field.iter().try_fold(0, |number: u128, byte| {
        let digit = char::from(*byte).to_digit(16)?;
        (!byte.is_ascii_uppercase()).then_some((number << 4) | u128::from(digit))
    })
}

fn write_hex(bytes: &[u8], text: &mut [u8]) {
    let nibbles = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    for (digit, nibble) in text.iter_mut().zip(nibbles) {
        *digit = b"0123456789abcdef"[usize::from(nibble)];
    }
}
