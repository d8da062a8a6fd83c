//! Converts heads to and from the types of the `http` crate, which the `h2` crate uses.
//!
//! The conversions also reconcile the two versions: `:authority` and `Host`, split cookies, and the
//! headers that HTTP/2 forbids.

use bytes::Bytes;
use http::uri::{PathAndQuery, Scheme};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, Uri, Version};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use crate::name::{self, Id, Name, is_token};
use crate::{BodyLength, Error, Headers, MAX_HEADERS, RequestHead, ResponseHead};

/// The bytes that the `http` crate does not take in a path or a query, besides bytes outside ASCII.
const NOT_IN_A_URI: &AsciiSet = &CONTROLS.add(b'"').add(b'#').add(b'<').add(b'>').add(b'`');
/// The bytes that each header adds to the size of a header list (RFC 9113, section 6.5.2).
const FIELD_OVERHEAD: usize = 32;

/// Converts a received request head. `max_size` is counted as HTTP/2 counts a header list.
pub fn request_head(request: http::request::Parts, max_size: usize) -> Result<RequestHead, Error> {
    let authority = request.uri.authority().map(|it| it.as_str());
    let target = request.uri.path_and_query().map(|it| it.as_str());
    let target = target.or(authority).unwrap_or_default();
    let mut headers = Headers::with_capacity(512, request.headers.len());
    if let Some(authority) = authority {
        // Refuse a `Host` that differs from `:authority`, because servers disagree on which one
        // counts (RFC 9113, section 8.3.1).
        let mut hosts = request.headers.get_all(http::header::HOST).iter();
        if hosts.any(|host| !host.as_bytes().eq_ignore_ascii_case(authority.as_bytes())) {
            return Err(Error::Host);
        }
        headers.append(name::HOST, authority);
    }
    for (name, value) in &request.headers {
        if authority.is_none() || name != http::header::HOST {
            append_checked(&mut headers, name, value)?;
        }
    }
    join_cookies(&mut headers);
    if headers.len() > MAX_HEADERS {
        return Err(Error::TooManyHeaders);
    }
    let size_of = |(name, value): (Name<'_>, &[u8])| name.text.len() + value.len() + FIELD_OVERHEAD;
    if target.len() + headers.iter().map(size_of).sum::<usize>() > max_size {
        return Err(Error::HeadTooLarge);
    }
    let mut head = RequestHead::new(request.method, target.as_bytes(), headers)?;
    head.version = Version::HTTP_2;
    Ok(head)
}

pub fn response_head(response: &http::response::Parts) -> Result<ResponseHead, Error> {
    Ok(ResponseHead {
        version: Version::HTTP_2,
        headers: from_header_map(&response.headers)?,
        ..ResponseHead::new(response.status)
    })
}

/// The length of the body after an HTTP/2 head. `ended` means that the stream ended with the head.
pub fn body_length(headers: &Headers, ended: bool) -> Result<BodyLength, Error> {
    Ok(match headers.content_length()? {
        _ if ended => BodyLength::Empty,
        // HTTP/1 can carry the announced trailers only after a body of no stated length.
        Some(length) if !headers.contains(name::TRAILER) => BodyLength::Known(length),
        _ => BodyLength::Unknown,
    })
}

/// Converts a request for sending. `Host` becomes `:authority`, and must not be empty.
pub fn to_request(mut head: RequestHead, scheme: Scheme) -> Result<Request<()>, Error> {
    let target = head.target();
    let unescaped = PathAndQuery::try_from(&*target).ok();
    // The `http` crate would silently drop all that follows a `#`.
    let target = match unescaped.filter(|it| it.as_str().len() == target.len()) {
        Some(target) => target,
        None => {
            let escaped = percent_encode(&target, NOT_IN_A_URI).to_string();
            PathAndQuery::try_from(escaped).map_err(|_| Error::Target)?
        }
    };
    let uri = Uri::builder().scheme(scheme).authority(head.host());
    let uri = uri
        .path_and_query(target)
        .build()
        .map_err(|_| Error::Host)?;
    head.headers.remove(name::HOST);
    let mut request = Request::new(());
    *request.method_mut() = head.method;
    *request.uri_mut() = uri;
    *request.version_mut() = Version::HTTP_2;
    *request.headers_mut() = to_header_map(head.headers)?;
    Ok(request)
}

pub fn to_response(mut head: ResponseHead) -> Result<Response<()>, Error> {
    if !head.may_state_length() {
        head.headers.remove(name::CONTENT_LENGTH);
    }
    let mut response = Response::new(());
    *response.status_mut() = head.status;
    *response.headers_mut() = to_header_map(head.headers)?;
    Ok(response)
}

pub fn from_header_map(map: &HeaderMap) -> Result<Headers, Error> {
    if map.len() > MAX_HEADERS {
        return Err(Error::TooManyHeaders);
    }
    let mut headers = Headers::with_capacity(256, map.len());
    for (name, value) in map {
        append_checked(&mut headers, name, value)?;
    }
    Ok(headers)
}

/// Converts headers for sending. Leaves out those that HTTP/2 forbids (RFC 9113, section 8.2.2),
/// and states the length once.
pub fn to_header_map(headers: Headers) -> Result<HeaderMap, Error> {
    let mut map = HeaderMap::try_with_capacity(headers.len()).map_err(|_| Error::TooManyHeaders)?;
    if let Ok(Some(length)) = headers.content_length() {
        map.insert(http::header::CONTENT_LENGTH, length.into());
    }
    let text = Bytes::from(headers.text);
    for field in headers.fields {
        let name = match field.id {
            Id::CONTENT_LENGTH => continue,
            id if is_forbidden(id) => continue,
            Id::X_REQUEST_ID => const { HeaderName::from_static("x-request-id") },
            _ => HeaderName::from_bytes(&text[field.name.range()]).map_err(|_| Error::Header)?,
        };
        let value = HeaderValue::from_maybe_shared(text.slice(field.value.range()));
        let mut value = value.map_err(|_| Error::Header)?;
        // Keep request IDs out of HPACK's table. They never repeat, and would evict useful headers.
        value.set_sensitive(field.id == Id::X_REQUEST_ID);
        map.try_append(name, value)
            .map_err(|_| Error::TooManyHeaders)?;
    }
    Ok(map)
}

/// Whether a header concerns an HTTP/1 connection, which the later versions forbid.
pub(crate) fn is_forbidden(id: Id) -> bool {
    matches!(
        id,
        Id::CONNECTION
            | Id::KEEP_ALIVE
            | Id::PROXY_CONNECTION
            | Id::TRANSFER_ENCODING
            | Id::UPGRADE
    )
}

/// Appends a header if its name is a token. The `http` crate accepts a few names in HTTP/2 that
/// HTTP/1 does not allow.
fn append_checked(
    headers: &mut Headers,
    name: &HeaderName,
    value: &HeaderValue,
) -> Result<(), Error> {
    let name = Name::from(name);
    if !name.is_well_known() && !is_token(name.text) {
        return Err(Error::Header);
    }
    headers.append(name, value);
    Ok(())
}

/// Joins all `Cookie` headers into one. HTTP/2 lets clients split the header, and HTTP/1 does not
/// (RFC 9113, section 8.2.3).
fn join_cookies(headers: &mut Headers) {
    if headers.get_all(name::COOKIE).nth(1).is_some() {
        let crumbs: Vec<_> = headers.get_all(name::COOKIE).collect();
        let joined = crumbs.join(&b"; "[..]);
        headers.set(name::COOKIE, joined);
    }
}

#[cfg(test)]
mod tests {
    use http::Method;

    use super::*;

    fn received(headers: &[(&str, &str)]) -> Result<RequestHead, Error> {
        let mut request = Request::get("https://a.test/p?q");
        for (name, value) in headers {
            request = request.header(HeaderName::from_lowercase(name.as_bytes()).unwrap(), *value);
        }
        request_head(request.body(()).unwrap().into_parts().0, 200)
    }

    #[test]
    fn the_authority_is_the_one_host_and_cookies_are_joined() {
        let head = received(&[("cookie", "a=1"), ("host", "A.test"), ("cookie", "b=2")]).unwrap();
        let expected = Headers::from_iter([("host", "a.test"), ("cookie", "a=1; b=2")]);
        assert_eq!((&head.headers, &*head.target()), (&expected, &b"/p?q"[..]));
        assert_eq!(received(&[("host", "b.test")]), Err(Error::Host));
        assert_eq!(
            received(&[("a", &"x".repeat(200))]),
            Err(Error::HeadTooLarge)
        );
    }

    #[test]
    fn a_target_is_escaped_only_if_the_library_cannot_carry_it() {
        for (sent, carried) in [
            (&b"/a?b={c}|"[..], "/a?b={c}|"),
            (b"/a?b=\"c\"\xe7", "/a?b=%22c%22%E7"),
            (b"/a?b#c", "/a?b%23c"),
        ] {
            let head = RequestHead::new(Method::GET, sent, Headers::from_iter([("Host", "h")]));
            let request = to_request(head.unwrap(), Scheme::HTTP).unwrap();
            assert_eq!(request.uri().to_string(), format!("http://h{carried}"));
        }
    }
}
