//! Asks the CA when to renew each certificate (ARI, RFC 9773).
//!
//! The replica that holds the lock asks, and writes the [`Advice`] to the host's record. A failure
//! leaves the renewal time as it was.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use instant_acme::{
    Account, CertificateIdentifier, Error, Identifier, NewOrder, Order, RenewalInfo,
};
use serde::Deserialize;
use tagway_config::AcmeSettings;
use tagway_engine::tls::now;

use super::advice::Advice;
use super::cert_store::CertStore;
use super::client::{CaClient, Throttled, retry_after};
use super::format_time;
use super::host::Host;
use super::throttle::Throttle;

/// The most certificates to ask about in one round, so that orders get their turn.
const BATCH_SIZE: usize = 20;
/// No further request of a batch begins after this long, so a slow CA delays orders only by one answer.
const BATCH_TIME: Duration = Duration::from_secs(1);
/// The seconds until the next request if the CA names no time, or has nothing to say.
const DEFAULT_INTERVAL: i64 = 6 * 3600;
/// The bounds on the interval that the CA names.
const MIN_INTERVAL: u64 = 10;
const MAX_INTERVAL: u64 = 24 * 3600;
/// How long a CA that fails is not asked about any certificate. For the certificate that it failed
/// on, the time doubles with each failure.
const INITIAL_BACKOFF: i64 = 5 * 60;

/// Returns the next hosts among `wanted` that the CA is to be asked about.
pub fn next_to_ask<'a>(
    wanted: &'a BTreeSet<String>,
    certs: &CertStore,
    settings: &AcmeSettings,
) -> Vec<&'a String> {
    let now = now();
    if certs.throttle.is_paused(now) || now < certs.throttle.renewal_info_at {
        return Vec::new();
    }
    // A certificate that is due, or is being ordered, needs no advice. So none that has expired is asked about.
    let needs_advice = |host: &Host| {
        !host.is_due(settings.renew_before, now)
            && host.record.retry_at <= now
            && host.advice().is_none_or(|it| it.ask_at <= now)
    };
    let names = wanted.iter();
    let names = names.filter(|name| certs.host(name).is_some_and(needs_advice));
    names.take(BATCH_SIZE).collect()
}

/// Updates the advice on the next certificates among `wanted`. The caller must hold the lock. Only
/// errors of the store are returned.
pub async fn refresh(
    wanted: &BTreeSet<String>,
    certs: &mut CertStore,
    settings: &AcmeSettings,
) -> anyhow::Result<()> {
    // The last holder of the lock may have asked since the store was read.
    certs.pull().await?;
    let names = next_to_ask(wanted, certs, settings);
    if !names.is_empty() {
        ask_about_all(&names, certs, settings).await;
    }
    certs.push().await.map(drop)
}

async fn ask_about_all(names: &[&String], certs: &mut CertStore, settings: &AcmeSettings) {
    let (client, url) = match find_endpoint(settings).await {
        Ok(Some(found)) => found,
        Ok(None) => {
            certs.throttle.renewal_info_at = now() + DEFAULT_INTERVAL;
            return;
        }
        Err(cause) => {
            tracing::warn!("no renewal information, since the directory is unreadable: {cause:#}");
            // Orders need the directory too, so its `Retry-After` holds for them.
            let told = certs.throttle.note_failure(&cause, now());
            certs.throttle.renewal_info_at = told.unwrap_or(0).max(now() + INITIAL_BACKOFF);
            return;
        }
    };
    let began = Instant::now();
    for name in names {
        if now() < certs.throttle.renewal_info_at || began.elapsed() >= BATCH_TIME {
            return;
        }
        if let Some(mut host) = certs.host(name).cloned() {
            ask(&client, &url, &mut host, &mut certs.throttle).await;
            certs.set(host);
        }
    }
}

async fn ask(client: &CaClient, url: &str, host: &mut Host, throttle: &mut Throttle) {
    let Some(certificate) = host.certificate.clone() else {
        return;
    };
    if host.advice().is_none() {
        host.record.advice = Advice::new(&certificate.serial, 0, 0);
    }
    let (name, advice) = (host.record.name.as_str(), &mut host.record.advice);
    advice.ask_at = now() + DEFAULT_INTERVAL;
    let Some(id) = certificate.renewal_id() else {
        return;
    };
    match client.get(&format!("{url}/{id}")).await {
        Ok(response) if response.status().is_server_error() => {
            let cause = anyhow!("the CA answered {}", response.status());
            back_off(name, &cause, advice, throttle);
        }
        Ok(response) => {
            if let Err(cause) = take_in(name, &response, advice) {
                tracing::warn!(host = name, "no renewal information: {cause:#}");
            }
        }
        Err(cause) => back_off(name, &cause.into(), advice, throttle),
    }
}

/// Creates an order that names the certificate it replaces, which exempts it from a CA's rate
/// limits. A CA refuses the name if another account ordered that certificate, or another order has
/// replaced it, so the order is then sent without.
pub async fn new_order(
    account: &Account,
    names: &[Identifier],
    replaces: Option<&str>,
) -> Result<Order, Error> {
    if let Some(id) = replaces
        && let Some((authority, serial)) = id.split_once('.')
    {
        let replaces = CertificateIdentifier {
            authority_key_identifier: authority.into(),
            serial: serial.into(),
        };
        match account
            .new_order(&NewOrder::new(names).replaces(replaces))
            .await
        {
            Ok(order) => return Ok(order),
            Err(Error::Unsupported(_)) => {}
            // After a 429 or a 503 the client sends nothing more, and returns the same error again.
            Err(cause) => tracing::info!("the order that replaces {id} is refused: {cause}"),
        }
    }
    account.new_order(&NewOrder::new(names)).await
}

/// Returns a client and the URL of the CA's renewal information, if it offers any.
async fn find_endpoint(settings: &AcmeSettings) -> anyhow::Result<Option<(CaClient, String)>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Directory {
        renewal_info: Option<String>,
    }
    let client = CaClient::new(settings)?;
    let response = client.get(&settings.directory).await?;
    let status = response.status();
    ensure!(status.is_success(), "the CA answered {status}");
    let directory: Directory = serde_json::from_slice(response.body())?;
    let url = directory.renewal_info;
    Ok(url.map(|url| (client, url.trim_end_matches('/').to_owned())))
}

/// Reads the CA's answer into `advice`.
fn take_in(
    name: &str,
    response: &http::Response<Bytes>,
    advice: &mut Advice,
) -> anyhow::Result<()> {
    advice.failures = 0;
    if let Some(seconds) = retry_after(response.headers()) {
        advice.ask_at = now() + seconds.clamp(MIN_INTERVAL, MAX_INTERVAL).cast_signed() + 1;
    }
    let status = response.status();
    ensure!(status.is_success(), "the CA answered {status}");
    let info: RenewalInfo =
        serde_json::from_slice(response.body()).context("the CA's answer is malformed")?;
    let (start, end) = (info.suggested_window.start, info.suggested_window.end);
    ensure!(start < end, "the CA's window does not end after it starts");
    let (start, end) = (start.unix_timestamp(), end.unix_timestamp());
    let window = Some((start, end.max(start + 1)));
    if advice.window != window {
        advice.window = window;
        let (from, to) = (format_time(start), format_time(end));
        let explanation = info.explanation_url;
        tracing::info!(
            host = name,
            explanation,
            "the CA suggests a renewal from {from} to {to}"
        );
    }
    Ok(())
}

/// Handles a failure that may pass, and that other certificates would probably meet too.
fn back_off(name: &str, cause: &anyhow::Error, advice: &mut Advice, throttle: &mut Throttle) {
    tracing::warn!(host = name, "no renewal information: {cause:#}");
    let told = Throttled::behind(cause).and_then(|throttled| throttled.until);
    let backoff = (INITIAL_BACKOFF << advice.failures.min(16)).min(DEFAULT_INTERVAL);
    advice.failures = advice.failures.saturating_add(1);
    advice.ask_at = now() + backoff;
    throttle.renewal_info_at = told.unwrap_or(0).max(now() + INITIAL_BACKOFF);
}
