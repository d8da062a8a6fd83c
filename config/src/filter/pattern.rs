//! Regular expressions of bounded size.
//!
//! [`Pattern`] compares by its text, so that routes which hold one can be compared and hashed.
//! [`SizedPattern`] also estimates an expression's cost, for the budget of a service's tags.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

use regex::{Regex, RegexBuilder};
use serde::Deserialize;

const MAX_PATTERN_SIZE: usize = 1 << 20;
pub(crate) const MIN_PATTERN_SIZE: usize = 4 << 10;
/// How large a tag's expression may let its lazy DFA grow, as a multiple of its own size.
const CACHE_FACTOR: usize = 8;
/// A search keeps a position for each group in each state, so each this many groups add the size
/// once more.
const GROUPS_PER_SIZE: usize = 8;
/// The size charged for a wide class that ignores case. Case folding visits each character in the
/// class, which takes milliseconds.
const WIDE_CLASS_SIZE: usize = 256 << 10;

/// A compiled regular expression, which is compared, ordered and hashed by its text.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(pub Regex);

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl Eq for Pattern {}

impl Ord for Pattern {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.as_str().cmp(other.0.as_str())
    }
}

impl PartialOrd for Pattern {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.as_str().hash(hasher);
    }
}

impl TryFrom<String> for Pattern {
    type Error = regex::Error;

    fn try_from(text: String) -> Result<Self, regex::Error> {
        RegexBuilder::new(&text)
            .size_limit(MAX_PATTERN_SIZE)
            .build()
            .map(Self)
    }
}

/// A regular expression from a tag, with its cost. An invalid expression still costs the attempt to
/// compile it.
#[derive(Debug)]
pub(crate) struct SizedPattern {
    pub pattern: Result<Pattern, regex::Error>,
    /// The estimated cost, in bytes.
    pub size: usize,
}

impl SizedPattern {
    /// Compiles `text` and measures it. The regex crate does not report a size, so this raises the
    /// size limit until the expression fits.
    pub fn compile(text: &str) -> Self {
        let folding = wide_classes_to_fold(text) * WIDE_CLASS_SIZE;
        if folding > MAX_PATTERN_SIZE {
            return Self {
                pattern: Err(regex::Error::CompiledTooBig(MAX_PATTERN_SIZE)),
                size: MIN_PATTERN_SIZE,
            };
        }
        let mut size = MIN_PATTERN_SIZE;
        loop {
            let built = RegexBuilder::new(text)
                .size_limit(size)
                .dfa_size_limit((size * CACHE_FACTOR).min(MAX_PATTERN_SIZE))
                .build();
            if matches!(built, Err(regex::Error::CompiledTooBig(_))) && size < MAX_PATTERN_SIZE {
                size *= 4;
                continue;
            }
            let groups = built.as_ref().map_or(0, Regex::captures_len);
            return Self {
                pattern: built.map(Pattern),
                size: size * (1 + groups / GROUPS_PER_SIZE) + folding,
            };
        }
    }
}

/// Counts the classes that are slow to case-fold: Unicode classes, negated classes within a class,
/// and ranges that end above U+0FFF. Returns 0 unless `text` ignores case.
fn wide_classes_to_fold(text: &str) -> usize {
    let sets_flag = |group: &str| {
        let mut flags = group.chars().take_while(|c| "imsU".contains(*c));
        flags.any(|flag| flag == 'i')
    };
    if !text.split("(?").skip(1).any(sets_flag) {
        return 0;
    }
    let mut wide = 0;
    let mut depth = 0_usize;
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match (c, chars.peek().copied()) {
            ('\\', escaped) => {
                wide += usize::from(matches!(escaped, Some('p' | 'P')));
                chars.next();
            }
            ('[', next) => {
                wide += usize::from(depth > 0 && next == Some('^'));
                depth += 1;
            }
            (':', Some('^')) => wide += usize::from(depth > 0),
            (']', _) => depth = depth.saturating_sub(1),
            ('-', Some(end)) => wide += usize::from(depth > 0 && end > '\u{fff}'),
            _ => {}
        }
    }
    wide
}
