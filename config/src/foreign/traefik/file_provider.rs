//! Finds the dynamic files that `providers.file` names.
//!
//! As in Traefik, a relative path starts at the working directory, `directory` beats `filename`,
//! and a folder is read with its subfolders, in the order of the names.

use std::path::{Path, PathBuf};

use super::has_extension;
use crate::InputFiles;
use crate::foreign::{Node, Translation};

const MAX_FOLDER_DEPTH: usize = 16;

/// Takes `providers.file` out of the static file, and returns the files that it names.
pub(super) fn take_files(root: &mut Node, out: &mut Translation) -> Result<Vec<PathBuf>, String> {
    let Some(mut provider) = root.take("providers.file") else {
        return Ok(Vec::new());
    };
    let mut take_path = |key| {
        let node = provider.take(key)?;
        let path = node.text().map(str::trim).filter(|path| !path.is_empty())?;
        Some((PathBuf::from(path), node.line))
    };
    let (folder, file) = (take_path("directory"), take_path("filename"));
    provider.take("debugLogGeneratedTemplate");
    if let Some(watch) = provider.take("watch")
        && watch
            .text()
            .is_some_and(|it| it.eq_ignore_ascii_case("false"))
    {
        let effect = "tagway always follows the files as they change";
        out.difference(watch.line, "providers.file.watch", effect);
    }
    out.list_leftovers("providers.file", &provider);

    let mut files = Vec::new();
    match (folder, file) {
        (Some((folder, line)), file) => {
            if let Some((_, line)) = file {
                let effect = "only `directory` is read when both are given, as in Traefik";
                out.difference(line, "providers.file.filename", effect);
            }
            require(&folder, line, out)?;
            collect(&folder, 0, &mut out.inputs, &mut files)?;
        }
        (None, Some((file, line))) => {
            require(&file, line, out)?;
            files.push(file);
        }
        (None, None) => {
            let effect = "it names neither `filename` nor `directory`, so no file is read";
            out.unsupported(provider.line, "providers.file", effect);
        }
    }
    Ok(files)
}

/// Fails with the line that names `path` if nothing is there.
fn require(path: &Path, line: usize, out: &mut Translation) -> Result<(), String> {
    out.watch(path.to_owned());
    let Err(cause) = path.metadata() else {
        return Ok(());
    };
    let hint = if path.is_relative() {
        ". A relative path starts at the working directory, as in Traefik"
    } else {
        ""
    };
    let (file, path) = (out.file(), path.display());
    Err(format!(
        "{file}:{line}: providers.file: cannot read {path}: {cause}{hint}"
    ))
}

fn collect(
    folder: &Path,
    depth: usize,
    inputs: &mut InputFiles,
    files: &mut Vec<PathBuf>,
) -> Result<(), String> {
    if depth > MAX_FOLDER_DEPTH {
        return Err(format!(
            "{} lies deeper than the limit of {MAX_FOLDER_DEPTH} folders",
            folder.display()
        ));
    }
    for path in inputs.list(folder)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        // Kubernetes keeps the real files under `..data` and links to them, and Emacs locks a file
        // with a link named `.#NAME`.
        if name.starts_with("..") || name.starts_with(".#") {
            continue;
        }
        if path.is_dir() {
            // Traefik follows no link to a folder, but reaches Kubernetes' folders by their real names.
            let link = path.read_link().ok();
            if link.is_none_or(|target| target.starts_with("..data")) {
                collect(&path, depth + 1, inputs, files)?;
            }
        } else if has_extension(&path, &["toml", "yaml", "yml"]) {
            files.push(path);
        }
    }
    Ok(())
}
