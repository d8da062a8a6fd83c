//! Requests that are refused before they are routed.

use http::header::{TRANSFER_ENCODING, VIA};
use pingora_core::protocols::http::ServerSession;
use tagway_config::Limits;

use super::headers::content_length;
use super::reply::Refusal;

/// A gateway behind tagway may call back through it, so a few passes are not yet a loop.
const MAX_PASSES: usize = 8;

pub fn screen(session: &ServerSession, limits: &Limits) -> Result<(), Refusal> {
    let headers = &session.req_header().headers;
    let mut codings = headers.get_all(TRANSFER_ENCODING).iter();
    if let Some(coding) = codings.next() {
        // Pingora would forward `gzip, chunked` as if it were only chunked.
        if !coding.as_bytes().eq_ignore_ascii_case(b"chunked") || codings.next().is_some() {
            return Err(Refusal::UNKNOWN_CODING);
        }
        if also_had_a_length(session) {
            return Err(Refusal::AMBIGUOUS_FRAMING);
        }
    }
    if content_length(headers).is_some_and(|length| length > limits.body_size) {
        return Err(Refusal::BODY_TOO_LARGE);
    }
    let hops = headers
        .get_all(VIA)
        .iter()
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    if hops
        .filter(|hop| hop.trim_ascii().ends_with(b" tagway"))
        .count()
        >= MAX_PASSES
    {
        return Err(Refusal::LOOP);
    }
    Ok(())
}

/// Pingora drops the length and carries on. A proxy in front of us may have believed it instead
/// (RFC 9112, section 6.1).
fn also_had_a_length(session: &ServerSession) -> bool {
    const NAME: &[u8] = b"\ncontent-length:";
    let head = session
        .as_http1()
        .map(|h1| h1.get_headers_raw_bytes())
        .unwrap_or_default();
    head.windows(NAME.len())
        .any(|window| window.eq_ignore_ascii_case(NAME))
}
