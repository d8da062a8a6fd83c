//! Paths that tagway reads one way and a backend may read another.
//!
//! `/admin%2fusers` is one segment to us, so it misses a guarded `/admin` and takes the route `/`.
//! Many servers would then serve `/admin/users`.

use std::sync::Arc;

use tagway_config::{Action, FilterRef, normalize_path};

use super::{Request, Route, Table, Target};

/// A path with more is refused, since the work doubles with each oddity in it.
const MAX_READINGS: usize = 32;

/// What a server may or may not do to a path. Some come twice, as servers differ on the order too.
const HABITS: [fn(&str) -> String; 8] = [
    without_parameters,
    |path| path.replace("%2f", "/").replace("%2F", "/"),
    |path| path.replace("%5c", "/").replace("%5C", "/"),
    |path| path.replace('\\', "/"),
    without_parameters,
    with_merged_slashes,
    |path| normalize_path(path, false).unwrap_or_default().into_owned(),
    with_merged_slashes,
];

/// Whether another plausible reading of the path leads to a guarded route other than its own.
pub fn is_ambiguous_path(table: &Table, request: &Request<'_>) -> bool {
    let path = request.path;
    if !table.has_guards() || !(path.contains(['%', '\\', ';']) || path.contains("//")) {
        return false;
    }
    let Some(readings) = readings(path) else {
        return true;
    };
    let own = targets(table, request);
    readings.iter().any(|path| {
        let others = targets(table, &Request { path, ..*request });
        others
            .into_iter()
            .any(|other| !own.iter().any(|own| Arc::ptr_eq(own, other)) && has_guard(other))
    })
}

/// Where canaries' routes overlap others, one route has different guards for different paths.
fn targets<'t>(table: &'t Table, request: &Request<'_>) -> Vec<&'t Arc<Target>> {
    let Some(found) = table.lookup(request) else {
        return Vec::new();
    };
    let of_route = found.route.targets.iter();
    let of_route = of_route.map(|target| target.for_request(request));
    of_route.chain(found.guarding_targets(request)).collect()
}

/// The path under each combination of habits. `None` if there are too many.
fn readings(path: &str) -> Option<Vec<String>> {
    let mut readings = vec![path.to_owned()];
    for habit in HABITS {
        for position in 0..readings.len() {
            let reading = habit(&readings[position]);
            if !readings.contains(&reading) {
                readings.push(reading);
            }
            if readings.len() > MAX_READINGS {
                return None;
            }
        }
    }
    Some(readings)
}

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

pub(super) fn is_guarded(route: &Route) -> bool {
    let overlaps = route.targets.iter().flat_map(|target| &target.overlaps);
    route
        .targets
        .iter()
        .chain(overlaps.map(|(_, target)| target))
        .any(|t| has_guard(t))
}

/// Whether the route lets nobody in.
pub(super) fn is_refusing(route: &Route) -> bool {
    let mut targets = route.targets.iter();
    targets.any(|target| refuses(&target.spec.action))
}

/// A canary's own guard counts, since the path may reach that canary by the other route.
fn has_guard(target: &Target) -> bool {
    let backends = target.shares.iter().flat_map(|share| share.pool.backends());
    !target.guards.is_empty()
        || refuses(&target.spec.action)
        || backends
            .flat_map(|backend| &backend.spec.filters)
            .any(FilterRef::is_guard)
}

fn refuses(action: &Action) -> bool {
    *action == Action::Shut || matches!(action, Action::Respond(status) if status.as_u16() >= 400)
}
