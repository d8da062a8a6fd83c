//! Masks credentials in text that is shown to people, such as problems, logs and the admin API.
//!
//! Masking is a heuristic that goes by the form of the text and the names in it. Routing never
//! reads masked text.

use std::sync::LazyLock;

use regex::{Captures, Regex};

pub(crate) const MASKED: &str = "REDACTED";
/// A shorter secret is not searched for in messages, since it would match ordinary words.
const MIN_QUOTED_LEN: usize = 4;

/// The name of a header, cookie or query parameter that suggests a credential.
const NAME: &str = "(?:[a-z0-9_.-]*\
    (?:key|token|secret|auth|passw|pwd|signature|sess|credential|cookie|jwt|bearer)\
    [a-z0-9_.-]*|sig|sid|pass)";

/// The patterns that find a secret. Each has one capture group, which is the secret itself.
const PATTERNS: [&str; 9] = [
    // The user and password of a URL, even a password with a slash or a URL with no scheme.
    r"://([^\s/]+|[^\s/:]*:[^\s0-9]\S*)@",
    r#"(?:^|[="])([^\s/:@="]+:[^\s/"]+)@"#,
    // Password hashes.
    r"(\$+(?:2[abxy]|apr1|[156]|argon2[id]+)\$[a-z0-9./$=+]{12,}|\{S?SHA[0-9]*\}[a-z0-9+/=]+)",
    // `if-header=` and `if-cookie=`, even if misspelt.
    r#"\bif[a-z_-]*\s*=\s*"[^":=]*?NAME\s*[:=]\s*([^"]+)"#,
    r#"\bif[a-z_-]*\s*=\s*NAME\s*[:=]\s*("[^"]+"?|(?:(?:bearer|basic|token)\s+)?[^\s"]+)"#,
    // Traefik's matchers, from the newest form to the oldest.
    r#"(?:Header|Query)[a-z]*\s*\(\s*[`"']NAME[`"']\s*,\s*(`[^`]*`?|"(?:\\.|[^"])*"?|[^)]+)"#,
    r#"[(,]\s*[`"]NAME=([^`"]+)"#,
    r#"(?:Headers[a-z]*|Query)\s*:(?:[^;]*?,)??\s*NAME\s*[,=]\s*([^;"]+)"#,
    // Query parameters.
    r#"[?&]NAME=([^&#\s"`\\]+)"#,
];

static SECRETS: LazyLock<[Regex; PATTERNS.len()]> = LazyLock::new(|| {
    let compile = |pattern: &str| Regex::new(&format!("(?i){}", pattern.replace("NAME", NAME)));
    PATTERNS.map(|pattern| compile(pattern).expect("the patterns are constant"))
});

/// Returns `text` with each credential in it replaced by `REDACTED`.
pub fn mask(text: &str) -> String {
    let hide = |found: &Captures<'_>| {
        let whole = found.get_match();
        let mut shown = found[0].to_owned();
        if let Some(secret) = found.get(1) {
            let within = secret.start() - whole.start()..secret.end() - whole.start();
            shown.replace_range(within, MASKED);
        }
        shown
    };
    SECRETS.iter().fold(text.to_owned(), |text, secret| {
        secret.replace_all(&text, hide).into_owned()
    })
}

/// Masks a message about `tag`. The message may quote a secret without the context that identifies
/// it, so the secrets are found in the tag.
pub(crate) fn mask_message(message: &str, tag: &str) -> String {
    let found = SECRETS.iter().flat_map(|secret| secret.captures_iter(tag));
    let secrets = found.filter_map(|found| Some(found.get(1)?.as_str().trim_matches(['`', '"'])));
    // A message may quote only the last word of a secret such as `Bearer TOKEN`.
    let secrets =
        secrets.flat_map(|secret| std::iter::once(secret).chain(secret.split(' ').next_back()));
    secrets
        .filter(|secret| secret.len() >= MIN_QUOTED_LEN)
        .fold(mask(message), |message, secret| {
            message.replace(secret, MASKED)
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Config, InstanceTags};

    #[test]
    fn credentials_are_masked_and_masking_again_changes_nothing() {
        for text in [
            "redirect=302,https://ann:hunter2@a.com/",
            "redirect=302,https://ann:p/hunter2@a.com/",
            "redirect=302,/in?next=1&API_Key=hunter2&lang=en",
            "users=ann:$2y$05$hunter2hunter2hunter2,bob:{SHA}hunter2=",
            "if-header=X-Api-Key:hunter2 strip=/a",
            "If_Header = \"Authorization: Bearer hunter2\"",
            "if-header=Authorization:\"Bearer hunter2\"",
            "if-cookie=session=hunter2",
            "Host(`a.com`) && HeaderRegexp(`X-Token`, `^(hunter2)$`)",
            "Query(\"signature\", \"hunter2\")",
            "Query(`lang=en`, `token=hunter2`)",
            "Host:a.com;Headers: Accept, text/html, X-Secret, hunter2",
        ] {
            let masked = mask(text);
            assert!(!masked.contains("hunter2"), "{masked}");
            assert_eq!(mask(&masked), masked);
        }
        assert_eq!(mask("/in?key=1&lang=en"), "/in?key=REDACTED&lang=en");
    }

    #[test]
    fn other_text_is_left_alone() {
        for text in [
            "tagway.route=auth.example.com:8080/token if-header=X-Beta:1 use=auth",
            "redirect=301,https://a.com:8443/@ann/$1$2?lang=en",
            "Host(`key.example.com`) && Header(`X-Version`, `2`)",
            "if-header=Authorization",
        ] {
            assert_eq!(mask(text), text);
        }
    }

    #[test]
    fn an_untidy_or_faulty_tag_does_not_show_its_secret() {
        let long = format!("/ redirect=302,https://ann:hunter2{}@a x", "x".repeat(300));
        for route in [
            "/ if-header=\"Api Key:hunter2\"",
            "/ if-header=Authorization:Bearer hunter2",
            "/ if-heder=X-Token:hunter2",
            "/ if-header=X-Token: hunter2",
            "/ redirect=302,ftp://ann:hunter2@a.com",
            "ann:hunter2@a.com",
            "a.com/in?token=hunter2",
            &long,
        ] {
            let tags = [format!("tagway.route={route}")];
            let read = InstanceTags::parse(&tags, &Config::default().routing.known);
            let errors = read.errors.iter().map(ToString::to_string);
            let routes = read
                .routes
                .iter()
                .map(|r| format!("{} {}", r.origin, r.matcher));
            let shown: String = errors.chain(routes).collect();
            assert!(
                shown.contains(MASKED) && !shown.contains("hunter2"),
                "{shown}"
            );
        }
    }
}
