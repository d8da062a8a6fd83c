//! Paths that tagway reads one way and a backend may read another.
//!
//! `/admin%2fusers` is one segment to us, so it misses a guarded `/admin` and takes the route `/`.
//! Many servers would then serve `/admin/users`.

use tagway_config::{Action, normalize_path};

use super::{Request, Route, Table};

/// Whether another plausible reading of the path leads to a guarded route other than its own.
pub fn evades_a_guard(table: &Table, request: &Request<'_>) -> bool {
    let path = request.path;
    if !path.contains(['%', '\\', ';']) && !path.contains("//") {
        return false;
    }
    let own = table.find(request).map(|route| &route.key);
    let separators = ["%2f", "%2F", "%5c", "%5C", "\\"];
    let separated = separators.iter().fold(path.to_owned(), |path, separator| {
        path.replace(separator, "/")
    });
    [path, &separated]
        .into_iter()
        .flat_map(readings)
        .any(|path| {
            let other = table.find(&Request {
                path: &path,
                ..*request
            });
            other.is_some_and(|other| Some(&other.key) != own && is_guarded(other))
        })
}

/// With and without `;` parameters, merged slashes and resolved dots.
fn readings(path: &str) -> Vec<String> {
    let bare = path
        .split('/')
        .map(|segment| segment.split(';').next().unwrap_or_default());
    let mut readings = vec![path.to_owned(), bare.collect::<Vec<_>>().join("/")];
    for path in readings.clone() {
        let segments = path.split('/').filter(|segment| !segment.is_empty());
        readings.push(segments.flat_map(|segment| ["/", segment]).collect());
        readings.extend([true, false].map(|merge| {
            normalize_path(&path, merge)
                .unwrap_or_default()
                .into_owned()
        }));
    }
    readings
}

fn is_guarded(route: &Route) -> bool {
    (route.targets.iter()).any(|target| !target.guards.is_empty() || refuses(&target.spec.action))
}

fn refuses(action: &Action) -> bool {
    *action == Action::Shut || matches!(action, Action::Respond(status) if status.as_u16() >= 400)
}
