//! Adds the tags of a service's Connect sidecar to its own, as the Consul source does.
//!
//! A job may have its routes in `sidecar_service` alone, and they are checked like any others.

use serde::Deserialize;

use super::Service;
use crate::ConnectSelector;

/// A service's `connect` block.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Connect {
    sidecar_service: Option<SidecarService>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SidecarService {
    tags: Option<Vec<String>>,
}

impl Service {
    pub(super) fn merge_sidecar_tags(&mut self, selector: &ConnectSelector) {
        let sidecar = self.connect.take().and_then(|it| it.sidecar_service);
        let Some(of_sidecar) = sidecar.and_then(|it| it.tags) else {
            return;
        };
        let tags = self.tags.get_or_insert_default();
        let name = self.name.as_deref().unwrap_or_default().to_lowercase();
        let is_in_mesh = selector.selects_service(&name)
            || selector.selects_tags(tags)
            || selector.selects_tags(&of_sidecar);
        if is_in_mesh {
            *tags = selector.merge_tags(tags, &of_sidecar);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::{Config, check_job};

    #[test]
    fn a_route_on_the_sidecar_alone_is_checked() {
        let sidecar = json!({"Tags": ["tagway.route=shop.test connect=ture"]});
        let service = json!({"Name": "shop", "Connect": {"SidecarService": sidecar}});
        let job = json!({"TaskGroups": [{"Services": [service]}]}).to_string();
        let report = check_job(&job, &Config::default().routing).unwrap();
        assert_eq!((report.services, report.errors.len()), (1, 1), "{report:?}");
    }
}
