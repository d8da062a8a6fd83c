//! One attempt on the fast path: the request out, and the response back.

use bytes::Bytes;
use http::Version;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::http::authority::validate_request_authority;
use pingora_core::protocols::http::v1::client::HttpSession as Upstream;
use pingora_core::{Error, ErrorType, OkOrErr, Result};
use pingora_proxy::Session;

use super::PLAIN_HOP_BY_HOP;
use crate::http::cork::Cork;
use crate::http::{Exchange, Proxy};

/// Returns whether the instance took the whole request, without which its connection is spoilt.
pub async fn relay(
    proxy: &Proxy,
    session: &mut Session,
    exchange: &mut Exchange,
    upstream: &mut Upstream,
) -> Result<bool> {
    let mut request = Box::new(session.req_header().clone());
    request.set_version(Version::HTTP_11);
    for name in &PLAIN_HOP_BY_HOP {
        request.remove_header(name);
    }
    proxy.prepare_request(session, &mut request, exchange)?;
    validate_request_authority(&request).map_err(Error::into_in)?;
    (upstream.write_request_header(request).await).map_err(Error::into_up)?;
    // An instance that takes no body may have answered all the same.
    let is_sent = match session.get_retry_buffer() {
        Some(body) => upstream.write_body(&body).await.is_ok(),
        None => true,
    };

    hold(session, true);
    let relayed = relay_response(proxy, session, exchange, upstream).await;
    hold(session, false);
    relayed?;
    let limit = exchange.config.limits.write_timeout;
    let finished = pingora_timeout::timeout(limit, session.finish_body()).await;
    (finished.unwrap_or_else(|_| Err(Error::new(ErrorType::WriteTimedout))))
        .map_err(Error::into_down)?;
    Ok(is_sent && Cork::of(upstream.stream()).is_some_and(Cork::is_flushed))
}

/// While held, what has come of the response leaves only when we must wait for more.
fn hold(session: &Session, holding: bool) {
    if let Some(cork) = session.stream().and_then(Cork::of) {
        cork.hold(holding);
    }
}

async fn relay_response(
    proxy: &Proxy,
    session: &mut Session,
    exchange: &mut Exchange,
    upstream: &mut Upstream,
) -> Result<()> {
    let mut is_interim = true;
    while is_interim {
        while_client_stays(session, upstream.read_response()).await?;
        let ended = upstream.is_body_done();
        let head = (upstream.resp_header()).or_err(ErrorType::InternalError, "no head")?;
        let mut head = Box::new(head.clone());
        is_interim = head.status.is_informational();
        let is_framed = head.headers.contains_key(CONTENT_LENGTH)
            || head.headers.contains_key(TRANSFER_ENCODING);
        // A body that ends with the instance's connection need not end the client's.
        if !(is_framed || is_interim || ended) {
            head.insert_header(TRANSFER_ENCODING, "chunked")?;
        }
        proxy.prepare_response(session, &mut head, exchange)?;
        let written = match session.as_downstream_mut() {
            ServerSession::H2(client) => client.write_response_header(head, ended),
            client => client.write_response_header(head).await,
        };
        written.map_err(Error::into_down)?;
    }
    while let Some(piece) = while_client_stays(session, upstream.read_body_ref()).await? {
        let written = match session.as_downstream_mut() {
            // An empty chunk would end the body.
            _ if piece.is_empty() => Ok(()),
            ServerSession::H1(client) => client.write_body(piece).await.map(drop),
            client => {
                let piece = Bytes::copy_from_slice(piece);
                (client.write_response_body(piece, upstream.is_body_done())).await
            }
        };
        written.map_err(Error::into_down)?;
    }
    Ok(())
}

async fn while_client_stays<T>(
    session: &mut Session,
    from_instance: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        read = from_instance => read.map_err(Error::into_up),
        Err(error) = session.read_body_or_idle(true) => Err(error.into_down()),
    }
}
