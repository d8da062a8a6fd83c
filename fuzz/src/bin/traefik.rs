//! Whole sets of Traefik tags, read alone and then beside another service's definitions.

#![no_main]

use tagway_config::Definitions;
use tagway_fuzz::{read, tags};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let tags = ["enable=true".into()].into_iter().chain(tags(input));
    let tags: Vec<_> = tags.map(|tag| format!("traefik.{tag}")).collect();
    let mut definitions = Definitions::default();
    let exports = read("other", &tags, &definitions).exports;
    definitions.set("other", exports);
    read("app", &tags[..tags.len() / 2 + 1], &definitions);
});
