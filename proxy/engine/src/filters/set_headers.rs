//! Filters that set and remove request and response headers.
//!
//! A request header is replaced in every spelling that a CGI-style server would treat as the same,
//! so a client cannot slip its own value past.

use http::HeaderName;
use tagway_config::HeaderEdits;
use tagway_wire::{Headers, Name, ResponseHead};

use super::{Filter, ForwardContext, ResponseContext};
use crate::reply::ProxyError;

pub struct SetHeaders {
    pub request: HeaderEdits,
    pub response: HeaderEdits,
}

/// Sets a request header, or removes it if `values` is empty. The client's own values are removed
/// in every spelling.
pub fn replace(headers: &mut Headers, name: &HeaderName, values: &[impl AsRef<[u8]>]) {
    let name = Name::from(name);
    headers.retain(|sent| !sent.is_cgi_alias_of(name));
    for value in values {
        headers.append(name, value);
    }
}

impl Filter for SetHeaders {
    fn on_forward(&self, context: &mut ForwardContext<'_>) -> Result<(), ProxyError> {
        for (name, value) in &self.request.0 {
            replace(&mut context.request.headers, name, value.as_slice());
        }
        Ok(())
    }

    fn on_request_trailers(&self, trailers: &mut Headers) {
        for (name, _) in &self.request.0 {
            trailers.retain(|sent| !sent.is_cgi_alias_of(name.into()));
        }
    }

    fn hide_from_client(&self, headers: &mut Headers) {
        for (name, _) in &self.response.0 {
            headers.remove(name);
        }
    }

    fn on_response(&self, _: &ResponseContext<'_>, response: &mut ResponseHead) {
        edit(response, &self.response);
    }
}

/// Edits the response only if the client used HTTPS.
pub struct HttpsHeaders(pub HeaderEdits);

impl Filter for HttpsHeaders {
    fn on_response(&self, context: &ResponseContext<'_>, response: &mut ResponseHead) {
        if context.client.is_https {
            edit(response, &self.0);
        }
    }
}

fn edit(response: &mut ResponseHead, edits: &HeaderEdits) {
    for (name, value) in &edits.0 {
        match value {
            Some(value) => response.headers.set(name, value),
            None => response.headers.remove(name),
        }
    }
}
