//! Decides which services get a route when several claim it.
//!
//! The model calls [`resolve_clash`] for every route that a changed service claims. The config
//! file's `[[route]]` wins, then a `[[clash]]` rule, and then the service with the oldest instance.
//! The result depends on the claims alone and not on their order, so all replicas agree.

use std::sync::Arc;

use tagway_config::{Action, ClashRule, Problem};
use tagway_engine::routing::{Route, RouteKey, Target};

use super::compat;
use super::declarations::DeclaredBy;

/// A service's claim on one route.
#[derive(Debug, Clone)]
pub struct RouteClaim {
    /// The service has no instance left, so its claim ranks below those of services that have.
    pub vacant: bool,
    pub declared_by: DeclaredBy,
    /// Where the route's requests go if the claim wins.
    pub target: Arc<Target>,
}

/// The route as it goes into the table, and the problem to list if a service has lost it.
pub struct Resolution {
    pub route: Route,
    pub clash: Option<Problem>,
}

impl RouteClaim {
    fn group(&self) -> Option<&str> {
        compat::sharing_group(&self.target)
    }

    fn keeps_guard_against(&self, older: &Self) -> bool {
        older.declared_by != DeclaredBy::Config
            && self.vacant == older.vacant
            && compat::keeps_guard_against(&self.target, &older.target)
    }

    /// Whether this claim gets a part of the route. `first` is the claim that ranks highest, and
    /// `owner` that of the service which the `[[clash]]` rule names.
    fn wins(&self, first: &Self, owner: Option<&Self>, rule: Option<&ClashRule>) -> bool {
        if first.declared_by == DeclaredBy::Config {
            return self.declared_by == DeclaredBy::Config;
        }
        if matches!(rule, Some(ClashRule::Share)) {
            return true;
        }
        if let Some(owner) = owner {
            return std::ptr::eq(self, owner);
        }
        if first.group().is_some() {
            return self.group() == first.group() && self.vacant == first.vacant;
        }
        std::ptr::eq(self, first)
    }
}

/// Builds a route from the claims on it. `None` if there are none.
pub fn resolve_clash(
    key: &RouteKey,
    mut claims: Vec<&RouteClaim>,
    rule: Option<&ClashRule>,
) -> Option<Resolution> {
    claims.sort_by_key(|claim| (claim.vacant, claim.declared_by, &claim.target.service));
    let oldest = *claims.first()?;
    // Only TCP and UDP routes need this: HTTP routes of different dialects have different keys, and
    // the table keeps their guards.
    let guarded = if !key.matcher.is_http() && rule.is_none() {
        claims
            .iter()
            .copied()
            .find(|claim| claim.keeps_guard_against(oldest))
    } else {
        None
    };
    let first = guarded.unwrap_or(oldest);
    let owner = claims.iter().copied().find(|claim| {
        matches!(rule, Some(ClashRule::Owner(owner)) if *claim.target.service == **owner)
            && claim.vacant == first.vacant
    });
    let (winners, mut losers): (Vec<&RouteClaim>, Vec<&RouteClaim>) = claims
        .iter()
        .copied()
        .partition(|claim| claim.wins(first, owner, rule));

    // A loss is no problem if the service has no instance, or if a rule has named the owner.
    losers.retain(|claim| !claim.vacant && owner.is_none());
    let clash = losers.first().map(|loser| {
        clash_problem(key, first, guarded.is_some(), &losers).in_service(&loser.target.service)
    });
    let route = Route {
        key: key.clone(),
        targets: targets_of(winners),
    };
    Some(Resolution { route, clash })
}

fn targets_of(mut winners: Vec<&RouteClaim>) -> Vec<Arc<Target>> {
    // A route that one service has shut is shut for every service that shares it.
    if let Some(shut) = winners
        .iter()
        .find(|claim| claim.target.spec.action == Action::Shut)
    {
        winners = vec![shut];
    }
    let targets: Vec<_> = winners.iter().map(|claim| claim.target.clone()).collect();
    if winners.iter().all(|claim| claim.group().is_some()) {
        return compat::balance(&targets);
    }
    targets
}

fn clash_problem(
    key: &RouteKey,
    winner: &RouteClaim,
    by_guard: bool,
    losers: &[&RouteClaim],
) -> Problem {
    let losers: Vec<&str> = losers.iter().map(|claim| &*claim.target.service).collect();
    let keeper = match winner.declared_by {
        DeclaredBy::Config => "the config file's [[route]] keeps it".into(),
        DeclaredBy::Instance(_) if by_guard => format!(
            "{} keeps it since it has a guard; settle this with a [[clash]] table",
            winner.target.service
        ),
        DeclaredBy::Instance(_) | DeclaredBy::Maintenance => format!(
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
