//! Consul's sessions, whose end frees the keys that they lock.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::super::api::{Reply, go_duration, uuid};
use super::Store;

#[derive(Clone, Default)]
pub(super) struct Sessions {
    open: BTreeMap<String, Session>,
    /// Until when each key that lost its session cannot be locked again.
    lock_delays: BTreeMap<String, Duration>,
}

#[derive(Clone)]
struct Session {
    ttl: Duration,
    lock_delay: Duration,
    renewed: Duration,
}

impl Store {
    pub(super) fn create_session(&mut self, terms: &Value) -> Reply {
        // The time keeps the id apart from those of a cluster that has been replaced.
        let id = uuid(self.now.as_millis() as u32, self.next_index());
        let session = Session {
            ttl: go_duration(terms["TTL"].as_str().unwrap()),
            lock_delay: go_duration(terms["LockDelay"].as_str().unwrap_or("15s")),
            renewed: self.now,
        };
        self.sessions.open.insert(id.clone(), session);
        Reply::json(200, json!({"ID": id}))
    }

    pub(super) fn renew_session(&mut self, id: &str) -> Reply {
        let Some(session) = self.sessions.open.get_mut(id) else {
            return Reply::text(404, format!("Session id '{id}' not found"));
        };
        session.renewed = self.now;
        Reply::json(200, json!([{"ID": id}]))
    }

    pub(super) fn destroy_session(&mut self, id: &str) {
        let index = self.next_index();
        let Some(session) = self.sessions.open.remove(id) else {
            return;
        };
        for (key, pair) in self.kv.pairs.clone() {
            if pair.session.as_deref() == Some(id) {
                self.kv
                    .set_with_session(&key, &pair.value, pair.flags, None, index);
                let until = self.now + session.lock_delay;
                self.sessions.lock_delays.insert(key, until);
            }
        }
    }

    /// Consul waits for twice a session's TTL.
    pub(super) fn expire_sessions(&mut self) {
        let open = self.sessions.open.iter();
        let expired = open.filter(|(_, session)| self.now > session.renewed + 2 * session.ttl);
        for id in expired.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.destroy_session(&id);
        }
    }

    pub(super) fn may_lock(&self, key: &str, session: &str) -> bool {
        let delay = self.sessions.lock_delays.get(key);
        self.sessions.open.contains_key(session) && delay.is_none_or(|until| self.now >= *until)
    }
}
