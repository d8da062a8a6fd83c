//! Compresses responses with whichever of gzip, brotli and zstd the client asks for first.

use async_trait::async_trait;
use pingora_proxy::Session;

use super::{Exchange, Filter, Proxy, Reply};
use crate::http::grpc;
use crate::http::proxy::accepts_events;

/// Near the knee of speed against size for all three.
const LEVEL: u32 = 4;

pub struct Compress;

#[async_trait]
impl Filter for Compress {
    async fn on_request(
        &self,
        _: &Proxy,
        session: &mut Session,
        _: &mut Exchange,
    ) -> Result<(), Reply> {
        // A compressor holds bytes back, which would stall a stream.
        let streams = session.is_upgrade_req()
            || accepts_events(session.req_header())
            || grpc::is_call(session.req_header());
        if !streams && session.get_header("range").is_none() {
            session.upstream_compression.adjust_level(LEVEL);
        }
        Ok(())
    }
}
