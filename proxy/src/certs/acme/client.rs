//! The HTTPS client for the CA. Every request passes through it, so it is where `Retry-After` is read.
//!
//! It sits out a short wait itself. A longer one ends the order with a [`Throttled`], which
//! `throttle.rs` stores for all replicas.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::body::{Body, to_bytes};
use bytes::{Bytes, BytesMut};
use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, Method, Response, StatusCode};
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient, OrderStatus, Problem};
use parking_lot::Mutex;
use serde::Deserialize;
use tagway_config::AcmeSettings;
use tagway_engine::tls::now;
use tokio::time::{Instant, sleep, sleep_until};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE_LEN: usize = 1 << 20;
/// The cap on `Retry-After`, in seconds. A week is the period of Let's Encrypt's longest limits.
const MAX_RETRY_AFTER: u64 = 7 * 24 * 3600;
/// A request that is refused for at most this many seconds is sent again, so that the order survives.
const MAX_RESEND_WAIT: u64 = 10;
const MAX_RESENDS: usize = 2;
/// The most seconds to wait before polling an order that the CA is processing.
const MAX_POLL_WAIT: u64 = 60;

/// A 429 or a 503 from the CA.
#[derive(Debug, Clone, thiserror::Error)]
#[error("the CA answered {status}{explanation}")]
pub struct Throttled {
    status: StatusCode,
    /// The `Retry-After` and the CA's reason, as far as it gave them.
    explanation: String,
    /// The Unix time at which the `Retry-After` ends.
    pub until: Option<i64>,
    /// Whether an order for any other host would be refused too.
    pub affects_all: bool,
}

impl Throttled {
    /// Finds the refusal that caused `failure`, if one did.
    pub fn behind(failure: &anyhow::Error) -> Option<&Self> {
        match failure.downcast_ref()? {
            Error::Other(cause) => cause.downcast_ref(),
            _ => None,
        }
    }

    fn new(method: &Method, response: &Response<Bytes>) -> Self {
        let (status, wait) = (response.status(), retry_after(response.headers()));
        let told = wait.map(|seconds| format!(" with Retry-After of {seconds} s"));
        let problem = serde_json::from_slice::<Problem>(response.body()).ok();
        let detail = problem.and_then(|it| Some(format!(": {:.500}", it.detail.or(it.r#type)?)));
        Self {
            status,
            explanation: [told, detail].into_iter().flatten().collect(),
            until: wait.map(end_of_wait),
            // Every order needs the directory and a nonce, which are all that it does not POST for.
            affects_all: status == StatusCode::SERVICE_UNAVAILABLE || method != Method::POST,
        }
    }
}

/// Returns the Unix time after a wait. It is rounded up, since `now` rounds down.
pub fn end_of_wait(seconds: u64) -> i64 {
    now() + seconds.min(MAX_RETRY_AFTER).cast_signed() + 1
}

/// Reads `Retry-After` as a number of seconds, up to the cap (RFC 9110, section 10.2.3).
pub fn retry_after(headers: &HeaderMap) -> Option<u64> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some(text.parse().unwrap_or(u64::MAX).min(MAX_RETRY_AFTER));
    }
    // A date is measured against the CA's own clock, which may differ from this one.
    let sent = headers.get(DATE).and_then(|date| date.to_str().ok());
    let sent = sent.and_then(|date| httpdate::parse_http_date(date).ok());
    let end = httpdate::parse_http_date(text).ok()?;
    let wait = end.duration_since(sent.unwrap_or_else(SystemTime::now));
    Some(wait.unwrap_or_default().as_secs().min(MAX_RETRY_AFTER))
}

/// The client for one order, or for one batch of renewal information. It replaces the ACME
/// library's, which has no timeout and takes only one private root certificate.
#[derive(Clone)]
pub struct CaClient {
    http: reqwest::Client,
    state: Arc<Mutex<State>>,
}

/// What the CA's last responses mean for the next request.
#[derive(Clone, Default)]
struct State {
    /// Once the CA has refused a request, no other is sent.
    throttled: Option<Throttled>,
    next_poll: Option<Instant>,
}

impl CaClient {
    pub fn new(settings: &AcmeSettings) -> reqwest::Result<Self> {
        let mut builder = reqwest::Client::builder()
            .https_only(true)
            .user_agent(concat!("tagway/", env!("CARGO_PKG_VERSION")))
            .timeout(REQUEST_TIMEOUT);
        if let Some(ca) = &settings.ca {
            let roots = ca
                .der()
                .iter()
                .map(|der| reqwest::Certificate::from_der(der));
            builder = builder.tls_certs_only(roots.collect::<Result<Vec<_>, _>>()?);
        }
        Ok(Self {
            http: builder.build()?,
            state: Arc::default(),
        })
    }

    pub async fn get(&self, url: &str) -> Result<Response<Bytes>, Error> {
        self.send(http::Request::get(url).body(Bytes::new())?).await
    }

    async fn send(&self, request: http::Request<Bytes>) -> Result<Response<Bytes>, Error> {
        let state = self.state.lock().clone();
        if let Some(throttled) = state.throttled {
            return Err(other(throttled));
        }
        if let Some(next_poll) = state.next_poll {
            sleep_until(next_poll).await;
        }
        let mut resends = 0;
        loop {
            let response = self.send_once(request.clone()).await?;
            let wait = retry_after(response.headers());
            if !matches!(response.status().as_u16(), 429 | 503) {
                // The library ignores the `Retry-After` of the response to `finalize`.
                let wait = wait.filter(|_| is_processing(response.body()));
                let wait = wait.map(|seconds| Duration::from_secs(seconds.min(MAX_POLL_WAIT)));
                self.state.lock().next_poll = wait.map(|wait| Instant::now() + wait);
                return Ok(response);
            }
            let throttled = Throttled::new(request.method(), &response);
            match wait {
                // If the nonce is spent, the CA says so and the library signs the request again.
                Some(seconds) if seconds <= MAX_RESEND_WAIT && resends < MAX_RESENDS => {
                    tracing::info!("the request is sent again, since {throttled}");
                    sleep(Duration::from_secs(seconds.max(1))).await;
                    resends += 1;
                }
                _ => {
                    self.state.lock().throttled = Some(throttled.clone());
                    return Err(other(throttled));
                }
            }
        }
    }

    async fn send_once(&self, request: http::Request<Bytes>) -> Result<Response<Bytes>, Error> {
        let request = request.try_into().map_err(other)?;
        let mut received = self.http.execute(request).await.map_err(other)?;
        let mut body = BytesMut::new();
        while let Some(chunk) = received.chunk().await.map_err(other)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_RESPONSE_LEN {
                let cause = "the CA's response is larger than the limit of 1 MiB";
                return Err(Error::Other(cause.into()));
            }
        }
        let mut response = Response::from(received).map(|_| body.freeze());
        // The library adds this value to the clock, and would panic on an absurd one.
        match retry_after(response.headers()) {
            Some(seconds) => response.headers_mut().insert(RETRY_AFTER, seconds.into()),
            None => response.headers_mut().remove(RETRY_AFTER),
        };
        Ok(response)
    }
}

impl HttpClient for CaClient {
    fn request(
        &self,
        request: http::Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let client = self.clone();
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let body = to_bytes(Body::new(body), usize::MAX).await;
            let request = http::Request::from_parts(head, body.map_err(other)?);
            let (parts, body) = client.send(request).await?.into_parts();
            let body = Box::new(body);
            Ok(BytesResponse { parts, body })
        })
    }
}

fn is_processing(body: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Resource {
        status: OrderStatus,
    }
    serde_json::from_slice::<Resource>(body).is_ok_and(|it| it.status == OrderStatus::Processing)
}

fn other(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Other(Box::new(cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_read_in_both_forms_and_capped() {
        for (text, expected) in [
            (" 12120 ", Some(12_120)),
            ("0", Some(0)),
            ("99999999999999999999999", Some(MAX_RETRY_AFTER)),
            ("Sun, 06 Nov 1994 09:00:00 GMT", Some(3600)),
            ("Sunday, 06-Nov-94 08:01:00 GMT", Some(60)),
            ("Sun Nov  6 07:00:00 1994", Some(0)),
            ("Fri, 31 Dec 9999 23:59:59 GMT", Some(MAX_RETRY_AFTER)),
            ("-5", None),
            ("soon", None),
            ("", None),
        ] {
            let headers = HeaderMap::from_iter([
                (DATE, "Sun, 06 Nov 1994 08:00:00 GMT".parse().unwrap()),
                (RETRY_AFTER, text.parse().unwrap()),
            ]);
            assert_eq!(retry_after(&headers), expected, "{text}");
        }
    }
}
