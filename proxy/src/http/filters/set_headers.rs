//! Sets and removes request and response headers.

use http::{HeaderName, HeaderValue};
use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};
use tagway_config::HeaderEdits;

use super::{Exchange, Filter};

pub struct SetHeaders {
    pub request: HeaderEdits,
    pub response: HeaderEdits,
}

/// With no values, removes the header.
pub fn replace(
    request: &mut RequestHeader,
    name: &HeaderName,
    values: &[HeaderValue],
) -> Result<()> {
    // CGI-style servers read `x_user` as `x-user`, so the client must not get to send that either.
    let is_alike =
        |sent: &&HeaderName| (sent.as_str().split(['-', '_'])).eq(name.as_str().split(['-', '_']));
    let sent: Vec<_> = request.headers.keys().filter(is_alike).cloned().collect();
    for sent in sent {
        request.remove_header(&sent);
    }
    (values.iter()).try_for_each(|value| request.append_header(name, value).map(drop))
}

impl Filter for SetHeaders {
    fn on_forward(&self, request: &mut RequestHeader) -> Result<()> {
        (self.request.0.iter())
            .try_for_each(|(name, value)| replace(request, name, value.as_slice()))
    }

    fn on_response(
        &self,
        _: &RequestHeader,
        _: &Exchange,
        response: &mut ResponseHeader,
    ) -> Result<()> {
        edit(response, &self.response)
    }
}

/// Edits responses to those who came by HTTPS.
pub struct HttpsHeaders(pub HeaderEdits);

impl Filter for HttpsHeaders {
    fn on_response(
        &self,
        _: &RequestHeader,
        exchange: &Exchange,
        response: &mut ResponseHeader,
    ) -> Result<()> {
        match exchange.by_https {
            true => edit(response, &self.0),
            false => Ok(()),
        }
    }
}

fn edit(response: &mut ResponseHeader, edits: &HeaderEdits) -> Result<()> {
    for (name, value) in &edits.0 {
        match value {
            Some(value) => response.insert_header(name, value)?,
            None => drop(response.remove_header(name)),
        }
    }
    Ok(())
}
