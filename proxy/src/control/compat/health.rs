//! Which instances Fabio and Traefik count as healthy.
//!
//! tagway's own rule is that no check is critical. By default Fabio wants one passing check of the
//! instance's own, and Traefik can be set to want every check passing. Each route carries its
//! [`HealthRule`].

use std::sync::Arc;

use tagway_config::{CheckStatus, FabioSettings, HealthRule, RouteSpec};
use tagway_discovery::{Health, Instance, OwnChecks};

/// The instance's health by the rule of its routes, or by tagway's own rule if they disagree.
pub fn effective_health(
    registration: &Instance,
    routes: &[Arc<RouteSpec>],
    fabio: &FabioSettings,
) -> Health {
    if registration.health == Health::Maintenance {
        return Health::Maintenance;
    }
    match common_rule(routes) {
        Some(HealthRule::OnePassing) => fabio_health(registration, fabio),
        Some(HealthRule::AllPassing) if registration.health == Health::Warning => Health::Critical,
        _ => registration.health,
    }
}

fn fabio_health(registration: &Instance, settings: &FabioSettings) -> Health {
    let accepted = match settings.check_status {
        CheckStatus::Warning => Health::Warning,
        CheckStatus::Critical => Health::Critical,
        _ => Health::Passing,
    };
    let passes = match (registration.own_health, registration.own_checks) {
        (Some((_, worst)), _) if settings.all_checks => worst <= accepted,
        (Some((best, _)), _) => best <= accepted,
        // A catalog that an earlier release saved has no `own_health`.
        (None, Some(own_checks)) => own_checks == OwnChecks::OnePasses,
        (None, None) => return registration.health,
    };
    if passes {
        Health::Passing
    } else {
        Health::Critical
    }
}

/// Fabio makes no route for an instance that has no check. Returns true if any route was removed.
pub fn remove_routes_that_need_a_check(
    registration: &Instance,
    routes: &mut Vec<Arc<RouteSpec>>,
) -> bool {
    if registration.own_checks != Some(OwnChecks::Absent) {
        return false;
    }
    let before = routes.len();
    routes.retain(|route| rule_of(route) != Some(HealthRule::OnePassing));
    routes.len() < before
}

fn common_rule(routes: &[Arc<RouteSpec>]) -> Option<HealthRule> {
    let first = rule_of(routes.first()?)?;
    let all_agree = routes.iter().all(|route| rule_of(route) == Some(first));
    all_agree.then_some(first)
}

fn rule_of(route: &RouteSpec) -> Option<HealthRule> {
    Some(route.sharing.as_ref()?.health)
}
