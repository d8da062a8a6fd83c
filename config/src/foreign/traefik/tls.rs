//! Translates Traefik's certificate resolvers, certificates and TLS options.

use crate::foreign::{Node, Translation};

pub(super) fn translate_static(_root: &mut Node, _out: &mut Translation) -> Result<(), String> {
    Ok(())
}

pub(super) fn translate_dynamic(_root: &mut Node, _out: &mut Translation) -> Result<(), String> {
    Ok(())
}
