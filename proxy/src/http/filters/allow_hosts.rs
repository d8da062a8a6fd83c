//! Lets in requests for the listed hosts only.

use http::{HeaderName, StatusCode, header};

use super::{Filter, Next, Ruling, Turn};
use crate::http::reply::Refusal;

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
    fn on_request<'a>(&'a self, turn: Turn<'a>) -> Ruling<'a> {
        let request = turn.as_edited(turn.request().clone())?;
        let text = |name| request.headers.get(name)?.to_str().ok();
        let names = self.claims.iter().chain([&header::HOST]);
        match names.filter_map(text).find(|host| !host.is_empty()) {
            Some(host) if self.lists(host) => Ok(Next::Pass),
            _ => Err(Refusal::OTHER_HOST.with_status(self.refusal).into()),
        }
    }
}
