//! Fuzzes Fabio's tags and route commands.
//!
//! Items of the input that begin with `route` are commands, and are applied to the routes of the
//! others.

#![no_main]

use std::sync::Arc;

use tagway_config::{AddedInstance, Address, FabioCommands, FabioKeys};
use tagway_fuzz::{SETTINGS, read, tags};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (lines, tags): (Vec<_>, Vec<_>) =
        tags(input).into_iter().partition(|tag| tag.starts_with("route"));
    let keys = FabioKeys::from([("fabio/config".into(), lines.join("\n"))]);
    let commands = FabioCommands::parse(&keys, &SETTINGS);

    let routes = read("app", &tags, &Default::default()).routes;
    let mut routes = routes.into_iter().map(Arc::new).collect();
    commands.apply("app", &Address::new("10.0.0.1", 80), &tags, &mut routes);
    for added in AddedInstance::all_in(&keys) {
        commands.apply(&added.service, &added.address, &added.tags, &mut Vec::new());
    }
});
