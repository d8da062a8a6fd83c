//! Normalizes request paths, as in RFC 3986, section 6.2.2.
//!
//! The proxy matches and forwards the same normalized path, so that a route's guard and the
//! instance cannot disagree on what was requested. The paths of routes are normalized in the same
//! way.

use std::borrow::Cow;

/// Why a path cannot be normalized.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum BadPath {
    #[error("the path does not start with /")]
    NotAbsolute,
    #[error("a % in the path is not followed by two hex digits")]
    BrokenEscape,
}

/// Decodes the escapes of unreserved characters, then resolves dot segments. Other escapes are left
/// unchanged. With `merge_slashes`, `//` becomes `/`.
pub fn normalize_path(path: &str, merge_slashes: bool) -> Result<Cow<'_, str>, BadPath> {
    if !path.starts_with('/') {
        return Err(BadPath::NotAbsolute);
    }
    let needs_work = |pair: &[u8]| matches!(pair, [_, b'%'] | b"/." | b"//");
    if !path.as_bytes().windows(2).any(needs_work) {
        return Ok(Cow::Borrowed(path));
    }
    let decoded = decode_unreserved(path)?;
    let mut kept: Vec<&str> = Vec::new();
    let mut segments = decoded[1..].split('/').peekable();
    while let Some(segment) = segments.next() {
        if segment == ".." {
            kept.pop();
        }
        if !matches!(segment, "." | "..") && (!segment.is_empty() || !merge_slashes) {
            kept.push(segment);
        } else if segments.peek().is_none() {
            kept.push("");
        }
    }
    Ok(Cow::Owned(format!("/{}", kept.join("/"))))
}

/// Decodes the escapes of unreserved characters. A broken escape is an error, since decoding its
/// neighbours could assemble a new one, as in `%%32e`.
fn decode_unreserved(path: &str) -> Result<String, BadPath> {
    let mut pieces = path.split('%');
    let mut decoded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let byte = piece
            .get(..2)
            .filter(|hex| hex.bytes().all(|digit| digit.is_ascii_hexdigit()))
            .and_then(|hex| u8::from_str_radix(hex, 16).ok())
            .ok_or(BadPath::BrokenEscape)?;
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            decoded.push(byte.into());
            decoded.push_str(&piece[2..]);
        } else {
            decoded.push('%');
            decoded.push_str(piece);
        }
    }
    Ok(decoded)
}

/// Puts a path's escapes in upper case for comparison, since clients send both `%c3` and `%C3`.
pub fn upper_case_escapes(path: &str) -> Cow<'_, str> {
    let mut folded = Cow::Borrowed(path);
    for (percent, _) in path.match_indices('%') {
        if let Some(hex) = folded.to_mut().get_mut(percent + 1..percent + 3) {
            hex.make_ascii_uppercase();
        }
    }
    folded
}

/// Returns the rest of `path` after `prefix`, if the prefix ends on a segment boundary. `prefix`
/// must have no trailing slash, and its escapes must be in upper case.
pub fn strip_path_prefix<'a>(path: &'a str, prefix: &str) -> Option<&'a str> {
    let (head, rest) = path.split_at_checked(prefix.len())?;
    let on_boundary = rest.is_empty() || rest.starts_with('/');
    (on_boundary && upper_case_escapes(head) == prefix).then_some(rest)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn each_spelling_has_one_normal_form() {
        for (written, normal) in [
            ("/", "/"),
            ("/a/b/", "/a/b/"),
            ("/a/./b/../c", "/a/c"),
            ("/a/..", "/"),
            ("/a/b/.", "/a/b/"),
            ("/../../a", "/a"),
            ("/a/%2e%2E/b", "/b"),
            ("/%61pi/%7Ex", "/api/~x"),
            ("//a///b//", "/a/b/"),
            ("/a%2fb%20c%252e", "/a%2fb%20c%252e"),
            ("/.well-known/...", "/.well-known/..."),
        ] {
            assert_eq!(normalize_path(written, true).unwrap(), normal, "{written}");
        }
    }

    #[test]
    fn a_prefix_ignores_the_case_of_escapes_only() {
        assert_eq!(strip_path_prefix("/a%c3/%c3", "/a%C3"), Some("/%c3"));
        assert_eq!(strip_path_prefix("/A%c3", "/a%C3"), None);
    }

    #[test]
    fn doubled_slashes_can_be_kept() {
        assert_eq!(normalize_path("//a//b/./", false).unwrap(), "//a//b/");
    }

    #[test]
    fn broken_escapes_are_refused() {
        for path in ["/%", "/%2", "/%%32e", "/%+1", "/%é"] {
            assert_eq!(
                normalize_path(path, true),
                Err(BadPath::BrokenEscape),
                "{path}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn normalizing_twice_changes_nothing(path in "/(/|\\.|a|%2e|%2f|%25|%|2e){0,12}", merge: bool) {
            if let Ok(once) = normalize_path(&path, merge) {
                prop_assert_eq!(&normalize_path(&once, merge).unwrap(), &once);
                prop_assert!(once.split('/').all(|segment| segment != ".." && segment != "."));
            }
        }
    }
}
