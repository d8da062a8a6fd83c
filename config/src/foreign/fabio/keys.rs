//! Takes Fabio's keys out of the parsed file, and reads their values as Fabio does.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use crate::foreign::{Node, Translation};
use crate::parse_duration;

/// The keys that are yet to be translated, and the translation so far.
pub(super) struct Keys<'a> {
    pub root: &'a mut Node,
    pub out: &'a mut Translation,
}

/// A key of the file, or an option within a key's value.
#[derive(Clone)]
pub(super) struct Property {
    pub file: String,
    pub line: usize,
    /// The name in messages, such as `proxy.matcher` or `proxy.addr tlsmin`.
    pub key: String,
    pub value: String,
}

impl Keys<'_> {
    /// Takes a key, even if its value is empty.
    pub fn take_raw(&mut self, key: &str) -> Option<Property> {
        let node = self.root.take(key)?;
        Some(self.property(key, node.line, node.text()?.trim()))
    }

    /// Takes a key that has a value.
    pub fn take(&mut self, key: &str) -> Option<Property> {
        self.take_raw(key).filter(|it| !it.value.is_empty())
    }

    /// Takes a key, or stands in for it with Fabio's default on the file's first line.
    pub fn take_or(&mut self, key: &str, default: &str) -> Property {
        let taken = self.take(key);
        taken.unwrap_or_else(|| self.property(key, 1, default))
    }

    /// Takes every key that begins with `prefix`, which is in lower case, and has a value.
    pub fn take_all(&mut self, prefix: &str) -> Vec<Property> {
        let mut names = self.remaining();
        names.retain(|name| name.to_lowercase().starts_with(prefix));
        names.iter().filter_map(|name| self.take(name)).collect()
    }

    /// The keys that have not been taken, as they are written.
    pub fn remaining(&self) -> Vec<String> {
        let leaves = self.root.leaves().into_iter();
        leaves.map(|(key, ..)| key).collect()
    }

    /// Gives one of tagway's keys the text of one of Fabio's.
    pub fn copy(&mut self, key: &str, to: &[&str]) {
        if let Some(property) = self.take(key) {
            self.out.set(to, property.value);
        }
    }

    /// Gives one of tagway's keys a duration. Fabio's 0 means none, and leaves tagway's default.
    pub fn copy_duration(&mut self, key: &str, to: &[&str]) -> Result<(), String> {
        if let Some(duration) = self.take_duration(key)? {
            self.set_duration(to, duration);
        }
        Ok(())
    }

    pub fn take_duration(&mut self, key: &str) -> Result<Option<Duration>, String> {
        self.take(key).map_or(Ok(None), |it| it.duration())
    }

    pub fn take_flag(&mut self, key: &str, default: bool) -> Result<bool, String> {
        self.take(key).map_or(Ok(default), |it| it.flag())
    }

    pub fn set_duration(&mut self, to: &[&str], duration: Duration) {
        let text = humantime::format_duration(duration).to_string();
        self.out.set(to, text);
    }

    pub fn unsupported(&mut self, property: &Property, effect: impl Into<String>) {
        self.out.unsupported(property.line, &property.key, effect);
    }

    pub fn difference(&mut self, property: &Property, effect: impl Into<String>) {
        self.out.difference(property.line, &property.key, effect);
    }

    /// Lists the keys with each prefix as harmless differences, with that prefix's effect.
    pub fn list_harmless(&mut self, effects: &[(&str, &str)]) {
        for (prefix, effect) in effects {
            for property in self.take_all(prefix) {
                self.difference(&property, *effect);
            }
        }
    }

    fn property(&self, key: &str, line: usize, value: &str) -> Property {
        Property {
            file: self.out.file().to_owned(),
            line,
            key: key.to_owned(),
            value: value.to_owned(),
        }
    }
}

impl Property {
    /// An error that refuses the file, as Fabio would.
    pub fn error(&self, cause: impl Display) -> String {
        format!("{}:{}: {}: {cause}", self.file, self.line, self.key)
    }

    /// Parses the value. `form` says what it should be, as in "a number".
    pub fn parse<T: FromStr>(&self, form: &str) -> Result<T, String> {
        let parsed = self.value.parse();
        parsed.map_err(|_| self.error(format!("{:?} is not {form}", self.value)))
    }

    /// Returns the one of `words` that the value is, in any letter case.
    pub fn one_of(&self, words: &[&'static str]) -> Result<&'static str, String> {
        let found = words.iter().find(|it| it.eq_ignore_ascii_case(&self.value));
        let cause = || format!("{:?} is none of {}", self.value, words.join(", "));
        found.copied().ok_or_else(|| self.error(cause()))
    }

    pub fn flag(&self) -> Result<bool, String> {
        match self.value.to_ascii_lowercase().as_str() {
            "true" | "t" | "1" => Ok(true),
            "false" | "f" | "0" => Ok(false),
            _ => Err(self.error(format!("write true or false, not {:?}", self.value))),
        }
    }

    /// Parses a duration. Returns `None` for 0.
    pub fn duration(&self) -> Result<Option<Duration>, String> {
        let duration = parse_duration(&self.value).map_err(|cause| self.error(cause))?;
        Ok(Some(duration).filter(|it| !it.is_zero()))
    }
}
