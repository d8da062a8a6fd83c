//! Lists a `dialect-off` problem when services carry tags of a dialect that is switched off.
//!
//! Sources report the tags in their lists of services, so no service is followed for this.

use std::collections::{BTreeMap, BTreeSet};

use tagway_config::{Dialect, Problem, RoutingSettings};

use super::{Feed, ServiceKey, State};
use crate::model::Source;

/// The listed tags of every service, and the problems that they cause.
#[derive(Debug, Default)]
pub(super) struct UnreadTags {
    pub problems: BTreeMap<Dialect, Problem>,
    settings: Option<RoutingSettings>,
    /// Every service's tags, since a reload may change which dialects are off, or their prefixes.
    listed: BTreeMap<ServiceKey, Vec<String>>,
    /// The services that have tags of each dialect that is off.
    tagged_services: BTreeMap<Dialect, BTreeSet<ServiceKey>>,
}

impl UnreadTags {
    fn set(&mut self, key: ServiceKey, tags: Vec<String>) {
        let Some(settings) = &self.settings else {
            return;
        };
        for dialect in Dialect::ALL {
            let tagged_services = self.tagged_services.entry(dialect).or_default();
            let is_off = !settings.dialects.contains(&dialect);
            if is_off && dialect.is_used_by(&tags, settings) {
                tagged_services.insert(key.clone());
            } else {
                tagged_services.remove(&key);
            }
        }
        if tags.is_empty() {
            self.listed.remove(&key);
        } else {
            self.listed.insert(key, tags);
        }
    }

    fn problem(&self, dialect: Dialect) -> Option<Problem> {
        let mut names = self
            .tagged_services
            .get(&dialect)?
            .iter()
            .map(|(name, _)| name);
        let first = names.next()?;
        let services = match names.find(|name| *name != first) {
            None => first.clone(),
            Some(second) if names.all(|name| name == second) => format!("{first} and {second}"),
            Some(second) => format!("{first}, {second} and others"),
        };
        let advice = dialect.advice_when_off(self.settings.as_ref()?);
        let message = format!("the {dialect} tags of {services} are not read: {advice}");
        Some(Problem::new("dialect-off", message))
    }
}

impl State {
    /// Logs a problem as it appears, and not again as services come and go.
    fn list_unread_tags(&mut self) {
        for dialect in Dialect::ALL {
            let Some(problem) = self.unread_tags.problem(dialect) else {
                self.unread_tags.problems.remove(&dialect);
                continue;
            };
            let previous = self.unread_tags.problems.insert(dialect, problem.clone());
            if previous.is_none() {
                tracing::warn!(kind = problem.kind, "{problem}");
            }
        }
    }
}

impl Feed {
    /// Lists tags of the dialects that `settings` leave off. Call it before starting any source.
    pub fn notice_unread_tags(&self, settings: &RoutingSettings) {
        let mut state = self.0.state.lock();
        let unread = &mut state.unread_tags;
        unread.settings = Some(settings.clone());
        for (key, tags) in std::mem::take(&mut unread.listed) {
            unread.set(key, tags);
        }
        state.list_unread_tags();
    }

    /// Each service that has tags of a dialect that is off, with that dialect and all its tags.
    pub fn unread_tags(&self) -> Vec<(String, Dialect, Vec<String>)> {
        let unread = &self.0.state.lock().unread_tags;
        let mut found = Vec::new();
        for (dialect, services) in &unread.tagged_services {
            for key in services {
                let tags = unread.listed.get(key).cloned().unwrap_or_default();
                found.push((key.0.clone(), *dialect, tags));
            }
        }
        found
    }

    /// Records the tags of some services, each with those of all its instances together.
    pub(crate) fn record_tags(
        &self,
        source: Source,
        services: impl IntoIterator<Item = (String, Vec<String>)>,
    ) {
        let mut state = self.0.state.lock();
        for (service, tags) in services {
            state.unread_tags.set((service, source), tags);
        }
        state.list_unread_tags();
    }

    /// As [`Self::record_tags`], for all the services that `source` has. Any other is forgotten.
    pub(crate) fn record_all_tags(&self, source: Source, mut all: BTreeMap<String, Vec<String>>) {
        let state = self.0.state.lock();
        for (service, _) in state
            .unread_tags
            .listed
            .keys()
            .filter(|key| key.1 == source)
        {
            all.entry(service.clone()).or_default();
        }
        drop(state);
        self.record_tags(source, all);
    }

    pub(crate) fn has_unread_tags(&self, source: Source, service: &str) -> bool {
        let state = self.0.state.lock();
        let key = (service.to_owned(), source);
        state
            .unread_tags
            .tagged_services
            .values()
            .any(|tagged_services| tagged_services.contains(&key))
    }
}
