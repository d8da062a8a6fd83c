//! `/v1/txn`: KV operations that take effect together, at one index, or not at all.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::super::api::{Reply, text_of};
use super::kv::Kv;
use super::{Rights, Store};

const MOST_OPERATIONS: usize = 64;

impl Store {
    pub(super) fn transact(&mut self, body: &Value, rights: Rights) -> Reply {
        let operations = body.as_array().into_iter().flatten();
        let operations: Vec<_> = operations.map(|operation| &operation["KV"]).collect();
        if operations.len() > MOST_OPERATIONS {
            return Reply::text(413, "Transaction contains too many operations");
        }
        let only_reads = |operation: &&Value| {
            let verb = text_of(&operation["Verb"]);
            verb.starts_with("get") || verb.starts_with("check")
        };
        let index = if operations.iter().all(only_reads) {
            self.raft_index
        } else {
            self.next_index()
        };
        let mut draft = self.kv.clone();
        let mut results = Vec::new();
        for (place, operation) in operations.into_iter().enumerate() {
            match self.operate(&mut draft, operation, index, rights) {
                Ok(pairs) => results.extend(pairs.into_iter().map(|pair| json!({"KV": pair}))),
                Err(cause) => {
                    let errors = json!([{"OpIndex": place, "What": cause}]);
                    return Reply::json(409, json!({"Results": null, "Errors": errors}));
                }
            }
        }
        self.kv = draft;
        Reply::json(200, json!({"Results": results, "Errors": null}))
    }

    /// Returns the pairs that the operation adds to the results.
    fn operate(
        &self,
        kv: &mut Kv,
        operation: &Value,
        index: u64,
        rights: Rights,
    ) -> Result<Vec<Value>, &'static str> {
        let (verb, key) = (text_of(&operation["Verb"]), text_of(&operation["Key"]));
        let value = BASE64_STANDARD.decode(text_of(&operation["Value"]));
        let value = String::from_utf8(value.unwrap()).unwrap();
        let session = text_of(&operation["Session"]);
        let expected = operation["Index"].as_u64().unwrap_or_default();
        let flags = operation["Flags"].as_u64().unwrap_or_default();
        let stored = kv.pairs.get(&key).map(|pair| pair.modified);
        let holder = kv.pairs.get(&key).and_then(|pair| pair.session.clone());
        match verb.as_str() {
            // Reads are filtered, and never refused.
            "get" | "get-tree" if !rights.read_keys => return Ok(Vec::new()),
            "get-tree" => return Ok(kv.describe_tree(&key)),
            "get" => return Ok(vec![kv.describe(&key).ok_or("key doesn't exist")?]),
            "check-index" if !rights.read_keys => return Err("Permission denied"),
            "check-index" if stored != Some(expected) => return Err("index check failed"),
            "check-index" => {}
            _ if !rights.write => return Err("Permission denied"),
            "check-not-exists" if stored.is_some() => return Err("key exists"),
            "check-not-exists" => {}
            "cas" if stored.unwrap_or(0) != expected => return Err("index is stale"),
            "cas" | "set" => kv.set(&key, &value, flags, index),
            // A key that has gone already counts as deleted, whatever the index.
            "delete-cas" if stored.is_some_and(|stored| stored != expected) => {
                return Err("index is stale");
            }
            "delete-cas" | "delete" => kv.delete(&key, index, self.now),
            "lock" if !self.may_lock(&key, &session) => return Err("failed to lock key"),
            "lock" if holder.as_ref().is_some_and(|holder| *holder != session) => {
                return Err("lock is already held");
            }
            "lock" => kv.set_with_session(&key, &value, flags, Some(session), index),
            "unlock" if holder != Some(session) => return Err("lock isn't held"),
            "unlock" => kv.set_with_session(&key, &value, flags, None, index),
            _ => panic!("the model lacks the verb {verb}"),
        }
        let without_value = |mut pair: Value| {
            pair["Value"] = Value::Null;
            pair
        };
        Ok(Vec::from_iter(kv.describe(&key).map(without_value)))
    }
}
