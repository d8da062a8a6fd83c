//! Compiles the rules of Traefik's TCP routers, in the syntax of v2 or v3.
//!
//! They become the same [`Rule`] as HTTP rules do, with the TLS server name as the host.

use std::collections::BTreeSet;

use super::expression::{Call, Expression};
use super::template::has_variable;
use super::{Syntax, any, compile, matchers};
use crate::dialect::budget::PatternCompiler;
use crate::{HostPattern, Rule, Text};

const NAMES: &[&str] = &["HostSNI", "HostSNIRegexp", "ClientIP", "ALPN"];
/// The protocol of ACME's TLS challenge, which Traefik lets no rule select.
const ACME_PROTOCOL: &str = "acme-tls/1";

#[derive(Debug, Clone, PartialEq)]
pub(in crate::dialect::traefik) struct TcpRule {
    pub rule: Rule,
    /// Patterns that cover every server name that the rule can match.
    pub hosts: BTreeSet<HostPattern>,
    pub tests_alpn: bool,
}

pub(in crate::dialect::traefik) fn parse_tcp(
    text: &str,
    syntax: Syntax,
    patterns: &PatternCompiler<'_>,
) -> Result<TcpRule, String> {
    let expression = Expression::parse(text, NAMES)?;
    let calls = expression.calls();
    let syntax = match syntax {
        Syntax::Either if calls.iter().copied().any(looks_like_v2) => Syntax::V2,
        Syntax::Either => Syntax::V3,
        stated => stated,
    };
    let rule = compile(&expression, &|call| {
        matcher(call, syntax, patterns).map_err(|cause| format!("{}: {cause}", call.name))
    })?;
    Ok(TcpRule {
        rule,
        hosts: hosts(&expression).unwrap_or_else(|| [HostPattern::default()].into()),
        tests_alpn: calls.iter().any(|call| call.name == "ALPN"),
    })
}

fn looks_like_v2(call: &Call) -> bool {
    match call.values.as_slice() {
        [value] => call.name == "HostSNIRegexp" && has_variable(value),
        _ => true,
    }
}

fn matcher(call: &Call, syntax: Syntax, patterns: &PatternCompiler<'_>) -> Result<Rule, String> {
    if syntax == Syntax::V3 && call.values.len() > 1 {
        return Err("this form needs rulesyntax=v2".into());
    }
    let one = |value: &String| match (call.name, value.as_str()) {
        (_, value) if !value.is_ascii() => Err("a value must be ASCII".into()),
        ("HostSNI", "*") if call.values[0] == "*" => Ok(Rule::All(Vec::new())),
        // Later in a list, the star needs the client to name some server.
        ("HostSNI", "*") => Ok(Rule::Not(Rule::Host(Text::Is(String::new())).into())),
        ("HostSNI", name) => {
            server_name(name)?;
            matchers::v3("Host", &[name], patterns)
        }
        ("HostSNIRegexp", template) if syntax == Syntax::V2 => {
            matchers::v2("HostRegexp", &[template], patterns)
        }
        ("HostSNIRegexp", go) => matchers::v3("HostRegexp", &[go], patterns),
        ("ALPN", ACME_PROTOCOL) => Err(format!("{ACME_PROTOCOL} is reserved for ACME")),
        ("ALPN", protocol) => Ok(Rule::Header("alpn".into(), Text::Is(protocol.into()))),
        (name, value) => matchers::v3(name, &[value], patterns),
    };
    any(call.values.iter().map(one))
}

/// The server names that `expression` is limited to, or `None` if it may match others.
fn hosts(expression: &Expression) -> Option<BTreeSet<HostPattern>> {
    match expression {
        Expression::All(parts) => parts.iter().find_map(hosts),
        Expression::Any(parts) => parts
            .iter()
            .try_fold(BTreeSet::new(), |all, part| Some(&all | &hosts(part)?)),
        Expression::Call(call) if call.name == "HostSNI" => {
            let names = call.values.iter().map(|name| server_name(name).ok());
            let named = |host: &HostPattern| !host.suffix().is_empty();
            names.map(|host| host.filter(named)).collect()
        }
        _ => None,
    }
}

fn server_name(name: &str) -> Result<HostPattern, String> {
    if name.contains(':') {
        return Err("it takes a name with no port".into());
    }
    HostPattern::parse(name)
}
