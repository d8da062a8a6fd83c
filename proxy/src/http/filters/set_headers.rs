//! Sets and removes request and response headers.

use pingora_core::Result;
use pingora_http::{RequestHeader, ResponseHeader};
use tagway_config::HeaderEdits;

use super::{Exchange, Filter};

pub struct SetHeaders {
    pub request: HeaderEdits,
    pub response: HeaderEdits,
}

pub fn edit_request(request: &mut RequestHeader, edits: &HeaderEdits) -> Result<()> {
    for (name, value) in &edits.0 {
        // CGI-style servers read `x_user` as `x-user`, so the client must not get to send that either.
        let spelling = name.as_str().replace('_', "-");
        let sent = request
            .headers
            .keys()
            .filter(|sent| sent.as_str().replace('_', "-") == spelling);
        for sent in sent.cloned().collect::<Vec<_>>() {
            request.remove_header(&sent);
        }
        if let Some(value) = value {
            request.insert_header(name, value)?;
        }
    }
    Ok(())
}

impl Filter for SetHeaders {
    fn on_forward(&self, request: &mut RequestHeader) -> Result<()> {
        edit_request(request, &self.request)
    }

    fn on_response(
        &self,
        _: &RequestHeader,
        _: &Exchange,
        response: &mut ResponseHeader,
    ) -> Result<()> {
        for (name, value) in &self.response.0 {
            match value {
                Some(value) => response.insert_header(name, value)?,
                None => drop(response.remove_header(name)),
            }
        }
        Ok(())
    }
}
