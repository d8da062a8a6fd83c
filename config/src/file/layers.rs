//! Merges several TOML texts into one table, and finds the text that an error is about.
//!
//! Tables merge by key, arrays of tables are appended, and any other value of a higher layer
//! replaces the lower one. The layers' byte ranges are laid end to end, so a range in the merged
//! table still names one layer and one line.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{ConfigError, FileError};
use super::placeholders::{self, Finding};
use crate::Overrides;
use crate::text::canonical_name;

/// The tables whose keys are names in any letter case, and whose values are replaced whole.
const BY_NAME: [&str; 3] = ["filter", "listener_filters", "proxy_protocol"];

/// A layer of the config, as TOML text.
pub(super) struct Layer {
    name: String,
    text: String,
    /// Where the text begins among the byte ranges of all layers.
    offset: usize,
    pub placeholders: Vec<Finding>,
}

impl Layer {
    /// Makes a layer whose byte ranges come after those of `others`.
    pub fn new(name: String, text: String, others: &[Layer]) -> Self {
        let ends = others.iter().map(|layer| layer.range().end);
        Self {
            offset: ends.max().unwrap_or(0),
            name,
            text,
            placeholders: Vec::new(),
        }
    }

    /// Looks for placeholders in the text and in `flags`, and fails for one in a secret.
    pub fn with_placeholders(mut self, flags: &Overrides) -> Result<Self, ConfigError> {
        self.placeholders = placeholders::find(&self.name, &self.text, flags);
        match self.placeholders.iter().find(|finding| finding.is_secret) {
            Some(secret) => Err(ConfigError::new(secret.message.clone())),
            None => Ok(self),
        }
    }

    pub fn parse(&self) -> Result<DeTable<'_>, ConfigError> {
        match DeTable::parse(&self.text) {
            Ok(table) => Ok(shift_table(table.into_inner(), self.offset)),
            Err(error) => Err(self.locate_own(error.into())),
        }
    }

    /// Whether an error of the merged table lies in this layer.
    pub fn holds(&self, error: &FileError) -> bool {
        error.start().is_some_and(|at| self.range().contains(&at))
    }

    /// Gives an error of the merged table this layer's name and line.
    pub fn locate(&self, error: FileError) -> ConfigError {
        self.locate_own(error.moved_back(self.offset))
    }

    fn locate_own(&self, error: FileError) -> ConfigError {
        let error = error.with_likely_cause(&self.placeholders);
        error.locate(&self.name, &self.text)
    }

    /// The layer's byte range, with one more byte for an error at the end of the text.
    fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.text.len() + 1
    }
}

/// Lays `upper` over `lower`. Both are whole files.
pub(super) fn merge<'a>(mut lower: DeTable<'a>, upper: DeTable<'a>) -> DeTable<'a> {
    let mut merged = DeTable::new();
    for (key, mut value) in upper {
        // A key that is also a flag may be spelled with dashes.
        let name = canonical_name(key.get_ref());
        let below = lower.keys().find(|it| canonical_name(it.get_ref()) == name);
        if let Some(below) = below.cloned().and_then(|key| lower.remove(&key)) {
            match (below.into_inner(), value.get_mut()) {
                (DeValue::Table(below), DeValue::Table(table))
                    if BY_NAME.contains(&key.get_ref().as_ref()) =>
                {
                    add_other_names(below, table);
                }
                (below, value) => merge_value(below, value),
            }
        }
        merged.insert(key, value);
    }
    merged.extend(lower);
    merged
}

fn add_other_names<'a>(lower: DeTable<'a>, upper: &mut DeTable<'a>) {
    let folded = |name: &str| name.trim().to_ascii_lowercase();
    let names = upper.keys().map(|name| folded(name.get_ref()));
    let names = std::collections::HashSet::<_>::from_iter(names);
    let others = lower.into_iter();
    upper.extend(others.filter(|(name, _)| !names.contains(&folded(name.get_ref()))));
}

fn merge_value<'a>(lower: DeValue<'a>, upper: &mut DeValue<'a>) {
    match (lower, upper) {
        (DeValue::Table(lower), DeValue::Table(upper)) => {
            for (key, below) in lower {
                match upper.get_mut(&key) {
                    Some(value) => merge_value(below.into_inner(), value.get_mut()),
                    None => {
                        upper.insert(key, below);
                    }
                }
            }
        }
        (DeValue::Array(lower), DeValue::Array(upper)) => {
            let items = lower.iter().chain(upper.iter());
            if items.clone().all(|item| item.get_ref().is_table()) {
                *upper = items.cloned().collect();
            }
        }
        _ => {}
    }
}

fn shift_table(table: DeTable<'_>, by: usize) -> DeTable<'_> {
    let entries = table.into_iter().map(|(key, value)| {
        let key = Spanned::new(shift(key.span(), by), key.into_inner());
        (key, shift_value(value, by))
    });
    entries.collect()
}

fn shift_value(value: Spanned<DeValue<'_>>, by: usize) -> Spanned<DeValue<'_>> {
    let span = shift(value.span(), by);
    let value = match value.into_inner() {
        DeValue::Table(table) => DeValue::Table(shift_table(table, by)),
        DeValue::Array(items) => {
            let items = items.into_iter().map(|item| shift_value(item, by));
            DeValue::Array(items.collect())
        }
        scalar => scalar,
    };
    Spanned::new(span, value)
}

fn shift(span: Range<usize>, by: usize) -> Range<usize> {
    span.start + by..span.end + by
}

/// Returns the keys that lead to what begins at byte `at`, and its text if it is a string.
pub(super) fn path_to(table: &DeTable<'_>, at: usize) -> Option<(Vec<String>, Option<String>)> {
    table.iter().find_map(|(key, value)| {
        let is_key = key.span().start == at;
        let (mut path, text) = path_in(value, at).or(is_key.then(Default::default))?;
        path.insert(0, key.get_ref().to_string());
        Some((path, text))
    })
}

fn path_in(value: &Spanned<DeValue<'_>>, at: usize) -> Option<(Vec<String>, Option<String>)> {
    let inside = match value.get_ref() {
        DeValue::Table(table) => path_to(table, at),
        DeValue::Array(items) => items.iter().find_map(|item| path_in(item, at)),
        _ => None,
    };
    let text = || value.get_ref().as_str().map(str::to_owned);
    inside.or_else(|| (value.span().start == at).then(|| (Vec::new(), text())))
}
