//! Decides where an HTTP/1 body ends, and whether the connection stays open after it.
//!
//! Both are decided once, from the head.

use http::{Method, Version};

use crate::{BodyLength, Error, Headers, RequestHead, ResponseHead, name};

/// How the end of a body is marked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    /// A message with no body has the length 0.
    Length(u64),
    Chunked,
    /// The body ends when the connection closes. Only a response can have this framing.
    UntilClose,
}

impl Framing {
    /// The framing of a request. Refuses anything that another parser might frame differently (RFC
    /// 9112, sections 6.1 and 6.3).
    pub fn of_request(request: &RequestHead) -> Result<Self, Error> {
        let headers = &request.headers;
        if !headers.contains(name::TRANSFER_ENCODING) {
            return Ok(Self::Length(headers.content_length()?.unwrap_or(0)));
        }
        if headers.contains(name::CONTENT_LENGTH) || request.version == Version::HTTP_10 {
            return Err(Error::AmbiguousFraming);
        }
        require_chunked(headers)
    }

    /// The framing of a response. Chunked coding overrides a length here, since no other parser
    /// lies between tagway and the instance.
    pub fn of_response(response: &ResponseHead, request_method: &Method) -> Result<Self, Error> {
        let headers = &response.headers;
        if !response.may_have_body(request_method) {
            return Ok(Self::Length(0));
        }
        if headers.contains(name::TRANSFER_ENCODING) {
            return require_chunked(headers);
        }
        Ok(headers
            .content_length()?
            .map_or(Self::UntilClose, Self::Length))
    }

    /// How to send a body to a peer that speaks `version`.
    pub fn for_sending(length: BodyLength, version: Version) -> Self {
        match length {
            BodyLength::Empty => Self::Length(0),
            BodyLength::Known(length) => Self::Length(length),
            BodyLength::Unknown if version == Version::HTTP_10 => Self::UntilClose,
            BodyLength::Unknown => Self::Chunked,
        }
    }

    pub fn body_length(self) -> BodyLength {
        match self {
            Self::Length(0) => BodyLength::Empty,
            Self::Length(length) => BodyLength::Known(length),
            Self::Chunked | Self::UntilClose => BodyLength::Unknown,
        }
    }
}

fn require_chunked(headers: &Headers) -> Result<Framing, Error> {
    let mut lines = headers.get_all(name::TRANSFER_ENCODING);
    match (lines.next(), lines.next()) {
        (Some(coding), None) if coding.eq_ignore_ascii_case(b"chunked") => Ok(Framing::Chunked),
        _ => Err(Error::UnknownCoding),
    }
}

/// Whether the connection can carry another message after this one (RFC 9112, section 9.3). It
/// cannot after ambiguous framing.
pub fn keeps_alive(version: Version, headers: &Headers) -> bool {
    let is_chunked = headers.contains(name::TRANSFER_ENCODING);
    if headers.lists(name::CONNECTION, "close") {
        false
    } else if version == Version::HTTP_10 {
        headers.lists(name::CONNECTION, "keep-alive") && !is_chunked
    } else {
        !(is_chunked && headers.contains(name::CONTENT_LENGTH))
    }
}
