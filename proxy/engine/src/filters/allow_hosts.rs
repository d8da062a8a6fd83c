//! A guard that admits requests for the listed hosts only.
//!
//! It checks the request as earlier filters have edited it.

use http::{HeaderName, StatusCode, header};

use super::{Filter, FilterContext, FilterResult, Next};
use crate::reply::ProxyError;

pub struct AllowHosts {
    pub hosts: Vec<String>,
    /// Headers that name the host in place of `Host`.
    pub claims: Vec<HeaderName>,
    pub refusal: StatusCode,
}

impl AllowHosts {
    fn lists(&self, host: &str) -> bool {
        self.hosts.iter().any(|it| it.eq_ignore_ascii_case(host))
    }
}

impl Filter for AllowHosts {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        let request = context.edited_request()?;
        let text = |name| request.headers.get_str(name);
        let names = self.claims.iter().chain([&header::HOST]);
        match names.filter_map(text).find(|host| !host.is_empty()) {
            Some(host) if self.lists(host) => Ok(Next::Pass),
            _ => Err(ProxyError::HOST_NOT_ALLOWED
                .with_status(self.refusal)
                .into()),
        }
    }
}
