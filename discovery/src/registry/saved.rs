//! Keeps registrations across a restart. Trouble with the file is listed, and never stops traffic.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::entry::Definition;
use crate::Feed;
use crate::state_file::{StateFile, Syntax};

const PROBLEM: &str = "registry/file";

#[derive(Debug)]
pub(super) struct SavedRegistrations {
    feed: Feed,
    file: StateFile,
    /// What could not be read may be a newer tagway's, or worth mending, so it is not overwritten.
    unreadable: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Written {
    instances: Vec<Definition>,
}

impl SavedRegistrations {
    pub fn new(feed: &Feed, state_dir: &Path) -> Self {
        Self {
            feed: feed.clone(),
            file: StateFile::new(state_dir, "registry.json", Syntax::Json, 1),
            unreadable: false,
        }
    }

    pub fn load(&mut self) -> Vec<Definition> {
        let read = self.file.read().and_then(|Written { instances }| {
            (instances.iter())
                .try_for_each(|definition| definition.registration.validate())
                .map_err(|cause| self.file.error(cause))?;
            Ok(instances)
        });
        read.unwrap_or_else(|error| {
            self.unreadable = true;
            let advice =
                "no registration is saved until it is removed, or mended and tagway restarted";
            self.feed.set_problem(PROBLEM, Some(error.problem(advice)));
            Vec::new()
        })
    }

    /// True if `instances` are now on disk.
    pub async fn store(&mut self, instances: Vec<Definition>) -> bool {
        self.unreadable = self.unreadable && tokio::fs::metadata(self.file.path()).await.is_ok();
        if self.unreadable || !self.feed.may_save() {
            return false;
        }
        let file = self.file.clone();
        let write = tokio::task::spawn_blocking(move || file.write(&Written { instances }));
        let Ok(written) = write.await else {
            return false;
        };
        let consequence = "a restart would lose the latest registrations";
        let problem = written
            .as_ref()
            .err()
            .map(|error| error.problem(consequence));
        self.feed.set_problem(PROBLEM, problem);
        written.is_ok()
    }
}
