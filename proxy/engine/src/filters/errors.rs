//! The `errors` filter. It names the statuses whose responses are to be replaced, and
//! `http/errors.rs` fetches the pages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tagway_config::ErrorsFilter;

use super::{Filter, FilterContext, FilterResult, Next};

/// Pages fail in floods, so each filter logs at most one failure in this time.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub struct Errors {
    name: String,
    pub settings: ErrorsFilter,
    last_warning: Mutex<Option<Instant>>,
}

impl Errors {
    pub(super) fn new(name: &str, settings: ErrorsFilter) -> Arc<Self> {
        Arc::new(Self {
            name: name.to_owned(),
            settings,
            last_warning: Mutex::new(None),
        })
    }

    /// Logs why a page could not be had.
    pub fn warn(&self, cause: &str) {
        let mut last = self.last_warning.lock();
        if last.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            *last = Some(Instant::now());
            let (filter, service) = (&self.name, &self.settings.service);
            tracing::warn!(filter, service, cause, "an error page could not be fetched");
        }
    }
}

impl Filter for Arc<Errors> {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        context.chain.directives.errors.push(self.clone());
        Ok(Next::Pass)
    }
}
