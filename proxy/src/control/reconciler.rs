//! The one task that writes the snapshot. It takes whatever is dirty, with no fixed debounce.

use std::sync::Arc;
use std::time::Instant;

use tagway_config::Config;
use tagway_discovery::{Feed, Usage};
use tokio::sync::watch;

use super::Published;
use super::model::Model;

pub struct Reconciler {
    model: Model,
    config: watch::Receiver<Arc<Config>>,
    pub published: Arc<Published>,
}

impl Reconciler {
    pub fn new(mut config: watch::Receiver<Arc<Config>>, usage: Usage) -> Self {
        let mut model = Model::new(config.borrow_and_update().clone(), usage);
        let (first, _) = model.rebuild(Instant::now());
        Self {
            model,
            config,
            published: Arc::new(Published::new(first)),
        }
    }

    pub async fn run(mut self, feed: Feed) {
        loop {
            let deadline = self.model.next_deadline();
            let due = async {
                tokio::time::sleep_until(deadline?.into()).await;
                Some(())
            };
            tokio::select! {
                changes = feed.changes() => self.model.apply(changes),
                Ok(()) = self.config.changed() => self.model.configure(self.config.borrow().clone()),
                Some(()) = due => {}
            }
            let (snapshot, new_problems) = self.model.rebuild(Instant::now());
            self.published.store(snapshot);
            for problem in new_problems {
                tracing::warn!(kind = problem.kind, "{problem}");
            }
        }
    }
}
