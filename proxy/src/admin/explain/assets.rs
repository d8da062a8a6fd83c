//! Says which versions would be asked if a request for an asset got a 404.

use http::Method;
use tagway_config::strip_path_prefix;
use tagway_engine::routing::{Request, Target, Version};

use crate::clock;

/// A sentence for the outcome. `None` if the request is for no asset.
pub fn fallback(target: &Target, request: &Request<'_>) -> Option<String> {
    let assets = target.assets.as_ref()?;
    let forwarding = &target.spec.forwarding;
    let stripped = strip_path_prefix(request.path, &forwarding.strip).unwrap_or(request.path);
    let forwarded = format!("{}{stripped}", forwarding.prepend);
    let is_asset = assets.covers(request.path) || assets.covers(&forwarded);
    let versions: Vec<_> = assets.versions_at(clock::now()).map(describe).collect();
    let applies = is_asset && matches!(*request.method, Method::GET | Method::HEAD);
    (applies && !versions.is_empty()).then(|| {
        format!(
            " The path is under tagway.assets of {}, so a 404 is tried on the others among: {}.",
            target.service,
            versions.join(", ")
        )
    })
}

fn describe(version: &Version) -> String {
    let mut text = version.pool.to_string();
    if let Some((job, number)) = &version.job {
        text += &format!(" at version {number} of the job {job}");
    }
    if version.until.is_some() {
        text += " (which lately had traffic)";
    }
    text
}
