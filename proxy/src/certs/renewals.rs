//! Passes the requests of `tagway certs renew` to the issuers on every replica.
//!
//! All requests are in one record of the shared store. A request applies to a certificate by its
//! serial number, because clocks and backdated validity periods cannot tell a certificate from its
//! successor. Replicas share an ACME certificate, so the request carries its serial. Each replica
//! has its own from Vault's PKI, so it notes in its state folder which one it held when it first
//! met the request.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tagway_discovery::{Record, SharedStore, StoreError, Version};
use tagway_engine::tls::{Certificate, now};
use tokio::time::sleep;

use super::inventory::{CertSource, CertStatus, Inventory};

const FOLDER: &str = "renewals";
const REQUESTS_KEY: &str = "renewals/requests";
const HELD_KEY: &str = "renewals/held";
const READ_INTERVAL: Duration = Duration::from_secs(2);
/// The time until the next read, after one that failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(6);
/// How long a request stands, in seconds.
const REQUEST_LIFETIME: i64 = 7 * 24 * 3600;
/// With the longest host names, this many requests still fit in a Nomad Variable.
const MAX_REQUESTS: usize = 128;
const MAX_WRITE_ATTEMPTS: usize = 16;
/// A certificate that begins this many seconds after a request was issued after it.
const MAX_CLOCK_SKEW: i64 = 600;

/// A request to replace one certificate. The field names are the stored format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Request {
    /// When it was made. Each request for a name has a later time than the one before.
    at: i64,
    /// The certificate to replace, or `None` if there was none yet.
    serial: Option<String>,
    /// Whether each replica has a certificate of its own under this name.
    per_replica: bool,
}

/// The latest request for each certificate, by the certificate's name.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Requests(BTreeMap<String, Request>);

impl Record for Requests {
    const FORMAT: u32 = 1;
}

/// Why a request was not stored.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("the request cannot be stored: {0}")]
    Store(#[from] StoreError),
    #[error("{MAX_REQUESTS} renewals are pending, which is the limit: wait until some are done")]
    TooMany,
    #[error("other requests kept being stored first: try again")]
    Contended,
}

/// The renewal requests, as this replica last read them.
pub struct Renewals {
    store: SharedStore,
    state_folder: SharedStore,
    inventory: Arc<Inventory>,
    requests: Mutex<Requests>,
    /// The `per_replica` requests that this replica has met, each with the serial that it held then.
    held: Mutex<Requests>,
}

impl Renewals {
    pub fn new(store: SharedStore, state_folder: SharedStore, inventory: Arc<Inventory>) -> Self {
        Self {
            store,
            state_folder,
            inventory,
            requests: Mutex::default(),
            held: Mutex::default(),
        }
    }

    /// The list in which issuers report the outcome of a request.
    pub fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    /// The times of all requests. When they change, an issuer looks for what other replicas have done.
    pub fn request_times(&self) -> Vec<i64> {
        self.requests.lock().0.values().map(|it| it.at).collect()
    }

    /// The time of the request to replace this very certificate. It is `None` for its successor.
    ///
    /// The time is from another replica's clock, so compare it only with other requests: an issuer
    /// skips its backoff once for each.
    pub fn requested_at(&self, certificate: &Certificate) -> Option<i64> {
        let serial = Some(certificate.serial.as_str());
        self.pending(&certificate.name, serial, Some(certificate.begins))
    }

    /// As [`Self::requested_at`], for a name that has no certificate yet.
    pub fn requested_at_for_missing(&self, name: &str) -> Option<i64> {
        self.pending(name, None, None)
    }

    /// As [`Self::requested_at`], for an entry of the inventory.
    pub fn requested_at_for_status(&self, status: &CertStatus) -> Option<i64> {
        if !status.source.is_issuer() {
            return None;
        }
        self.pending(&status.name, status.serial.as_deref(), status.begins)
    }

    fn pending(&self, name: &str, serial: Option<&str>, begins: Option<i64>) -> Option<i64> {
        let request = self.requests.lock().0.get(name).cloned()?;
        if request.has_expired(now()) {
            return None;
        }
        if request.serial.as_deref() == serial && !request.per_replica {
            return Some(request.at);
        }
        let is_newer = begins > Some(request.at.saturating_add(MAX_CLOCK_SKEW));
        if !request.per_replica || is_newer {
            return None;
        }
        let mut held = self.held.lock();
        if held.0.get(name).is_none_or(|met| met.at != request.at) {
            let met = Request {
                serial: serial.map(str::to_owned),
                ..request
            };
            held.0.insert(name.to_owned(), met);
        }
        (held.0[name].serial.as_deref() == serial).then_some(request.at)
    }

    /// Asks every replica to replace this certificate. Returns the time of the request.
    pub async fn request(&self, status: &CertStatus) -> Result<i64, RequestError> {
        for _ in 0..MAX_WRITE_ATTEMPTS {
            let (mut requests, version) = read_to_replace(&self.store, REQUESTS_KEY).await?;
            let previous = requests.0.remove(&status.name);
            let at = now().max(previous.map_or(0, |it| it.at.saturating_add(1)));
            self.make_room(&mut requests)?;
            let request = Request {
                at,
                serial: status.serial.clone(),
                per_replica: status.source == CertSource::VaultPki,
            };
            requests.0.insert(status.name.clone(), request);
            let written = self.store.put(REQUESTS_KEY, &requests, version).await?;
            if written.is_some() {
                *self.requests.lock() = requests;
                return Ok(at);
            }
        }
        Err(RequestError::Contended)
    }

    /// Drops the expired requests and, if the record is full, the oldest one that is done.
    fn make_room(&self, requests: &mut Requests) -> Result<(), RequestError> {
        requests.0.retain(|_, request| !request.has_expired(now()));
        if requests.0.len() < MAX_REQUESTS {
            return Ok(());
        }
        self.requests.lock().clone_from(requests);
        let mut pending = self.inventory.list();
        pending.retain(|status| self.requested_at_for_status(status).is_some());
        let is_done = |name: &str| pending.iter().all(|status| status.name != name);
        let done = requests.0.iter().filter(|(name, _)| is_done(name));
        let oldest = done.min_by_key(|(_, request)| request.at);
        let oldest = oldest.ok_or(RequestError::TooMany)?.0.clone();
        requests.0.remove(&oldest);
        Ok(())
    }

    /// Reads the requests for ever, but only while a certificate could be renewed.
    pub async fn follow(self: Arc<Self>) {
        let mut saved = self.load_held().await;
        let mut is_failing = false;
        loop {
            if self.inventory.has_issuer() {
                let read = self.read().await;
                if let Err(cause) = &read
                    && !is_failing
                {
                    tracing::warn!("requests to renew certificates cannot be read: {cause}");
                }
                is_failing = read.is_err();
                self.save_held(&mut saved).await;
            }
            let interval = if is_failing {
                RETRY_INTERVAL
            } else {
                READ_INTERVAL
            };
            sleep(interval).await;
        }
    }

    async fn read(&self) -> Result<(), StoreError> {
        let before = self.requests.lock().clone();
        let stored = self.store.get::<Requests>(REQUESTS_KEY).await?;
        let mut requests = self.requests.lock();
        // A request that this replica made during the read may be missing from the result.
        if *requests == before {
            *requests = stored.map(|(stored, _)| stored).unwrap_or_default();
        }
        Ok(())
    }

    /// Without the saved serials, a restart costs at most one more certificate for each request.
    async fn load_held(&self) -> Requests {
        let saved = self.state_folder.get::<Requests>(HELD_KEY).await;
        let saved = saved.ok().flatten().map(|(saved, _)| saved);
        let saved = saved.unwrap_or_default();
        self.held.lock().clone_from(&saved);
        saved
    }

    async fn save_held(&self, saved: &mut Requests) {
        let held = {
            let mut held = self.held.lock();
            held.0.retain(|_, request| !request.has_expired(now()));
            held.clone()
        };
        if held == *saved {
            return;
        }
        let written = match read_to_replace(&self.state_folder, HELD_KEY).await {
            Ok((_, version)) => self.state_folder.put(HELD_KEY, &held, version).await,
            Err(cause) => Err(cause),
        };
        if let Err(cause) = written {
            tracing::warn!("a restart may renew a certificate once more: {cause}");
        }
        *saved = held;
    }
}

impl Request {
    fn has_expired(&self, now: i64) -> bool {
        self.at < now - REQUEST_LIFETIME
    }
}

/// Reads a record with its version. A damaged one counts as empty, so that a write repairs it.
async fn read_to_replace(
    store: &SharedStore,
    key: &str,
) -> Result<(Requests, Version), StoreError> {
    match store.get(key).await {
        Ok(stored) => Ok(stored.unwrap_or((Requests::default(), Version::ABSENT))),
        Err(StoreError::Damaged(_)) => {
            let version = store.list(FOLDER).await?.remove(key);
            Ok((Requests::default(), version.unwrap_or(Version::ABSENT)))
        }
        Err(cause) => Err(cause),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    /// A replica that has just started, with `state` as its state folder.
    async fn replica(shared: &Path, state: &Path) -> Renewals {
        let [store, state] = [shared, state].map(|it| SharedStore::local(Some(it), "secrets"));
        let renewals = Renewals::new(store, state, Arc::default());
        renewals.load_held().await;
        renewals.read().await.unwrap();
        renewals
    }

    fn status(source: CertSource, name: &str, serial: &str) -> CertStatus {
        CertStatus {
            serial: Some(serial.into()),
            begins: Some(now() - 30),
            ..CertStatus::missing(source, name.into(), Vec::new())
        }
    }

    #[tokio::test]
    async fn each_replica_replaces_its_own_certificate_once_also_across_a_restart() {
        let [shared, first, second] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let pki = |serial| status(CertSource::VaultPki, "vault-pki/shop.test", serial);
        let asked = replica(shared.path(), first.path()).await;
        let at = asked.request(&pki("0a")).await.unwrap();
        assert_eq!(asked.requested_at_for_status(&pki("0a")), Some(at));
        assert_eq!(asked.requested_at_for_status(&pki("0b")), None);

        let other = replica(shared.path(), second.path()).await;
        assert_eq!(other.requested_at_for_status(&pki("1a")), Some(at));
        other.save_held(&mut Requests::default()).await;
        let other = replica(shared.path(), second.path()).await;
        assert_eq!(other.requested_at_for_status(&pki("1b")), None);

        let again = asked.request(&pki("0b")).await.unwrap();
        other.read().await.unwrap();
        assert_ne!(again, at);
        assert_eq!(other.requested_at_for_status(&pki("1b")), Some(again));
    }

    #[tokio::test]
    async fn a_full_record_drops_only_a_request_that_is_done() {
        let folder = tempfile::tempdir().unwrap();
        let renewals = replica(folder.path(), folder.path()).await;
        let acme = |index: usize| status(CertSource::Acme, &format!("acme/{index}"), "0a");
        let mut all = Vec::from_iter((0..MAX_REQUESTS).map(acme));
        for status in &all {
            renewals.request(status).await.unwrap();
        }
        renewals.inventory.replace("acme", all.clone());
        let refused = renewals.request(&acme(MAX_REQUESTS)).await;
        assert!(matches!(refused, Err(RequestError::TooMany)));

        all[7].serial = Some("0b".into());
        renewals.inventory.replace("acme", all);
        renewals.request(&acme(MAX_REQUESTS)).await.unwrap();
        assert_eq!(renewals.request_times().len(), MAX_REQUESTS);
        assert_eq!(renewals.requested_at_for_status(&acme(7)), None);
    }
}
