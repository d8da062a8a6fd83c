//! The `mirror` filter. It samples requests to be copied to another pool of their route, and
//! `http/mirror.rs` sends the copies.

use std::sync::Arc;

use tagway_config::Percent;
use tokio::sync::Semaphore;

use super::{Filter, FilterContext, FilterResult, Next};

/// Further copies are dropped, so that a slow mirror cannot use up memory.
const MAX_IN_FLIGHT: usize = 256;

#[derive(Clone)]
pub struct Mirror {
    /// The name of a pool or a role.
    pub pool: Arc<str>,
    pub in_flight: Arc<Semaphore>,
    fraction: f64,
}

impl Mirror {
    pub(super) fn new(pool: String, percent: Option<Percent>) -> Self {
        Self {
            pool: pool.into(),
            in_flight: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
            fraction: percent.map_or(1.0, Percent::fraction),
        }
    }
}

impl Filter for Mirror {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        if fastrand::f64() < self.fraction {
            context.chain.directives.mirrors.push(self.clone());
        }
        Ok(Next::Pass)
    }
}
