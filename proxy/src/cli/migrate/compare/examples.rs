//! Makes up strings that pass a rule's tests, even if a test is a regular expression.

use regex_syntax::hir::{Class, Hir, HirKind};
use tagway_config::Text;

/// The word that fills the parts of a request that a route leaves open.
pub const FILLER: &str = "sample";
/// The most examples for one regular expression.
const MAX_EXAMPLES: usize = 6;
const MAX_LENGTH: usize = 1024;

/// Returns strings that pass all of `tests` and are `valid`. It may find none though some exist.
pub fn passing(tests: &[Text], valid: impl Fn(&str) -> bool) -> Vec<String> {
    let plain: Vec<_> = tests.iter().take(MAX_EXAMPLES).flat_map(of_text).collect();
    // An expression with no anchor, or a suffix, needs something before it.
    let padded = plain
        .iter()
        .flat_map(|end| [format!("{FILLER}{end}"), format!("/{FILLER}{end}")]);
    // Two tests often describe the two ends of one string.
    let joined = plain.iter().flat_map(|start| {
        let ends = plain.iter();
        ends.flat_map(move |end| [format!("{start}{end}"), format!("{start}{FILLER}{end}")])
    });
    let passes = |text: &String| valid(text) && tests.iter().all(|test| test.accepts(text));
    let mut found: Vec<_> = plain.iter().filter(|text| passes(text)).cloned().collect();
    if found.is_empty() {
        found.extend(padded.chain(joined).find(passes));
    }
    found.dedup();
    found.truncate(MAX_EXAMPLES);
    found
}

fn of_text(test: &Text) -> Vec<String> {
    match test {
        Text::Is(text)
        | Text::StartsWith(text)
        | Text::StartsWithAnyCase(text)
        | Text::EndsWith(text) => vec![text.clone()],
        Text::Matches(pattern) => {
            let parsed = regex_syntax::parse(pattern.0.as_str());
            parsed.map(|hir| of_expression(&hir)).unwrap_or_default()
        }
        _ => Vec::new(),
    }
}

/// Takes each branch of an alternation at least once, but not each combination of branches.
fn of_expression(hir: &Hir) -> Vec<String> {
    let mut examples = match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => vec![String::new()],
        HirKind::Literal(literal) => vec![String::from_utf8_lossy(&literal.0).into_owned()],
        HirKind::Class(class) => Vec::from_iter(plainest_member(class).map(String::from)),
        HirKind::Capture(group) => of_expression(&group.sub),
        HirKind::Alternation(branches) => branches.iter().flat_map(of_expression).collect(),
        HirKind::Repetition(repetition) => {
            let times = (repetition.min as usize).clamp(1, MAX_LENGTH);
            let once = of_expression(&repetition.sub).into_iter();
            let repeated = once.map(|text| text.repeat(times));
            let never = (repetition.min == 0).then(String::new);
            repeated.chain(never).collect()
        }
        HirKind::Concat(parts) => {
            let parts: Vec<_> = parts.iter().map(of_expression).collect();
            let count = parts.iter().map(Vec::len).max().unwrap_or(0);
            let nth = |n: usize| -> Option<String> {
                let pieces = parts.iter().map(|part| part.get(n).or(part.first()));
                pieces.map(|piece| piece.map(String::as_str)).collect()
            };
            (0..count).filter_map(nth).collect()
        }
    };
    examples.retain(|text| text.len() <= MAX_LENGTH);
    examples.truncate(MAX_EXAMPLES);
    examples
}

fn plainest_member(class: &Class) -> Option<char> {
    let contains = |c: &char| match class {
        Class::Unicode(class) => class.iter().any(|it| (it.start()..=it.end()).contains(c)),
        Class::Bytes(class) => {
            let mut ranges = class.iter();
            ranges.any(|it| (char::from(it.start())..=char::from(it.end())).contains(c))
        }
    };
    let letters_and_digits = ('a'..='z').chain('1'..='9').chain('A'..='Z');
    let others = "0-_".chars().chain('!'..='~').chain([' ']);
    letters_and_digits.chain(others).find(contains)
}
