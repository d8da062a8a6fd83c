//! Converts heads to and from the types of the `http` crate, for HTTP/2 and HTTP/3.

use http::{HeaderMap, HeaderName, HeaderValue, Request};

use super::message::Head;

pub fn to_map(head: &Head) -> HeaderMap {
    let field = |(name, value): &(String, String)| -> (HeaderName, HeaderValue) {
        (name.parse().unwrap(), value.parse().unwrap())
    };
    head.fields.iter().map(field).collect()
}

pub fn to_head(start: &str, map: &HeaderMap) -> Head {
    let field = |(name, value): (&HeaderName, &HeaderValue)| {
        (name.to_string(), value.to_str().unwrap().to_owned())
    };
    Head {
        start: start.to_owned(),
        fields: map.iter().map(field).collect(),
    }
}

pub fn to_request(scheme: &str, head: &Head) -> Request<()> {
    let (method, target) = head.start.split_once(' ').unwrap();
    let uri = match method {
        "CONNECT" => target.to_owned(),
        _ => format!("{scheme}://{}{target}", head.get("host").unwrap()),
    };
    let mut request = Request::builder().method(method).uri(uri).body(()).unwrap();
    *request.headers_mut() = to_map(head);
    request.headers_mut().remove("host");
    request
}
