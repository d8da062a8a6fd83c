//! In discovery, the engine and the control plane, a module imports only those that are declared above it.

use std::fs;
use std::path::{Path, PathBuf};

/// Leaves out folders of tests, which may look at a module through any other.
fn rust_files(path: &Path) -> Vec<PathBuf> {
    if path.ends_with("tests") {
        Vec::new()
    } else if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        entries
            .flat_map(|entry| rust_files(&entry.unwrap().path()))
            .collect()
    } else if path.extension().is_some() {
        vec![path.to_owned()]
    } else {
        vec![path.with_extension("rs")]
    }
}

#[test]
fn modules_import_only_those_above_them() {
    for folder in ["discovery/src", "proxy/engine/src", "proxy/src"] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
        let root = fs::read_to_string(folder.join("lib.rs")).unwrap();
        let declared = root.lines().map(|line| line.trim_start_matches("pub "));
        let modules: Vec<_> = declared
            .filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'))
            .collect();
        let mut imports = 0;
        for (place, module) in modules.iter().enumerate() {
            for file in rust_files(&folder.join(module)) {
                for path in fs::read_to_string(&file).unwrap().split("crate::").skip(1) {
                    let imported = path
                        .split(|it: char| !it.is_alphanumeric() && it != '_')
                        .next()
                        .unwrap();
                    assert!(
                        modules[..=place].contains(&imported),
                        "{} imports crate::{imported}",
                        file.display()
                    );
                    imports += 1;
                }
            }
        }
        assert!(imports > modules.len(), "{}", folder.display());
    }
}
