//! Tests of Traefik's rule parsers, and of the translation of Go's regular expressions.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::go_regex::{Subject, quote};
use super::*;
use crate::{PathEdit, Pattern, TagBudget, Text};

fn parse(text: &str, syntax: Syntax) -> Result<Rule, String> {
    super::parse(text, syntax, &TagBudget::default().patterns_of(()))
}

fn parse_v1(text: &str) -> Result<(Rule, Vec<PathEdit>), String> {
    super::parse_v1(text, &TagBudget::default().patterns_of(()))
}

fn parse_tcp(text: &str) -> Result<tcp::TcpRule, String> {
    super::parse_tcp(text, Syntax::Either, &TagBudget::default().patterns_of(()))
}

fn pattern(go: &str, subject: Subject) -> Result<Pattern, String> {
    go_regex::pattern(go, subject, &TagBudget::default().patterns_of(()))
}

fn either(text: &str) -> Rule {
    parse(text, Syntax::Either).unwrap()
}

/// Whether a rule of one matcher accepts `value` as its host, path or header.
fn accepts(rule: &Rule, value: &str) -> bool {
    match rule {
        Rule::Any(parts) => parts.iter().any(|part| accepts(part, value)),
        Rule::Host(text) | Rule::Path(text) | Rule::Header(_, text) | Rule::Query(_, text) => {
            text.accepts(value)
        }
        other => panic!("{other:?} is no single matcher"),
    }
}

#[test]
fn and_binds_tighter_than_or() {
    let [a, b, c] = ["A", "B", "C"].map(|method| Rule::Method(method.into()));
    assert_eq!(
        either(" Method(`a`) || !method(\"\\x62\",)&&METHOD( `c` )\r\n"),
        Rule::Any(vec![a, Rule::All(vec![Rule::Not(b.into()), c])])
    );
}

#[test]
fn each_matcher_is_read_in_the_syntax_that_it_shows() {
    for (rule, yes, no) in [
        ("Host(`A.com.`, `b.com`)", "a.com", "x.a.com"),
        ("Host(`*.a.com`)", "x.a.com", "y.x.a.com"),
        ("HostRegexp(`{sub}.A.com`)", "x.a.com", "x.a.com.org"),
        ("HostRegexp(`{s:a{2}}.com`)", "aa.com", "aaxcom"),
        (r"HostRegexp(`a{2,3}\.com`)", "x.aa.com.org", "a.com"),
        (r"HostRegexp(`^\p{Latin}{2}$`)", "ab", "a1"),
        ("Path(`/u/{id:[0-9]+}`)", "/u/12", "/u/12/x"),
        ("PathPrefix(`/u/{id}/`)", "/u/12/x", "/u//x"),
        ("PathPrefix(`/é b`)", "/%C3%A9%20bc", "/%C3%A9"),
        ("PathRegexp(`^/é+$`)", "/%C3%A9%C3%A9", "/%C3%A99"),
        ("Query(`k`)", "", "1"),
        ("Query(`k=a=b`)", "a=b", "a"),
        ("Query(`k`, `a=b`)", "a=b", "b"),
    ] {
        let parsed = either(rule);
        assert!(accepts(&parsed, yes) && !accepts(&parsed, no), "{rule}");
    }
}

#[test]
fn one_sign_of_v2_settles_the_whole_rule() {
    let rule = "HostRegexp(`a.com`) && Method(`GET`, `PUT`)";
    assert_eq!(Ok(either(rule)), parse(rule, Syntax::V2));
    let literal = Rule::Path(Text::Is("/{id}".into()));
    let stated = parse("Path(`/{id}`)", Syntax::V3).unwrap();
    assert!(matches!(stated, Rule::Any(spellings) if spellings.contains(&literal)));
}

#[test]
fn regular_expressions_mean_what_they_do_in_go() {
    for (go, yes, no) in [
        (r"^\d$", "7", "٧"),
        (r"^[\w-]+$", "a-b", "é"),
        (r"^\S\B\W$", "é-", " -"),
        (r"a\b", "aé", "ab"),
        (r"^\Qa.b\E+$", "a.bb", "axb"),
        (r"^{a}b{,2}$", "{a}b{,2}", "{a}b"),
        (r"^[]a[&&~~]+$", "][&~", "b"),
        (r"^[:alpha:]$", ":", "z"),
        (r"^[[:^alpha:]]$", ":", "z"),
        (r"\<\101\x{42}\p{^Greek}\z", "<ABc", "<ABλ"),
        (r"(?i:(?P<n>a))b", "Ab", "AB"),
    ] {
        let regex = pattern(go, Subject::Text).unwrap().0;
        assert!(regex.is_match(yes) && !regex.is_match(no), "{go}");
    }
}

#[test]
fn a_refusal_names_its_cause() {
    let deep = format!("{}Host(`a`)", "!(".repeat(100_000));
    let wide = ["Host(`a`)"; 129].join("||");
    let long = format!("PathRegexp(`{}`)", "a".repeat(1025));
    for (rule, cause) in [
        ("", "ends where a matcher"),
        ("Host('a')", "backticks or double quotes at character 6"),
        ("Host(`a`) & Path(`/`)", "expected && or ||"),
        ("Host(`a)", "not closed"),
        ("Host(``)", "empty value"),
        ("Host(`é.com`)", "Punycode"),
        (r#"HostRegexp("a\.b")"#, "unknown escape"),
        ("pathPrefix(`/`)", "did you mean `PathPrefix`"),
        ("Path(`a`)", "must start with /"),
        ("Path(`/{a}}`)", "braces"),
        ("Header(`a`)", "a name and a value"),
        ("Headers(`a`, `b`) && PathRegexp(`c`)", "mixes two syntaxes"),
        ("ClientIP(`10.0.0/8`)", "not a network"),
        ("PathRegexp(`(?!a)`)", "look-around"),
        ("PathRegexp(`(a`)", "unclosed group"),
        ("PathRegexp(`(a{1000}){1000}`)", "too large"),
        (&deep, "at most 32 deep"),
        (&wide, "at most 128 values"),
        (&long, "at most 1024 bytes"),
    ] {
        let message = parse(rule, Syntax::Either).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_tcp_rule_is_indexed_by_the_names_that_it_is_limited_to() {
    for (rule, expected) in [
        ("HostSNI(`B.com`, `*.a.com`) && ALPN(`h2`)", ".a.com b.com"),
        ("HostSNI(`a.com`) || ClientIP(`::1`)", ""),
        ("HostSNI(`a.com`, `*`)", ""),
        ("!HostSNI(`a.com`)", ""),
    ] {
        let hosts = parse_tcp(rule).unwrap().hosts;
        let hosts: Vec<_> = hosts.iter().map(|host| host.suffix()).collect();
        assert_eq!(hosts.join(" "), expected, "{rule}");
    }
    for (rule, cause) in [
        ("HostSNI(`a.com:443`)", "no port"),
        ("ALPN(`acme-tls/1`)", "reserved"),
        ("Host(`a.com`)", "unknown matcher"),
    ] {
        assert!(parse_tcp(rule).unwrap_err().contains(cause), "{rule}");
    }
}

#[test]
fn v1_strips_before_it_adds() {
    let (rule, edits) =
        parse_v1("AddPrefix:/v1; Host: a.com, B.com;PathPrefixStrip:/a,/a/b;").unwrap();
    assert_eq!(
        rule,
        either("Host(`a.com`,`b.com`) && PathPrefix(`/a`,`/a/b`)")
    );
    let strip = PathEdit::StripPrefix(vec!["/a/b".into(), "/a".into()]);
    assert_eq!(edits, [strip, PathEdit::Prepend("/v1".into())]);
    for broken in ["", ";", "Host:", "Host(`a.com`)", "Hots:a.com", "Headers:a"] {
        assert!(parse_v1(broken).is_err(), "{broken}");
    }
}

fn expressions() -> impl Strategy<Value = Expression> {
    let values = prop::collection::vec("(?s).{1,5}", 1..3);
    let call = (prop::sample::select(matchers::NAMES), values)
        .prop_map(|(name, values)| Expression::Call(Call { name, values }));
    call.prop_recursive(3, 12, 3, |inner| {
        let parts = || prop::collection::vec(inner.clone(), 2..4);
        prop_oneof![
            parts().prop_map(Expression::All),
            parts().prop_map(Expression::Any),
            inner.clone().prop_map(|part| Expression::Not(part.into())),
        ]
    })
}

/// Has parentheses only around a part that binds more loosely than `tightness`.
fn print(expression: &Expression, tightness: u8) -> String {
    let (parts, operator, own) = match expression {
        Expression::Any(parts) => (parts, " || ", 0),
        Expression::All(parts) => (parts, "&&", 1),
        Expression::Not(inner) => return format!("!{}", print(inner, 2)),
        Expression::Call(Call { name, values }) => {
            let escape = |c: char| format!(r"\U{:08x}", u32::from(c));
            let quoted = values.iter().map(|value| {
                if value.contains(['`', '\r']) {
                    format!("\"{}\"", value.chars().map(escape).collect::<String>())
                } else {
                    format!("`{value}`")
                }
            });
            return format!("{name}({})", quoted.collect::<Vec<_>>().join(", "));
        }
    };
    let parts: Vec<_> = parts.iter().map(|part| print(part, own + 1)).collect();
    if own < tightness {
        format!("({})", parts.join(operator))
    } else {
        parts.join(operator)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_printed_expression_parses_to_itself(expression in expressions()) {
        let text = print(&expression, 0);
        prop_assert_eq!(Expression::parse(&text, matchers::NAMES), Ok(expression));
    }

    #[test]
    fn any_value_is_read_or_refused_with_a_cause(
        name in prop::sample::select([matchers::NAMES, &["HostSNI", "PathStripRegex"]].concat()),
        value in r#"/?([\\{}\[\]():,;="`^*?%é1a-]|\\[QEpxu0]){0,10}"#,
    ) {
        let call = format!("{name}(`{value}`)");
        let refusals = [
            parse(&call, Syntax::Either).err(),
            parse(&call, Syntax::V2).err(),
            parse(&call.replace('`', "\""), Syntax::V3).err(),
            parse_tcp(&call).err(),
            parse_v1(&format!("{name}:{value}")).err(),
        ];
        prop_assert!(refusals.iter().flatten().all(|cause| !cause.is_empty()));
    }

    #[test]
    fn quoted_text_matches_itself(text in "[ -~é]{0,12}") {
        let go = format!("^{}$", quote(&text, Subject::Text));
        prop_assert!(pattern(&go, Subject::Text).unwrap().0.is_match(&text));
        let encoded = go_regex::encode_path(&text);
        prop_assert!(pattern(&go, Subject::Path).unwrap().0.is_match(&encoded));
    }
}
