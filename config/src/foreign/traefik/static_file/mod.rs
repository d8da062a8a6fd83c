//! Translates the entry points, providers, logs and metrics of Traefik's static file.

use crate::foreign::{Node, Translation};

pub(super) fn translate(_root: &mut Node, _out: &mut Translation) -> Result<(), String> {
    Ok(())
}
