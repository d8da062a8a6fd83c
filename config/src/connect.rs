//! Decides which services ask for Consul Connect's mesh, and what their tags are.
//!
//! A service in the mesh has two registrations for each instance: its own, and its sidecar's. Either
//! may carry the routes. The Consul source uses a [`ConnectSelector`] to find such services without
//! parsing their tags in full, and to merge the two lists of tags.

use std::collections::BTreeSet;

use crate::dialect::{TraefikConnectTag, traefik_flag};
use crate::text::canonical_name;
use crate::{Colors, Dialect, RoutingSettings, Switch, TAG_PREFIX, check_name, closest};

/// tagway's name in the mesh, unless it is given one.
const DEFAULT_NAME: &str = "tagway";
/// The tags that may repeat, and so never contradict each other.
const REPEATING_TAGS: [&str; 2] = ["tagway.route", "tagway.assets"];

/// tagway's name in the mesh, or `None` if it is no member. A flag without a name keeps the file's.
pub(crate) fn service_name(
    flag: Option<&Switch>,
    file: Option<&Switch>,
) -> Result<Option<String>, String> {
    let name = match (flag.or(file), file) {
        (None | Some(Switch::Off), _) => return Ok(None),
        (Some(Switch::On(Some(name))), _) | (_, Some(Switch::On(Some(name)))) => name.as_str(),
        _ => DEFAULT_NAME,
    };
    check_name(name).map_err(|cause| format!("--connect (connect in the file): {cause}"))?;
    Ok(Some(name.to_owned()))
}

/// Selects the services whose sidecars must be known. The default selects by tagway's own tags.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct ConnectSelector {
    /// The services of the `[[route]]` tables that have `connect = true`.
    services: BTreeSet<String>,
    /// The prefix of Traefik's tags, if they are read.
    traefik_prefix: Option<String>,
    connect_by_default: bool,
    exposed_by_default: bool,
    colors: Colors,
}

impl ConnectSelector {
    pub fn new(routing: &RoutingSettings) -> Self {
        let in_mesh = routing
            .routes
            .iter()
            .filter(|(_, routes)| routes.iter().any(|route| route.spec.forwarding.connect));
        let reads_traefik = routing.dialects.contains(&Dialect::Traefik);
        Self {
            services: in_mesh.map(|(service, _)| service.clone()).collect(),
            traefik_prefix: reads_traefik.then(|| Dialect::Traefik.prefix(routing)),
            connect_by_default: routing.traefik.connect_by_default,
            exposed_by_default: routing.traefik.exposed_by_default,
            colors: routing.known.colors.clone(),
        }
    }

    /// Whether the config file routes to `service` through the mesh.
    pub fn selects_service(&self, service: &str) -> bool {
        self.services.contains(service)
    }

    /// Whether the tags of an instance or a sidecar ask for the mesh, or seem meant to.
    pub fn selects_tags(&self, tags: &[String]) -> bool {
        let asks = |tag: &String| is_route_through_mesh(tag) || has_option_like_connect(tag);
        if tags.iter().any(asks) {
            return true;
        }
        let Some(prefix) = &self.traefik_prefix else {
            return false;
        };
        match TraefikConnectTag::find(tags, prefix) {
            Some(tag) => tag.value != Ok(false),
            None => {
                self.connect_by_default
                    && traefik_flag(tags, prefix, "enable").unwrap_or(self.exposed_by_default)
            }
        }
    }

    /// Whether the instance declares a route that only its sidecar's tags send through the mesh.
    /// That route is plain whenever the sidecar is not known.
    pub fn relies_on_sidecar(&self, of_instance: &[String], of_sidecar: &[String]) -> bool {
        if self.selects_tags(of_instance) || !self.selects_tags(of_sidecar) {
            return false;
        }
        let in_mesh = of_sidecar.iter().filter(|tag| is_route_through_mesh(tag));
        let in_mesh = BTreeSet::from_iter(in_mesh.filter_map(|tag| host_and_path(tag)));
        let prefix = self.traefik_prefix.as_deref();
        let asks_for_all =
            prefix.is_some_and(|it| TraefikConnectTag::find(of_sidecar, it).is_some());
        of_instance.iter().any(|tag| match host_and_path(tag) {
            Some(route) => asks_for_all || in_mesh.contains(&route),
            None => {
                let key = self.key_of(tag);
                asks_for_all && self.is_traefik_key(&key) && key.contains(".routers.")
            }
        })
    }

    /// The tags of an instance, followed by those of its sidecar that add to them.
    ///
    /// Where both have a color or set the same key, the instance decides. The exception is that a
    /// sidecar which asks for the mesh decides Traefik's keys, since Traefik reads only its tags.
    pub fn merge_tags(&self, of_instance: &[String], of_sidecar: &[String]) -> Vec<String> {
        if of_instance == of_sidecar {
            return of_instance.to_vec();
        }
        let sidecar_decides = self.selects_tags(of_sidecar);
        let sidecar_keys: BTreeSet<_> = of_sidecar.iter().map(|tag| self.key_of(tag)).collect();
        let is_overruled = |tag: &String| {
            let key = self.key_of(tag);
            sidecar_decides && self.is_traefik_key(&key) && sidecar_keys.contains(&key)
        };
        let mut merged = of_instance.to_vec();
        merged.retain(|tag| !is_overruled(tag));
        let taken: BTreeSet<_> = merged.iter().map(|tag| self.key_of(tag)).collect();
        let is_new = |tag: &&String| !taken.contains(&self.key_of(tag));
        merged.extend(of_sidecar.iter().filter(is_new).cloned());
        merged
    }

    fn is_traefik_key(&self, key: &str) -> bool {
        let prefix = self.traefik_prefix.as_ref();
        prefix.is_some_and(|prefix| key.starts_with(prefix))
    }

    /// The key that a tag sets. Of two tags with the same key, only one can stand.
    fn key_of(&self, tag: &str) -> String {
        let tag = tag.trim();
        if self.colors.color(tag).is_some() {
            return format!("{TAG_PREFIX}color");
        }
        let key = tag.split('=').next().unwrap_or_default();
        let key = key.trim().to_ascii_lowercase();
        let is_single = key.starts_with(TAG_PREFIX) && !REPEATING_TAGS.contains(&key.as_str());
        if is_single || self.is_traefik_key(&key) {
            key
        } else {
            tag.to_owned()
        }
    }
}

/// Whether `tag` is a route of tagway's own with a `connect=` that is not `false`.
fn is_route_through_mesh(tag: &str) -> bool {
    let Some((key, route)) = tag.split_once('=') else {
        return false;
    };
    if canonical_name(key) != "tagway.route" {
        return false;
    }
    let mut route = route.to_ascii_lowercase();
    route.retain(|c| !c.is_whitespace() && c != '"');
    let mut values = route.split("connect=").skip(1);
    values.any(|value| !value.starts_with("false"))
}

/// Whether `tag` has an option that may be meant as `connect=true`, in any dialect.
fn has_option_like_connect(tag: &str) -> bool {
    let words = tag.split_whitespace().skip(1);
    let mut options = words.filter_map(|word| word.split_once('='));
    options.any(|(name, value)| {
        closest(name, &["connect"]).is_some() && value.eq_ignore_ascii_case("true")
    })
}

/// The first word of a route of tagway's own, in lower case.
fn host_and_path(tag: &str) -> Option<String> {
    let (key, route) = tag.split_once('=')?;
    let first = route.split_whitespace().next()?;
    (canonical_name(key) == "tagway.route").then(|| first.trim_end_matches('/').to_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Action, Config, Context, Definitions, InstanceTags, Overrides};

    const RULE: &str = "traefik.http.routers.r.rule=Host(`a.test`)";

    fn config(file: &str) -> Config {
        Config::parse("", file, &Overrides::default()).unwrap()
    }

    fn owned(tags: &[&str]) -> Vec<String> {
        tags.iter().map(|tag| tag.to_string()).collect()
    }

    fn read(tags: &[&str]) -> InstanceTags {
        let context = Context {
            service: "shop",
            datacenter: "dc1",
            settings: &config("tags = 'traefik'\n[traefik]\nexposed_by_default = true").routing,
            definitions: &Definitions::default(),
        };
        InstanceTags::read_all(&owned(tags), &context)
    }

    #[test]
    fn a_flag_without_a_name_keeps_the_name_in_the_file() {
        for (flag, file, expected) in [
            (None, None, None),
            (Some("true"), None, Some("tagway")),
            (None, Some("true"), Some("tagway")),
            (Some("true"), Some("traefik"), Some("traefik")),
            (Some(" edge\n"), Some("traefik"), Some("edge")),
            (Some("false"), Some("traefik"), None),
        ] {
            let [flag, file] = [flag, file].map(|text| text.map(Switch::from));
            let name = service_name(flag.as_ref(), file.as_ref()).unwrap();
            assert_eq!(name.as_deref(), expected);
        }
        assert!(service_name(Some(&"../kv".into()), None).is_err());
    }

    #[test]
    fn tags_as_people_type_them_are_selected_and_ask_for_the_mesh() {
        let selector = ConnectSelector::new(&config("tags = 'traefik'").routing);
        for (tag, asks) in [
            ("tagway.route=b.test connect=true", true),
            (" Tagway.Route = b.test  Connect = TRUE\r\n", true),
            ("tagway.route=b.test connect=\"true\"", true),
            ("tagway.route=b.test connect=true connect=false", true),
            ("tagway.route=connect.test connect=False", false),
            ("traefik.consulcatalog.connect=true", true),
            (" Traefik.consulCatalog.Connect = 1\n", true),
            ("traefik.consulcatalog.connect=false", false),
            ("traefik.consulcatalog.canary=true", false),
        ] {
            let read = read(&[RULE, tag]);
            assert_eq!((read.errors.len(), read.notes.len()), (0, 0), "{tag}");
            assert_eq!(read.routes[0].forwarding.connect, asks, "{tag}");
            assert_eq!(selector.selects_tags(&owned(&[tag])), asks, "{tag}");
        }
    }

    #[test]
    fn a_slip_in_asking_for_the_mesh_shuts_the_route() {
        for tag in [
            "tagway.route=b.test connect=ture",
            "tagway.route=b.test conect=true",
            "tagway.route=b.test connect",
            "tagway.route=b.test connect=",
            "tagway.route=b.test,connect=true",
            "tagway.route=b.test connect=true timeout=5",
            "tagway.connect=true",
            "traefik.consulcatalog.connect=yes",
            "traefik.consulcatalog.connect",
            "traefik.consulcatalog.conect=true",
            "traefik.consul.connect=true",
            "traefik.connect=true",
            "traefik.consul.catalog.connect=true",
        ] {
            let read = read(&[RULE, tag]);
            assert_eq!(read.routes[0].action, Action::Shut, "{tag}");
            assert!(!read.errors.is_empty(), "{tag}");
        }
    }

    #[test]
    fn a_slip_on_the_sidecar_is_read_and_a_route_that_relies_on_it_is_found() {
        let selector = ConnectSelector::new(&config("tags = 'traefik'").routing);
        for tag in ["tagway.route=/ conect=true", "urlprefix-/ connect=true"] {
            assert!(selector.selects_tags(&owned(&[tag])), "{tag}");
        }
        let (native, traefik) = (
            "tagway.route=a.test connect=true",
            "traefik.consulcatalog.connect=true",
        );
        for (instance, sidecar, relies) in [
            ("tagway.route=A.test/", native, true),
            ("tagway.route=b.test", native, false),
            (native, native, false),
            (RULE, traefik, true),
            ("canary", traefik, false),
        ] {
            let found = selector.relies_on_sidecar(&owned(&[instance]), &owned(&[sidecar]));
            assert_eq!(found, relies, "{instance}");
        }
    }

    #[test]
    fn the_instance_decides_its_pool_and_the_sidecar_adds_the_rest() {
        const ASKS: &str = "traefik.consulcatalog.connect=true";
        let selector = ConnectSelector::new(&config("tags = 'traefik'").routing);
        let merge = |instance, sidecar| selector.merge_tags(&owned(instance), &owned(sidecar));
        assert_eq!(
            merge(
                &["green", "tagway.weight=2", "tagway.route=/a"],
                &["blue", "tagway.weight=1", "tagway.route=/b", "canary"]
            ),
            [
                "green",
                "tagway.weight=2",
                "tagway.route=/a",
                "tagway.route=/b",
                "canary"
            ]
        );
        let (on, off) = (["traefik.enable=true", ASKS], ["traefik.enable=false"]);
        assert_eq!(merge(&on, &off), on);
        assert_eq!(merge(&off, &on), on);
    }
}
