//! Consul's KV store. A deletion leaves a tombstone, which holds up the index of its prefixes for a while.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::super::api::Reply;
use super::Store;

#[derive(Clone, Default)]
pub(super) struct Kv {
    pub pairs: BTreeMap<String, Pair>,
    tombstones: BTreeMap<String, Tombstone>,
    /// Of the last write to any key. Collecting tombstones does not lower it.
    table_index: u64,
}

#[derive(Clone)]
pub(super) struct Pair {
    pub value: String,
    pub session: Option<String>,
    pub flags: u64,
    created: u64,
    pub modified: u64,
}

#[derive(Clone)]
struct Tombstone {
    index: u64,
    since: Duration,
}

impl Store {
    pub fn put_key(&mut self, key: &str, value: &str) {
        let index = self.next_index();
        self.kv.set(key, value, 0, index);
    }

    pub fn delete_key(&mut self, key: &str) {
        let index = self.next_index();
        self.kv.delete(key, index, self.now);
    }

    /// The values under `prefix`, by the rest of their keys.
    pub fn values_under(&self, prefix: &str) -> BTreeMap<String, String> {
        under(&self.kv.pairs, prefix)
            .map(|(key, pair)| (key[prefix.len()..].to_owned(), pair.value.clone()))
            .collect()
    }

    pub(super) fn collect_tombstones(&mut self, ttl: Duration) {
        let (tombstones, now) = (&mut self.kv.tombstones, self.now);
        let before = tombstones.len();
        tombstones.retain(|_, tombstone| now - tombstone.since < ttl);
        if tombstones.len() < before {
            self.next_index();
        }
    }
}

impl Kv {
    pub fn set(&mut self, key: &str, value: &str, flags: u64, index: u64) {
        let session = self.pairs.get(key).and_then(|pair| pair.session.clone());
        self.set_with_session(key, value, flags, session, index);
    }

    /// Writing what is there already moves no index.
    pub fn set_with_session(
        &mut self,
        key: &str,
        value: &str,
        flags: u64,
        session: Option<String>,
        index: u64,
    ) {
        let before = self.pairs.get(key);
        if before.is_some_and(|pair| {
            pair.value == value && pair.flags == flags && pair.session == session
        }) {
            return;
        }
        let pair = Pair {
            value: value.to_owned(),
            session,
            flags,
            created: before.map_or(index, |pair| pair.created),
            modified: index,
        };
        self.pairs.insert(key.to_owned(), pair);
        self.table_index = index;
    }

    pub fn delete(&mut self, key: &str, index: u64, now: Duration) {
        if self.pairs.remove(key).is_some() {
            let tombstone = Tombstone { index, since: now };
            self.tombstones.insert(key.to_owned(), tombstone);
            self.table_index = index;
        }
    }

    pub fn index_of_key(&self, key: &str) -> u64 {
        let pair = self.pairs.get(key);
        pair.map_or(self.table_index, |pair| pair.modified)
    }

    pub fn index_of_prefix(&self, prefix: &str) -> u64 {
        if prefix.is_empty() {
            return self.table_index;
        }
        let written = under(&self.pairs, prefix).map(|(_, pair)| pair.modified);
        let deleted = under(&self.tombstones, prefix).map(|(_, tombstone)| tombstone.index);
        written.chain(deleted).max().unwrap_or(self.table_index)
    }

    pub fn get(&self, key: &str) -> Reply {
        found(Vec::from_iter(self.describe(key)))
    }

    pub fn get_tree(&self, prefix: &str) -> Reply {
        found(self.describe_tree(prefix))
    }

    pub fn keys(&self, prefix: &str, separator: Option<&str>) -> Reply {
        let folder_or_key = |key: &String| {
            let end = separator.and_then(|it| Some(key[prefix.len()..].find(it)? + it.len()));
            key[..end.map_or(key.len(), |end| prefix.len() + end)].to_owned()
        };
        let keys: BTreeSet<_> = under(&self.pairs, prefix)
            .map(|(key, _)| folder_or_key(key))
            .collect();
        if keys.is_empty() {
            return Self::no_keys(prefix);
        }
        Reply::json(200, Value::from_iter(keys))
    }

    /// The root exists even when it is empty.
    pub fn no_keys(prefix: &str) -> Reply {
        match prefix {
            "" => Reply::text(200, "[]"),
            _ => Reply::text(404, ""),
        }
    }

    pub fn describe(&self, key: &str) -> Option<Value> {
        let pair = self.pairs.get(key)?;
        let value = (!pair.value.is_empty()).then(|| BASE64_STANDARD.encode(&pair.value));
        Some(json!({
            "Key": key,
            "Value": value,
            "Session": pair.session,
            "Flags": pair.flags,
            "CreateIndex": pair.created,
            "ModifyIndex": pair.modified,
        }))
    }

    pub fn describe_tree(&self, prefix: &str) -> Vec<Value> {
        under(&self.pairs, prefix)
            .filter_map(|(key, _)| self.describe(key))
            .collect()
    }
}

fn found(pairs: Vec<Value>) -> Reply {
    if pairs.is_empty() {
        return Reply::text(404, "");
    }
    Reply::json(200, pairs)
}

fn under<'a, T>(
    map: &'a BTreeMap<String, T>,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a String, &'a T)> {
    map.range::<str, _>((Bound::Included(prefix), Bound::Unbounded))
        .take_while(move |(key, _)| key.starts_with(prefix))
}
