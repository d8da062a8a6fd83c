//! The running filters that tags define.
//!
//! Equal definitions share one filter, and so one state, such as a rate limit's counts. A filter
//! lives as long as some route has it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tagway_config::{FilterDefinition, InlineFilter};

use super::{Filter, build};

struct RunningFilter {
    definition: FilterDefinition,
    filter: Arc<dyn Filter>,
}

/// The running filters, by name.
#[derive(Default)]
pub struct InlineFilters(Mutex<HashMap<String, Vec<Weak<RunningFilter>>>>);

impl InlineFilters {
    pub fn get<'f>(&self, of: &'f InlineFilter) -> Option<&'f Arc<dyn Filter>> {
        let running = of.running(|| self.intern(&of.name, of.definition()))?;
        Some(&running.filter)
    }

    /// Returns the running filter with this name and definition, and starts it if there is none.
    fn intern(&self, name: &str, definition: &FilterDefinition) -> Arc<RunningFilter> {
        let mut by_name = self.0.lock();
        let mut alive = by_name
            .get(name)
            .into_iter()
            .flatten()
            .filter_map(Weak::upgrade);
        if let Some(equal) = alive.find(|running| running.definition == *definition) {
            return equal;
        }
        // Dead entries are swept only when the map is about to grow, which keeps the amortized cost
        // constant.
        if by_name.len() == by_name.capacity() {
            by_name.retain(|_, same_name| same_name.iter().any(|one| one.strong_count() > 0));
        }
        let running = Arc::new(RunningFilter {
            definition: definition.clone(),
            filter: build(name, definition.clone()),
        });
        let same_name = by_name.entry(name.to_owned()).or_default();
        same_name.retain(|one| one.strong_count() > 0);
        same_name.push(Arc::downgrade(&running));
        running
    }
}

#[cfg(test)]
mod tests {
    use tagway_config::FilterSpec;

    use super::*;

    #[test]
    fn equal_filters_are_one_until_the_last_route_goes() {
        let inline = InlineFilters::default();
        let start = |name, limit| inline.intern(name, &FilterSpec::BodyLimit(limit).into());
        let first = start("a", 1);
        assert!(Arc::ptr_eq(&first, &start("a", 1)));
        assert!(!Arc::ptr_eq(&first, &start("a", 2)));
        assert!(!Arc::ptr_eq(&first, &start("b", 1)));
        let state = Arc::downgrade(&first.filter);
        drop(first);
        assert!(state.upgrade().is_none());
    }
}
