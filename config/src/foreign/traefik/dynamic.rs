//! Translates the routers, middlewares and services of one of Traefik's dynamic files.

use crate::foreign::{Node, Translation};

pub(super) fn translate(_root: &mut Node, _out: &mut Translation) -> Result<(), String> {
    Ok(())
}
