//! Keeps registrations in `registry.json` across a restart.
//!
//! A failure is listed as a problem, and never stops traffic. The file has a backup, which alone
//! takes the changes while the file cannot be written.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::InstanceKey;
use super::entry::Definition;
use crate::feed::ProblemReporter;
use crate::files::state_file::{Checksum, StateError, StateFile, Syntax};

const PROBLEM_KEY: &str = "registry/file";

pub(super) type Definitions = BTreeMap<InstanceKey, Definition>;

/// The registry's file and its backup. Every method blocks.
#[derive(Debug)]
pub(super) struct SavedRegistrations {
    problems: ProblemReporter,
    file: StateFile,
    /// The file's content when it was last read or written.
    base: Definitions,
    /// The file's checksum at that time. `None` if it was missing.
    checksum: Option<Checksum>,
    /// The backup's checksum, once it is known to match the file.
    backup_checksum: Option<Checksum>,
    /// Why the file could not be loaded. Such a file may be a newer tagway's, or worth repairing,
    /// so it is not overwritten.
    unreadable: Option<StateError>,
}

/// The content of `registry.json` and of its backup. The field names are a stored format.
#[derive(Serialize, Deserialize)]
struct RegistryFile {
    instances: Vec<Definition>,
    /// The file's content, in a backup that is ahead of the file. The difference from `instances`
    /// is what the file lacks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    base: Option<Vec<Definition>>,
}

/// How far a write got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum WriteOutcome {
    Nowhere,
    /// In only one of the file and its backup, which is enough for a restart.
    Once,
    Fully,
}

/// The change that someone else has made to the file or its backup.
pub(super) enum FileChange {
    Nothing,
    NeedsWrite,
    /// The file that could not be loaded now can be. `base` is what it was thought to hold.
    Repaired {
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

    /// Reads the file and merges in the changes that only its backup has. Without a readable file,
    /// the backup is used.
    pub fn load(&mut self) -> Definitions {
        let (backup, backup_base) = match read(&self.file.backup()) {
            Ok(Some((written, _))) => (by_key(written.instances), written.base.map(by_key)),
            _ => (Definitions::new(), None),
        };
        let found = read(&self.file);
        self.unreadable = found.as_ref().err().cloned();
        self.report_problem(None);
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

    /// Compares the file and its backup with what this process last wrote.
    pub fn inspect(&mut self) -> FileChange {
        if self.checksum.is_some_and(|own| self.file.holds(own)) {
            let backup = self.file.backup();
            if self.backup_checksum.is_some_and(|own| backup.holds(own)) {
                return FileChange::Nothing;
            }
            return FileChange::NeedsWrite;
        }
        let was_unreadable = self.unreadable.is_some();
        match read(&self.file) {
            Ok(Some((written, checksum))) if was_unreadable => {
                self.unreadable = None;
                self.checksum = Some(checksum);
                let file = by_key(written.instances);
                let base = std::mem::replace(&mut self.base, file.clone());
                FileChange::Repaired { base, file }
            }
            // A valid edit stays until the next change, since a restart may follow to apply it.
            Ok(Some(_)) => FileChange::Nothing,
            Ok(None) if !was_unreadable && self.checksum.is_none() => FileChange::Nothing,
            Ok(None) => {
                self.unreadable = None;
                FileChange::NeedsWrite
            }
            Err(_) => FileChange::NeedsWrite,
        }
    }

    /// Writes the file and then its backup, or the backup alone if the file cannot be written.
    pub fn store(&mut self, definitions: Definitions) -> WriteOutcome {
        let mut written = RegistryFile {
            instances: definitions.values().cloned().collect(),
            base: None,
        };
        let backup = self.file.backup();
        if definitions.is_empty() && !self.file.path().exists() && !backup.path().exists() {
            self.checksum = None;
            self.report_problem(None);
            return WriteOutcome::Fully;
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
                    self.report_problem(Some((
                        &error,
                        "registrations are saved in its backup meanwhile",
                    )));
                    return WriteOutcome::Once;
                }
                self.report_problem(Some((
                    &error,
                    "a restart would lose the latest registrations",
                )));
                return WriteOutcome::Nowhere;
            }
        };
        self.base = definitions;
        self.checksum = Some(Checksum::of(&text));
        if let Err(error) = self.file.back_up(&text) {
            self.report_problem(Some((
                &error,
                "the registrations are saved, but have no backup",
            )));
            return WriteOutcome::Once;
        }
        self.backup_checksum = self.checksum;
        self.report_problem(None);
        WriteOutcome::Fully
    }

    /// Returns the text that the file then holds.
    fn write_file(&self, written: &RegistryFile) -> Result<String, StateError> {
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
    fn report_problem(&self, failure: Option<(&StateError, &str)>) {
        let left = "it is left as it is until it is mended or removed";
        let problem = match &self.unreadable {
            Some(error) => Some(match failure {
                Some((_, consequence)) => error.problem(&format!("{left}, and {consequence}")),
                None => error.problem(left),
            }),
            None => failure.map(|(error, consequence)| error.problem(consequence)),
        };
        self.problems.set(PROBLEM_KEY, problem);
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

fn read(file: &StateFile) -> Result<Option<(RegistryFile, Checksum)>, StateError> {
    let Some(text) = file.read_text()? else {
        return Ok(None);
    };
    let written: RegistryFile = file.decode(&text)?;
    for definition in &written.instances {
        let valid = definition.registration.validate();
        valid.map_err(|cause| file.error(cause))?;
    }
    Ok(Some((written, Checksum::of(&text))))
}
