//! The parts of a message, which are the same for every HTTP version: a head, and then body frames.
//!
//! A request's path and query are private, so that every edit goes through a setter that escapes
//! them.

use std::borrow::Cow;

use bytes::Bytes;
use http::{Method, StatusCode, Version};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode, percent_encode_byte};

use crate::{Error, Headers, name};

/// The bytes that would end a path early.
const PATH_DELIMITERS: &AsciiSet = &CONTROLS.add(b' ').add(b'?').add(b'#');
const QUERY_DELIMITERS: &AsciiSet = &CONTROLS.add(b' ');

/// A request line with its headers. Whatever form the target came in, it is stored in origin form,
/// with the authority in `Host`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RequestHead {
    pub method: Method,
    /// The version that the client spoke.
    pub version: Version,
    pub headers: Headers,
    path: String,
    query: Option<Vec<u8>>,
}

/// A status line with its headers.
#[derive(Debug, Clone, PartialEq)]
pub struct ResponseHead {
    pub status: StatusCode,
    /// The version that the instance spoke.
    pub version: Version,
    pub headers: Headers,
    /// The reason phrase, if it is not the status's usual one.
    pub(crate) reason: Option<Box<[u8]>>,
}

/// The length of a body, as its head states it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BodyLength {
    /// The message ends with its head.
    Empty,
    Known(u64),
    Unknown,
}

/// A piece of a body. `End` comes once, and last.
#[derive(Debug, Clone, PartialEq)]
pub enum Frame {
    /// Body data, which is never empty.
    Data(Bytes),
    End {
        trailers: Option<Box<Headers>>,
    },
}

impl Frame {
    pub const END: Self = Self::End { trailers: None };
}

impl RequestHead {
    /// Builds a head from a `target` in any of the forms of RFC 9112, section 3.2.
    pub fn new(method: Method, target: &[u8], headers: Headers) -> Result<Self, Error> {
        if target.iter().any(|byte| *byte <= b' ' || *byte == 0x7f) {
            return Err(Error::Target);
        }
        let mut head = Self {
            method,
            headers,
            ..Self::default()
        };
        if target.starts_with(b"/") {
            head.set_origin_form(target);
        } else if head.method == Method::CONNECT || target == b"*" {
            head.path = path_to_text(target);
        } else {
            let (authority, rest) = split_absolute_form(target).ok_or(Error::Target)?;
            if head.headers.get_all(name::HOST).count() > 1 {
                return Err(Error::Host);
            }
            // The target's authority overrules the header (RFC 9112, section 3.2.2).
            head.headers.set(name::HOST, authority);
            head.set_origin_form(rest);
        }
        Ok(head)
    }

    /// The path. It starts with a slash, except for the target `*` and the target of a CONNECT.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The query as it arrived, without the `?`. It may not be valid UTF-8.
    pub fn query(&self) -> Option<&[u8]> {
        self.query.as_deref()
    }

    /// The path and the query.
    pub fn target(&self) -> Cow<'_, [u8]> {
        match &self.query {
            Some(query) => Cow::Owned([self.path.as_bytes(), b"?", query].concat()),
            None => Cow::Borrowed(self.path.as_bytes()),
        }
    }

    /// `path` followed by this request's query, as text for a URL.
    pub fn with_query(&self, path: &str) -> String {
        match &self.query {
            Some(query) => format!("{path}?{}", path_to_text(query)),
            None => path.to_owned(),
        }
    }

    /// The `Host` header with its port, or the empty string if there is none.
    pub fn host(&self) -> &str {
        self.headers.get_str(name::HOST).unwrap_or_default()
    }

    /// Whether the request came as one stream among others on its connection, as in HTTP/2 and 3.
    pub fn is_multiplexed(&self) -> bool {
        matches!(self.version, Version::HTTP_2 | Version::HTTP_3)
    }

    /// Sets the path, and escapes any character that would end it early.
    pub fn set_path(&mut self, path: &str) {
        self.path = escape_ascii(path, PATH_DELIMITERS);
        if !self.path.starts_with('/') {
            self.path.insert(0, '/');
        }
    }

    /// Sets the query, and escapes any character that would end it early.
    pub fn set_query(&mut self, query: &str) {
        self.query = Some(escape_ascii(query, QUERY_DELIMITERS).into_bytes());
    }

    /// Splits `target` into path and query. A fragment after the path is dropped: a server would
    /// ignore it, so routing must too.
    fn set_origin_form(&mut self, target: &[u8]) {
        let end = memchr::memchr2(b'?', b'#', target).unwrap_or(target.len());
        let (path, rest) = target.split_at(end);
        self.path = path_to_text(if path.is_empty() { b"/" } else { path });
        self.query = rest.strip_prefix(b"?").map(<[u8]>::to_vec);
    }
}

impl ResponseHead {
    pub fn new(status: StatusCode) -> Self {
        Self {
            status,
            version: Version::HTTP_11,
            headers: Headers::default(),
            reason: None,
        }
    }

    /// Whether another head follows this one.
    pub fn is_interim(&self) -> bool {
        self.status.is_informational() && self.status != StatusCode::SWITCHING_PROTOCOLS
    }

    /// Whether a body may follow, whatever the headers say (RFC 9112, section 6.3).
    pub fn may_have_body(&self, request_method: &Method) -> bool {
        request_method != Method::HEAD && !matches!(self.status.as_u16(), 100..200 | 204 | 304)
    }

    /// Whether the head may have `Content-Length`. A response to HEAD, or a 304, may state the
    /// length of the body that it leaves out. A 1xx or a 204 may not (RFC 9110, section 8.6), and
    /// HTTP/2 clients refuse one that does.
    pub fn may_state_length(&self) -> bool {
        !self.status.is_informational() && self.status != StatusCode::NO_CONTENT
    }

    /// The type of the body, without its parameters.
    pub fn media_type(&self) -> &[u8] {
        let line = self.headers.get(name::CONTENT_TYPE).unwrap_or_default();
        let end = memchr::memchr(b';', line).unwrap_or(line.len());
        line[..end].trim_ascii()
    }
}

/// The authority of an `http` or `https` URL, and all that follows it.
fn split_absolute_form(target: &[u8]) -> Option<(&[u8], &[u8])> {
    let (scheme, rest) = target.split_at(memchr::memchr(b':', target)?);
    if !scheme.eq_ignore_ascii_case(b"http") && !scheme.eq_ignore_ascii_case(b"https") {
        return None;
    }
    let rest = rest.strip_prefix(b"://")?;
    let end = memchr::memchr3(b'/', b'?', b'#', rest).unwrap_or(rest.len());
    (end > 0).then(|| rest.split_at(end))
}

/// Converts a path to text for routes to match, by escaping bytes that are not UTF-8. Servers
/// decode the escapes to the same bytes.
fn path_to_text(path: &[u8]) -> String {
    let mut text = String::with_capacity(path.len());
    for chunk in path.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().copied().map(percent_encode_byte));
    }
    text
}

/// Escapes the characters in `set`, and leaves those outside ASCII as they are.
fn escape_ascii(text: &str, set: &'static AsciiSet) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_ascii() {
            escaped.extend(percent_encode(&[character as u8], set));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(target: &[u8]) -> Result<(String, Vec<u8>), Error> {
        let headers = Headers::from_iter([(name::HOST, "header")]);
        let head = RequestHead::new(Method::GET, target, headers)?;
        Ok((head.host().to_owned(), head.target().into_owned()))
    }

    #[test]
    fn every_form_of_target_becomes_a_host_and_an_origin_form() {
        for (sent, host, target) in [
            (
                &b"/a?b={\"c\"}>\xe7#d"[..],
                "header",
                &b"/a?b={\"c\"}>\xe7#d"[..],
            ),
            (b"/a?", "header", b"/a?"),
            (b"/a#b?c", "header", b"/a"),
            (b"/\xc3\xa9\xe7", "header", b"/\xc3\xa9%E7"),
            (b"HTTP://a.test:81/b?c", "a.test:81", b"/b?c"),
            (b"https://a.test?c", "a.test", b"/?c"),
        ] {
            assert_eq!(read(sent), Ok((host.into(), target.into())));
        }
        for bad in [
            "",
            "info/x",
            "?a",
            "ftp://a/",
            "http:/a",
            "http:///a",
            "/a b",
            "/a\r",
        ] {
            assert_eq!(read(bad.as_bytes()), Err(Error::Target), "{bad:?}");
        }
    }

    #[test]
    fn an_edit_cannot_end_the_target() {
        let mut head = RequestHead::default();
        head.set_path("é a?#\r\n");
        head.set_query("b c?\n");
        assert_eq!(&*head.target(), "/é%20a%3F%23%0D%0A?b%20c?%0A".as_bytes());
    }
}
