//! Responds to the HTTP-01 or TLS-ALPN-01 challenge of the order in progress.
//!
//! The CA may send its request to any replica, so the replica that orders publishes the challenge
//! in the shared store. A replica reads the store only when such a request arrives, at a limited
//! rate.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use instant_acme::{ChallengeHandle, ChallengeType};
use rcgen::{CertificateParams, CustomExtension, KeyPair};
use serde::{Deserialize, Serialize};
use tagway_config::Config;
use tagway_discovery::{Record, SharedStore, Version};
use tagway_engine::tls::{ChallengeCert, now};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::StoreKeys;
use super::host::dns_names;

/// The least time between reads of the store, however many requests arrive.
const MIN_READ_INTERVAL: Duration = Duration::from_millis(250);
/// How long a request waits for the store before it is routed like any other.
const READ_TIMEOUT: Duration = Duration::from_secs(3);
/// How many seconds a TLS-ALPN-01 challenge is answered for, if its replica dies before it is done.
const TLS_ALPN_LIFETIME: i64 = 600;

/// The challenge's record in the shared store. Orders are placed one at a time, so each challenge
/// replaces the one before it.
#[derive(Serialize, Deserialize)]
pub(super) struct Challenge {
    pub host: String,
    pub token: String,
    /// The key authorization (RFC 8555, section 8.1).
    pub answer: String,
    /// `None` for an HTTP-01 challenge.
    #[serde(default)]
    tls_alpn: Option<TlsAlpn>,
}

#[derive(Serialize, Deserialize)]
struct TlsAlpn {
    /// The SHA-256 of the key authorization.
    digest: [u8; 32],
    expires: i64,
}

impl Record for Challenge {
    const FORMAT: u32 = 1;
}

impl Challenge {
    /// The answer to an HTTP-01 or TLS-ALPN-01 challenge.
    pub fn new(host: &str, offered: &ChallengeHandle<'_>) -> Self {
        let answer = offered.key_authorization();
        let tls_alpn = (offered.r#type == ChallengeType::TlsAlpn01).then(|| {
            let mut digest = [0; 32];
            digest.copy_from_slice(answer.digest().as_ref());
            let expires = now() + TLS_ALPN_LIFETIME;
            TlsAlpn { digest, expires }
        });
        Self {
            host: host.to_owned(),
            token: offered.token.clone(),
            answer: answer.as_str().to_owned(),
            tls_alpn,
        }
    }

    /// Ends a certificate's TLS-ALPN-01 challenge. Its handshake carries no token, so while it stands it takes
    /// the challenges of an instance's own ACME client too.
    pub async fn withdraw(store: &SharedStore, keys: &StoreKeys, certificate_name: &str) {
        if let Ok(Some((challenge, version))) = store.get::<Self>(&keys.challenge()).await
            && challenge.tls_alpn.is_some()
            && dns_names(certificate_name).any(|name| name == challenge.host)
            && let Err(cause) = store.delete(&keys.challenge(), version).await
        {
            tracing::warn!("a TLS-ALPN-01 challenge stands until it expires: {cause}");
        }
    }

    /// Makes the certificate that answers a TLS-ALPN-01 challenge (RFC 8737, section 3).
    fn certificate(&self) -> anyhow::Result<Option<ChallengeCert>> {
        let Some(tls_alpn) = self.tls_alpn.as_ref().filter(|it| now() < it.expires) else {
            return Ok(None);
        };
        let mut params = CertificateParams::new([self.host.clone()])?;
        params.custom_extensions = vec![CustomExtension::new_acme_identifier(&tls_alpn.digest)];
        let key = KeyPair::generate()?;
        let certificate = params.self_signed(&key)?;
        ChallengeCert::new(certificate.der().to_vec(), key.serialize_der()).map(Some)
    }

    pub async fn publish(&self, store: &SharedStore, keys: &StoreKeys) -> anyhow::Result<()> {
        let old = store.get::<Self>(&keys.challenge()).await?;
        let version = old.map_or(Version::ABSENT, |(_, version)| version);
        let written = store.put(&keys.challenge(), self, version).await?;
        ensure!(written.is_some(), "another replica is ordering too");
        Ok(())
    }
}

/// The result of one read of the store.
#[derive(Default)]
struct StoreRead {
    began: Option<Instant>,
    /// The challenge in progress at each CA.
    challenges: Vec<Challenge>,
    /// The certificate of each TLS-ALPN-01 challenge, by its host.
    certificates: BTreeMap<String, ChallengeCert>,
}

impl StoreRead {
    fn new(began: Option<Instant>, challenges: Vec<Challenge>) -> Self {
        let mut certificates = BTreeMap::new();
        for challenge in &challenges {
            match challenge.certificate() {
                Ok(made) => certificates.extend(made.map(|it| (challenge.host.clone(), it))),
                Err(cause) => tracing::warn!("a TLS-ALPN-01 challenge is not answered: {cause:#}"),
            }
        }
        Self {
            began,
            challenges,
            certificates,
        }
    }

    fn find(&self, host: &str, token: &str) -> Option<&Challenge> {
        let mut challenges = self.challenges.iter();
        challenges.find(|challenge| challenge.host == host && challenge.token == token)
    }
}

/// The key of each CA's challenge.
fn challenge_keys(config: &Config) -> BTreeSet<String> {
    let authorities = config.acme.iter().flat_map(|acme| acme.authorities());
    authorities
        .map(|it| StoreKeys::of(it).challenge())
        .collect()
}

/// Looks up challenges for the engine.
#[derive(Default)]
pub struct Challenges {
    read_requested: Notify,
    last_read: watch::Sender<StoreRead>,
}

impl Challenges {
    /// Returns the response to a challenge. If the challenge is unknown, this waits for a read of
    /// the store that began after the call.
    pub async fn key_authorization(&self, host: &str, token: &str) -> Option<String> {
        let arrived = Some(Instant::now());
        self.read_requested.notify_one();
        let mut reads = self.last_read.subscribe();
        let conclusive =
            reads.wait_for(|read| read.began >= arrived || read.find(host, token).is_some());
        let read = timeout(READ_TIMEOUT, conclusive).await.ok()?.ok()?;
        read.find(host, token)
            .map(|challenge| challenge.answer.clone())
    }

    /// Returns the certificate for the host's TLS-ALPN-01 challenge. A handshake has no token to tell
    /// an old challenge by, so this always waits for a read of the store that began after the call.
    pub async fn certificate(&self, host: &str) -> Option<ChallengeCert> {
        let arrived = Some(Instant::now());
        self.read_requested.notify_one();
        let mut reads = self.last_read.subscribe();
        let fresh = reads.wait_for(|read| read.began >= arrived);
        let read = timeout(READ_TIMEOUT, fresh).await.ok()?.ok()?;
        read.certificates.get(host).cloned()
    }

    /// Reads the store when a request needs it. A single read serves all the requests that wait.
    pub async fn read_on_demand(
        self: Arc<Self>,
        store: SharedStore,
        config: watch::Receiver<Arc<Config>>,
    ) {
        loop {
            self.read_requested.notified().await;
            let began = Some(Instant::now());
            let keys = challenge_keys(&config.borrow());
            let mut challenges = Vec::new();
            for key in keys {
                if let Ok(Some((challenge, _))) = store.get::<Challenge>(&key).await {
                    challenges.push(challenge);
                }
            }
            self.last_read
                .send_replace(StoreRead::new(began, challenges));
            sleep(MIN_READ_INTERVAL).await;
        }
    }
}
