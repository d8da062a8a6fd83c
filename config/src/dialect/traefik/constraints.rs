//! Traefik's constraints, which choose by their tags the instances that a proxy publishes.
//!
//! A constraint has the grammar of a rule, with the matchers `Tag` and `TagRegex`. One that cannot
//! be read publishes nothing, since it may be all that keeps internal services off a public proxy.

use serde::Deserialize;

use super::rule::expression::{Call, Expression};
use super::rule::go_regex::{self, Subject};
use crate::{TagBudget, Text};

/// The value of `constraints`, or the reason why it cannot be read.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "String")]
pub(crate) struct Constraints(Result<Test, String>);

/// A test of an instance's tags.
#[derive(Debug, Clone, PartialEq)]
enum Test {
    All(Vec<Test>),
    Any(Vec<Test>),
    Not(Box<Test>),
    /// One of the tags passes.
    Tag(Text),
}

impl Constraints {
    /// Whether an instance with these tags is published.
    pub fn admit(&self, tags: &[String]) -> Result<bool, &str> {
        match &self.0 {
            Ok(test) => Ok(test.passes(tags)),
            Err(cause) => Err(cause),
        }
    }
}

impl Default for Constraints {
    fn default() -> Self {
        Self(Ok(Test::All(Vec::new())))
    }
}

impl From<String> for Constraints {
    fn from(text: String) -> Self {
        if text.trim().is_empty() {
            return Self::default();
        }
        let expression = Expression::parse(&text, &["Tag", "TagRegex"]);
        Self(expression.and_then(|it| Test::compile(&it, &TagBudget::default())))
    }
}

impl Test {
    fn compile(expression: &Expression, budget: &TagBudget) -> Result<Self, String> {
        let each = |parts: &[Expression]| {
            let tests = parts.iter().map(|part| Self::compile(part, budget));
            tests.collect::<Result<Vec<_>, _>>()
        };
        match expression {
            Expression::All(parts) => each(parts).map(Self::All),
            Expression::Any(parts) => each(parts).map(Self::Any),
            Expression::Not(inner) => Ok(Self::Not(Box::new(Self::compile(inner, budget)?))),
            Expression::Call(call) => tag_test(call, budget).map(Self::Tag),
        }
    }

    fn passes(&self, tags: &[String]) -> bool {
        match self {
            Self::All(parts) => parts.iter().all(|part| part.passes(tags)),
            Self::Any(parts) => parts.iter().any(|part| part.passes(tags)),
            Self::Not(inner) => !inner.passes(tags),
            Self::Tag(text) => tags.iter().any(|tag| text.accepts(tag)),
        }
    }
}

fn tag_test(call: &Call, budget: &TagBudget) -> Result<Text, String> {
    match (call.name, call.values.as_slice()) {
        ("Tag", [tag]) => Ok(Text::Is(tag.clone())),
        (_, [pattern]) => {
            let patterns = budget.patterns_of(pattern);
            go_regex::pattern(pattern, Subject::Text, &patterns).map(Text::Matches)
        }
        (name, _) => Err(format!("{name} takes one value")),
    }
}
