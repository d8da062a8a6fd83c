//! Places one order for one host (RFC 8555, section 7.4).
//!
//! The manager calls this with the lock held. The order publishes its challenge, waits for the CA
//! to validate it, and fetches the certificate.

use std::time::Duration;

use anyhow::{Context, bail};
use instant_acme::{
    AuthorizationStatus, ChallengeType, Identifier, NewOrder, Order, OrderStatus, RetryPolicy,
};
use tagway_config::AcmeSettings;
use tagway_discovery::SharedStore;

use super::challenge::Challenge;
use super::host::PemPair;
use super::{StoreKeys, authority};

const POLLING: RetryPolicy = RetryPolicy::new()
    .backoff(1.5)
    .timeout(Duration::from_secs(60));

/// Returns a new certificate for `host`, with its key. The caller must hold the lock.
pub async fn place(
    store: &SharedStore,
    settings: &AcmeSettings,
    host: &str,
) -> anyhow::Result<PemPair> {
    let account = authority::open_account(store, settings).await?;
    let names = [Identifier::Dns(host.to_owned())];
    let mut order = account.new_order(&NewOrder::new(&names)).await?;
    let mut authorizations = order.authorizations();
    while let Some(authorization) = authorizations.next().await {
        let mut authorization = authorization?;
        if authorization.status == AuthorizationStatus::Valid {
            continue;
        }
        let offered = authorization.challenge(ChallengeType::Http01);
        let mut offered = offered.context("the CA offers no HTTP-01 challenge")?;
        let challenge = Challenge {
            host: host.to_owned(),
            token: offered.token.clone(),
            answer: offered.key_authorization().as_str().to_owned(),
        };
        challenge.publish(store, &StoreKeys::of(settings)).await?;
        offered.set_ready().await?;
    }
    let status = order.poll_ready(&POLLING).await;
    if !matches!(status, Ok(OrderStatus::Ready)) {
        match validation_error(&mut order).await {
            Some(reason) => bail!("the CA could not validate it: {reason}"),
            None => bail!("the order is {:?}", status?),
        }
    }
    let key = order.finalize().await?;
    let chain = order.poll_certificate(&POLLING).await?;
    Ok(PemPair { chain, key })
}

/// Returns the CA's reason for failing the challenge, if it gave one.
async fn validation_error(order: &mut Order) -> Option<String> {
    let mut authorizations = order.authorizations();
    let mut authorization = authorizations.next().await?.ok()?;
    let challenges = &authorization.refresh().await.ok()?.challenges;
    challenges
        .iter()
        .find_map(|challenge| challenge.error.as_ref()?.detail.clone())
}
