//! Fuzzes whole sets of Traefik tags.
//!
//! The tags are read as one service's, and their first half is then read against that service's
//! exports.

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
