//! Keeps registrations across a restart. Trouble with the file is listed, and never stops traffic.
//!
//! The file has a backup. While the file cannot be written, the backup alone takes the changes.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Key;
use super::entry::Definition;
use crate::feed::ProblemReporter;
use crate::files::state_file::{Checksum, StateError, StateFile, Syntax};

const PROBLEM: &str = "registry/file";

pub(super) type Definitions = BTreeMap<Key, Definition>;

/// Every method blocks.
#[derive(Debug)]
pub(super) struct SavedRegistrations {
    problems: ProblemReporter,
    file: StateFile,
    /// What the file held when it was last read or written.
    base: Definitions,
    /// Of the file at that time. `None` if it was missing.
    checksum: Option<Checksum>,
    /// Of the backup, once it is known to match the file.
    backup_checksum: Option<Checksum>,
    /// Why the file could not be loaded. It may be a newer tagway's, or worth mending, so it is
    /// not overwritten.
    unreadable: Option<StateError>,
}

#[derive(Serialize, Deserialize)]
struct Written {
    instances: Vec<Definition>,
    /// Only in a backup that is ahead of the file: what the file held. The difference from
    /// `instances` is what the file lacks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    base: Option<Vec<Definition>>,
}

/// How far a write got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stored {
    Nowhere,
    /// In only one of the file and its backup, which is enough for a restart.
    Once,
    Fully,
}

/// What someone else has done to the file or its backup.
pub(super) enum Finding {
    Nothing,
    NeedsWrite,
    /// The file that could not be loaded now can be. `base` is what it was thought to hold.
    Mended {
        base: Definitions,
        file: Definitions,
    },
}

impl SavedRegistrations {
    pub fn new(problems: ProblemReporter, state_dir: &Path) -> Self {
        Self {
            problems,
            file: StateFile::new(state_dir, "registry.json", Syntax::Json, 1),
            base: Definitions::new(),
            checksum: None,
            backup_checksum: None,
            unreadable: None,
        }
    }

    pub fn unreadable(&self) -> Option<&StateError> {
        self.unreadable.as_ref()
    }

    pub fn load(&mut self) -> Definitions {
        let (backup, backup_base) = match read(&self.file.backup()) {
            Ok(Some((written, _))) => (by_key(written.instances), written.base.map(by_key)),
            _ => (Definitions::new(), None),
        };
        let found = read(&self.file);
        self.unreadable = found.as_ref().err().cloned();
        self.list(None);
        let Ok(Some((written, checksum))) = found else {
            if !backup.is_empty() {
                tracing::warn!("registry.json is missing or damaged, so its backup is used");
            }
            self.base = backup_base.unwrap_or_else(|| backup.clone());
            self.checksum = None;
            return backup;
        };
        self.base = by_key(written.instances);
        self.checksum = Some(checksum);
        match backup_base {
            Some(base) => merge(&base, backup, self.base.clone()),
            None => self.base.clone(),
        }
    }

    pub fn inspect(&mut self) -> Finding {
        if self.checksum.is_some_and(|own| self.file.holds(own)) {
            let backup = self.file.backup();
            if self.backup_checksum.is_some_and(|own| backup.holds(own)) {
                return Finding::Nothing;
            }
            return Finding::NeedsWrite;
        }
        let was_unreadable = self.unreadable.is_some();
        match read(&self.file) {
            Ok(Some((written, checksum))) if was_unreadable => {
                self.unreadable = None;
                self.checksum = Some(checksum);
                let file = by_key(written.instances);
                let base = std::mem::replace(&mut self.base, file.clone());
                Finding::Mended { base, file }
            }
            // A valid edit stays until the next change, since a restart may follow to apply it.
            Ok(Some(_)) => Finding::Nothing,
            Ok(None) if !was_unreadable && self.checksum.is_none() => Finding::Nothing,
            Ok(None) => {
                self.unreadable = None;
                Finding::NeedsWrite
            }
            Err(_) => Finding::NeedsWrite,
        }
    }

    pub fn store(&mut self, definitions: Definitions) -> Stored {
        let mut written = Written {
            instances: definitions.values().cloned().collect(),
            base: None,
        };
        let backup = self.file.backup();
        if definitions.is_empty() && !self.file.path().exists() && !backup.path().exists() {
            self.checksum = None;
            self.list(None);
            return Stored::Fully;
        }
        let text = match self.write_file(&written) {
            Ok(text) => text,
            Err(error) => {
                written.base = Some(self.base.values().cloned().collect());
                self.backup_checksum = None;
                let text = backup.encode(&written);
                if text
                    .and_then(|text| backup.write_if_different(&text))
                    .is_ok()
                {
                    self.list(Some((
                        &error,
                        "registrations are saved in its backup meanwhile",
                    )));
                    return Stored::Once;
                }
                self.list(Some((
                    &error,
                    "a restart would lose the latest registrations",
                )));
                return Stored::Nowhere;
            }
        };
        self.base = definitions;
        self.checksum = Some(Checksum::of(&text));
        if let Err(error) = self.file.back_up(&text) {
            self.list(Some((
                &error,
                "the registrations are saved, but have no backup",
            )));
            return Stored::Once;
        }
        self.backup_checksum = self.checksum;
        self.list(None);
        Stored::Fully
    }

    /// Returns the text that the file then holds.
    fn write_file(&self, written: &Written) -> Result<String, StateError> {
        if let Some(error) = &self.unreadable {
            return Err(error.clone());
        }
        let text = self.file.encode(written)?;
        if self.file.holds(Checksum::of(&text)) {
            return Ok(text);
        }
        let was_changed = self.checksum.is_some_and(|own| !self.file.holds(own));
        self.file.write(&text)?;
        if was_changed {
            let file = self.file.path().display();
            tracing::warn!(%file, "the file was changed or removed, and has been written again");
        }
        Ok(text)
    }

    /// Lists a failed write with its consequence, or else why the file could not be loaded.
    fn list(&self, failure: Option<(&StateError, &str)>) {
        let left = "it is left as it is until it is mended or removed";
        let problem = match (&self.unreadable, failure) {
            (Some(error), Some((_, consequence))) => {
                Some(error.problem(&format!("{left}, and {consequence}")))
            }
            (Some(error), None) => Some(error.problem(left)),
            (None, failure) => failure.map(|(error, consequence)| error.problem(consequence)),
        };
        self.problems.set(PROBLEM, problem);
    }
}

/// Applies to `theirs` the changes that turned `base` into `ours`.
pub(super) fn merge(base: &Definitions, ours: Definitions, mut theirs: Definitions) -> Definitions {
    theirs.retain(|key, _| ours.contains_key(key) || !base.contains_key(key));
    theirs.extend(
        ours.into_iter()
            .filter(|(key, own)| base.get(key) != Some(own)),
    );
    theirs
}

pub(super) fn by_key(definitions: Vec<Definition>) -> Definitions {
    let with_key = |definition: Definition| (definition.key(), definition);
    definitions.into_iter().map(with_key).collect()
}

fn read(file: &StateFile) -> Result<Option<(Written, Checksum)>, StateError> {
    let Some(text) = file.read_text()? else {
        return Ok(None);
    };
    let written: Written = file.decode(&text)?;
    for definition in &written.instances {
        let valid = definition.registration.validate();
        valid.map_err(|cause| file.error(cause))?;
    }
    Ok(Some((written, Checksum::of(&text))))
}
