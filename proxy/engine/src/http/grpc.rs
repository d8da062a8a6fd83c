//! Recognises gRPC calls, and converts local replies into the form that gRPC clients expect.
//!
//! A gRPC error has the HTTP status 200, and gives its cause in `grpc-status` and `grpc-message`.

use http::StatusCode;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use tagway_wire::{Frame, Headers, RequestHead, ResponseHead, name};

use crate::reply::{LocalReply, ProxyError};

const UNKNOWN: u16 = 2;
const DEADLINE_EXCEEDED: u16 = 4;
const PERMISSION_DENIED: u16 = 7;
const RESOURCE_EXHAUSTED: u16 = 8;
const UNIMPLEMENTED: u16 = 12;
const INTERNAL: u16 = 13;
const UNAVAILABLE: u16 = 14;
const DATA_LOSS: u16 = 15;
const UNAUTHENTICATED: u16 = 16;

const MESSAGE_ESCAPES: &AsciiSet = &CONTROLS.add(b'%');

/// Whether the request is a gRPC call. gRPC-Web does not count: it is plain HTTP, with its trailers
/// in the body.
pub fn is_call(request: &RequestHead) -> bool {
    let is_grpc = |kind: &[u8]| {
        let kind = kind.split(|byte| b"+;".contains(byte)).next();
        kind.is_some_and(|kind| kind.trim_ascii().eq_ignore_ascii_case(b"application/grpc"))
    };
    request.is_multiplexed() && request.headers.get(name::CONTENT_TYPE).is_some_and(is_grpc)
}

/// The `grpc-status` of these headers or trailers, if it means a server error.
pub fn server_error(headers: &Headers) -> Option<u16> {
    let status = headers.get_str("grpc-status")?.parse().ok()?;
    let is_server_error = matches!(
        status,
        UNKNOWN | DEADLINE_EXCEEDED | UNIMPLEMENTED | INTERNAL | UNAVAILABLE | DATA_LOSS
    );
    is_server_error.then_some(status)
}

/// Turns a local reply with the body `text` into a head with no body, which gRPC calls
/// trailers-only.
pub fn make_trailers_only(head: &mut ResponseHead, text: &[u8]) {
    head.headers.remove(name::CONTENT_LENGTH);
    head.headers.set(name::CONTENT_TYPE, "application/grpc");
    set_status(&mut head.headers, head.status, text);
    head.status = StatusCode::OK;
}

/// Trailers that end a response which has begun and cannot continue. A stream reset would not tell
/// the client the cause.
pub fn error_trailers(error: ProxyError) -> Frame {
    let (reply, mut trailers) = (LocalReply::from(error), Box::default());
    set_status(&mut trailers, reply.head.status, &reply.body);
    Frame::End {
        trailers: Some(trailers),
    }
}

/// Sets the `grpc-status` that corresponds to the HTTP `status`, with `text` as the message.
fn set_status(headers: &mut Headers, status: StatusCode, text: &[u8]) {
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
    let message = match text.trim_ascii() {
        [] => format!("tagway: {status}"),
        text => percent_encode(text, MESSAGE_ESCAPES).to_string(),
    };
    headers.set("grpc-status", code.to_string());
    headers.set("grpc-message", message);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_known_by_its_content_type() {
        let is_call = |kind: &str| {
            let mut request = RequestHead::default();
            request.version = http::Version::HTTP_2;
            request.headers.set(name::CONTENT_TYPE, kind);
            is_call(&request)
        };
        assert!(is_call("application/grpc") && is_call("Application/GRPC+proto"));
        assert!(!is_call("application/grpc-web+proto") && !is_call("application/json"));
    }

    #[test]
    fn the_message_is_percent_encoded() {
        let mut trailers = Headers::default();
        set_status(
            &mut trailers,
            StatusCode::FORBIDDEN,
            "100% é\r\nx\n".as_bytes(),
        );
        assert_eq!(trailers.get_str("grpc-status"), Some("7"));
        assert_eq!(
            trailers.get_str("grpc-message"),
            Some("100%25 %C3%A9%0D%0Ax")
        );
    }
}
