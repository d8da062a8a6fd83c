//! Places one order for one certificate (RFC 8555, section 7.4).
//!
//! The order publishes a challenge for each name, waits for the CA to validate them, and fetches
//! the certificate. It runs in a task of its own, since DNS may take minutes.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use instant_acme::{
    AuthorizationStatus, ChallengeType, Identifier, Order, OrderStatus, RetryPolicy,
};
use tagway_config::{AcmeChallenge, AcmeSettings};
use tagway_discovery::SharedStore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::challenge::Challenge;
use super::dns::DnsChallenges;
use super::host::{PemPair, dns_names};
use super::locks::OrderLocks;
use super::plan::Validation;
use super::{StoreKeys, authority, renewal_info};

const POLLING_TIMEOUT: Duration = Duration::from_secs(60);
const POLLING: RetryPolicy = RetryPolicy::new().backoff(1.5).timeout(POLLING_TIMEOUT);
const AUTHORIZATION_POLLING_INTERVAL: Duration = Duration::from_millis(500);

/// The error of an order that was told to stop.
#[derive(Debug, thiserror::Error)]
#[error("its replica stopped")]
pub struct Stopped;

/// All that an order needs to know.
pub struct OrderRequest {
    pub store: SharedStore,
    /// The settings of the account.
    pub settings: AcmeSettings,
    /// The certificate's name: see [`dns_names`].
    pub name: String,
    pub validation: Validation,
    /// The ID of the certificate that the order replaces.
    pub replaces: Option<String>,
}

/// A challenge that the CA has yet to validate.
struct Pending {
    /// The host or wildcard.
    name: String,
    kind: ChallengeType,
    /// What the listeners answer with. DNS-01 uses `dns_value` instead.
    answer: Challenge,
    dns_value: String,
}

impl OrderRequest {
    /// Returns a new certificate with its key. `stop` and the loss of a lock end the order only
    /// until its names are validated, and its DNS records are removed in every case.
    pub async fn place(
        &self,
        locks: &OrderLocks,
        stop: &CancellationToken,
    ) -> anyhow::Result<PemPair> {
        let journal =
            StoreKeys::of(&self.settings).dns_journal(self.validation.resolver.as_deref());
        let dns = self.validation.dns.as_deref();
        let mut dns = dns.map(|settings| DnsChallenges::new(settings, &self.store, journal));
        let validated = tokio::select! {
            validated = self.validate(locks, dns.as_mut()) => validated,
            () = locks.lost() => Err(anyhow!("the lock was lost")),
            () = stop.cancelled() => Err(Stopped.into()),
        };
        if self.validation.challenge == AcmeChallenge::TlsAlpn01 {
            Challenge::withdraw(&self.store, &StoreKeys::of(&self.settings), &self.name).await;
        }
        if let Some(dns) = dns {
            dns.clean_up().await;
        }
        let mut order = validated?;
        let key = order.finalize().await?;
        let chain = order.poll_certificate(&POLLING).await?;
        Ok(PemPair { chain, key })
    }

    /// Creates the order, and returns it once the CA has validated all its names.
    async fn validate(
        &self,
        locks: &OrderLocks,
        dns: Option<&mut DnsChallenges<'_>>,
    ) -> anyhow::Result<Order> {
        let account = authority::open_account(&self.store, &self.settings).await?;
        let names = Vec::from_iter(dns_names(&self.name).map(|it| Identifier::Dns(it.to_owned())));
        let replaces = self.replaces.as_deref();
        let mut order = renewal_info::new_order(&account, &names, replaces).await?;
        let pending = self.pending_challenges(&mut order).await?;
        let (by_dns, by_listener): (Vec<_>, Vec<_>) = pending
            .into_iter()
            .partition(|it| it.kind == ChallengeType::Dns01);

        let keys = StoreKeys::of(&self.settings);
        // The store holds one challenge for the listeners, so each must be decided before the next.
        for (index, challenge) in by_listener.iter().enumerate() {
            challenge.answer.publish(&self.store, &keys).await?;
            set_ready(&mut order, challenge).await?;
            if index + 1 < by_listener.len() || !by_dns.is_empty() {
                wait_until_valid(&mut order, &challenge.name).await?;
            }
        }
        if !by_dns.is_empty() {
            locks.let_others_order().await;
            let records = Vec::from_iter(by_dns.iter().map(Pending::domain_and_value));
            let dns = dns.context("DNS-01 needs [acme.dns]")?;
            dns.publish(&records).await?;
            for challenge in &by_dns {
                set_ready(&mut order, challenge).await?;
            }
        }

        let status = order.poll_ready(&POLLING).await;
        if !matches!(status, Ok(OrderStatus::Ready)) {
            match validation_error(&mut order).await {
                Some(reason) => bail!("the CA could not validate it: {reason}"),
                None => bail!("the order is {:?}", status?),
            }
        }
        Ok(order)
    }

    /// Picks a challenge for each name that the CA has not validated before.
    async fn pending_challenges(&self, order: &mut Order) -> anyhow::Result<Vec<Pending>> {
        let mut pending = Vec::new();
        let mut authorizations = order.authorizations();
        while let Some(authorization) = authorizations.next().await {
            let mut authorization = authorization?;
            if authorization.status == AuthorizationStatus::Valid {
                continue;
            }
            let name = authorization.identifier().to_string().to_ascii_lowercase();
            if !dns_names(&self.name).any(|it| it == name) {
                bail!("the CA asks for proof of {name:?}, which was not ordered");
            }
            let chosen = self.validation.challenge_for(&name);
            let kind = match chosen {
                AcmeChallenge::Dns01 => ChallengeType::Dns01,
                AcmeChallenge::TlsAlpn01 => ChallengeType::TlsAlpn01,
                _ => ChallengeType::Http01,
            };
            let offered = authorization.challenge(kind.clone());
            let offered = offered
                .with_context(|| format!("the CA offers no {chosen} challenge for {name}"))?;
            pending.push(Pending {
                answer: Challenge::new(&name, &offered),
                dns_value: offered.key_authorization().dns_value(),
                name,
                kind,
            });
        }
        Ok(pending)
    }
}

impl Pending {
    /// A wildcard is proved at the domain that it stands under.
    fn domain_and_value(&self) -> (String, String) {
        let domain = self.name.trim_start_matches("*.");
        (domain.to_owned(), self.dns_value.clone())
    }
}

/// Asks the CA to validate one challenge.
async fn set_ready(order: &mut Order, pending: &Pending) -> anyhow::Result<()> {
    let mut authorizations = order.authorizations();
    while let Some(authorization) = authorizations.next().await {
        let mut authorization = authorization?;
        let name = authorization.identifier().to_string();
        if name.eq_ignore_ascii_case(&pending.name)
            && let Some(mut offered) = authorization.challenge(pending.kind.clone())
        {
            offered.set_ready().await?;
        }
    }
    Ok(())
}

async fn wait_until_valid(order: &mut Order, name: &str) -> anyhow::Result<()> {
    let status = timeout(POLLING_TIMEOUT, final_status(order, name)).await;
    let status = status.with_context(|| format!("the CA takes too long to validate {name}"))??;
    if status != AuthorizationStatus::Valid {
        let reason = validation_error(order).await;
        let reason = reason.unwrap_or_else(|| format!("its authorization is {status:?}"));
        bail!("the CA could not validate {name}: {reason}");
    }
    Ok(())
}

/// Polls the authorization for `name` for as long as it is pending.
async fn final_status(order: &mut Order, name: &str) -> anyhow::Result<AuthorizationStatus> {
    let mut authorizations = order.authorizations();
    while let Some(authorization) = authorizations.next().await {
        let mut authorization = authorization?;
        let identifier = authorization.identifier().to_string();
        if identifier.eq_ignore_ascii_case(name) {
            while authorization.status == AuthorizationStatus::Pending {
                sleep(AUTHORIZATION_POLLING_INTERVAL).await;
                authorization.refresh().await?;
            }
            return Ok(authorization.status);
        }
    }
    bail!("the order has no authorization for {name}")
}

/// Returns the CA's reason for failing a challenge, if it gave one.
async fn validation_error(order: &mut Order) -> Option<String> {
    let mut authorizations = order.authorizations();
    while let Some(authorization) = authorizations.next().await {
        let mut authorization = authorization.ok()?;
        let mut challenges = authorization.refresh().await.ok()?.challenges.iter();
        let reason = challenges.find_map(|challenge| challenge.error.as_ref()?.detail.clone());
        if reason.is_some() {
            return reason;
        }
    }
    None
}
