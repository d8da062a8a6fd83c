//! Reads the folder that `error_pages` names: the HTML pages for tagway's own error replies.
//!
//! The pages are part of the [`Config`](crate::Config), so they are checked, loaded and reloaded
//! with it, and no request reads a file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use regex::{Captures, Regex};

use crate::text::{canonical_name, closest};

const MAX_PAGE_LEN: u64 = 1 << 20;
/// A folder with many other files is not the one that was meant, and a few warnings show that.
const MAX_WARNINGS: usize = 10;
const MAINTENANCE: &str = "maintenance";
const PLACEHOLDERS: [&str; 3] = ["status", "reason", "request_id"];

static PLACEHOLDER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{\{ *([A-Za-z_-]+) *\}\}").expect("the pattern is valid"));

/// The operator's error pages. There are none unless a folder is set.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct ErrorPages {
    pub folder: Option<PathBuf>,
    /// Messages about files that are not used, and placeholders that look misspelled.
    pub warnings: Vec<String>,
    /// By the file's name in lower case, without `.html`.
    pages: BTreeMap<String, Arc<str>>,
}

impl ErrorPages {
    /// Reads the pages in `folder`. A page that cannot be used is an error.
    pub(crate) fn load(folder: Option<PathBuf>) -> Result<Self, String> {
        let mut loaded = Self::default();
        let Some(folder) = folder.filter(|path| !path.as_os_str().is_empty()) else {
            return Ok(loaded);
        };
        let about = |path: &Path, text: &str| format!("error_pages: {path:?} {text}");
        let mut paths: Vec<PathBuf> = fs::read_dir(&folder)
            .and_then(|entries| entries.map(|it| Ok(it?.path())).collect())
            .map_err(|cause| about(&folder, &format!("cannot be read as a folder: {cause}")))?;
        paths.sort();
        for path in paths {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let name = name.to_ascii_lowercase();
            // Editors, Git and mounted volumes keep their own files under such names.
            if name.starts_with('.') {
                continue;
            }
            let Some(stem) = name.strip_suffix(".html").filter(|it| is_page_name(it)) else {
                let advice = "is not used: name a page like 503.html, 5xx.html or maintenance.html";
                loaded.warnings.push(about(&path, advice));
                continue;
            };
            let page = read_page(&path).map_err(|cause| about(&path, &cause))?;
            let typo = misspelled_placeholder(&page);
            loaded.warnings.extend(typo.map(|it| about(&path, &it)));
            if loaded.pages.insert(stem.into(), page.into()).is_some() {
                let cause = "differs from another page only in letter case";
                return Err(about(&path, cause));
            }
        }
        if loaded.is_empty() {
            loaded.warnings.insert(0, about(&folder, "holds no page"));
        }
        loaded.warnings.truncate(MAX_WARNINGS);
        loaded.folder = Some(folder);
        Ok(loaded)
    }

    pub fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    /// The most specific page for a reply, such as `maintenance.html`, `503.html` or `5xx.html`.
    pub fn find(&self, status: u16, is_maintenance: bool) -> Option<&str> {
        let maintenance = self.pages.get(MAINTENANCE).filter(|_| is_maintenance);
        let page = maintenance
            .or_else(|| self.pages.get(&status.to_string()))
            .or_else(|| self.pages.get(&format!("{}xx", status / 100)));
        page.map(|page| &**page)
    }

    /// Replaces the placeholders in `page` with these values, which it escapes for HTML.
    pub fn fill(page: &str, status: u16, reason: &str, request_id: &str) -> String {
        let value = |found: &Captures<'_>| match canonical_name(&found[1]).as_str() {
            "status" => status.to_string(),
            "reason" => escape(reason),
            "request-id" => escape(request_id),
            // The page's own scripts may use the same braces.
            _ => found[0].to_owned(),
        };
        PLACEHOLDER.replace_all(page, value).into_owned()
    }
}

fn is_page_name(stem: &str) -> bool {
    stem == MAINTENANCE
        || matches!(
            stem.as_bytes(),
            [b'4' | b'5', b'x', b'x'] | [b'4' | b'5', b'0'..=b'9', b'0'..=b'9']
        )
}

fn read_page(path: &Path) -> Result<String, String> {
    let unreadable = |cause: std::io::Error| format!("cannot be read: {cause}");
    // Opening a pipe would block.
    if !fs::metadata(path).map_err(unreadable)?.is_file() {
        return Err("is not a file".into());
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_PAGE_LEN + 1).read_to_end(&mut bytes))
        .map_err(unreadable)?;
    if bytes.len() as u64 > MAX_PAGE_LEN {
        return Err("is larger than the limit of 1 MiB".into());
    }
    let text = String::from_utf8(bytes).map_err(|_| "is not in UTF-8")?;
    let text = text.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Err("is empty".into());
    }
    Ok(text.to_owned())
}

fn misspelled_placeholder(page: &str) -> Option<String> {
    PLACEHOLDER.captures_iter(page).find_map(|found| {
        let meant = closest(&found[1], &PLACEHOLDERS)?;
        (canonical_name(meant) != canonical_name(&found[1]))
            .then(|| format!("has {}: did you mean {{{{{meant}}}}}?", &found[0]))
    })
}

/// Writes the characters of markup and quoting as references, so that a value stays text in an
/// element, in an attribute, and between quotes in a script.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '&' => escaped.push_str("&amp;"),
            '"' => escaped.push_str("&quot;"),
            '\'' | '`' | '\\' | '$' => escaped.push_str(&format!("&#{};", u32::from(c))),
            _ => escaped.push(c),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(files: &[(&str, &[u8])]) -> Result<ErrorPages, String> {
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in files {
            fs::write(folder.path().join(name), content).unwrap();
        }
        ErrorPages::load(Some(folder.path().into()))
    }

    #[test]
    fn the_most_specific_page_wins() {
        let pages = load(&[("503.HTML", b"\xef\xbb\xbfa"), ("5XX.html", b"b")]).unwrap();
        let found = [(503, true), (503, false), (502, false), (404, false)]
            .map(|(status, is_maintenance)| pages.find(status, is_maintenance));
        assert_eq!(found, [Some("a"), Some("a"), Some("b"), None]);
        assert_eq!(pages.warnings, [""; 0]);
    }

    #[test]
    fn what_is_wrong_with_a_folder_is_named() {
        let large = vec![b'a'; MAX_PAGE_LEN as usize + 1];
        for (content, cause) in [(&large[..], "1 MiB"), (b"\xff", "UTF-8"), (b"\n", "empty")] {
            let error = load(&[("404.html", content)]).unwrap_err();
            assert!(
                error.contains("404.html") && error.contains(cause),
                "{error}"
            );
        }
        let pages = load(&[("404.html", b"{{requestid}}"), ("50x.html", b"a")]).unwrap();
        assert!(pages.warnings[0].ends_with("did you mean {{request_id}}?"));
        assert!(pages.warnings[1].contains("50x.html\" is not used"));
    }

    #[test]
    fn a_value_stays_text_and_is_not_filled_in_again() {
        let page = "{{ Status }} {{reason}} {{request_id}} {{other}}";
        assert_eq!(
            ErrorPages::fill(page, 404, "Not Found", "<a b=\"'\">&{{status}}"),
            "404 Not Found &lt;a b=&quot;&#39;&quot;&gt;&amp;{{status}} {{other}}"
        );
    }
}
