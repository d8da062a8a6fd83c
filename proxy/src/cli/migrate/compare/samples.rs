//! Derives sample requests from a route's matcher: some that it should match, and near misses.
//!
//! A sample is only a question for both proxies, so a poor guess costs a request and nothing more.

use std::collections::{BTreeMap, BTreeSet};

use http::{HeaderName, HeaderValue};
use reqwest::Url;
use tagway_config::{Condition, Matcher, Rule, Text, mask};

use super::examples::{FILLER, passing};

/// The host of a sample whose route takes any host. No real route names it (RFC 6761).
const UNKNOWN_HOST: &str = "tagway-compare.invalid";
/// The most alternatives of one rule that are sampled.
const MAX_ALTERNATIVES: usize = 64;
/// These headers frame the request, so a rule's value for them is never sent.
const FRAMING: [&str; 3] = ["host", "content-length", "transfer-encoding"];

/// A GET or HEAD request.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sample {
    pub is_head: bool,
    /// The `Host` header, which has a port only if the route asks for one.
    pub host: String,
    pub path: String,
    pub query: Vec<(String, String)>,
    pub headers: Vec<(String, String)>,
}

/// Why some of a route's requests cannot be sampled.
pub type Obstacles = BTreeSet<&'static str>;

/// The tests that one alternative of a rule makes.
#[derive(Clone, Default)]
struct Alternative {
    is_head: bool,
    host: Vec<Text>,
    path: Vec<Text>,
    query: BTreeMap<String, Vec<Text>>,
    headers: BTreeMap<String, Vec<Text>>,
}

/// Returns the samples for each alternative of `matcher`, and for each case that it excludes.
pub fn of_matcher(matcher: &Matcher, obstacles: &mut Obstacles) -> Vec<Sample> {
    let mut start = Alternative::default();
    let host = matcher.host.suffix().to_owned();
    if matcher.host.is_exact() {
        start.host.push(Text::Is(host));
    } else if !host.is_empty() {
        start.host.push(Text::EndsWith(host));
    }
    if !matcher.path.is_empty() {
        start.path.push(Text::StartsWith(matcher.path.clone()));
    }
    let mut rules = rules_for_conditions(matcher, obstacles);
    rules.extend(matcher.ranked.iter().map(|ranked| ranked.rule.clone()));
    let alternatives = expand(&Rule::All(rules), start, obstacles);
    alternatives.iter().flat_map(Alternative::samples).collect()
}

fn rules_for_conditions(matcher: &Matcher, obstacles: &mut Obstacles) -> Vec<Rule> {
    let or_filler = |value: &Option<String>| value.clone().unwrap_or_else(|| FILLER.into());
    let (mut rules, mut cookies) = (Vec::new(), Vec::new());
    for condition in &matcher.conditions {
        match condition {
            Condition::Header(name, value) => {
                rules.push(Rule::Header(name.clone(), Text::Is(or_filler(value))));
            }
            Condition::Cookie(name, _) if is_credential(name) => {
                obstacles.insert(NEEDS_CREDENTIAL);
            }
            Condition::Cookie(name, value) => cookies.push(format!("{name}={}", or_filler(value))),
            Condition::Method(methods) => {
                let methods = methods.iter().cloned().map(Rule::Method);
                rules.push(Rule::Any(methods.collect()));
            }
        }
    }
    if !cookies.is_empty() {
        rules.push(Rule::Header("cookie".into(), Text::Is(cookies.join("; "))));
    }
    rules
}

const NEEDS_CREDENTIAL: &str = "it tests a credential, and none is sent";

/// Whether a header, cookie or query parameter of this name may hold a secret.
pub fn is_credential(name: &str) -> bool {
    let parameter = format!("?{name}={FILLER}");
    mask(&parameter) != parameter
}

/// Whether a test of this header may need a secret. Only a literal cookie shows its name.
fn tests_credential(header: &str, test: &Text) -> bool {
    match (header, test) {
        ("cookie", Text::Is(cookies)) => {
            let mut names = cookies.split(';').filter_map(|it| it.split('=').next());
            names.any(|name| is_credential(name.trim()))
        }
        _ => is_credential(header),
    }
}

/// Adds the tests of `rule` to `so_far`, once for each of the rule's alternatives.
fn expand(rule: &Rule, mut so_far: Alternative, obstacles: &mut Obstacles) -> Vec<Alternative> {
    match rule {
        Rule::All(parts) => {
            return parts.iter().fold(vec![so_far], |alternatives, part| {
                let each = alternatives.into_iter();
                let longer = each.flat_map(|it| expand(part, it, obstacles)).collect();
                limited(longer, obstacles)
            });
        }
        Rule::Any(parts) => {
            let each = parts.iter();
            let all = each.flat_map(|part| expand(part, so_far.clone(), obstacles));
            return limited(all.collect(), obstacles);
        }
        Rule::Not(part) => {
            let excluded = expand(part, so_far.clone(), &mut Obstacles::new());
            return [vec![so_far], excluded].concat();
        }
        Rule::Host(test) | Rule::Authority(test) => match (so_far.host.first(), rule) {
            (Some(Text::Is(host)), Rule::Host(_)) if !test.accepts(host) => return Vec::new(),
            (Some(Text::Is(_)), Rule::Authority(_)) => so_far.host = vec![test.clone()],
            _ => so_far.host.push(test.clone()),
        },
        Rule::Path(test) => so_far.path.push(test.clone()),
        Rule::Method(method) if method == "GET" => {}
        Rule::Method(method) if method == "HEAD" => so_far.is_head = true,
        Rule::Method(_) => {
            obstacles.insert("it takes methods other than GET and HEAD, which are not sent");
        }
        Rule::Header(name, test) if tests_credential(name, test) => {
            obstacles.insert(NEEDS_CREDENTIAL);
        }
        Rule::Query(name, _) if is_credential(name) => {
            obstacles.insert(NEEDS_CREDENTIAL);
        }
        Rule::Header(name, test) => {
            let tests = so_far.headers.entry(name.clone()).or_default();
            tests.push(test.clone());
        }
        Rule::Query(name, test) => {
            let tests = so_far.query.entry(name.clone()).or_default();
            tests.push(test.clone());
        }
        Rule::Client(_) => {
            obstacles.insert("it tests the client's address, and only this host's was tried");
        }
        Rule::Https => {}
    }
    vec![so_far]
}

fn limited(mut alternatives: Vec<Alternative>, obstacles: &mut Obstacles) -> Vec<Alternative> {
    if alternatives.len() > MAX_ALTERNATIVES {
        obstacles.insert("it has too many alternatives to try them all");
        alternatives.truncate(MAX_ALTERNATIVES);
    }
    alternatives
}

impl Alternative {
    /// Uses each example of the host and of the path at least once.
    fn samples(&self) -> Vec<Sample> {
        let or = |tests: &[Text], default: &str, valid: fn(&str) -> bool| match tests {
            [] => vec![default.to_owned()],
            _ => passing(tests, valid),
        };
        let hosts = or(&self.host, UNKNOWN_HOST, is_host);
        let paths = or(&self.path, "/", is_path);
        let values = |tests: &BTreeMap<String, Vec<Text>>| -> Vec<_> {
            let value = |tests: &[Text]| passing(tests, |_| true).into_iter().next();
            let named = tests.iter();
            named
                .filter_map(|(name, tests)| Some((name.clone(), value(tests)?)))
                .collect()
        };
        let query = values(&self.query);
        let mut headers = values(&self.headers);
        headers.retain(|(name, value)| {
            !FRAMING.contains(&name.as_str())
                && name.parse::<HeaderName>().is_ok()
                && value.parse::<HeaderValue>().is_ok()
        });
        let count = hosts.len().max(paths.len());
        let pairs = hosts.iter().cycle().zip(paths.iter().cycle()).take(count);
        let sample = |(host, path): (&String, &String)| Sample {
            is_head: self.is_head,
            host: host.clone(),
            path: path.clone(),
            query: query.clone(),
            headers: headers.clone(),
        };
        pairs.map(sample).collect()
    }
}

fn is_host(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:[]".contains(c);
    text.chars().all(is_plain) && !text.split('.').any(str::is_empty)
}

fn is_path(text: &str) -> bool {
    text.starts_with('/') && !text.contains(['?', '#', '\\']) && !text.contains("//")
}

impl Sample {
    /// A request that only a route for every host and path takes.
    pub fn for_no_route() -> Self {
        Self {
            is_head: false,
            host: UNKNOWN_HOST.into(),
            path: "/".into(),
            query: Vec::new(),
            headers: Vec::new(),
        }
    }

    pub fn method(&self) -> http::Method {
        if self.is_head {
            http::Method::HEAD
        } else {
            http::Method::GET
        }
    }

    /// The host without its port, in lower case.
    pub fn host_name(&self) -> String {
        let name = match self.host.rsplit_once(':') {
            Some((name, port)) if port.parse::<u16>().is_ok() => name,
            _ => &self.host,
        };
        name.to_ascii_lowercase()
    }

    /// Returns `base` with this request's path and query.
    pub fn url_at(&self, base: &Url) -> Url {
        let mut url = base.clone();
        url.set_path(&self.path);
        if !self.query.is_empty() {
            url.query_pairs_mut().extend_pairs(&self.query);
        }
        url
    }

    /// Requests that differ from this one in one respect each.
    pub fn near_misses(&self) -> Vec<Self> {
        let mut misses = Vec::new();
        let mut vary = |edit: &dyn Fn(&mut Self)| {
            let mut miss = self.clone();
            edit(&mut miss);
            misses.push(miss);
        };
        let bare = self.path.trim_end_matches('/');
        vary(&|it| it.path = format!("{bare}/{FILLER}"));
        if !bare.is_empty() {
            vary(&|it| it.path = bare.to_owned());
            vary(&|it| it.path = format!("{bare}/"));
            vary(&|it| it.path = format!("{bare}x"));
            vary(&|it| it.path.make_ascii_uppercase());
            vary(&|it| it.path = "/".into());
        }
        let is_name = self.host_name().ends_with(char::is_alphabetic);
        if self.host != UNKNOWN_HOST && is_name {
            vary(&|it| it.host = UNKNOWN_HOST.into());
            vary(&|it| it.host.make_ascii_uppercase());
            vary(&|it| it.host = format!("{FILLER}.{}", self.host));
            if let Some((_, parent)) = self.host.split_once('.').filter(|it| it.1.contains('.')) {
                vary(&|it| it.host = parent.to_owned());
            }
        }
        for index in 0..self.headers.len() {
            vary(&|it| drop(it.headers.remove(index)));
            vary(&|it| it.headers[index].1.push('x'));
        }
        for index in 0..self.query.len() {
            vary(&|it| drop(it.query.remove(index)));
            vary(&|it| it.query[index].1.push('x'));
        }
        vary(&|it| it.query.push((FILLER.into(), "1".into())));
        vary(&|it| it.is_head = !it.is_head);
        // These headers make compression and CORS show.
        vary(&|it| {
            let origin = format!("https://{}", self.host);
            it.headers.push(("accept-encoding".into(), "gzip".into()));
            it.headers.push(("origin".into(), origin));
        });
        misses
    }
}
