//! One `tagway.check` of an instance that speaks TLS or HTTP/2, on the terms that its requests get.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST, TE, USER_AGENT};
use http::{Method, Uri};
use pingora_core::connectors::http::Connector;
use pingora_core::protocols::http::client::HttpSession;
use pingora_http::RequestHeader;
use tagway_config::{Config, Forwarding};

use super::Credentials;
use super::peer::peer_of;
use crate::upstream::EndpointKey;

/// The method of gRPC's health protocol, which is called where any other path is fetched.
pub const GRPC_HEALTH: &str = "/grpc.health.v1.Health/Check";
/// A framed request that names no service, and so asks about the whole server.
const WHOLE_SERVER: &[u8] = b"\0\0\0\0\0";
/// A framed reply whose one field is `status: SERVING`.
const SERVING: &[u8] = b"\0\0\0\0\x02\x08\x01";

#[derive(Default)]
pub struct RouteProber {
    /// Made when first needed, since it reads the system's roots.
    connector: OnceLock<Connector>,
    credentials: Credentials,
}

impl RouteProber {
    /// Uses a new connection each time, and has no deadline.
    pub async fn probe(
        &self,
        instance: &EndpointKey,
        forwarding: &Forwarding,
        path: &str,
        config: &Arc<Config>,
    ) -> anyhow::Result<()> {
        let mut peer = peer_of(instance, forwarding);
        self.credentials.apply(config, &mut peer);
        let connector = self.connector.get_or_init(|| Connector::new(None));
        let (mut session, _) = connector.get_http_session(&peer).await?;

        let is_call = forwarding.protocol.is_http2() && path == GRPC_HEALTH;
        let request = Box::new(request(instance, forwarding, path, is_call)?);
        match &mut session {
            HttpSession::H2(stream) => stream.write_request_header(request, !is_call)?,
            other => other.write_request_header(request).await?,
        }
        if is_call {
            (session.write_request_body(Bytes::from_static(WHOLE_SERVER), true)).await?;
        }
        // Without Pingora's text, which quotes a reply that it cannot parse.
        let read = session.read_response_header().await;
        read.map_err(|error| anyhow::anyhow!("no usable answer: {}", error.etype.as_str()))?;
        let status = session.response_header().context("no answer")?.status;
        ensure!(status.is_success(), "answered {status}");
        let mut message = Vec::new();
        while is_call
            && message.len() < SERVING.len()
            && let Some(piece) = session.read_response_body().await?
        {
            message.extend(piece);
        }
        ensure!(!is_call || message == SERVING, "did not answer SERVING");
        Ok(())
    }
}

fn request(
    instance: &EndpointKey,
    forwarding: &Forwarding,
    path: &str,
    is_call: bool,
) -> anyhow::Result<RequestHeader> {
    let method = if is_call { Method::POST } else { Method::GET };
    let mut request = RequestHeader::build(method, b"/", None)?;
    let address = instance.address.to_string();
    let host = (forwarding.host.as_ref()).map_or(address.as_bytes(), |host| host.as_bytes());
    let mut uri = Uri::builder().path_and_query(path);
    if forwarding.protocol.is_http2() {
        let scheme = if forwarding.protocol.is_tls() {
            "https"
        } else {
            "http"
        };
        uri = uri.scheme(scheme).authority(host);
    } else {
        request.insert_header(HOST, host)?;
    }
    request.set_uri(uri.build()?);
    request.insert_header(USER_AGENT, "tagway-check")?;
    if is_call {
        request.insert_header(CONTENT_TYPE, "application/grpc")?;
        request.insert_header(TE, "trailers")?;
    }
    Ok(request)
}
