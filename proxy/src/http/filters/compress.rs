//! Compresses responses with whichever of gzip, brotli and zstd the client asks for first.

use http::header::RANGE;

use super::{Filter, Next, Ruling, Turn};
use crate::http::grpc;
use crate::http::headers::accepts_events;

/// Near the knee of speed against size for all three.
const LEVEL: u32 = 4;

pub struct Compress;

impl Filter for Compress {
    fn on_request<'a>(&'a self, turn: Turn<'a>) -> Ruling<'a> {
        let request = turn.request();
        // A compressor holds bytes back, which would stall a stream.
        let streams =
            turn.session.is_upgrade_req() || accepts_events(request) || grpc::is_call(request);
        if !streams && !request.headers.contains_key(RANGE) {
            turn.exchange.compression = Some(LEVEL);
        }
        Ok(Next::Pass)
    }
}
