//! Nomad's Variables, with check-and-set and locks.

use std::collections::BTreeMap;
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};

use super::super::api::{Call, Reply, go_duration, text_of, uuid};
use super::{Rights, Store, namespace_of};

type Items = BTreeMap<String, String>;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    namespace: String,
    path: String,
}

#[derive(Default)]
pub(super) struct Variables {
    stored: BTreeMap<Place, Variable>,
    pub index: u64,
}

struct Variable {
    items: Items,
    created: u64,
    modified: u64,
    lock: Option<Lock>,
}

struct Lock {
    id: String,
    /// Twice the TTL, for which Nomad waits, and then the lock delay.
    lasts: Duration,
    renewed: Duration,
}

impl Place {
    fn new(namespace: &str, path: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            path: path.to_owned(),
        }
    }

    fn of(call: &Call) -> Self {
        Self::new(namespace_of(call), &call.path["var/".len()..])
    }
}

impl Variable {
    fn metadata(&self, place: &Place) -> Value {
        json!({
            "Namespace": place.namespace,
            "Path": place.path,
            "CreateIndex": self.created,
            "ModifyIndex": self.modified,
        })
    }
}

impl Store {
    /// Empty if there is no such Variable.
    pub fn items(&self, namespace: &str, path: &str) -> Items {
        let variable = self.variables.stored.get(&Place::new(namespace, path));
        variable.map(|it| it.items.clone()).unwrap_or_default()
    }

    /// With no items, deletes the Variable.
    pub fn set_items(&mut self, namespace: &str, path: &str, items: Items) {
        let place = Place::new(namespace, path);
        if items.is_empty() {
            self.delete_variable(&place);
        } else {
            self.put_variable(&place, items, None);
        }
    }

    pub(super) fn list_variables(&self, call: &Call, rights: &Rights) -> Reply {
        let prefix = call.param("prefix").unwrap_or_default();
        let shown = self.variables.stored.iter().filter(|(place, _)| {
            rights.read_variables
                && rights.shows(namespace_of(call), &place.namespace)
                && place.path.starts_with(prefix)
        });
        let page = call.number("per_page").map_or(usize::MAX, |it| it as usize);
        let listed = shown
            .take(page)
            .map(|(place, variable)| variable.metadata(place));
        Reply::json(200, Value::from_iter(listed))
    }

    pub(super) fn get_variable(&self, call: &Call, rights: &Rights) -> Reply {
        let place = Place::of(call);
        if !rights.read_variables || !rights.covers(&place.namespace) {
            return Reply::denied();
        }
        match self.describe(&place) {
            Value::Null => Reply::text(404, "variable not found"),
            variable => Reply::json(200, variable),
        }
    }

    pub(super) fn write_variable(&mut self, call: &Call) -> Reply {
        let (place, body) = (Place::of(call), call.json());
        if call.has("lock-renew") || call.has("lock-release") {
            return self.use_lock(
                &place,
                &text_of(&body["Lock"]["ID"]),
                call.has("lock-renew"),
            );
        }
        let stored = self.variables.stored.get(&place);
        let modified = stored.map_or(0, |variable| variable.modified);
        let is_stale = call.number("cas").is_some_and(|cas| cas != modified);
        if is_stale || stored.is_some_and(|variable| variable.lock.is_some()) {
            return Reply::json(409, self.describe(&place));
        }
        if call.method == Method::DELETE {
            self.delete_variable(&place);
            return Reply::text(204, "");
        }
        let items = serde_json::from_value(body["Items"].clone()).unwrap();
        let lock = call.has("lock-acquire").then(|| {
            let term = |name| go_duration(&text_of(&body["Lock"][name]));
            Lock {
                id: uuid(self.now.as_millis() as u32, self.raft_index),
                lasts: 2 * term("TTL") + term("LockDelay"),
                renewed: self.now,
            }
        });
        self.put_variable(&place, items, lock);
        Reply::json(200, self.describe(&place))
    }

    pub(super) fn expire_locks(&mut self) {
        let has_expired = |lock: &Lock| self.now > lock.renewed + lock.lasts;
        let stored = self.variables.stored.iter();
        let expired = stored.filter(|(_, it)| it.lock.as_ref().is_some_and(has_expired));
        for place in expired.map(|(place, _)| place.clone()).collect::<Vec<_>>() {
            self.unlock(&place);
        }
    }

    /// Renews the lock, or else releases it.
    fn use_lock(&mut self, place: &Place, id: &str, renews: bool) -> Reply {
        let Some(variable) = self.variables.stored.get_mut(place) else {
            return Reply::text(404, "variable doesn't exist");
        };
        let Some(lock) = variable.lock.as_mut().filter(|lock| lock.id == id) else {
            return Reply::text(409, "attempting to use a lock that is not held");
        };
        lock.renewed = self.now;
        if !renews {
            self.unlock(place);
        }
        Reply::json(200, self.describe(place))
    }

    fn unlock(&mut self, place: &Place) {
        let items = self.items(&place.namespace, &place.path);
        self.put_variable(place, items, None);
    }

    fn put_variable(&mut self, place: &Place, items: Items, lock: Option<Lock>) {
        let index = self.next_index();
        let before = self.variables.stored.get(place);
        let variable = Variable {
            items,
            created: before.map_or(index, |before| before.created),
            modified: index,
            lock,
        };
        self.variables.stored.insert(place.clone(), variable);
        self.variables.index = index;
    }

    fn delete_variable(&mut self, place: &Place) {
        let index = self.next_index();
        if self.variables.stored.remove(place).is_some() {
            self.variables.index = index;
        }
    }

    fn describe(&self, place: &Place) -> Value {
        let Some(variable) = self.variables.stored.get(place) else {
            return Value::Null;
        };
        let mut described = variable.metadata(place);
        described["Items"] = json!(variable.items);
        if let Some(lock) = &variable.lock {
            described["Lock"] = json!({"ID": lock.id});
        }
        described
    }
}
