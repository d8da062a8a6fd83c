//! Sends one active health check (`tagway.check`) to an instance.
//!
//! The control plane schedules the checks. A probe connects with the same protocol and TLS settings
//! as the instance's requests.

use std::time::Instant;

use anyhow::ensure;
use bytes::Bytes;
use http::Method;
use tagway_config::{Check, Config, Forwarding, Probe, Protocol};
use tagway_wire::{Frame, Headers, RequestHead, name};

use super::{ConnectParams, Connector, Endpoint, Upstream};
use crate::tls::UpstreamTls;
use crate::transport::ByteQueue;

/// The path of gRPC's health check. Over HTTP/2 this path is called as gRPC, and any other is
/// fetched with GET.
pub const GRPC_HEALTH: &str = "/grpc.health.v1.Health/Check";
/// A framed request that names no service, and so asks about the whole server.
const WHOLE_SERVER: &[u8] = b"\0\0\0\0\0";
/// A framed response whose one field is `status: SERVING`.
const SERVING: &[u8] = b"\0\0\0\0\x02\x08\x01";

/// Runs one check on a new connection. Only the connect has a timeout here; the caller limits the
/// rest.
pub async fn probe(
    instance: &Endpoint,
    check: &Check,
    forwarding: &Forwarding,
    config: &Config,
    tls: &UpstreamTls,
) -> anyhow::Result<()> {
    let (endpoint, probe) = (instance.for_probe(), &check.probe);
    let params = ConnectParams {
        endpoint: &endpoint,
        protocol: if *probe == Probe::Tcp {
            Protocol::Tcp
        } else {
            forwarding.protocol
        },
        forwarding,
        config,
        tls,
        owner: None,
        opened_after: None,
        now: Instant::now(),
    };
    let upstream = Connector::for_probe(check.timeout).connect(&params).await?;
    match probe {
        Probe::Tcp => Ok(()),
        Probe::Http(path) => probe_http(upstream, instance, forwarding, path).await,
    }
}

async fn probe_http(
    mut upstream: Upstream,
    instance: &Endpoint,
    forwarding: &Forwarding,
    path: &str,
) -> anyhow::Result<()> {
    let mut headers = Headers::default();
    match &forwarding.host {
        Some(host) => headers.append(name::HOST, host),
        None => headers.append(name::HOST, instance.addresses.preferred().to_string()),
    }
    headers.append("User-Agent", "tagway-check");
    headers.append(name::ACCEPT, "*/*");
    let (mut method, mut body) = (Method::GET, ByteQueue::default());
    let is_call = forwarding.protocol.is_http2() && path == GRPC_HEALTH;
    if is_call {
        method = Method::POST;
        headers.append(name::CONTENT_TYPE, "application/grpc");
        headers.append(name::TE, "trailers");
        body.push(Bytes::from_static(WHOLE_SERVER));
    }
    let request = RequestHead::new(method, path.as_bytes(), headers)?;
    let status = upstream.fetch(request, body).await?.status;
    ensure!(status.is_success(), "answered {status}");
    let mut message = Vec::new();
    while is_call
        && message.len() < SERVING.len()
        && let Frame::Data(piece) = upstream.next_frame().await?
    {
        message.extend(piece);
    }
    ensure!(!is_call || message == SERVING, "did not answer SERVING");
    Ok(())
}
