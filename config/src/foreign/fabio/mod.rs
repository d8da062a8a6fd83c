//! Translates `fabio.properties`, whose keys are flat.

use crate::foreign::{Node, Translation};

pub(super) fn translate(_root: &mut Node, _out: &mut Translation) -> Result<(), String> {
    Ok(())
}
