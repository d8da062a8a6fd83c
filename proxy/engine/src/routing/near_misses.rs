//! Explains why a request did not take the routes that it nearly matched.
//!
//! Only the admin API's explain route calls this, so nothing here needs to be fast.

use std::cmp::Reverse;

use tagway_config::{Matcher, Rule, Text, closest, strip_path_prefix};

use super::{Request, Route, RouteKey, Table};

impl Table {
    /// The routes that `request` fails in only one respect, or that lose to `winner`, each with the
    /// reason. The closest comes first.
    pub fn near_misses(
        &self,
        request: &Request<'_>,
        winner: Option<&RouteKey>,
    ) -> Vec<(&Route, String)> {
        let mut near = Vec::new();
        for route in self.routes() {
            let matcher = &route.key.matcher;
            let is_winner = winner.is_some_and(|winner| winner.matcher == *matcher);
            if matcher.is_http() != request.tcp
                && !is_winner
                && let Some(miss) = explain_miss(self, &route.key, request, winner)
            {
                near.push((&**route, miss));
            }
        }
        near.sort_by_key(|&(route, ref miss)| {
            (
                miss.kind,
                Reverse(route.key.closeness()),
                route.key.precedence(),
            )
        });
        // A route is listed once, for the listener on which it came closest.
        let mut seen = std::collections::HashSet::new();
        near.retain(|(route, _)| seen.insert(route.key.matcher.to_string()));
        near.into_iter()
            .map(|(route, miss)| (route, miss.text))
            .collect()
    }
}

/// The ways to miss a route, from the most useful to report to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum MissKind {
    Lost,
    Condition,
    Listener,
    Spelling,
    Host,
    Path,
}

/// Why a request did not take one route.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MissReason {
    kind: MissKind,
    text: String,
}

impl MissKind {
    fn with(self, text: impl Into<String>) -> MissReason {
        MissReason {
            kind: self,
            text: text.into(),
        }
    }
}

/// Returns `None` if the route is too far from the request to be worth listing.
fn explain_miss(
    table: &Table,
    key: &RouteKey,
    request: &Request<'_>,
    winner: Option<&RouteKey>,
) -> Option<MissReason> {
    let matcher = &key.matcher;
    let mut misses = Vec::new();
    if *key.listener != *request.listener {
        misses.push(MissKind::Listener.with(format!("it is on the listener {}", key.listener)));
    }
    if !matcher.host.matches(request.host) {
        if !is_similar_host(matcher.host.suffix(), request.host) {
            return None;
        }
        misses.push(MissKind::Host.with(format!("its host is {}", matcher.host)));
    } else if let Some(ranked) = &matcher.ranked
        && !request.meets_ranked(ranked)
    {
        if !allows_similar_host(&ranked.rule, request.host) {
            return None;
        }
        let part = unmet_part(&ranked.rule, request);
        misses.push(
            part.kind
                .with(format!("{} does not meet its rule", part.text)),
        );
    }
    misses.extend(path_miss(matcher, request));
    let mut conditions = matcher.conditions.iter();
    if let Some(condition) = conditions.find(|condition| !request.meets_condition(condition)) {
        misses.push(MissKind::Condition.with(format!("the request does not meet {condition}")));
    }
    let miss = match misses.len() {
        0 if yields_to_guard(table, key, winner?, request) => {
            let why = "it matches, but the winner has a guard, and a route of another kind of tags takes requests from that only if it is narrower";
            MissKind::Lost.with(why)
        }
        0 => MissKind::Lost.with(explain_loss(key, winner?)),
        1 => misses.pop()?,
        _ => return None,
    };
    // If some route won, listing the routes for other hosts and paths would only be noise.
    if winner.is_some() && miss.kind >= MissKind::Host {
        return None;
    }
    Some(miss)
}

/// Whether someone could have meant `wanted` by `host`: the two differ only by a leading `www.`,
/// by a wildcard, or by a slip in one label. `wanted` begins with a dot if it is a wildcard.
fn is_similar_host(wanted: &str, host: &str) -> bool {
    let labels = |name| -> Vec<&str> {
        let name = str::trim_start_matches(name, '.');
        name.strip_prefix("www.")
            .unwrap_or(name)
            .split('.')
            .collect()
    };
    let (wanted_labels, mut host_labels) = (labels(wanted), labels(host));
    if wanted.starts_with('.') {
        host_labels.drain(..host_labels.len().saturating_sub(wanted_labels.len()));
    }
    if wanted_labels.len() != host_labels.len() {
        return false;
    }
    let pairs = wanted_labels.into_iter().zip(host_labels).enumerate();
    let differences: Vec<_> = pairs.filter(|(_, (a, b))| a != b).collect();
    match differences[..] {
        [] => true,
        // Short first labels that differ by a letter, such as `api` and `app`, are different names.
        [(0, (a, b))] if a.len().max(b.len()) <= 3 => false,
        [(_, (a, b))] => closest(b, &[a]).is_some(),
        _ => false,
    }
}

/// Whether `rule` accepts `host`, or one that is similar, if its other tests are left aside.
fn allows_similar_host(rule: &Rule, host: &str) -> bool {
    match rule {
        Rule::All(parts) => parts.iter().all(|part| allows_similar_host(part, host)),
        Rule::Any(parts) => parts.iter().any(|part| allows_similar_host(part, host)),
        Rule::Host(text) => text.accepts(host) || is_similar_host(&text.host_suffix(), host),
        Rule::Authority(Text::Is(authority)) => {
            is_similar_host(authority.split(':').next().unwrap_or_default(), host)
        }
        _ => true,
    }
}

/// Returns `None` if the path matches.
fn path_miss(matcher: &Matcher, request: &Request<'_>) -> Option<MissReason> {
    let (wanted, path) = (&matcher.path, request.path);
    if strip_path_prefix(path, wanted).is_some() {
        return None;
    }
    if path.starts_with(wanted) {
        return Some(MissKind::Spelling.with(format!("{wanted} matches only whole segments")));
    }
    if path
        .to_ascii_lowercase()
        .starts_with(&wanted.to_ascii_lowercase())
    {
        return Some(MissKind::Spelling.with(format!("the letter case differs from {wanted}")));
    }
    Some(MissKind::Path.with(format!("the path is not under {wanted}")))
}

/// Names the part of the request that fails `rule`.
fn unmet_part(rule: &Rule, request: &Request<'_>) -> MissReason {
    match rule {
        Rule::All(parts) | Rule::Any(parts) => {
            let failed = parts.iter().filter(|part| !request.meets(part));
            let failed = failed.map(|part| unmet_part(part, request));
            // `All` is as far off as its worst part, and `Any` as close as its best.
            let named = if matches!(rule, Rule::All(_)) {
                failed.max()
            } else {
                failed.min()
            };
            named.unwrap_or(MissKind::Condition.with("the request"))
        }
        Rule::Not(_) => MissKind::Condition.with("the request"),
        Rule::Host(_) => MissKind::Host.with("the host"),
        Rule::Authority(_) => MissKind::Spelling.with("the host's port"),
        Rule::Path(Text::Is(path)) if request.path.starts_with(path) => {
            MissKind::Spelling.with("the path")
        }
        Rule::Path(_) => MissKind::Path.with("the path"),
        Rule::Method(_) => MissKind::Condition.with("the method"),
        Rule::Header(name, _) => MissKind::Condition.with(format!("the header {name}")),
        Rule::Query(name, _) => MissKind::Condition.with(format!("the parameter {name}")),
        Rule::Client(_) => MissKind::Condition.with("the client's address"),
        Rule::Https => MissKind::Condition.with("the scheme"),
    }
}

/// Whether `loser` lost to a guard. Nothing else lets a route beat a closer one that won within
/// another dialect.
fn yields_to_guard(
    table: &Table,
    loser: &RouteKey,
    winner: &RouteKey,
    request: &Request<'_>,
) -> bool {
    loser.is_closer_than(winner) && table.wins_within_dialect(loser, request)
}

fn explain_loss(loser: &RouteKey, winner: &RouteKey) -> String {
    let (of_loser, of_winner) = (loser.closeness(), winner.closeness());
    let same_kind = loser.dialect() == winner.dialect();
    let reason = match (&loser.matcher.ranked, &winner.matcher.ranked) {
        (Some(own), Some(other)) if same_kind && own.priority != other.priority => {
            return format!(
                "it matches, but its priority of {} is below the winner's {}",
                own.priority, other.priority
            );
        }
        _ if of_loser.host < of_winner.host => "the winner names the host more closely",
        _ if of_loser.path_len < of_winner.path_len => "the winner has a longer path",
        _ if loser.matcher.conditions.len() < winner.matcher.conditions.len() => {
            "the winner has more conditions"
        }
        _ if same_kind => "the winner is as close, and sorts first",
        _ => "the winner's kind of tags, or another route of its own kind, comes first",
    };
    format!("it matches, but {reason}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_similar_host_is_one_that_could_have_been_meant() {
        for (wanted, host, is_similar) in [
            ("example.com", "www.example.com", true),
            ("www.example.com", "example.com", true),
            (".example.com", "example.com", true),
            (".example.com", "shop.exmaple.com", true),
            ("shop.example.com", "shpo.example.com", true),
            ("shop.example.com", "shop.exampel.com", true),
            ("shop.example.com", "shop.example.con", true),
            ("shop.example.com", "billing.example.com", false),
            ("api.example.com", "app.example.com", false),
            ("shop.example.com", "shop.other.com", false),
            ("shop.co.uk", "bank.co.uk", false),
            ("a.test", "b.test", false),
            ("", "localhost", false),
        ] {
            assert_eq!(is_similar_host(wanted, host), is_similar, "{wanted} {host}");
        }
    }
}
