//! Sends one active health check (`tagway.check`, or Traefik's `healthcheck`) to an instance.
//!
//! The control plane schedules the checks. A probe connects with the same protocol and TLS settings
//! as the instance's requests.

use std::time::Instant;

use anyhow::{bail, ensure};
use bytes::Bytes;
use http::Method;
use tagway_config::{Address, Check, Config, Forwarding, HealthCheck, Probe, Protocol};
use tagway_wire::{Frame, Headers, RequestHead, ResponseHead, name};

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
const MAX_REDIRECTS: usize = 10;

/// Runs one check on a new connection. `options` are those of a Traefik service. Only the connect
/// has a timeout here; the caller limits the rest.
pub async fn probe(
    instance: &Endpoint,
    check: &Check,
    options: Option<&HealthCheck>,
    forwarding: &Forwarding,
    config: &Config,
    tls: &UpstreamTls,
) -> anyhow::Result<()> {
    let endpoint = match options.and_then(|it| it.port) {
        Some(port) => {
            let mut key = instance.key.clone();
            key.address = instance.addresses.preferred();
            key.address.set_port(port);
            Endpoint::new(key).for_probe()
        }
        None => instance.for_probe(),
    };
    let params = ConnectParams {
        endpoint: &endpoint,
        protocol: if check.probe == Probe::Tcp {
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
    let connector = Connector::for_probe(check.timeout);
    let Probe::Http(path) = &check.probe else {
        connector.connect(&params).await?;
        return Ok(());
    };
    let mut path = path.clone();
    for _ in 0..=MAX_REDIRECTS {
        let upstream = connector.connect(&params).await?;
        let response = fetch(upstream, &endpoint, forwarding, options, &path).await?;
        let status = response.status;
        if options.is_some_and(|it| it.follows_redirects)
            && let Some(next) = redirect_on_instance(&response)
        {
            path = next.to_owned();
            continue;
        }
        let passes = match options.map(|it| it.status) {
            Some(Some(expected)) => status == expected,
            Some(None) => status.is_success() || status.is_redirection(),
            None => status.is_success(),
        };
        ensure!(passes, "answered {status}");
        return Ok(());
    }
    bail!("redirected more than {MAX_REDIRECTS} times")
}

/// The path that a response redirects to. A probe never leaves its instance, so a full URL does not
/// count.
fn redirect_on_instance(response: &ResponseHead) -> Option<&str> {
    let location = response.headers.get_str("Location")?;
    let is_path = location.starts_with('/') && !location.starts_with("//");
    (response.status.is_redirection() && is_path).then_some(location)
}

/// Sends the probe's request. A gRPC call fails here unless its answer is `SERVING`.
async fn fetch(
    mut upstream: Upstream,
    instance: &Endpoint,
    forwarding: &Forwarding,
    options: Option<&HealthCheck>,
    path: &str,
) -> anyhow::Result<ResponseHead> {
    let mut headers = Headers::default();
    match &forwarding.host {
        Some(host) => headers.append(name::HOST, host),
        None if options.is_some() => {
            let address = Address::new(&instance.key.host, instance.key.address.port());
            headers.append(name::HOST, address.to_string());
        }
        None => headers.append(name::HOST, instance.addresses.preferred().to_string()),
    }
    headers.append("User-Agent", "tagway-check");
    headers.append(name::ACCEPT, "*/*");
    for (name, value) in options.into_iter().flat_map(|it| &it.headers) {
        headers.set(name, value);
    }
    let mut method = options.map_or(Method::GET, |it| it.method.clone());
    let mut body = ByteQueue::default();
    let is_call = forwarding.protocol.is_http2() && path == GRPC_HEALTH;
    if is_call {
        method = Method::POST;
        headers.append(name::CONTENT_TYPE, "application/grpc");
        headers.append(name::TE, "trailers");
        body.push(Bytes::from_static(WHOLE_SERVER));
    }
    let request = RequestHead::new(method, path.as_bytes(), headers)?;
    let response = upstream.fetch(request, body).await?;
    if is_call && response.status.is_success() {
        let mut message = Vec::new();
        while message.len() < SERVING.len()
            && let Frame::Data(piece) = upstream.next_frame().await?
        {
            message.extend(piece);
        }
        ensure!(message == SERVING, "did not answer SERVING");
    }
    Ok(response)
}
