//! The running filters that tags define. Equal ones are one, and live as long as a route has them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tagway_config::{FilterSpec, InlineFilter};

use super::{Filter, build};

struct Running {
    spec: FilterSpec,
    filter: Arc<dyn Filter>,
}

#[derive(Default)]
pub struct Inline(Mutex<HashMap<String, Vec<Weak<Running>>>>);

impl Inline {
    pub fn get<'f>(&self, of: &'f InlineFilter) -> Option<&'f Arc<dyn Filter>> {
        let running = of.running(|| self.intern(&of.name, &of.spec))?;
        Some(&running.filter)
    }

    fn intern(&self, name: &str, spec: &FilterSpec) -> Arc<Running> {
        let mut by_name = self.0.lock();
        let mut alive = by_name
            .get(name)
            .into_iter()
            .flatten()
            .filter_map(Weak::upgrade);
        if let Some(equal) = alive.find(|running| running.spec == *spec) {
            return equal;
        }
        // Sweeping only before the map grows keeps the cost of a start constant on average.
        if by_name.len() == by_name.capacity() {
            by_name.retain(|_, namesakes| namesakes.iter().any(|one| one.strong_count() > 0));
        }
        let running = Arc::new(Running {
            spec: spec.clone(),
            filter: build(name, spec.clone()),
        });
        let namesakes = by_name.entry(name.to_owned()).or_default();
        namesakes.retain(|one| one.strong_count() > 0);
        namesakes.push(Arc::downgrade(&running));
        running
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_filters_are_one_until_the_last_route_goes() {
        let inline = Inline::default();
        let start = |name, limit| inline.intern(name, &FilterSpec::BodyLimit(limit));
        let first = start("a", 1);
        assert!(Arc::ptr_eq(&first, &start("a", 1)));
        assert!(!Arc::ptr_eq(&first, &start("a", 2)));
        assert!(!Arc::ptr_eq(&first, &start("b", 1)));
        let state = Arc::downgrade(&first.filter);
        drop(first);
        assert!(state.upgrade().is_none());
    }
}
