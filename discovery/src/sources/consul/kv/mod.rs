//! Traffic policy in Consul's KV store, at `<prefix><service>/<key>`.
//!
//! This file has the reads that the other parts share. [`follow`] watches the keys, [`cache`]
//! keeps the policy in force, [`write`] changes it with check-and-set, and [`fabio`] follows
//! Fabio's route commands.

mod cache;
mod fabio;
mod follow;
mod write;

use std::collections::BTreeSet;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use serde_json::json;
use tagway_config::{Policy, Problem};
use tokio::time::Instant;

pub(super) use fabio::CommandLink;
pub(super) use follow::PolicyLink;
pub(super) use write::is_lost_race;

use super::client::Client;
use super::cursor::Cursor;
use crate::api::backoff::TokenBucket;
use crate::api::{ApiError, or_default};
use crate::feed::{Feed, ProblemReporter, SavedCatalog};
use crate::model::{PolicyScope, PolicyVersions, STORED_KEYS};
use crate::store::shared::StoreError;

/// The most operations that Consul takes in a transaction.
const TRANSACTION_LIMIT: usize = 64;
/// The `Flags` of a key that Consul once lost. A replica that has been away since then still holds
/// the lost value, and cannot tell a deletion from the loss. So tagway never deletes such a key,
/// but clears it with an empty value.
const ONCE_LOST_FLAG: u64 = 0x7461_6777;

/// The KV folder that holds policy.
pub(super) struct KvStore {
    client: Arc<Client>,
    /// Empty, or ends with a slash.
    prefix: String,
    problems: ProblemReporter,
    cache: Mutex<cache::PolicyCache>,
    /// When the token was last seen to have the right to read the folder, while that was empty.
    right_shown: Mutex<Option<Instant>>,
}

/// How far the reading of policy has got.
#[derive(Debug, Clone, Default)]
pub(super) struct PolicyProgress {
    /// The number of the last request whose policy is published, or was denied.
    pub answered: Option<u64>,
    pub failure: Option<String>,
}

/// Why a listing lacks a key, as a read of that key alone tells.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum KeyAbsence {
    /// The token may not read it.
    Denied,
    /// There is no such key. Consul then gives the index of the whole store, which falls only if
    /// Consul goes back in time. A folder's index is no such sign: it also falls when Consul clears
    /// away the tombstone of a deleted key, after about 15 minutes.
    Missing { store_index: u64 },
    /// The key exists: it has been written again since the listing, or the token has regained
    /// the right to read it.
    Present,
}

impl KeyAbsence {
    /// Whether the key cannot have been deleted: that would have raised the store's index above
    /// `written_at`, the index at which the key was known to exist.
    fn is_unexplained(self, written_at: u64) -> bool {
        matches!(self, Self::Missing { store_index } if store_index <= written_at)
    }
}

/// A key as Consul sends it. The value is in base64.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct KvPair {
    key: String,
    value: Option<String>,
    #[serde(default)]
    flags: u64,
    create_index: u64,
    modify_index: u64,
}

/// A policy key as it is stored.
#[derive(Debug, Clone)]
struct StoredKey {
    /// In lower case, unlike the `path`.
    service: String,
    name: &'static str,
    path: String,
    value: String,
    /// Whether the key has [`ONCE_LOST_FLAG`].
    was_lost: bool,
    created: u64,
    modified: u64,
}

#[derive(Default, Deserialize)]
struct TransactionResponse {
    #[serde(rename = "Results", default, deserialize_with = "or_default")]
    results: Vec<OperationResult>,
}

#[derive(Deserialize)]
struct OperationResult {
    #[serde(rename = "KV")]
    pair: KvPair,
}

/// A prefix as typed, made empty or to end with a slash.
pub(super) fn folder(prefix: &str) -> String {
    match prefix.trim().trim_matches('/') {
        "" => String::new(),
        folder => format!("{folder}/"),
    }
}

impl KvStore {
    pub fn new(client: Arc<Client>, prefix: String, feed: Feed, saved: &SavedCatalog) -> Self {
        Self {
            client,
            problems: feed.problem_reporter(),
            cache: Mutex::new(cache::PolicyCache::new(feed, &prefix, saved)),
            right_shown: Mutex::default(),
            prefix,
        }
    }

    /// Whether there is no prefix, so that policy lies among the keys of everything else that uses
    /// Consul.
    fn is_shared(&self) -> bool {
        self.prefix.is_empty()
    }

    fn url(&self, path: &str, query: &[(&str, &str)]) -> Url {
        let mut url = self.client.url(["kv"].into_iter().chain(path.split('/')));
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        url
    }

    /// Lists the folders under the prefix, with no values. Any write below them wakes it.
    fn folders_url(&self) -> Url {
        self.url(&self.prefix, &[("keys", ""), ("separator", "/")])
    }

    /// Follows `url`, which reads the keys that begin with `path`.
    fn cursor(&self, subject: &'static str, url: Url, path: &str) -> Cursor {
        // No such key exists, so the response is empty, but it has the whole store's index.
        let probe = self.url(&format!("{path}tagway-index-probe"), &[]);
        Cursor::new(
            subject,
            url,
            TokenBucket::new(follow::READ_INTERVAL, follow::READ_BURST),
        )
        .with_probe(probe)
    }

    /// The keys that begin with `path`, when they next change.
    async fn next_pairs(&self, cursor: &mut Cursor, path: &str) -> Result<Vec<KvPair>, ApiError> {
        match cursor.next(&self.client, follow::WATCH_WAIT).await {
            // With `acl.enable_key_list_policy`, a watch needs the right to list, but a transaction
            // needs only the right to read. The cursor's pause after each failure paces the polls.
            Err(error) if error.has_status(StatusCode::FORBIDDEN) => {
                let pairs = self.read_trees(vec![path.to_owned()]).await?;
                self.set_unlisted(path, true);
                Ok(pairs)
            }
            listed => {
                self.set_unlisted(path, false);
                listed
            }
        }
    }

    /// Lists or withdraws the problem that the token may not list `path`.
    fn set_unlisted(&self, path: &str, is_unlisted: bool) {
        let problem = is_unlisted.then(|| {
            let message = format!(
                "the keys under {path:?} cannot be watched, so they are polled each second: the \
                 token lacks key_prefix {path:?} {{ policy = \"list\" }}"
            );
            Problem::new("policy-denied", message)
        });
        self.problems.set(&format!("consul/list/{path}"), problem);
    }

    /// The keys that begin with any of `starts`, read in one transaction.
    async fn read_trees(&self, starts: Vec<String>) -> Result<Vec<KvPair>, ApiError> {
        // Unlike `get`, `get-tree` does not fail the transaction when there is no such key.
        let get = |start: String| json!({"Verb": "get-tree", "Key": start});
        let operations = starts.into_iter().map(get).collect();
        let outcome: TransactionResponse = self.client.transact(operations).await?.json()?;
        Ok(outcome.results.into_iter().map(|it| it.pair).collect())
    }

    /// The policy keys among `pairs`, oldest first: of two spellings of a key, the later one
    /// counts.
    fn policy_in(&self, pairs: impl IntoIterator<Item = KvPair>) -> Vec<StoredKey> {
        let parse = |pair: KvPair| {
            let (service, name) = pair.key.strip_prefix(&self.prefix)?.split_once('/')?;
            let value = BASE64_STANDARD
                .decode(pair.value.unwrap_or_default())
                .ok()?;
            Some(StoredKey {
                service: service.to_lowercase(),
                name: STORED_KEYS
                    .into_iter()
                    .find(|key| key.eq_ignore_ascii_case(name))?,
                value: String::from_utf8_lossy(&value).into_owned(),
                was_lost: pair.flags == ONCE_LOST_FLAG,
                created: pair.create_index,
                modified: pair.modify_index,
                path: pair.key,
            })
        };
        let mut stored: Vec<_> = pairs.into_iter().filter_map(parse).collect();
        stored.sort_by_key(|key| key.modified);
        stored
    }

    /// Reads the policy of `services`. All keys of one service are read in one transaction.
    async fn read(&self, services: &BTreeSet<String>) -> Result<Vec<StoredKey>, ApiError> {
        let folders: Vec<String> = match self.client.fetch(self.folders_url()).await {
            Ok(listing) => listing.json()?,
            // Without the right to list, only the folders in lower case can be found.
            Err(error) if error.has_status(StatusCode::FORBIDDEN) => {
                let folder = |service| format!("{}{service}/", self.prefix);
                services.iter().map(folder).collect()
            }
            Err(error) => return Err(error),
        };
        let starts: &[&str] = if self.is_shared() {
            Policy::ALL_KEY_STARTS
        } else {
            &[""]
        };
        let service_of = |folder: &str| {
            let name = folder.strip_prefix(&self.prefix)?.strip_suffix('/')?;
            Some(name.to_lowercase()).filter(|service| services.contains(service))
        };
        let mut folders: Vec<_> = folders
            .into_iter()
            .filter_map(|folder| Some((service_of(&folder)?, folder)))
            .collect();
        folders.sort();

        let mut transactions: Vec<Vec<String>> = Vec::new();
        for spellings in folders.chunk_by(|a, b| a.0 == b.0) {
            let trees: Vec<_> = spellings
                .iter()
                .flat_map(|(_, folder)| starts.iter().map(move |start| format!("{folder}{start}")))
                .collect();
            match transactions.last_mut() {
                Some(last) if last.len() + trees.len() <= TRANSACTION_LIMIT => last.extend(trees),
                _ => transactions.push(trees),
            }
        }
        let mut pairs = Vec::new();
        for trees in transactions {
            pairs.extend(self.read_trees(trees).await?);
        }
        Ok(self.policy_in(pairs))
    }

    /// Reads the versions of all policy keys or, with no prefix, of those of `services`.
    pub async fn read_versions(
        &self,
        services: &BTreeSet<String>,
    ) -> Result<PolicyVersions, StoreError> {
        if self.is_shared() {
            let scope = PolicyScope::Services(services.clone());
            return Ok(versions_of(&self.read(services).await?, scope));
        }
        let keys = self.policy_in(self.read_trees(vec![self.prefix.clone()]).await?);
        if keys.is_empty() && self.is_denied(&self.prefix).await? {
            let denial = format!("the token may not read the keys under {:?}", self.prefix);
            return Err(StoreError::Unavailable(denial));
        }
        Ok(versions_of(&keys, PolicyScope::All))
    }

    /// Reads one key by itself, to find out why a listing lacks it.
    async fn explain_absence(&self, path: &str) -> Result<KeyAbsence, ApiError> {
        match self.client.fetch(self.url(path, &[])).await {
            Ok(response) if response.is_not_found() => Ok(KeyAbsence::Missing {
                store_index: response.index()?,
            }),
            Ok(_) => Ok(KeyAbsence::Present),
            Err(error) if error.has_status(StatusCode::FORBIDDEN) => Ok(KeyAbsence::Denied),
            Err(error) => Err(error),
        }
    }

    /// Whether the token may not read `path`. A listing just leaves such keys out; only a read of
    /// the key itself gets a 403.
    async fn is_denied(&self, path: &str) -> Result<bool, ApiError> {
        Ok(self.explain_absence(path).await? == KeyAbsence::Denied)
    }
}

/// Of two spellings of a key, the one that comes later in `keys` counts.
fn versions_of(keys: &[StoredKey], scope: PolicyScope) -> PolicyVersions {
    let mut versions = PolicyVersions::new(scope);
    for key in keys {
        versions.set_key(&key.service, key.name, key.modified);
    }
    versions
}

/// Whether `error` is any failure but an ACL denial.
fn is_outage(error: &ApiError) -> bool {
    !error.has_status(StatusCode::FORBIDDEN)
}
