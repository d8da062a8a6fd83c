//! Lets in requests for the listed hosts only.

use async_trait::async_trait;
use http::{HeaderName, StatusCode, header};
use pingora_proxy::Session;

use super::{Chain, Exchange, Filter, Proxy, Reply};
use crate::http::reply::Refusal;

pub struct AllowHosts {
    pub hosts: Vec<String>,
    /// Headers that name the host in place of `Host`.
    pub claims: Vec<HeaderName>,
    pub refusal: StatusCode,
}

#[async_trait]
impl Filter for AllowHosts {
    async fn on_request(
        &self,
        proxy: &Proxy,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<(), Reply> {
        let request = Chain::as_edited(proxy, exchange, session.req_header().clone())?;
        let host = (self.claims.iter().chain([&header::HOST])).find_map(|name| {
            request
                .headers
                .get(name)?
                .to_str()
                .ok()
                .filter(|host| !host.is_empty())
        });
        match host {
            Some(host)
                if self
                    .hosts
                    .iter()
                    .any(|ours| ours.eq_ignore_ascii_case(host)) =>
            {
                Ok(())
            }
            _ => Err(Refusal::OTHER_HOST.with_status(self.refusal).into()),
        }
    }
}
