//! Translates `fabio.properties`, whose keys are flat.
//!
//! A key that is absent has Fabio's default, and so has one that is empty, unless Fabio gives an
//! empty value a meaning.

mod certificates;
mod keys;
mod listeners;
mod operations;
mod proxy;
mod records;
mod registry;
mod vault;

use self::keys::Keys;
use crate::foreign::{Node, Translation};

pub(super) fn translate(root: &mut Node, out: &mut Translation) -> Result<(), String> {
    out.push(&["tags"], "fabio");
    let keys = &mut Keys { root, out };
    let listeners = listeners::translate(keys)?;
    certificates::translate(keys, &listeners)?;
    proxy::translate(keys, &listeners)?;
    registry::translate(keys)?;
    operations::translate(keys)?;
    listeners::shut_for_unknown_guards(keys, &listeners);
    Ok(())
}
