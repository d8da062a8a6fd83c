//! The bounds that HTTP/2 and HTTP/3 connections share.

use tagway_config::Limits;

/// The flow-control window of a stream. HTTP/2's default would limit an upload to 64 KiB per round
/// trip.
pub const STREAM_WINDOW: u32 = 256 << 10;
/// The flow-control window of the connection. It takes sixteen stalled uploads to block the other
/// streams.
pub const CONNECTION_WINDOW: u32 = 16 * STREAM_WINDOW;
/// A head is decoded up to this multiple of `header_size`, so that it gets tagway's own 431. Past
/// it, a client may refuse to send the request, and `h2` sends a 431 that is not recorded.
const HEADER_SIZE_LEEWAY: usize = 4;

/// The largest head that is served.
pub fn header_size(limits: &Limits) -> usize {
    limits.header_size.try_into().unwrap_or(usize::MAX)
}

/// The largest head that is decoded, which the connection's settings tell the client.
pub fn decoded_header_size(limits: &Limits) -> usize {
    header_size(limits).saturating_mul(HEADER_SIZE_LEEWAY)
}
