//! Traffic policy in Consul's KV store, at `<prefix><service>/<key>`.

mod fabio;
mod follow;
mod ledger;
mod write;

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use serde_json::{Value, json};
use tagway_config::Policy;

pub(super) use fabio::CommandLink;
pub(super) use follow::PolicyLink;
pub(super) use write::is_lost_race;

use super::client::{Client, Error};
use crate::endpoint::or_default;
use crate::feed::Saved;
use crate::{Feed, POLICY_KEYS};

/// The most operations that Consul takes in a transaction.
const TRANSACTION_LIMIT: usize = 64;

pub(super) struct Store {
    client: Arc<Client>,
    /// Empty, or ends with a slash.
    prefix: String,
    ledger: Mutex<ledger::Ledger>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Pair {
    key: String,
    value: Option<String>,
    create_index: u64,
    modify_index: u64,
}

/// One policy key as it is stored.
#[derive(Debug, Clone)]
struct Stored {
    /// In lower case, unlike the `path`.
    service: String,
    name: &'static str,
    path: String,
    value: String,
    created: u64,
    modified: u64,
}

#[derive(Default, Deserialize)]
struct Outcome {
    #[serde(rename = "Results", default, deserialize_with = "or_default")]
    results: Vec<OperationResult>,
}

#[derive(Deserialize)]
struct OperationResult {
    #[serde(rename = "KV")]
    pair: Pair,
}

/// A prefix as typed, made empty or to end with a slash.
pub(super) fn folder(prefix: &str) -> String {
    match prefix.trim().trim_matches('/') {
        "" => String::new(),
        folder => format!("{folder}/"),
    }
}

impl Store {
    pub fn new(client: Arc<Client>, prefix: String, feed: Feed, saved: &Saved) -> Self {
        Self {
            client,
            ledger: Mutex::new(ledger::Ledger::new(feed, &prefix, saved)),
            prefix,
        }
    }

    /// With no prefix, the store is shared with everything else that uses Consul.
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

    /// The policy keys among `pairs`, oldest first: of two spellings of a key, the later one counts.
    fn policy_in(&self, pairs: impl IntoIterator<Item = Pair>) -> Vec<Stored> {
        let parse = |pair: Pair| {
            let (service, name) = pair.key.strip_prefix(&self.prefix)?.split_once('/')?;
            let value = BASE64_STANDARD
                .decode(pair.value.unwrap_or_default())
                .ok()?;
            Some(Stored {
                service: service.to_lowercase(),
                name: (POLICY_KEYS.into_iter()).find(|key| key.eq_ignore_ascii_case(name))?,
                value: String::from_utf8_lossy(&value).into_owned(),
                created: pair.create_index,
                modified: pair.modify_index,
                path: pair.key,
            })
        };
        let mut stored: Vec<_> = pairs.into_iter().filter_map(parse).collect();
        stored.sort_by_key(|key| key.modified);
        stored
    }

    /// The store's index, and the policy of the `wanted` services. Each is read in one transaction.
    async fn read(&self, wanted: impl Fn(&str) -> bool) -> Result<(u64, Vec<Stored>), Error> {
        let listing = self.client.fetch(self.folders_url()).await?;
        let starts: &[&str] = match self.is_shared() {
            true => &Policy::KEY_STARTS,
            false => &[""],
        };
        let service_of = |folder: &str| {
            let name = folder.strip_prefix(&self.prefix)?.strip_suffix('/')?;
            Some(name.to_lowercase()).filter(|service| wanted(service))
        };
        let mut folders: Vec<_> = (listing.json::<Vec<String>>()?.into_iter())
            .filter_map(|folder| Some((service_of(&folder)?, folder)))
            .collect();
        folders.sort();

        let mut transactions: Vec<Vec<Value>> = Vec::new();
        for spellings in folders.chunk_by(|a, b| a.0 == b.0) {
            // Unlike `get`, `get-tree` does not fail the transaction when there is no such key.
            let get = |key: String| json!({"KV": {"Verb": "get-tree", "Key": key}});
            let gets: Vec<_> = (spellings.iter())
                .flat_map(|(_, folder)| starts.iter().map(move |start| format!("{folder}{start}")))
                .map(get)
                .collect();
            match transactions.last_mut() {
                Some(last) if last.len() + gets.len() <= TRANSACTION_LIMIT => last.extend(gets),
                _ => transactions.push(gets),
            }
        }
        let mut pairs = Vec::new();
        for operations in &transactions {
            let outcome: Outcome = self.client.transact(operations).await?.json()?;
            pairs.extend(outcome.results.into_iter().map(|result| result.pair));
        }
        Ok((listing.index()?, self.policy_in(pairs)))
    }

    /// A listing leaves out what the token may not read; only a read of the key itself says so.
    async fn is_denied(&self, path: &str) -> Result<bool, Error> {
        match self.client.fetch(self.url(path, &[])).await {
            Ok(_) => Ok(false),
            Err(error) if error.is(StatusCode::FORBIDDEN) => Ok(true),
            Err(error) => Err(error),
        }
    }
}
