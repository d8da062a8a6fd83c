//! Fuzzes HTTP/1 framing.
//!
//! Each input is parsed as requests and as responses, both whole and in pieces.

#![no_main]

#[path = "../../../proxy/wire/tests/framing/properties.rs"]
mod properties;

use tagway_wire::{RequestHead, ResponseHead};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let piece_size = input.len() % 13 + 1;
    properties::check::<RequestHead>(input, piece_size);
    properties::check::<ResponseHead>(input, piece_size);
});
