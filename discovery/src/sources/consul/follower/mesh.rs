//! Follows the sidecars of the services that ask for the mesh.
//!
//! A service's sidecars are one more entry in the follower's queue, so they get fetches, a watch and
//! audits as any service does. That entry is never published itself: its snapshot is joined with
//! the service's. A service stays in the mesh for as long as it is followed, since a canary with no
//! tags may be all that is left of it during a promotion.

use super::Follower;
use crate::model::Instance;
use crate::sources::consul::entries::ServiceSnapshot;
use crate::sources::consul::service::Service;
use crate::sources::consul::sidecars::{MeshService, Sidecar};

/// No service's key begins like this, since keys are in lower case.
const SIDECARS_PREFIX: &str = "Sidecars of ";

/// The key under which a service's sidecars are followed.
pub(super) fn sidecars_key(service: &str) -> String {
    format!("{SIDECARS_PREFIX}{service}")
}

/// The service whose sidecars `key` stands for. `None` if `key` is that of a service.
pub(super) fn service_of_sidecars(key: &str) -> Option<&str> {
    key.strip_prefix(SIDECARS_PREFIX)
}

/// Whether an instance of the saved catalog was paired with a sidecar, and so was in the mesh.
fn has_sidecar(instance: &Instance) -> bool {
    let port = instance.mesh.as_ref();
    port.is_some_and(|port| port.is_only_port || port.address != instance.address)
}

impl Follower {
    /// Follows the sidecars of a service, if the config or one of its `instances` asks for the mesh.
    pub(super) fn follow_sidecars_if_asked(&mut self, key: &str, instances: &[&Instance]) {
        let Some(first) = instances.first().filter(|_| !self.mesh.contains_key(key)) else {
            return;
        };
        let is_asked = {
            let selector = self.connect_selector.borrow();
            let asks = |it: &&Instance| has_sidecar(it) || selector.selects_tags(&it.tags);
            selector.selects_service(key) || instances.iter().any(asks)
        };
        if is_asked {
            self.follow_sidecars(key, &first.service);
        }
    }

    fn follow_sidecars(&mut self, key: &str, name: &str) {
        let sidecars = Service::sidecars(&self.client, &self.usage, &sidecars_key(key), name);
        self.services.insert(sidecars);
        self.mesh.insert(key.to_owned(), MeshService::default());
        self.publisher.expect_again(key);
    }

    /// Follows the services whose sidecars ask for the mesh. Such a service may have no tag itself.
    pub(super) fn follow_destinations(&mut self, sidecars: &[Sidecar]) {
        for sidecar in sidecars {
            let name = &sidecar.destination;
            let key = self.client.service_key(name);
            let tags = &sidecar.registration.tags;
            let is_asked = {
                let selector = self.connect_selector.borrow();
                selector.selects_service(&key) || selector.selects_tags(tags)
            };
            if !is_asked || name.is_empty() || self.mesh.contains_key(&key) {
                continue;
            }
            if self.services.update(&key, |it| it.stale = true).is_none() {
                let mut service = Service::new(&self.client, &self.usage, name);
                let catalog = self.catalog.as_ref();
                service.listed = catalog.is_some_and(|it| it.lists(&service.name));
                self.services.insert(service);
                self.publisher.expect(vec![key.clone()]);
            }
            self.follow_sidecars(&key, name);
        }
    }

    /// Has every service read again, since the config has changed which of them ask for the mesh.
    pub(super) fn select_mesh_again(&mut self) {
        self.services.update_all(|service| service.stale = true);
        self.select_again();
    }

    /// Takes in the snapshot of a service's sidecars, and publishes the service.
    pub(super) fn publish_sidecars(&mut self, key: &str, snapshot: ServiceSnapshot) {
        // The list of all checks has the sidecars' checks under their own service's name.
        if let Some(member) = snapshot.registrations().next() {
            let name = member.service.to_lowercase();
            self.services
                .update(&sidecars_key(key), |sidecars| sidecars.name = name);
        }
        if let Some(service) = self.mesh.get_mut(key) {
            service.set_sidecars(snapshot.sidecars);
        }
        self.publish_joined(key);
    }

    /// Publishes a service in the mesh, once both its instances and its sidecars have been read.
    pub(super) fn publish_joined(&mut self, key: &str) {
        let Some(service) = self.mesh.get_mut(key) else {
            return;
        };
        let Some(snapshot) = service.join(&self.connect_selector.borrow()) else {
            return;
        };
        let has_sidecars = service.has_sidecars();
        self.publisher.queue(key, snapshot);
        if !has_sidecars && self.has_left_catalog(key) {
            self.mesh.remove(key);
            self.services.remove(&sidecars_key(key));
            self.stop_following(key);
        }
    }

    /// While the catalog lists a service's sidecars, nothing there would change to show their return.
    fn has_left_catalog(&self, key: &str) -> bool {
        let (Some(service), Some(catalog)) = (self.services.get(key), &self.catalog) else {
            return false;
        };
        let sidecars = self.services.get(&sidecars_key(key));
        service.is_gone() && sidecars.is_none_or(|it| !catalog.lists(&it.name))
    }

    /// Has the feed hold the instances that the service's next snapshot lacks.
    pub(super) fn mark_suspect(&mut self, key: &str) {
        self.publisher.mark_suspect(key);
        // A change to the sidecars must not publish the old instances, which would use up the mark.
        // And sidecars that seem hidden are believed only once the instances have been read too.
        let service = service_of_sidecars(key).unwrap_or(key);
        if let Some(in_mesh) = self.mesh.get_mut(service) {
            in_mesh.forget_instances();
            self.services.update(service, |it| it.stale = true);
        }
    }
}
