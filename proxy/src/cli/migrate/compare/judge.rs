//! Decides whether two proxies' answers differ, and keeps a list of what it ignored.
//!
//! A *field* is the status or one header. A field differs only if the proxies never agree on it in
//! several tries, since a split or a counter makes even one proxy differ from itself.

use std::collections::{BTreeMap, BTreeSet};

use http::{HeaderMap, StatusCode};
use reqwest::Url;
use serde::Serialize;
use tagway_config::mask;

use super::client::Answer;
use super::plan::Question;
use super::samples::is_credential;

const DIFFERENT_BY_NATURE: [&str; 7] = [
    "connection",
    "content-length",
    "date",
    "keep-alive",
    "proxy-status",
    "transfer-encoding",
    "x-request-id",
];
/// The headers that describe the text that a proxy puts in a redirect of its own.
const OF_A_BODY: [&str; 3] = ["content-type", "content-encoding", "vary"];
/// The headers that Traefik, Fabio or nginx sends when no route matches.
const OF_A_BARE_404: [&str; 4] = [
    "alt-svc",
    "content-type",
    "server",
    "x-content-type-options",
];
/// The headers whose items may come in any order and letter case.
const LISTS: [&str; 6] = [
    "access-control-allow-headers",
    "access-control-allow-methods",
    "access-control-expose-headers",
    "allow",
    "cache-control",
    "vary",
];

/// A field on which the proxies disagree. A header that a proxy does not send is `None`.
#[derive(PartialEq, Serialize)]
pub struct Field {
    pub name: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

/// The ports on which each proxy is known to listen.
pub struct OwnPorts {
    pub old: BTreeSet<u16>,
    pub new: BTreeSet<u16>,
    /// Whether an HTTPS pair was given, so that both proxies' TLS ports are among these.
    pub include_tls: bool,
}

/// Compares answers.
pub struct Judge {
    ports: OwnPorts,
    /// For each reason, the fields that differed and were ignored.
    pub ignored: BTreeMap<&'static str, BTreeSet<String>>,
}

impl Judge {
    pub fn new(ports: OwnPorts) -> Self {
        let ignored = BTreeMap::new();
        Self { ports, ignored }
    }

    /// Returns the fields that differ, given each proxy's answers to the same question.
    pub fn compare(&mut self, question: &Question, old: &[Answer], new: &[Answer]) -> Vec<Field> {
        let statuses = |answers: &[Answer]| BTreeSet::from_iter(answers.iter().map(status));
        let (old_statuses, new_statuses) = (statuses(old), statuses(new));
        let Some(shared) = old_statuses.intersection(&new_statuses).next() else {
            return self.compare_first_statuses(question, &old[0], &new[0]);
        };
        if old_statuses != new_statuses {
            self.ignore(VARIES, &format!("the status of {}", question.route));
        }
        let (old, new) = (headers_with(shared, old), headers_with(shared, new));
        let (Some(first_old), Some(first_new)) = (old.first(), new.first()) else {
            return Vec::new();
        };
        if own_error(first_new) == Some("destination_not_found") && !is_bare_404(first_old) {
            return vec![Field {
                name: "answered by".into(),
                old: Some("an instance, with 404".into()),
                new: Some("tagway, which has no route".into()),
            }];
        }
        let names = old.iter().chain(&new).flat_map(|headers| headers.keys());
        let names: BTreeSet<_> = names.map(|name| name.as_str()).collect();
        let differing = |name| self.compare_header(question, shared, name, &old, &new);
        names.into_iter().filter_map(differing).collect()
    }

    fn compare_first_statuses(
        &mut self,
        asked: &Question,
        old: &Answer,
        new: &Answer,
    ) -> Vec<Field> {
        let turns_away = |answer: &Answer| match answer {
            Answer::Response(StatusCode::NOT_FOUND, headers) => is_bare_404(headers),
            other => matches!(other, Answer::HandshakeFailed),
        };
        if !asked.is_routed && turns_away(old) && turns_away(new) {
            let reason = "a request with no route may get 404 or a failed TLS handshake";
            self.ignore(reason, "status");
            return Vec::new();
        }
        let location = |answer: &Answer| match answer {
            Answer::Response(_, headers) => value(headers, "location").map(|it| mask(&it)),
            _ => None,
        };
        let fields = [
            ("status", Some(status(old)), Some(status(new))),
            ("location", location(old), location(new)),
        ];
        let differing = fields.into_iter().filter(|(_, old, new)| old != new);
        let field = |(name, old, new): (&str, _, _)| Field {
            name: name.to_owned(),
            old,
            new,
        };
        differing.map(field).collect()
    }

    fn compare_header(
        &mut self,
        question: &Question,
        status: &str,
        name: &str,
        old: &[&HeaderMap],
        new: &[&HeaderMap],
    ) -> Option<Field> {
        let values = |tries: &[&HeaderMap]| -> BTreeSet<_> {
            tries.iter().map(|headers| value(headers, name)).collect()
        };
        let (old_values, new_values) = (values(old), values(new));
        if !old_values.is_disjoint(&new_values) {
            if old_values != new_values {
                self.ignore(VARIES, name);
            } else if name == "set-cookie" {
                self.ignore("cookies are compared without their values and dates", name);
            }
            return None;
        }
        let (first_old, first_new) = (value(old[0], name), value(new[0], name));
        let both = first_old.as_deref().zip(first_new.as_deref());
        let varies = old_values.len() > 1 || new_values.len() > 1;
        let is_own_error = own_error(old[0]).or(own_error(new[0])).is_some();
        let excuse = match both {
            _ if DIFFERENT_BY_NATURE.contains(&name) => Some("they differ by nature"),
            Some((old, new)) if name == "location" => {
                self.excuse_location(question, old, new, varies)
            }
            _ if is_own_error => Some("each proxy words its own errors"),
            _ if status.starts_with('3') && OF_A_BODY.contains(&name) => {
                Some("they describe the body of a redirect")
            }
            Some(_) if varies => Some(VARIES),
            _ => None,
        };
        if let Some(reason) = excuse {
            self.ignore(reason, name);
            return None;
        }
        Some(Field {
            name: name.to_owned(),
            old: first_old.map(|value| masked(name, &value)),
            new: first_new.map(|value| masked(name, &value)),
        })
    }

    /// Returns the reason why two different locations are the same redirect, if they are.
    fn excuse_location(
        &self,
        question: &Question,
        old: &str,
        new: &str,
        varies: bool,
    ) -> Option<&'static str> {
        // A relative location has no scheme of its own, so the base's must match no real one.
        let base = Url::parse(&format!("relative://{}/", question.sample.host)).ok()?;
        let (mut old, mut new) = (base.join(old).ok()?, base.join(new).ok()?);
        let mut excuse = "they are two spellings of one URL";
        if old.port() != new.port() && self.ports.are_own(&old, &new) {
            new.set_port(old.port()).ok()?;
            excuse = "each proxy redirects to its own port";
        }
        // A redirect to a login page has a new `state` each time, but its page must be the same.
        if varies {
            old.set_query(None);
            new.set_query(None);
            excuse = "its query changes from one try to the next";
        }
        (old == new).then_some(excuse)
    }

    fn ignore(&mut self, reason: &'static str, name: &str) {
        let names = self.ignored.entry(reason).or_default();
        names.insert(name.to_owned());
    }
}

const VARIES: &str = "one proxy's own answers vary, as with a split or a counter";

impl OwnPorts {
    fn are_own(&self, old: &Url, new: &Url) -> bool {
        let is_in = |ports: &BTreeSet<u16>, url: &Url| {
            let port = url.port_or_known_default();
            port.is_some_and(|port| ports.contains(&port))
        };
        let (old_is_own, new_is_own) = (is_in(&self.old, old), is_in(&self.new, new));
        // With no HTTPS pair, the config knows the TLS port of only one of the proxies.
        let one_is_unknown = !self.include_tls && new.scheme() == "https" && new.port().is_some();
        (old_is_own && new_is_own) || (one_is_unknown && (old_is_own || new_is_own))
    }
}

/// The status code, or what happened in its place.
pub fn status(answer: &Answer) -> String {
    match answer {
        Answer::Response(status, _) => status.as_str(),
        Answer::HandshakeFailed => "a failed TLS handshake",
        Answer::Closed => "no valid response",
        Answer::TimedOut => "no response in time",
    }
    .to_owned()
}

fn headers_with<'a>(wanted: &str, answers: &'a [Answer]) -> Vec<&'a HeaderMap> {
    let headers = |answer: &'a Answer| match answer {
        Answer::Response(status, headers) if status.as_str() == wanted => Some(headers),
        _ => None,
    };
    answers.iter().filter_map(headers).collect()
}

/// The error type (RFC 9209) of a reply that tagway wrote itself.
fn own_error(headers: &HeaderMap) -> Option<&str> {
    let proxy_status = headers.get("proxy-status")?.to_str().ok()?;
    proxy_status.strip_prefix("tagway; error=")
}

/// Whether a 404 looks like a proxy's own, and not like an instance's.
fn is_bare_404(headers: &HeaderMap) -> bool {
    let is_usual =
        |name: &str| OF_A_BARE_404.contains(&name) || DIFFERENT_BY_NATURE.contains(&name);
    let is_text = value(headers, "content-type").is_none_or(|it| it.starts_with("text/"));
    own_error(headers).is_some() || (is_text && headers.keys().all(|it| is_usual(it.as_str())))
}

/// Joins a header's lines, in a form in which values that mean the same are equal.
fn value(headers: &HeaderMap, name: &str) -> Option<String> {
    let lines = headers.get_all(name).iter();
    let lines = lines.map(|line| String::from_utf8_lossy(line.as_bytes()).into_owned());
    let mut items: Vec<_> = lines.collect();
    if name == "set-cookie" {
        items = items.iter().map(|it| cookie_without_value(it)).collect();
        items.sort();
    } else if LISTS.contains(&name) {
        let parts = items.iter().flat_map(|line| line.split(','));
        let parts: BTreeSet<_> = parts.map(|it| it.trim().to_ascii_lowercase()).collect();
        items = parts.into_iter().collect();
    }
    (!items.is_empty()).then(|| items.join(", "))
}

fn cookie_without_value(line: &str) -> String {
    let mut parts = line.split(';').map(str::trim);
    let name = parts.next().and_then(|pair| pair.split('=').next());
    let attribute = |part: &str| match part.split_once('=') {
        Some((key, _)) if key.eq_ignore_ascii_case("expires") => "expires".to_owned(),
        Some((key, path)) if key.eq_ignore_ascii_case("path") => format!("path={path}"),
        _ => part.to_ascii_lowercase(),
    };
    let attributes: BTreeSet<_> = parts.map(attribute).collect();
    let all = name.map(str::to_owned).into_iter().chain(attributes);
    all.collect::<Vec<_>>().join("; ")
}

fn masked(name: &str, value: &str) -> String {
    let is_public =
        matches!(name, "set-cookie" | "www-authenticate") || name.starts_with("access-control-");
    if is_credential(name) && !is_public {
        return "REDACTED".into();
    }
    mask(value)
}
