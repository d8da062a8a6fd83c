//! Decides which policy is in force: the file's, or where that is bad, the last good one.
//!
//! The policy in force is kept in the file's backup, so that a restart changes nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use tagway_config::{Colors, Policy, Problem, Role, Split};
use tokio::sync::watch;

use super::file::{Policies, decode, encode};
use crate::feed::Feed;
use crate::files::state_file::{StateError, StateFile};
use crate::model::PolicyKeys;

/// The reason under which the feed's changes are blocked while no policy is known.
const FIRST_POLICY: &str = "local policy";
const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 3600);

/// The policy file's content, and the policy in force. Every method blocks.
#[derive(Debug)]
pub(super) struct PolicyStore {
    feed: Feed,
    file: Option<StateFile>,
    colors: Option<watch::Receiver<Colors>>,
    /// The file as it was last read or written. `None` if it is missing.
    text: Option<String>,
    /// The last good file's content, which may have bad values.
    written: Policies,
    /// `written`, with each bad value replaced by its last good one. `None` while unknown.
    in_force: Option<Policies>,
    /// Whether this process has accepted the file yet.
    has_loaded: bool,
    read_failed: bool,
    /// The feed's keys for the problems that name bad values.
    bad_values: BTreeSet<String>,
}

impl PolicyStore {
    pub fn open(
        feed: &Feed,
        file: Option<StateFile>,
        colors: Option<watch::Receiver<Colors>>,
    ) -> Self {
        let mut store = Self {
            feed: feed.clone(),
            file,
            colors,
            text: None,
            written: Policies::new(),
            in_force: None,
            has_loaded: false,
            read_failed: false,
            bad_values: BTreeSet::new(),
        };
        if store.reload().is_err() && store.in_force.is_none() {
            // With no policy, each service's first color would get its traffic.
            feed.block_changes(FIRST_POLICY, FOREVER);
        }
        store
    }

    pub fn written(&self) -> &Policies {
        &self.written
    }

    /// Reads the file and puts it in force. A failure is listed as a problem, as well as returned.
    pub fn reload(&mut self) -> Result<(), StateError> {
        let Some(file) = self.file.clone() else {
            return Ok(());
        };
        let restored = if self.in_force.is_none() {
            read_backup(&file)
        } else {
            None
        };
        let last_good = self.in_force.clone().or(restored);
        let read = self.read(&file, last_good.as_ref());
        self.read_failed = read.is_err();
        match read {
            Ok(policies) => {
                self.accept(policies, &last_good.unwrap_or_default());
                Ok(())
            }
            Err(error) => {
                let consequence = if last_good.is_some() {
                    "the last good policy stands"
                } else {
                    "no last good policy is saved, so no service gets traffic until the file is mended"
                };
                self.feed
                    .set_problem("policy/file", Some(error.problem(consequence)));
                if let Some(last_good) = last_good {
                    self.enforce(last_good);
                }
                Err(error)
            }
        }
    }

    /// Tries again what has failed. A good file is not read, as an editor may be halfway through
    /// it.
    pub fn retry(&mut self) -> Result<(), StateError> {
        if self.read_failed || !self.bad_values.is_empty() {
            return self.reload();
        }
        if let Some(in_force) = &self.in_force {
            self.back_up(in_force);
        }
        Ok(())
    }

    /// Writes `policies` and puts them in force. Fails if the file was edited since it was last
    /// read.
    pub fn save(&mut self, policies: Policies) -> Result<(), StateError> {
        if let Some(file) = &self.file
            && policies != self.written
        {
            if !self.feed.may_save() {
                return Err(file.error("belongs to the process that has taken over".to_owned()));
            }
            let text = encode(file, &policies)?;
            let staged = file.stage(&text)?;
            if file.read_text()? != self.text {
                return Err(file.error("was edited during this write: try again".to_owned()));
            }
            let in_force = self.in_force.clone().unwrap_or_default();
            if encode(file, &in_force)?.starts_with(&text) {
                // Beside the old backup, a crash would leave the new file looking cut short.
                std::fs::remove_file(file.backup().path()).ok();
            }
            staged.commit()?;
            let old_text = self.text.replace(text).unwrap_or_default();
            if old_text
                .lines()
                .any(|line| line.trim_start().starts_with('#'))
            {
                let file = file.path().display();
                tracing::warn!(%file, "a policy write has dropped the file's comments");
            }
        }
        self.accept(policies, &self.in_force.clone().unwrap_or_default());
        Ok(())
    }

    fn read(
        &mut self,
        file: &StateFile,
        last_good: Option<&Policies>,
    ) -> Result<Policies, StateError> {
        self.text = file.read_text()?;
        let Some(text) = &self.text else {
            return Ok(last_good.cloned().unwrap_or_default());
        };
        let policies = decode(file, text)?;
        if last_good.is_none() {
            // A bad value has no last good one to fall back on.
            for (service, key, value) in deciding_keys(&policies) {
                if let Some(cause) = self.value_error(key, value) {
                    return Err(file.error(format!("{service:?}: {cause}")));
                }
            }
        }
        // A file that is cut at the end of a line is still valid. While tagway runs, that cannot
        // be told from an edit. At a start, damage is the likelier cause.
        if !self.has_loaded && looks_cut_short(file, text, &policies) {
            let cause = "looks cut short (if its end was removed on purpose, add a comment to it)";
            return Err(file.error(cause.to_owned()));
        }
        Ok(policies)
    }

    /// Puts `written` in force, except for the bad values that have a last good one.
    fn accept(&mut self, written: Policies, last_good: &Policies) {
        let mut policies = written.clone();
        let mut bad_values = BTreeSet::new();
        for (service, keys) in &mut policies {
            for (key, value) in keys {
                let old = last_good.get(service).and_then(|keys| keys.get(key));
                if let Some(old) = old.filter(|old| *old != value)
                    && let Some(cause) = self.value_error(key, value)
                {
                    value.clone_from(old);
                    let name = format!("policy/value/{service}/{key}");
                    let problem = Problem::new("bad-policy", cause).in_service(service);
                    self.feed.set_problem(&name, Some(problem));
                    bad_values.insert(name);
                }
            }
        }
        for mended in self.bad_values.difference(&bad_values) {
            self.feed.set_problem(mended, None);
        }
        self.bad_values = bad_values;

        let is_missing = self.text.is_none() && !policies.is_empty();
        let mut problem = None;
        if is_missing && let Some(file) = &self.file {
            let consequence = "the last good policy stands. To clear all policy, leave only \
                               `format = 1` and a comment in the file";
            problem = Some(file.error("is missing".to_owned()).problem(consequence));
        }
        self.feed.set_problem("policy/file", problem);
        self.written = written;
        self.has_loaded = true;
        self.enforce(policies);
    }

    /// Why the consumer could not use `value`, if it could not.
    fn value_error(&self, key: &str, value: &str) -> Option<String> {
        let colors = self.colors.as_ref()?.borrow();
        let keys = PolicyKeys::from([(key.to_owned(), value.to_owned())]);
        let (_, mut errors) = Policy::read(&keys, &Policy::default(), &colors);
        errors.pop()
    }

    /// Backs up `new` and publishes what it changes. The backup comes first, so that it is never
    /// older than the policy that traffic follows.
    fn enforce(&mut self, new: Policies) {
        self.back_up(&new);
        let old = self.in_force.take().unwrap_or_default();
        let changed: BTreeSet<_> = old
            .keys()
            .chain(new.keys())
            .filter(|&service| old.get(service) != new.get(service))
            .collect();
        if !changed.is_empty() {
            let with_keys =
                |name: &String| (name.clone(), new.get(name).cloned().unwrap_or_default());
            self.feed
                .publish_policies(changed.into_iter().map(with_keys));
        }
        self.in_force = Some(new);
        self.feed.unblock_changes(FIRST_POLICY);
    }

    fn back_up(&self, policies: &Policies) {
        let Some(file) = &self.file else {
            return;
        };
        if !self.feed.may_save() {
            return;
        }
        if policies.is_empty() && !file.path().exists() && !file.backup().path().exists() {
            return;
        }
        let saved = encode(file, policies).and_then(|text| file.back_up(&text));
        let consequence = "a start with a bad policy file would have no last good policy";
        let problem = saved.err().map(|error| error.problem(consequence));
        self.feed.set_problem("policy/backup", problem);
    }
}

fn read_backup(file: &StateFile) -> Option<Policies> {
    let backup = file.backup();
    decode(&backup, &backup.read_text().ok()??).ok()
}

/// Whether `text` is the beginning of the backup, and lacks a key that decides a color.
fn looks_cut_short(file: &StateFile, text: &str, policies: &Policies) -> bool {
    let Some(backup) = read_backup(file) else {
        return false;
    };
    let lacks = |service: &str, key: &str| {
        policies
            .get(service)
            .is_none_or(|keys| !keys.contains_key(key))
    };
    deciding_keys(&backup).any(|(service, key, _)| lacks(service, key))
        && encode(file, &backup).is_ok_and(|whole| whole.starts_with(text))
}

/// The service, key and value of each key that decides which color gets the traffic.
fn deciding_keys(policies: &Policies) -> impl Iterator<Item = (&str, &str, &str)> {
    policies.iter().flat_map(|(service, keys)| {
        [Role::Live.key(), Split::KEY]
            .into_iter()
            .filter_map(move |key| Some((service.as_str(), key, keys.get(key)?.as_str())))
    })
}
