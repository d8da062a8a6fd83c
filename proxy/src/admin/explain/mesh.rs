//! Says what stands between a route and its service in Consul Connect's mesh.
//!
//! The route table cannot show this: the leaf and the intentions are known only as problems.

use tagway_config::Problem;
use tagway_discovery::Feed;
use tagway_engine::routing::{Route, Target};

use crate::certs::connect::{DENIED_PROBLEM, LEAF_PROBLEM};

/// One sentence for each problem that concerns the route's way through the mesh.
pub fn obstacles(route: &Route, feed: &Feed) -> Vec<String> {
    let in_mesh = route.targets.iter().filter(|target| uses_mesh(target));
    let services: Vec<&str> = in_mesh.map(|target| &*target.service).collect();
    if services.is_empty() {
        return Vec::new();
    }
    let concerns_route = |problem: &Problem| {
        let service = problem.service.as_deref().unwrap_or_default();
        problem.kind == LEAF_PROBLEM
            || (problem.kind == DENIED_PROBLEM && services.contains(&service))
    };
    let problems = feed.problems().into_iter().filter(concerns_route);
    problems
        .map(|it| {
            format!(
                "The route goes through Consul Connect, where {}.",
                it.message
            )
        })
        .collect()
}

fn uses_mesh(target: &Target) -> bool {
    let mut endpoints = target.shares.iter().flat_map(|it| it.pool.endpoints());
    target.spec.forwarding.connect || endpoints.any(|it| it.spec.forwarding.connect)
}
