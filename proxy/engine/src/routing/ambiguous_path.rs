//! Detects paths that tagway reads one way and an instance may read another, so that no request
//! gets around a guard.
//!
//! For example, `/admin%2fusers` is one segment to tagway, so it misses a guarded `/admin` and
//! takes the route `/`. Many servers would then serve `/admin/users`.

use std::sync::Arc;

use tagway_config::{Action, FilterRef, normalize_path};

use super::{Request, Route, Table, Target};

/// A path with more variants is refused, since each normalization that applies doubles the work.
const MAX_VARIANTS: usize = 32;

/// The normalizations that a server may or may not apply to a path. Some appear twice, because
/// servers also differ on the order.
const NORMALIZATIONS: [fn(&str) -> String; 8] = [
    without_parameters,
    |path| path.replace("%2f", "/").replace("%2F", "/"),
    |path| path.replace("%5c", "/").replace("%5C", "/"),
    |path| path.replace('\\', "/"),
    without_parameters,
    with_merged_slashes,
    |path| normalize_path(path, false).unwrap_or_default().into_owned(),
    with_merged_slashes,
];

/// Whether some variant of the path leads to a guarded target that the path itself does not reach.
pub fn is_ambiguous_path(table: &Table, request: &Request<'_>) -> bool {
    let path = request.path;
    if !table.has_guards() || !(path.contains(['%', '\\', ';']) || path.contains("//")) {
        return false;
    }
    let Some(variants) = variants(path) else {
        return true;
    };
    let own = targets(table, request);
    for path in &variants {
        for other in targets(table, &Request { path, ..*request }) {
            let is_own = own.iter().any(|own| Arc::ptr_eq(own, other));
            if !is_own && has_guard(other) {
                return true;
            }
        }
    }
    false
}

/// The targets whose guards apply to `request`. Comparing routes would not be enough: where a
/// canary's route overlaps another, one route has different guards for different paths.
fn targets<'t>(table: &'t Table, request: &Request<'_>) -> Vec<&'t Arc<Target>> {
    let Some(found) = table.lookup(request) else {
        return Vec::new();
    };
    let own_targets = found.route.targets.iter();
    let own_targets = own_targets.map(|target| target.for_request(request));
    own_targets.chain(found.guarding_targets(request)).collect()
}

/// The path under each combination of normalizations. Returns `None` if there are too many.
fn variants(path: &str) -> Option<Vec<String>> {
    let mut variants = vec![path.to_owned()];
    for normalize in NORMALIZATIONS {
        for position in 0..variants.len() {
            let variant = normalize(&variants[position]);
            if !variants.contains(&variant) {
                variants.push(variant);
            }
            if variants.len() > MAX_VARIANTS {
                return None;
            }
        }
    }
    Some(variants)
}

/// Removes `;parameters` from each segment.
fn without_parameters(path: &str) -> String {
    let bare = path
        .split('/')
        .map(|segment| segment.split(';').next().unwrap_or_default());
    bare.collect::<Vec<_>>().join("/")
}

fn with_merged_slashes(path: &str) -> String {
    let mut merged = path.as_bytes().to_vec();
    merged.dedup_by(|a, b| [*a, *b] == *b"//");
    String::from_utf8_lossy(&merged).into_owned()
}

/// Whether any target of the route, or of its overlaps, can refuse a request.
pub(super) fn is_guarded(route: &Route) -> bool {
    let overlaps = route.targets.iter().flat_map(|target| &target.overlaps);
    route
        .targets
        .iter()
        .chain(overlaps.map(|(_, target)| target))
        .any(|t| has_guard(t))
}

/// Whether a target of the route is shut, or responds with a fixed error status.
pub(super) fn refuses_everyone(route: &Route) -> bool {
    let mut targets = route.targets.iter();
    targets.any(|target| refuses(&target.spec.action))
}

/// Whether the target can refuse a request. A canary's own guard counts, since the path may reach
/// that canary by the other route.
fn has_guard(target: &Target) -> bool {
    let endpoints = target
        .shares
        .iter()
        .flat_map(|share| share.pool.endpoints());
    !target.guards.is_empty()
        || refuses(&target.spec.action)
        || endpoints
            .flat_map(|candidate| &candidate.spec.filters)
            .any(FilterRef::is_guard)
}

fn refuses(action: &Action) -> bool {
    *action == Action::Shut || matches!(action, Action::Respond(status) if status.as_u16() >= 400)
}
