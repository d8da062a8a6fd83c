//! Translates Traefik's and Fabio's own files into tagway's keys.
//!
//! A file is parsed into a [`Node`]. Each part of the translation takes the keys that it knows out
//! of the node and writes tagway's keys into the [`Translation`]. Whatever nobody takes is listed
//! as a [`Finding`]. The result is the lowest layer of the config, and nothing after that knows
//! where a setting came from.

mod fabio;
mod finding;
mod listeners;
mod node;
mod properties;
mod toml_document;
mod traefik;
mod translation;
mod yaml;

use std::path::Path;

pub use finding::Finding;
pub(crate) use listeners::replace_listeners;
pub(crate) use node::{Node, NodeValue};
pub(crate) use translation::Translation;

use crate::InputFiles;

/// Translates the files that are given, and notes each file that it reads in `inputs`.
pub(crate) fn translate(
    traefik: Option<&Path>,
    fabio: Option<&Path>,
    inputs: &mut InputFiles,
) -> Result<Translation, String> {
    let mut translation = Translation::default();
    let result = translate_into(traefik, fabio, &mut translation);
    // The files are followed after an error too, since the next edit may mend it.
    inputs.append(&mut translation.inputs);
    result.map(|()| translation)
}

fn translate_into(
    traefik: Option<&Path>,
    fabio: Option<&Path>,
    out: &mut Translation,
) -> Result<(), String> {
    if let Some(path) = traefik {
        traefik::translate(path, out)?;
    }
    if let Some(path) = fabio {
        let text = out.inputs.read(path)?;
        let mut root = properties::parse(&text).map_err(|error| error.in_file(path))?;
        out.begin_file(path, &root);
        out.run(fabio::translate, &mut root)?;
        out.list_leftovers("", &root);
    }
    Ok(())
}

/// Why a file cannot be parsed.
#[derive(Debug)]
struct SyntaxError {
    line: usize,
    cause: String,
}

impl SyntaxError {
    fn new(line: usize, cause: impl Into<String>) -> Self {
        let cause = cause.into();
        Self { line, cause }
    }

    fn too_deep(line: usize) -> Self {
        let cause = format!("the nesting is deeper than the limit of {MAX_DEPTH} levels");
        Self::new(line, cause)
    }

    fn in_file(self, path: &Path) -> String {
        format!("{}:{}: {}", path.display(), self.line, self.cause)
    }
}

/// How deeply maps and lists may nest.
const MAX_DEPTH: usize = 64;
