//! The settings and helpers that the fuzz targets share.
//!
//! An input is a list of tags, separated by tabs. Both dialects are on.

use std::sync::LazyLock;

use tagway_config::{Config, Context, Definitions, InstanceTags, Overrides, RoutingSettings};

pub static SETTINGS: LazyLock<RoutingSettings> = LazyLock::new(|| {
    let mut flags = Overrides::default();
    flags.tags = vec!["fabio".into(), "traefik".into()];
    Config::parse("fuzz", "", &flags).unwrap().routing
});

pub fn tags(input: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(input);
    text.split('\t').map(str::to_owned).collect()
}

pub fn read(service: &str, tags: &[String], definitions: &Definitions) -> InstanceTags {
    let context = Context {
        service,
        datacenter: "dc1",
        settings: &SETTINGS,
        definitions,
    };
    InstanceTags::read_all(tags, &context)
}
