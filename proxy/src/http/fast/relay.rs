//! One attempt on the fast path: the request out, and the response back.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use pingora_core::protocols::Stream;
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::http::authority::validate_request_authority;
use pingora_core::protocols::http::v1::client::HttpSession as Upstream;
use pingora_core::{Error, ErrorType, OkOrErr, Result};
use pingora_timeout::timeout;
use tokio::io::AsyncWriteExt;

use crate::http::cork::Cork;
use crate::http::draft::Draft;
use crate::http::{Exchange, Proxy};

/// Gives the connection back if it can carry another request.
pub async fn relay(
    proxy: &Proxy,
    session: &mut ServerSession,
    exchange: &mut Exchange,
    mut link: Stream,
    request: Vec<u8>,
    silence: Duration,
) -> Result<Option<Stream>> {
    let sending = async {
        link.write_all(&request).await?;
        link.flush().await
    };
    let Ok(sent) = timeout(silence, sending).await else {
        return Err(Error::new_up(ErrorType::WriteTimedout));
    };
    // An instance that took only a part may have answered all the same. If not, the read fails.
    let is_sent = sent.is_ok();
    drop(request);
    let mut upstream = Upstream::new(link);
    upstream.read_timeout = Some(silence);

    // What has come of the response leaves only when we must wait for more.
    cork(session).inspect(|cork| cork.hold(true));
    let relayed = relay_response(proxy, session, exchange, &mut upstream).await;
    cork(session).inspect(|cork| cork.hold(false));
    relayed?;
    if cork(session).is_some_and(Cork::has_gathered) {
        end_of_turn().await;
    }
    let finished = timeout(exchange.config.limits.write_timeout, session.finish_body()).await;
    (finished.unwrap_or_else(|_| Err(Error::new(ErrorType::WriteTimedout))))
        .map_err(Error::into_down)?;
    upstream.respect_keepalive();
    Ok(upstream.reuse().await.filter(|_| is_sent))
}

/// Waits until the other requests that are ready have come as far. Writes then follow one another,
/// so a peer is woken once for many, and neither the kernel's code nor ours evicts the other's.
pub async fn end_of_turn() {
    tokio::task::yield_now().await;
}

pub fn request_to_wire(
    proxy: &Proxy,
    session: &ServerSession,
    exchange: &Exchange,
) -> Result<Vec<u8>> {
    let mut request = Draft::of(session.req_header());
    proxy.prepare_request(session, &mut request, exchange)?;
    if request.is_edited() {
        validate_request_authority(request.head()).map_err(Error::into_in)?;
    }
    Ok(request.to_wire(&session.get_retry_buffer().unwrap_or_default()))
}

/// `None` for HTTP/2, whose cork belongs to the whole connection.
fn cork(session: &ServerSession) -> Option<&Cork> {
    session.stream().and_then(Cork::of)
}

async fn relay_response(
    proxy: &Proxy,
    session: &mut ServerSession,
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
        let written = match &mut *session {
            ServerSession::H2(client) => client.write_response_header(head, ended),
            client => client.write_response_header(head).await,
        };
        written.map_err(Error::into_down)?;
    }
    while let Some(piece) = while_client_stays(session, upstream.read_body_ref()).await? {
        let written = match &mut *session {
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
    session: &mut ServerSession,
    from_instance: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        read = from_instance => read.map_err(Error::into_up),
        Err(error) = session.read_body_or_idle(true) => Err(error.into_down()),
    }
}
