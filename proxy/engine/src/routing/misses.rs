//! Why a request did not take a route that it came close to.

use std::cmp::Reverse;

use tagway_config::{Matcher, Rule, Text, strip_path_prefix};

use super::{Request, Route, RouteKey, Table};

impl Table {
    /// The routes that `request` misses by one thing or loses to `winner`, the closest first.
    pub fn near_misses(
        &self,
        request: &Request<'_>,
        winner: Option<&RouteKey>,
    ) -> Vec<(&Route, String)> {
        let mut near: Vec<_> = self
            .routes()
            .filter(|route| route.key.matcher.tcp == request.tcp)
            .filter(|route| winner.is_none_or(|winner| winner.matcher != route.key.matcher))
            .filter_map(|route| Some((judge(self, &route.key, request, winner)?, &**route)))
            .collect();
        near.sort_by_key(|((miss, _), route)| {
            (
                *miss,
                Reverse(route.key.closeness()),
                route.key.precedence(),
            )
        });
        // A route is listed once, by the listener on which it came closest.
        let mut seen = std::collections::HashSet::new();
        near.retain(|(_, route)| seen.insert(route.key.matcher.to_string()));
        near.into_iter()
            .map(|((_, why), route)| (route, why))
            .collect()
    }
}

/// In the order in which they are worth reading.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Miss {
    Lost,
    Condition,
    Listener,
    Spelling,
    Host,
    Path,
}

fn judge(
    table: &Table,
    key: &RouteKey,
    request: &Request<'_>,
    winner: Option<&RouteKey>,
) -> Option<(Miss, String)> {
    let matcher = &key.matcher;
    let mut misses = Vec::new();
    if *key.listener != *request.listener {
        misses.push((
            Miss::Listener,
            format!("it is on the listener {}", key.listener),
        ));
    }
    if !matcher.host.matches(request.host) {
        is_kin(matcher.host.suffix(), request.host).then_some(())?;
        misses.push((Miss::Host, format!("its host is {}", matcher.host)));
    } else if let Some(ranked) = matcher.ranked.as_ref().filter(|r| !request.meets(&r.rule)) {
        let (miss, part) = unmet(&ranked.rule, request);
        misses.push((miss, format!("{part} does not meet its rule")));
    }
    misses.extend(path_miss(matcher, request));
    let unmet = matcher
        .conditions
        .iter()
        .find(|condition| !request.meets_condition(condition));
    misses.extend(unmet.map(|condition| {
        (
            Miss::Condition,
            format!("the request does not meet {condition}"),
        )
    }));
    let miss = match misses.len() {
        0 if yields_to_guard(table, key, winner?, request) => {
            let why = "it matches, but the winner has a guard, and a route of another kind of tags takes requests from that only if it is narrower";
            (Miss::Lost, why.into())
        }
        0 => (Miss::Lost, why_lost(key, winner?)),
        1 => misses.pop()?,
        _ => return None,
    };
    // Beside a winner, every other path or host would only be noise.
    (winner.is_none() || miss.0 < Miss::Host).then_some(miss)
}

/// Whether the two are in one domain, as `a.com`, `www.a.com` and `.a.com` are.
fn is_kin(a: &str, b: &str) -> bool {
    a.rsplit('.').take(2).eq(b.rsplit('.').take(2))
}

fn path_miss(matcher: &Matcher, request: &Request<'_>) -> Option<(Miss, String)> {
    let (wanted, path) = (&matcher.path, request.path);
    Some(if strip_path_prefix(path, wanted).is_some() {
        return None;
    } else if path.starts_with(wanted) {
        (
            Miss::Spelling,
            format!("{wanted} matches only whole segments"),
        )
    } else if path
        .to_ascii_lowercase()
        .starts_with(&wanted.to_ascii_lowercase())
    {
        (
            Miss::Spelling,
            format!("the letter case differs from {wanted}"),
        )
    } else {
        (Miss::Path, format!("the path is not under {wanted}"))
    })
}

/// The part of the request that fails a rule.
fn unmet(rule: &Rule, request: &Request<'_>) -> (Miss, String) {
    let (miss, part) = match rule {
        Rule::All(parts) | Rule::Any(parts) => {
            let failed = parts.iter().filter(|part| !request.meets(part));
            let failed = failed.map(|part| unmet(part, request));
            let named = if matches!(rule, Rule::All(_)) {
                failed.max()
            } else {
                failed.min()
            };
            return named.unwrap_or((Miss::Condition, "the request".into()));
        }
        Rule::Not(_) => (Miss::Condition, "the request"),
        Rule::Host(_) => (Miss::Host, "the host"),
        Rule::Authority(_) => (Miss::Spelling, "the host's port"),
        Rule::Path(Text::Is(path)) if request.path.starts_with(path) => {
            (Miss::Spelling, "the path")
        }
        Rule::Path(_) => (Miss::Path, "the path"),
        Rule::Method(_) => (Miss::Condition, "the method"),
        Rule::Header(name, _) => return (Miss::Condition, format!("the header {name}")),
        Rule::Query(name, _) => return (Miss::Condition, format!("the parameter {name}")),
        Rule::Client(_) => (Miss::Condition, "the client's address"),
        Rule::Https => (Miss::Condition, "the scheme"),
    };
    (miss, part.into())
}

/// Only a guard lets a route beat a closer one that another dialect has picked.
fn yields_to_guard(
    table: &Table,
    loser: &RouteKey,
    winner: &RouteKey,
    request: &Request<'_>,
) -> bool {
    loser.closeness() > winner.closeness() && table.is_pick_of_its_dialect(loser, request)
}

fn why_lost(loser: &RouteKey, winner: &RouteKey) -> String {
    let [(l_exact, l_host, l_path), (w_exact, w_host, w_path)] =
        [loser, winner].map(RouteKey::closeness);
    let same_kind = loser.dialect() == winner.dialect();
    let reason = match (&loser.matcher.ranked, &winner.matcher.ranked) {
        (Some(own), Some(other)) if same_kind && own.priority != other.priority => {
            return format!(
                "it matches, but its priority of {} is below the winner's {}",
                own.priority, other.priority
            );
        }
        _ if (l_exact, l_host) < (w_exact, w_host) => "the winner names the host more closely",
        _ if l_path < w_path => "the winner has a longer path",
        _ if loser.matcher.conditions.len() < winner.matcher.conditions.len() => {
            "the winner has more conditions"
        }
        _ if same_kind => "the winner is as close, and sorts first",
        _ => "the winner's kind of tags, or another route of its own kind, comes first",
    };
    format!("it matches, but {reason}")
}
