//! tagway's own replies, as a gRPC client expects them: status 200, and the cause in trailers.

use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Response, StatusCode, Version};
use pingora_core::Result;
use pingora_core::protocols::http::{HttpTask, ServerSession};
use pingora_http::{RequestHeader, ResponseHeader};

use super::Exchange;

const UNKNOWN: u16 = 2;
const DEADLINE_EXCEEDED: u16 = 4;
const PERMISSION_DENIED: u16 = 7;
const RESOURCE_EXHAUSTED: u16 = 8;
const UNIMPLEMENTED: u16 = 12;
const INTERNAL: u16 = 13;
const UNAVAILABLE: u16 = 14;
const DATA_LOSS: u16 = 15;
const UNAUTHENTICATED: u16 = 16;

/// gRPC-Web is not one: it is plain HTTP, with its trailers in the body.
pub fn is_call(request: &RequestHeader) -> bool {
    let is_grpc = |kind: &HeaderValue| {
        let kind = kind.as_bytes().split(|byte| b"+;".contains(byte)).next();
        kind.is_some_and(|kind| kind.trim_ascii().eq_ignore_ascii_case(b"application/grpc"))
    };
    request.version == Version::HTTP_2 && request.headers.get(CONTENT_TYPE).is_some_and(is_grpc)
}

/// For a rollout, a call has failed if its status blames the server.
pub fn note_status(headers: &HeaderMap, exchange: &mut Exchange) {
    let status = || headers.get("grpc-status")?.to_str().ok()?.parse().ok();
    if let Some(attempt) = &mut exchange.observation
        && let Some(
            UNKNOWN | DEADLINE_EXCEEDED | UNIMPLEMENTED | INTERNAL | UNAVAILABLE | DATA_LOSS,
        ) = status()
    {
        attempt.failed();
    }
}

/// Sends what would have been `head` and `text` as a single frame, which gRPC calls trailers-only.
pub async fn refuse(session: &mut ServerSession, head: &ResponseHeader, text: &[u8]) -> Result<()> {
    let (mut reply, ()) = Response::new(()).into_parts();
    reply.headers = head.headers.clone();
    reply.headers.remove(CONTENT_LENGTH);
    (reply.headers).insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    reply.headers.extend(trailers(head.status, text));
    reply.extensions.insert(head.status);
    let task = HttpTask::Header(Box::new(reply.into()), true);
    session.response_duplex_vec(vec![task]).await.map(drop)
}

/// Ends a reply that has begun. A reset would not tell the client why.
pub async fn abort(session: &mut ServerSession, head: &ResponseHeader, text: &[u8]) -> Result<()> {
    (session.write_response_trailers(trailers(head.status, text))).await
}

/// The status of a reply, or the one that it stands for if [`refuse`] wrote it.
pub fn meant_status(reply: &ResponseHeader) -> StatusCode {
    reply.extensions.get().copied().unwrap_or(reply.status)
}

fn trailers(status: StatusCode, text: &[u8]) -> HeaderMap {
    let code = match status.as_u16() {
        400 | 500 | 508 => INTERNAL,
        401 => UNAUTHENTICATED,
        403 => PERMISSION_DENIED,
        404 | 501 => UNIMPLEMENTED,
        408 | 504 => DEADLINE_EXCEEDED,
        413 | 431 => RESOURCE_EXHAUSTED,
        429 | 502 | 503 => UNAVAILABLE,
        _ => UNKNOWN,
    };
    let escape = |byte: &u8| match byte {
        b' '..=b'$' | b'&'..=b'~' => char::from(*byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    let message = match text.trim_ascii() {
        [] => format!("tagway: {status}"),
        text => text.iter().map(escape).collect(),
    };
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", code.into());
    if let Ok(message) = message.try_into() {
        trailers.insert("grpc-message", message);
    }
    trailers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_known_by_its_content_type() {
        let is_call = |kind: &str| {
            let mut request = RequestHeader::build("POST", b"/", None).unwrap();
            request.set_version(Version::HTTP_2);
            request.insert_header(CONTENT_TYPE, kind).unwrap();
            is_call(&request)
        };
        assert!(is_call("application/grpc") && is_call("Application/GRPC+proto"));
        assert!(!is_call("application/grpc-web+proto") && !is_call("application/json"));
    }

    #[test]
    fn the_message_is_percent_encoded() {
        let trailers = trailers(StatusCode::FORBIDDEN, "100% é\r\nx\n".as_bytes());
        assert_eq!(trailers["grpc-status"], "7");
        assert_eq!(trailers["grpc-message"], "100%25 %C3%A9%0D%0Ax");
    }
}
