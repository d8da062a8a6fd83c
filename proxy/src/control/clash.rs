//! Who gets a route that several services claim.

use std::sync::Arc;

use tagway_config::{Action, ClashRule, Problem};
use tagway_engine::routing::{Route, RouteKey, Target};

use super::balance::balance;
use super::declarations::Author;

#[derive(Debug, Clone)]
pub struct Claim {
    /// The service has no instance left.
    pub vacant: bool,
    pub author: Author,
    pub target: Arc<Target>,
}

impl Claim {
    fn group(&self) -> Option<&str> {
        Some(&self.target.spec.sharing.as_ref()?.group)
    }

    fn is_guarded(&self) -> bool {
        !self.target.guards.is_empty() || self.target.spec.action == Action::Shut
    }

    /// An open tag of another dialect does not take a guarded route, however old its instance is.
    fn keeps_guard_against(&self, older: &Self) -> bool {
        self.is_guarded()
            && !older.is_guarded()
            && older.author != Author::Config
            && self.vacant == older.vacant
            && self.target.spec.dialect() != older.target.spec.dialect()
    }
}

/// The result depends on the claims alone, not on the order in which they arrived.
pub fn settle(
    key: &RouteKey,
    mut claims: Vec<&Claim>,
    rule: Option<&ClashRule>,
) -> Option<(Route, Option<Problem>)> {
    claims.sort_by_key(|claim| (claim.vacant, claim.author, &claim.target.service));
    let oldest = *claims.first()?;
    // HTTP routes of different dialects have different keys, and the table keeps their guards.
    let guarded = claims
        .iter()
        .copied()
        .find(|claim| key.matcher.tcp && rule.is_none() && claim.keeps_guard_against(oldest));
    let first = guarded.unwrap_or(oldest);
    let owner = claims.iter().find(|claim| {
        matches!(rule, Some(ClashRule::Owner(owner)) if *claim.target.service == **owner)
            && claim.vacant == first.vacant
    });
    let wins = |claim: &&Claim| match (first.author, rule, owner) {
        (Author::Config, ..) => claim.author == Author::Config,
        (_, Some(ClashRule::Share), _) => true,
        (.., Some(owner)) => std::ptr::eq(*claim, *owner),
        _ if first.group().is_some() => {
            (claim.group(), claim.vacant) == (first.group(), first.vacant)
        }
        _ => std::ptr::eq(*claim, first),
    };
    let (mut winners, mut losers): (Vec<&Claim>, Vec<&Claim>) =
        claims.iter().copied().partition(wins);
    // One service's guard holds for everyone who shares the route.
    if let Some(shut) = winners
        .iter()
        .find(|claim| claim.target.spec.action == Action::Shut)
    {
        winners = vec![shut];
    }
    losers.retain(|claim| !claim.vacant && owner.is_none());
    let mut targets: Vec<_> = winners.iter().map(|claim| claim.target.clone()).collect();
    if winners.iter().all(|claim| claim.group().is_some()) {
        targets = balance(&targets);
    }
    let route = Route {
        key: key.clone(),
        targets,
    };
    let problem = losers.first().map(|loser| {
        clash(key, first, guarded.is_some(), &losers).in_service(&loser.target.service)
    });
    Some((route, problem))
}

fn clash(key: &RouteKey, winner: &Claim, by_guard: bool, losers: &[&Claim]) -> Problem {
    let losers: Vec<&str> = losers.iter().map(|claim| &*claim.target.service).collect();
    let keeper = match winner.author {
        Author::Config => "the config file's [[route]] keeps it".into(),
        Author::Instance(_) if by_guard => format!(
            "{} keeps it since it has a guard; settle this with a [[clash]] table",
            winner.target.service
        ),
        Author::Instance(_) => format!(
            "{} keeps it while it has the oldest instance; settle this with a [[clash]] table",
            winner.target.service
        ),
    };
    let (route, losers) = (&key.matcher, losers.join(", "));
    Problem::new(
        "route-clash",
        format!("the route {route} is also declared by {losers}, but {keeper}"),
    )
}
